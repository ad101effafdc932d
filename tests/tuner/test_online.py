"""The rules for attention in one pass, on CPUs and on GPUs without tensor cores."""

import random

import pytest

from loopwright_compiler import compile_kernel, specialize
from loopwright_compiler.reference import find_mismatch
from loopwright_compiler.simulator import simulate
from loopwright_runtime.host import host_target, resolve_target
from loopwright_runtime.kernel import Kernel
from loopwright_tuner import default_schedule
from loopwright_tuner.schedules import write_schedule
from tests.compiler.schedule.attentions import FORMS, arguments_for
from tests.compiler.support import AVX2, example, parsed, problem_of

SIZES = {"B": 2, "L": 37, "S": 53, "D": 9, "C": 19}
GPU = resolve_target("cuda:sm_90")

LAYER = """
def layer(X: f32[4, L, C], W: f32[C, D], K: f32[2, S, D], R: f32[S, D], V: f32[2, S, C]) -> f32[4, L]:
    Query[h, i, d] = sum(X[h, i, c] * W[c, d] for c in range(C)) / 4
    Slope[h, i, j] = f32(j - i) / (h + 8)
    Content[h, i, j] = sum(Query[h, i, d] * K[h // 2, j, d] for d in range(D))
    Score[h, i, j] = Content[h, i, j] + sum(X[h, i, 0] * R[j, d] for d in range(D)) + Slope[h, i, j]
    Top[h, i] = max(Score[h, i, k] for k in range(S))
    E[h, i, j] = exp(Score[h, i, j] - Top[h, i])
    Mix[h, i, c] = sum(E[h, i, k] * V[h // 2, k, c] for k in range(S)) / sum(E[h, i, k] for k in range(S))
    Y[h, i] = sum(Mix[h, i, c] * X[h, i, c] for c in range(C))
    return Y
"""

LOG_SUM_EXP = """
def logits(Q: f32[L, D], K: f32[S, D]) -> f32[L]:
    Score[i, j] = sum(Q[i, d] * K[j, d] for d in range(D))
    Top[i] = max(Score[i, k] for k in range(S))
    Y[i] = Top[i] + log(sum(exp(Score[i, k] - Top[i]) for k in range(S)))
    return Y
"""

SOURCES = FORMS | {"inside a layer": LAYER, "log-sum-exp": LOG_SUM_EXP}


def online_schedule(problem, target, seed):
    choices = random.Random(seed)

    def choose(knob):
        return knob.options.index("true") if knob.name.endswith(".online") else choices.randrange(knob.count)

    return write_schedule(problem, target, choose)


def check(name, target, build, seed, *, is_symbolic=False):
    source = SOURCES[name]
    sizes = {size.size.name: SIZES[size.size.name] for size in parsed(source).sizes}
    problem = problem_of(source, {} if is_symbolic else sizes)
    schedule, arguments = online_schedule(problem, target, seed), arguments_for(source, SIZES)
    assert ".online(Top, " in schedule
    assert find_mismatch(problem.operator, {}, arguments, build(problem, schedule)(**arguments)) is None, schedule


def on_the_cpu(problem, schedule):
    return Kernel(compile_kernel(problem, schedule, host_target(threads=2)))


@pytest.mark.parametrize("name", ["normalised f16", "causal by a condition", "inside a layer", "log-sum-exp"])
def test_sampled_schedules_for_a_cpu_are_right(name):
    check(name, host_target(threads=2), on_the_cpu, seed=name)


@pytest.mark.parametrize(("name", "is_symbolic"), [("guarded mask", False), ("causal by the range", True)])
def test_sampled_schedules_for_a_gpu_are_right(name, is_symbolic):
    check(name, GPU, simulate, seed=name, is_symbolic=is_symbolic)


@pytest.mark.parametrize(
    ("keys", "length", "numerics", "is_online"),
    [
        ("range(L)", 256, "default", False),
        ("range(L)", 4096, "default", True),
        ("range(i + 1)", 256, "default", True),
        ("range(L)", 4096, "fixed", False),
    ],
)
def test_a_cpu_goes_online_where_whole_rows_would_cost_more(keys, length, numerics, is_online):
    operator = parsed(example("attention.op").replace("k in range(L)", f"k in {keys}"))
    problem = specialize(operator, {"B": 12, "L": length, "D": 64}, (), numerics)
    assert (".online(" in default_schedule(problem, AVX2)) is is_online


def test_attention_in_f32_is_one_launch():
    schedule = default_schedule(problem_of(example("attention.op"), {"B": 96, "L": 1024, "D": 64}), GPU)
    assert schedule.count("blockIdx") == 1
