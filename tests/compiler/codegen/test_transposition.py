"""Strided loads of neighbouring statements are shuffled out of rows."""

import re

import numpy as np
import pytest

from loopwright_compiler import lower_to_assembly
from loopwright_runtime.dtypes import DTYPES
from tests.compiler.support import AVX2, assert_same, native, problem_of, whole_numbers


def transpose(dtype="f32", value="X[i, j]"):
    return f"def transpose(X: {dtype}[M, N]) -> {dtype}[N, M]:\n    Y[j, i] = {value}\n    return Y\n"


def squares(rows, lanes):
    return f"jo, ji = Y.split(j, {rows})\nY.reorder(jo, i, ji)\nY.unroll(ji)\nY.vectorize(i, {lanes})"


@pytest.mark.parametrize(
    ("dtype", "rows", "lanes"),
    [("f32", 4, 8), ("f32", 7, 4), ("f32", 9, 16), ("f64", 3, 4), ("f16", 8, 8), ("u8", 16, 32), ("u8", 5, 4)],
)
def test_every_element_reaches_its_place_in_whole_and_partial_squares(dtype, rows, lanes):
    x = whole_numbers((45, 38), DTYPES[dtype].numpy, 0, 250)
    assert_same(native(transpose(dtype), squares(rows, lanes), {"M": 45, "N": 38})(x), x.T)


def test_columns_that_a_branch_may_skip_are_not_loaded():
    source, sizes = transpose(value="X[i, j + 2] if j < N - 2 else 7"), {"M": 16, "N": 24}
    x = whole_numbers((16, 24), np.float32)
    assert_same(native(source, squares(8, 8), sizes)(x), np.pad(x[:, 2:], [(0, 0), (0, 2)], constant_values=7).T)


def test_no_element_is_loaded_alone():
    assembly = lower_to_assembly(problem_of(transpose(), {"M": 64, "N": 64}), squares(8, 8), AVX2)
    assert len(re.findall(r"vunpck[lh]p|vshufp", assembly)) == 16
    assert not re.search("vinsertps|vmovss|vgather", assembly)
