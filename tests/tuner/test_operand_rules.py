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
MIXING = """def mixing(X: f32[C, H, W], F: f32[K, C]) -> f32[K, H, W]:
    Y[k, y, x] = sum(X[c, y, x] * F[k, c] for c in range(C))
    return Y
"""

CASES = {
    "next row": (example("softmax.op"), {"M": 41, "N": 27}, [], ["E.prefetch(X, i, "]),
    "picked rows": (example("embedding_bag.op"), {"V": 9, "D": 21, "B": 7, "L": 5}, [], ["prefetch(Table, b, "]),
    "many rows": (example("argmax.op"), {"R": 11, "Z": 1, "Y": 3, "X": 45}, [], ["prefetch(A, x, "]),
    "squares": (example("transpose.op"), {"M": 43, "N": 37}, [], ["Y.unroll(j_in)"]),
    "pairs": (example("matmul_int8.op"), {"M": 5, "K": 19, "N": 21}, ["W", "Bias", "Scale"], ["dot2_i16", "half"]),
    "zero point": (ZERO_POINT, {"M": 5, "K": 17, "N": 27}, [], ["dot2_i16", 'dtype="i16"']),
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
