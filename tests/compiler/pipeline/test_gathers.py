"""Indices and loop bounds that come from tensor values. Whether a call raises is the same under every schedule."""

from itertools import pairwise

import numpy as np
import pytest

from loopwright_compiler.ir.stmt import Block, If, statements
from loopwright_compiler.language.tree import DATA_LOOP_LIMIT
from tests.compiler.support import assert_same, either_way, lowered, native, whole_numbers

SPARSE_USE = """def lookup(Table: i32[V], Ids: i32[2 * N], Wanted: bool[N]) -> i32[N]:
    Found[p] = Table[Ids[p]]
    Y[i] = Found[2 * i] if Wanted[i] else -1
    return Y
"""


@either_way
@pytest.mark.parametrize(
    "schedule",
    [
        "",
        "Found.inline()\nY.vectorize(i)",
        "io, ii = Y.split(i, 4)\nY.parallel(io)\nFound.compute_at(Y, io)\nFound.vectorize(p)",
        'Found.compute_at(Y, i)\nFound.store_root()\nCopy = Table.cache_read("local")',
    ],
)
def test_only_a_read_that_a_result_needs_raises(build, schedule):
    kernel = build(SPARSE_USE, schedule)
    table, ids, wanted = whole_numbers(6), whole_numbers(22, low=0, high=6), np.arange(11) % 3 > 0
    expected = np.where(wanted, table[ids[::2]], -1)
    ids[1::2], ids[::6] = 2**31 - 1, -5
    assert_same(kernel(table, ids, wanted), expected)
    for bad in (6, -1, -(2**31)):
        ids[20] = bad
        with pytest.raises(IndexError, match=r"line 2, column 16: Table\[Ids\[p\]\] reads outside Table"):
            kernel(table, ids, wanted)
    ids[20] = 0
    assert kernel(table, ids, wanted)[10] == table[0]


@either_way
@pytest.mark.parametrize(
    "schedule",
    ["", "Y.vectorize(k)", "Y.vectorize(b)", "ko, ki = Y.split(k, 2)\nPart = Y.rfactor(ki)\nPart.parallel(ki)"],
)
def test_a_filter_protects_the_reads_after_it(build, schedule):
    source = """def bags(Table: i32[V], Ids: i64[B, K]) -> i32[B]:
        Y[b] = sum(Table[Ids[b, k]] for k in range(K) if Ids[b, k] >= 0)
        return Y
    """
    kernel = build(source, schedule)
    table, ids = whole_numbers(5), whole_numbers((3, 11), np.int64, -3, 5)
    assert_same(kernel(table, ids), table[ids].sum(1, np.int32, where=ids >= 0))
    ids[2, 10] = 2**32 + 1
    with pytest.raises(IndexError):
        kernel(table, ids)


SEGMENTS = """def segments(X: i32[N], Offsets: i64[S + 1]) -> i32[S]:
    Doubled[p] = 2 * X[p]
    Y[s] = sum(Doubled[k] for k in range(Offsets[s], Offsets[s + 1]))
    return Y
"""


@either_way
@pytest.mark.parametrize(
    "schedule", ["", "Y.parallel(s)\nY.vectorize(k)", "ko, ki = Y.split(k, 4)\nPart = Y.rfactor(ki)\nY.unroll(ki)"]
)
def test_loop_bounds_from_a_tensor(build, schedule):
    kernel, x = build(SEGMENTS, schedule), whole_numbers(30)
    offsets = np.array([0, 0, 19, 4, 5, 30, 30])
    assert_same(kernel(x, offsets), np.array([2 * x[a:b].sum() for a, b in pairwise(offsets)], np.int32))
    assert kernel(x, np.array([2**63 - 1, 99, -(2**63)])).tolist() == [0, 0]
    with pytest.raises(IndexError, match=r"X\[p\] reads outside X"):
        kernel(x, np.array([25, 31]))


def test_a_loop_whose_bounds_come_from_a_tensor_is_capped():
    source = """def count(Ends: i64[2]) -> i64[()]:
        Steps = sum(1 for k in range(Ends[0], Ends[1]))
        return Steps
    """
    kernel = native(source)
    assert kernel(np.array([-5, DATA_LOOP_LIMIT - 5])) == DATA_LOOP_LIMIT
    for ends in [(0, DATA_LOOP_LIMIT + 1), (-(2**63), 2**63 - 1), (-(2**62), 2**62)]:
        with pytest.raises(IndexError, match=r"line 2.*the loop over k would take more than 16,777,216 steps"):
            kernel(np.array(ends))


@pytest.mark.parametrize("schedule", ["", "Y.vectorize(i)"])
@pytest.mark.parametrize(
    ("border", "mode"), [("pad(X, 0)", "constant"), ("repeat_edge(X)", "edge"), ("mirror(X)", "reflect")]
)
def test_a_border_takes_any_index_from_a_tensor(border, mode, schedule):
    source = f"def take(X: i32[N], At: i8[M]) -> i32[M]:\n Wide = {border}\n Y[i] = Wide[At[i]]\n return Y"
    x, at = whole_numbers(5), np.arange(-128, 128).astype(np.int8)
    assert_same(native(source, schedule)(x, at), np.pad(x, (128, 123), mode))


def test_a_stage_compares_the_lowest_index_rightly():
    source = "def sign(At: i64[M]) -> i64[M]:\n Side[p] = 1 if p < 5 else 2\n Y[i] = Side[At[i]]\n return Y"
    at = np.array([-(2**63), 3 - 2**63, 4, 5, 2**63 - 1])
    assert_same(native(source)(at), np.where(at < 5, 1, 2))


def test_a_stage_divides_the_lowest_index_rightly():
    source = "def halve(At: i64[M]) -> i64[M]:\n Half[p] = p // -2 + p % -3\n Y[i] = Half[At[i]]\n return Y"
    at = np.array([-(2**63), -5, 5, 2**63 - 1])
    assert_same(native(source)(at), at // -2 + at % -3)


def test_an_index_may_come_from_a_scalar_or_a_search():
    source = """def pick(X: i32[N], start: i32) -> i32[3]:
        Best = argmax(X[k] for k in range(N))
        Y[i] = X[start + i] - X[Best]
        return Y
    """
    kernel, x = native(source), whole_numbers(8)
    assert_same(kernel(x, 5), x[5:] - x.max())
    for array, start in [(x, 6), (x, -1), (x[:0], 0)]:
        with pytest.raises(IndexError):
            kernel(array, start)


@either_way
def test_the_vectors_of_a_row_share_one_test_of_its_index(build):
    source = """def bag(Table: f32[V, D], Ids: i32[B, L]) -> f32[B, D]:
        Y[b, d] = sum(Table[Ids[b, k], d] for k in range(L))
        return Y
    """
    schedule, sizes = "Y.reorder(k, d)\nY.vectorize(d, 8)", {"V": 9, "D": 29, "B": 3, "L": 4}
    finished = statements(lowered(source, schedule, sizes, finished=True).run.body)
    assert next(len(s.then.statements) for s in finished if isinstance(s, If) and isinstance(s.then, Block)) == 4
    table, ids = whole_numbers((9, 29), np.float32), whole_numbers((3, 4), low=0, high=9)
    kernel = build(source, schedule, sizes)
    assert_same(kernel(table, ids), table[ids].sum(1))
    ids[1, 2] = -1
    with pytest.raises(IndexError):
        kernel(table, ids)
