"""`prefetch` changes no result, reads nothing out of bounds, and asks once for each cache line."""

import numpy as np
import pytest

from loopwright_compiler import lower_to_assembly, translate_schedule
from loopwright_runtime.errors import ScheduleError
from loopwright_runtime.target import AARCH64, X86_64_V3, Target
from tests.compiler.support import assert_same, either_way, nest, parsed, problem_of, whole_numbers

DOUBLE = """def double(X: f32[M, N]) -> f32[M, N]:
    Y[i, j] = 2 * X[i, j]
    return Y
"""
BAG = """def bag(Table: f32[V, D], Ids: i32[B, L]) -> f32[B, D]:
    Y[b, d] = sum(Table[Ids[b, k], d] for k in range(L))
    return Y
"""
SHUFFLED = """def shuffled(X: f32[N], Order: i32[N]) -> f32[N]:
    Next[i] = max(Order[k] for k in range(i + 1))
    Y[i] = X[Next[i]]
    return Y
"""


@either_way
@pytest.mark.parametrize("step", ["Y.prefetch(X, i)", "Y.prefetch(X, j, 1000000)"])
def test_it_may_point_past_the_tensor(build, step):
    x = whole_numbers((3, 21), np.float32)
    assert_same(build(DOUBLE, f"Y.vectorize(j)\n{step}")(x), 2 * x)


@either_way
@pytest.mark.parametrize("lanes", ["d", "b", "k"])
@pytest.mark.parametrize("ahead", ["b, 1", "k, 8"])
def test_indices_are_read_ahead_only_inside_their_tensor(build, lanes, ahead):
    table, ids = whole_numbers((9, 11), np.float32), whole_numbers((5, 3), low=0, high=9)
    kernel = build(BAG, f"Y.vectorize({lanes})\nY.prefetch(Table, {ahead})")
    assert_same(kernel(table, ids), table[ids].sum(1))
    assert_same(kernel(table, ids[:, :0]), np.zeros((5, 11), np.float32))
    ids[-1, -1] = 9
    with pytest.raises(IndexError):
        kernel(table, ids)


@pytest.mark.parametrize(("isa", "instruction"), [(X86_64_V3, "prefetcht0"), (AARCH64, "prfm")])
def test_the_vectors_of_one_line_share_a_request(isa, instruction):
    schedule = "jo, ji = Y.split(j, 16)\nY.vectorize(ji)\nY.prefetch(X, i, 2)"
    assert "prefetch X[i + 2, " in nest(DOUBLE, schedule)
    assembly = lower_to_assembly(problem_of(DOUBLE, {"M": 64, "N": 256}), schedule, Target(isa, 1))
    assert assembly.count(instruction) == 1


def test_it_follows_the_work_into_a_cache_and_a_new_spelling():
    assert "prefetch X[" in nest(DOUBLE, 'Y.prefetch(X, i)\nW = Y.cache_write("local")')
    respelled = parsed(DOUBLE.replace("Y", "Out").replace("[i,", "[row,"))
    assert translate_schedule("Y.prefetch(X, i, 2)", parsed(DOUBLE), respelled) == "Out.prefetch(X, row, 2)\n"


@pytest.mark.parametrize(
    ("source", "schedule", "line", "cause"),
    [
        (DOUBLE, "jo, ji = Y.split(j, 8)\nY.prefetch(X, jo)", 2, "variables that Y started with: i, j"),
        (DOUBLE, "Y.prefetch(X, i, 0)", 1, "from 1 to"),
        (DOUBLE, "Y.prefetch(Z, i)", 1, "there is no stage Z"),
        (DOUBLE, 'Y.prefetch(X, i)\nR = X.cache_read("local")', 1, "no read of X in Y"),
        (BAG, "Y.prefetch(Ids, d)", 1, "moves with d"),
        (BAG, "Y.prefetch(Table, k)\nko, ki = Y.split(k, 2)\nP = Y.rfactor(ko)", 1, "prefetch last"),
        (SHUFFLED, "Y.prefetch(X, i)", 1, "comes from another stage"),
    ],
)
def test_one_that_could_have_no_effect_is_refused(source, schedule, line, cause):
    with pytest.raises(ScheduleError, match=cause) as refusal:
        nest(source, schedule)
    assert refusal.value.line == line
