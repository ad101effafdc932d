"""Every point of the GPU search space is accepted and right. `--gpu-samples 50` takes 50 of each suite operator."""

import re
from dataclasses import replace
from itertools import starmap
from random import Random

import pytest

from benchmarks.suite import all_cases
from loopwright_compiler import compile_kernel, lower_to_text
from loopwright_compiler.simulator import simulate
from loopwright_runtime.host import resolve_target
from loopwright_runtime.kernel import Kernel
from loopwright_tuner import default_schedule, write_schedule
from tests.compiler.codegen.gpu.support import report_of_ptxas
from tests.compiler.support import example, problem_of
from tests.gpu.bare import Bare
from tests.gpu.checking import chooser, mismatch
from tests.tuner.test_sketch import ODD_SIZES, OTHERS, assert_kernel_right

H100, T4 = resolve_target("cuda:sm_90"), resolve_target("cuda:sm_75")
CASES = all_cases("cuda")
SUITE = [name for name, case in CASES.items() if case.group == "suite" and "f16" not in name]
"""Those for tensor cores have tests of their own."""

# The products are long enough for several steps of a pipeline.
SMALL = ODD_SIZES | {"matmul": {"M": 13, "N": 37, "K": 53}, "dense_gelu": {"M": 7, "K": 51, "N": 35}}
SMALL |= {"conv_relu": {"N": 2, "C": 11, "K": 9, "H": 5, "W": 11}}

FEW = [("matmul", 2), ("dense_gelu", 1), ("conv_relu", 1), ("softmax", 2), ("layernorm", 1), ("adaptive_pool", 2)]
"""The samples of an ordinary run."""
SLOW_TO_COMPILE = {"attention", "dense_gelu"}


def sample(name, number):
    """Sample 0 is the default. Even ones are drawn for the suite's sizes, so their tiles are far from full here."""
    case = replace(CASES[name], sizes=SMALL[name])
    drawn_for = CASES[name] if number and number % 2 == 0 else case
    return case, write_schedule(drawn_for.problem, H100, chooser(number and f"{name} {number}"))


def assert_right(problem, schedule, *all_sizes):
    assert_kernel_right(simulate(problem, schedule), problem, schedule, *all_sizes)


def spilled_bytes(problem, schedule, tmp_path):
    report = report_of_ptxas(compile_kernel(problem, schedule, H100), tmp_path)
    return max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", report)))


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("gpu_samples")
    if "operator" in metafunc.fixturenames:
        metafunc.parametrize("operator", [name for name in SUITE if count or name not in SLOW_TO_COMPILE])
    if "number" in metafunc.fixturenames:
        if count:
            points = [(name, number) for number in range(count + 1) for name in SUITE]
        else:
            points = [(name, 0) for name in SUITE] + FEW
        metafunc.parametrize(("name", "number"), points)


def test_samples_are_right_in_the_simulator(name, number):
    case, schedule = sample(name, number)
    assert_right(case.problem, schedule)


def test_samples_assemble_and_are_right_on_the_device(gpu, tmp_path, name, number):
    case, schedule = sample(name, number)
    artifact = compile_kernel(case.problem, schedule, resolve_target("cuda"))
    with Bare() as cuda:
        assert mismatch(cuda, Kernel(artifact), case, number) is None, schedule
    report_of_ptxas(artifact, tmp_path)


def test_even_the_few_samples_stage_pipeline_and_reduce_across_threads():
    nests = "".join([lower_to_text(case.problem, schedule, H100) for case, schedule in starmap(sample, FEW)])
    assert all(words in nests for words in (" in shared", " ahead:", " across threadIdx"))


def test_the_default_at_full_size_spills_nothing(operator, tmp_path):
    problem = CASES[operator].problem
    assert spilled_bytes(problem, default_schedule(problem, H100), tmp_path) == 0


def test_the_example_schedule_for_pooling_spills_nothing(tmp_path):
    assert spilled_bytes(CASES["adaptive_pool"].problem, example("adaptive_pool.cuda.schedule"), tmp_path) == 0


