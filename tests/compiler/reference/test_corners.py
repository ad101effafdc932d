"""Corners in which the reference once disagreed with a right kernel."""

import numpy as np
import pytest

from loopwright_compiler.language import parse_operator
from loopwright_compiler.reference import evaluate


def test_an_infinite_factor_is_not_taken_out_of_a_sum():
    operator = parse_operator(
        "def f(A: f32[K], B: f32[N]) -> f32[N]:\n Y[j] = sum(A[k] * B[j] for k in range(K))\n return Y"
    )
    (result,) = evaluate(operator, {}, {"A": np.float32([3, -1]), "B": np.float32([np.inf, 2])})
    np.testing.assert_array_equal(result, [np.nan, 4])


def test_every_value_of_a_returned_stage_has_its_shape():
    operator = parse_operator(
        "def f(I: i32[N]) -> (i64[2], i64[N]):\n U[i], V[i] = i, 2 * i\n Y[n] = U[I[n]]\n return V, Y"
    )
    assert evaluate(operator, {}, {"I": np.int32([1, 0])})[1].tolist() == [1, 0]
    with pytest.raises(IndexError):
        evaluate(operator, {}, {"I": np.int32([2])})
