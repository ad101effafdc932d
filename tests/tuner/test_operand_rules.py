"""The rules for large operands: each applies where its structure is, and gives right results."""

import random
from dataclasses import replace

import pytest

from loopwright_tuner import default_schedule, write_schedule
from tests.compiler.support import example, problem_of
from tests.tuner.test_sketch import HOST, assert_right

CRAMPED = replace(HOST, l1_bytes=128, l2_bytes=256)
"""With such caches, small tensors count as large."""

DEQUANTISED = """def dense(X: f16[M, K], W: i8[N, K], Scale: f32[N]) -> f32[M, N]:
    Real[j, k] = f32(W[j, k]) * Scale[j]
    Y[i, j] = sum(X[i, k] * Real[j, k] for k in range(K))
    return Y
"""
ZERO_POINT = """def product(A: u8[M, K], B: i8[K, N]) -> i32[M, N]:
    C[i, j] = sum((i32(A[i, k]) - 128) * i32(B[k, j]) for k in range(K))
    return C
"""
MASKED = """def masked(A: i8[M, K], B: i8[N, K], Keep: bool[K]) -> i32[M, N]:
    C[i, j] = sum(i32(A[i, k]) * i32(B[j, k]) for k in range(K) if Keep[k])
    return C
"""
BIASED = """def biased(X: f32[M, K], W: f32[K, N], Bias: bf16[M]) -> f32[M, N]:
    Y[i, j] = reduce(lambda a, b: a + b, 0.0, (X[i, k] * W[k, j] for k in range(K)), init=Bias[i])
    return Y
"""
MIXING = """def mixing(X: f32[C, H, W], F: f32[K, C]) -> f32[K, H, W]:
    Y[k, y, x] = sum(X[c, y, x] * F[k, c] for c in range(C))
    return Y
"""
CAPPED = """def capped(X: f32[B, D], W: f32[D, K], cap: f32 = 3.0) -> f32[B, D]:
    S[d] = reduce(lambda a, b: min(a + b, cap), 0.0, (abs(W[d, k]) for k in range(K)))
    Y[b, d] = X[b, d] * S[d]
    return Y
"""
GROUPED = """def grouped(X: f32[2 * C, W], F: f32[32, C]) -> f32[32, W]:
    Y[k, x] = sum(X[k // 16 * C + c, x] * F[k, c] for c in range(C))
    return Y
"""

CASES = {
    "groups": (GROUPED, {"C": 29, "W": 5}, ["F"], ["split(k, 16)", "vectorize(k_in)"]),
    "shared table": (example("rotary.op"), {"B": 1, "H": 6, "L": 19, "D": 4}, [], ["h_in, d"]),
    "padded window": (example("depthwise.op"), {"N": 1, "C": 3, "H": 9, "W": 19}, ["F"], ["P.inline()"]),
    "small stages": (example("layernorm.op"), {"M": 5, "N": 700}, [], ["Mean.inline()", "Var.inline()"]),
    "next row": (example("softmax.op"), {"M": 41, "N": 27}, [], ["E.prefetch(X, i, "]),
    "picked rows": (example("embedding_bag.op"), {"V": 9, "D": 21, "B": 7, "L": 5}, [], ["prefetch(Table, b, "]),
    "many rows": (example("argmax.op"), {"R": 11, "Z": 1, "Y": 3, "X": 45}, [], ["prefetch(A, x, "]),
    "squares": (example("transpose.op"), {"M": 43, "N": 37}, [], ["Y.unroll(j_in)"]),
    "pairs": (example("matmul_int8.op"), {"M": 5, "K": 19, "N": 21}, ["W", "Bias", "Scale"], ["dot2_i16", "half"]),
    "zero point": (ZERO_POINT, {"M": 5, "K": 17, "N": 27}, [], ["dot2_i16", 'dtype="i16"']),
    "pairs under a mask": (MASKED, {"M": 5, "K": 17, "N": 27}, [], ["dot2_i16"]),
    "copy for init": (BIASED, {"M": 25, "K": 70, "N": 27}, [], ["k_chunk", "Bias_wide"]),
    "constant stage": (DEQUANTISED, {"M": 25, "K": 9, "N": 27}, ["W", "Scale"], ["Real.precompute()", "Real.layout("]),
    "stage in panels": (DEQUANTISED, {"M": 25, "K": 9, "N": 27}, [], ["Real.layout(", 'dtype="f32"']),
    "vectors across rows": (MIXING, {"C": 29, "H": 3, "W": 3, "K": 32}, ["F"], ["cache_write", "Y.unroll(k_in"]),
}


@pytest.mark.parametrize("name", CASES)
def test_the_default_has_the_steps_and_other_choices_are_right_too(name):
    source, sizes, constant, steps = CASES[name]
    problem, pick = problem_of(source, sizes, constant), random.Random(name)
    schedule = default_schedule(problem, CRAMPED)
    assert [step for step in steps if step not in schedule] == [], schedule
    assert_right(problem, schedule)
    assert_right(problem, write_schedule(problem, CRAMPED, lambda knob: pick.randrange(knob.count)))


def test_a_stage_whose_reducer_uses_a_scalar_is_computed_at_each_call():
    problem = problem_of(CAPPED, {"B": 9, "D": 19, "K": 7}, ["W"])
    assert_right(problem, default_schedule(problem, HOST))


def test_rows_are_not_prefetched_through_indices_that_have_been_packed():
    def packing(knob):
        if knob.name.endswith(".tile"):
            return next(rank for rank, option in enumerate(knob.options) if "row_axis=axis[-2]" in option)
        return knob.options.index("true") if ".pack" in knob.name else 0

    problem = problem_of(example("embedding_bag.op"), {"V": 9, "D": 21, "B": 7, "L": 5})
    schedule = write_schedule(problem, CRAMPED, packing)
    assert "Ids.cache_read(" in schedule
    assert_right(problem, schedule)