@pytest.mark.parametrize("name", ["softmax", "layernorm", "rmsnorm", "dense_gelu", "argmax", "resample"])
def test_a_chain_or_an_epilogue_takes_one_launch(name):
    problem = CASES[name].problem
    nest = lower_to_text(problem, default_schedule(problem, H100), H100)
    assert nest.rpartition("# At each call:")[2].count("launch (") == 1


@pytest.mark.parametrize("name", ["matmul", "softmax", "adaptive_pool", "norm", "transpose", "embedding_bag"])
def test_the_default_fills_the_device(name):
    problem = CASES[name].problem
    nest = lower_to_text(problem, default_schedule(problem, H100), H100)
    assert int(re.search(r"launch \((\d+)", nest)[1]) >= 2 * H100.multiprocessors


@pytest.mark.parametrize("name", ["matmul", "rmsnorm", "transpose"])
def test_no_point_is_over_the_limits_of_the_smallest_device(name):
    problem, pick = CASES[name].problem, Random(name)
    for choose in (lambda knob: knob.count - 1, lambda knob: pick.randrange(knob.count)):
        assert "launch" in lower_to_text(problem, write_schedule(problem, T4, choose), T4)


@pytest.mark.parametrize("name", ["matmul", "softmax", "adaptive_pool"])
def test_the_default_for_symbolic_sizes_is_right_at_odd_ones_at_one_and_at_zero(name):
    problem, odd = problem_of(CASES[name].source), SMALL[name]
    empty = [odd | {size: 0} for size in odd]
    assert_right(problem, default_schedule(problem, H100), odd, dict.fromkeys(odd, 1), *empty)


def test_rows_of_open_length_keep_a_patch_in_registers_where_threads_meet():
    source = """def sums(X: f32[K, M, N]) -> f32[M, N]:
        Y[i, j] = 2 * sum(X[k, i, j] for k in range(K))
        return Y
    """
    problem, ranks = problem_of(source), {"patch": "height=2", "lanes": "2"}

    def choose(knob):
        wanted = ranks.get(knob.name.rpartition(".")[2], "")
        return next(rank for rank, option in enumerate(knob.options) if option.endswith(wanted))

    schedule = write_schedule(problem, H100, choose)
    assert "Y_0.unroll(i)" in schedule
    assert "threadIdx.y" in schedule
    assert_right(problem, schedule, {"K": 5, "M": 3, "N": 7})


UNLIKE = OTHERS | {
    "long sum": (OTHERS["long sum"][0], {"N": 70_001}),
    "column softmax": (
        "def down(X: f32[M, N]) -> f32[M, N]:\n Total[j] = sum(exp(X[k, j]) for k in range(M))\n"
        " Y[i, j] = exp(X[i, j]) / Total[j]\n return Y",
        {"M": 45, "N": 12},
    ),
    "rows on two axes": (
        "def centre(X: f32[B, M, N]) -> f32[B, M, N]:\n Total[b, i] = sum(X[b, i, k] for k in range(N))\n"
        " Y[b, i, j] = X[b, i, j] - Total[b, i]\n return Y",
        {"B": 3, "M": 7, "N": 21},
    ),
    "costly stencil": (
        "def soft(X: f32[H + 2, W + 2]) -> f32[H, W]:\n T[y, x] = sin(X[y, x]) * tanh(X[y, x])\n"
        " Y[y, x] = T[y, x] + T[y + 1, x + 1] + T[y + 2, x] + T[y, x + 2] + T[y + 2, x + 2]\n return Y",
        {"H": 19, "W": 35},
    ),
    "long product": (example("matmul.op"), {"M": 5, "N": 7, "K": 801}),
    "product with itself": (
        "def gram(X: f32[M, K]) -> f32[M, M]:\n Y[i, j] = sum(X[i, k] * X[j, k] for k in range(K))\n return Y",
        {"M": 19, "K": 21},
    ),
}


@pytest.mark.parametrize("name", UNLIKE)
def test_operators_unlike_the_suite(name):
    source, sizes = UNLIKE[name]
    problem = problem_of(source, sizes)
    for seed in (0, name):
        assert_right(problem, write_schedule(problem, H100, chooser(seed)))
