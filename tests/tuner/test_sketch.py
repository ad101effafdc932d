"""The schedules that the tuner writes are accepted and right. Which ones it prefers is left to the model."""

import random

import numpy as np
import pytest

from loopwright_compiler import compile_kernel
from loopwright_compiler.reference import find_mismatch
from loopwright_compiler.schedule.steps import apply_schedule
from loopwright_runtime.errors import ScheduleError
from loopwright_runtime.host import host_target
from loopwright_runtime.kernel import Kernel
from loopwright_tuner import default_schedule
from loopwright_tuner.schedules import write_schedule
from tests.compiler.support import AVX2, CPU_EXAMPLES, SUITE, example, problem_of, suite_problem

HOST = host_target(threads=2)

ODD_SIZES = {
    "matmul": {"M": 13, "N": 37, "K": 29},
    "dense_gelu": {"M": 7, "K": 19, "N": 35},
    "conv_relu": {"N": 2, "C": 3, "K": 19, "H": 5, "W": 11},
    "depthwise": {"N": 2, "C": 3, "H": 7, "W": 19},
    "softmax": {"M": 5, "N": 77},
    "layernorm": {"M": 7, "N": 45},
    "attention": {"B": 2, "L": 19, "D": 9},
    "adaptive_pool": {"BC": 11, "H": 13, "W": 9, "OH": 5, "OW": 11},
    "argmax": {"R": 5, "Z": 2, "Y": 3, "X": 21},
    "resample": {"H": 23, "W": 75, "OH": 13, "OW": 41},
}


def example_problem(name, sizes):
    return problem_of(example(f"{name}.op"), sizes, SUITE[name].get("constant", ()))


def random_array(dtype, shape):
    """Integers are small enough to serve as indices and lengths."""
    return np.random.default_rng(shape).uniform(*((-2, 2) if dtype.is_float else (0, 5)), shape).astype(dtype.numpy)


def assert_right(problem, schedule, *all_sizes):
    assert_kernel_right(Kernel(compile_kernel(problem, schedule, HOST)), problem, schedule, *all_sizes)


def assert_kernel_right(kernel, problem, schedule, *all_sizes):
    for sizes in all_sizes or [problem.sizes]:
        shapes = problem_of(problem.operator.source, sizes).input_shapes
        arrays = {tensor.name: random_array(tensor.dtype, shapes[tensor.name]) for tensor in problem.operator.inputs}
        given = {
            name: sizes[name] for name in problem.operator.parameters if name in sizes and name not in problem.sizes
        }
        assert find_mismatch(problem.operator, sizes, arrays, kernel(**arrays, **given)) is None, (sizes, schedule)


def each_at(value, name):
    """The odd sizes, with each in turn at `value`. An empty image has no edge to repeat, so that is left out."""
    sizes = ODD_SIZES[name]
    return [sizes | {size: value} for size in sizes if value or name != "resample" or size in ("OH", "OW")]


@pytest.mark.parametrize("name", CPU_EXAMPLES)
def test_the_default_is_right_at_odd_sizes_at_one_and_at_zero(name):
    odd = ODD_SIZES[name]
    for sizes in [odd, dict.fromkeys(odd, 1), each_at(1, name)[-1], *each_at(0, name)]:
        problem = example_problem(name, sizes)
        assert_right(problem, default_schedule(problem, HOST))


@pytest.mark.parametrize("name", CPU_EXAMPLES)
def test_the_default_for_symbolic_sizes_is_right_at_all_of_them(name):
    problem, odd = example_problem(name, {}), ODD_SIZES[name]
    schedule = default_schedule(problem, HOST)
    assert ".vectorize(" in schedule
    assert_right(problem, schedule, odd, *each_at(1, name), *each_at(0, name))


@pytest.mark.parametrize("name", CPU_EXAMPLES)
def test_the_default_at_full_size_uses_vectors_and_threads(name):
    schedule = default_schedule(suite_problem(name), AVX2)
    assert ".vectorize(" in schedule
    assert ".parallel(" in schedule


@pytest.mark.parametrize("name", CPU_EXAMPLES)
def test_any_setting_of_the_knobs_is_right(name):
    problem, pick = example_problem(name, ODD_SIZES[name]), random.Random(name)
    schedules = {write_schedule(problem, HOST, lambda knob: pick.randrange(knob.count)) for _ in range(2)}
    assert schedules != {default_schedule(problem, HOST)}
    for schedule in sorted(schedules):
        assert_right(problem, schedule)


@pytest.mark.parametrize("name", CPU_EXAMPLES)
def test_every_setting_of_the_knobs_at_full_size_is_a_legal_schedule(name):
    problem, pick = suite_problem(name), random.Random(name)
    for _ in range(25):
        schedule = write_schedule(problem, AVX2, lambda knob: pick.randrange(knob.count))
        assert apply_schedule(problem.pipeline, schedule).plans


OTHERS = {
    "long sum": ("def total(X: f32[N]) -> f32[()]:\n Sum = sum(X[k] for k in range(N))\n return Sum", {"N": 300_001}),
    "scalar": ("def twice(X: f32[()]) -> f32[()]:\n Y = 2 * X[()]\n return Y", {}),
    "transpose": ("def turn(X: i16[M, N]) -> i16[N, M]:\n Y[j, i] = X[i, j]\n return Y", {"M": 35, "N": 19}),
    "gather": (
        "def embed(T: f16[V, D], Ids: i32[N]) -> f16[N, D]:\n Y[n, d] = T[Ids[n], d]\n return Y",
        {"V": 5, "D": 21, "N": 9},
    ),
    "ragged": (
        "def heads(X: f32[M, N], L: u8[M]) -> f32[M]:\n Y[m] = sum(X[m, k] for k in range(L[m]))\n return Y",
        {"M": 19, "N": 5},
    ),
    "causal": (
        "def past(X: f32[N, N], V: f32[N, D]) -> f32[N, D]:\n"
        " Y[i, d] = sum(X[i, k] * V[k, d] for k in range(i + 1))\n return Y",
        {"N": 21, "D": 19},
    ),
    "two results": (
        "def ends(X: i8[M, N]) -> (i8[M], i64[N]):\n Top[i] = max(X[i, k] for k in range(N))\n"
        " Where[j] = argmin(X[k, j] - Top[k] for k in range(M))\n return Top, Where",
        {"M": 9, "N": 70},
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_operators_unlike_the_examples(name):
    problem, pick = problem_of(*OTHERS[name]), random.Random(name)
    assert_right(problem, default_schedule(problem, HOST))
    for _ in range(2):
        assert_right(problem, write_schedule(problem, HOST, lambda knob: pick.randrange(knob.count)))


def test_a_step_that_a_rule_gets_wrong_is_refused_when_the_schedule_is_built(monkeypatch):
    monkeypatch.setattr("loopwright_tuner.sketch.inline_cheap_stages", lambda draft, **_: draft.apply("C.inline()"))
    problem = example_problem("matmul", ODD_SIZES["matmul"])
    schedule = default_schedule(problem, HOST)
    with pytest.raises(ScheduleError, match="C is a result"):
        compile_kernel(problem, schedule, HOST)
