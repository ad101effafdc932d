"""Vector code touches only the elements that scalar code would. Inputs lie against pages that cannot be read."""

import ctypes
import mmap

import numpy as np
import pytest

from loopwright_runtime.dtypes import DTYPES
from tests.compiler.support import assert_same, either_way, native, whole_numbers


def fenced(array, side):
    """A copy whose first or last byte is next to a page that faults."""
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 3 * page), np.uint8)
    for fence in (0, 2 * page):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), ctypes.c_size_t(page), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, memory, page if side == "first" else 2 * page - array.nbytes)
    copy[...] = array
    return copy


@pytest.mark.parametrize("name", ["u8", "i16", "f32", "i64"])
@pytest.mark.parametrize("sizes", [{}, {"N": 37}], ids=["symbolic", "fixed"])
def test_tails_strides_and_borders_stay_inside_their_tensors(name, sizes):
    source = f"""def shapes(X: {name}[N]) -> ({name}[N], {name}[N], {name}[(N + 2) // 3], {name}[2 * N]):
        Wide = pad(X, 1)
        Around[i] = Wide[i - 2] + Wide[i + 3]
        Back[i] = X[N - 1 - i]
        Third[i] = X[3 * i]
        Twice[i] = X[i // 2]
        return Around, Back, Third, Twice
    """
    steps = "".join(f"{stage}.vectorize(i)\n" for stage in ("Around", "Back", "Third", "Twice"))
    kernel = native(source, f"Wide.inline()\n{steps}", sizes)
    for length in [37] if sizes else [1, 7, 32, 37, 100]:
        x = whole_numbers(length, DTYPES[name].numpy, 0, 100)
        wide = np.pad(x, (2, 3), constant_values=1)
        expected = wide[:-5] + wide[5:], x[::-1], x[::3], x.repeat(2)
        for side in ("first", "last"):
            out = tuple(fenced(np.zeros_like(array), side) for array in expected)
            assert_same(kernel(fenced(x, side), out=out), expected)


@either_way
@pytest.mark.parametrize("schedule", ["", "Y.vectorize(i)", "io, ii = Y.split(i, 6)\nY.vectorize(ii, 3)"])
def test_a_branch_that_is_not_taken_reads_nothing(build, schedule):
    source = """def prefix(Codes: i32[M], Words: f32[V], Rest: f32[N]) -> f32[M + N]:
        Y[i] = (Words[Codes[i]] if Codes[i] < V else Words[0] + 1) if i < M else Rest[i - M] + Rest[0]
        return Y
    """
    kernel = build(source, schedule)
    codes, words = whole_numbers(13, low=0, high=4), whole_numbers(4, np.float32)
    codes[[0, 8, 12]] = 4, 2**31 - 1, 5000
    for side, length in [("first", 9), ("last", 9), ("last", 0)]:
        rest = whole_numbers(length, np.float32)
        expected = np.concatenate([np.where(codes < 4, words[codes % 4], words[0] + 1), rest + rest[:1]])
        assert_same(kernel(*[fenced(array, side) for array in (codes, words, rest)]), expected)


@either_way
def test_an_inlined_reduction_that_reads_nothing_is_right_in_both_branches(build):
    source = """def alternate(A: i64[N], B: i64[N]) -> i64[N]:
        Triangle[i] = sum(k for k in range(i))
        Y[i] = A[i] + Triangle[i] if i % 2 == 0 else B[i] - Triangle[i]
        return Y
    """
    a, i = whole_numbers(19, np.int64), np.arange(19)
    expected = a + (-1) ** i * (i * (i - 1) // 2)
    assert_same(build(source, "Triangle.inline()\nY.vectorize(i)")(a, a), expected)
