"""Splits, fuses and tails: every point is computed once, and none past the edge."""

import numpy as np
import pytest

from loopwright_compiler.ir.stmt import For, If, statements
from tests.compiler.support import assert_same, either_way, lowered, whole_numbers

COLUMN_SUMS = """def column_sums(X: i32[R, C]) -> i32[C]:
    Sum[c] = sum(X[r, c] for r in range(R))
    return Sum
"""


@either_way
@pytest.mark.parametrize("sizes", [{}, {"R": 10, "C": 13}], ids=["symbolic", "fixed"])
def test_a_factor_larger_than_its_loop_counts_each_term_once(build, sizes):
    schedule = """
        co, ci = Sum.split(c, 5)
        c1, c2 = Sum.split(ci, 7)
        ro, ri = Sum.split(r, 3)
        r1, r2 = Sum.split(ri, 4)
        Sum.reorder(r1, co, ro, c1, r2, c2)
    """
    x = whole_numbers((10, 13), low=1)
    assert_same(build(COLUMN_SUMS, schedule, sizes)(x), x.sum(0, dtype=np.int32))


@either_way
def test_parts_without_work_leave_the_result_alone(build):
    source = """def dot(X: i32[N], Y: i32[N]) -> i32[()]:
        Dot = sum(X[n] * Y[n] for n in range(N))
        return Dot
    """
    schedule = """
        only = Dot.fuse()
        a, b = Dot.split(only, nparts=2)
        part, step = Dot.split(n, nparts=5)
    """
    kernel = build(source, schedule)
    for length in (0, 1, 3, 6, 11):
        x = whole_numbers(length, low=1)
        assert_same(kernel(x, x[::-1]), np.array(x @ x[::-1], np.int32))


@either_way
def test_an_extent_of_zero_gives_identities_and_divides_nothing(build):
    source = """def columns(X: f32[R, C]) -> (f32[C], f32[C], i64[C], f32[C, R]):
        Product[c] = prod(X[r, c] for r in range(R))
        Least[c] = min(X[r, c] for r in range(R))
        Where[c] = argmin(X[r, c] for r in range(R))
        Turned[c, r] = X[r, c]
        return Product, Least, Where, Turned
    """
    schedule = """
        ro, ri = Product.split(r, 2)
        Product.reorder(ro, c, ri)
        Least.reorder(r, c)
        Where.vectorize(c)
        both = Turned.fuse(c, r)
        part, rest = Turned.split(both, nparts=3)
    """
    kernel = build(source, schedule)
    for rows, columns in [(0, 3), (3, 0), (0, 0)]:
        x = np.zeros((rows, columns), np.float32)
        assert_same(kernel(x), (x.prod(0), x.min(0, initial=np.inf), np.full(columns, -1), x.T))


@either_way
def test_a_piece_of_a_fused_loop_may_wrap_into_the_next_row(build):
    source = """def cross(X: i32[H + 2, W + 1]) -> i32[H, W]:
        Up[y, x] = X[y, x] - y
        Side[y, x] = X[y, x] * x
        Out[y, x] = Up[y + 2, x] * Up[y, x + 1] + Side[y + 1, x + 1]
        return Out
    """
    schedule = """
        pixel = Out.fuse(y, x)
        piece, step = Out.split(pixel, 4)
        Up.compute_at(Out, piece)
        Side.compute_at(Out, step)
    """
    for sizes, shape in [({}, (7, 4)), ({}, (5, 8)), ({"H": 3, "W": 7}, (5, 8))]:
        x = whole_numbers(shape)
        rows, columns = np.indices(shape, np.int32)
        up, side = x - rows, x * columns
        assert_same(build(source, schedule, sizes)(x), up[2:, :-1] * up[:-2, 1:] + side[1:-1, 1:])


@either_way
def test_a_placed_stage_follows_its_loop_through_a_later_split_or_fuse(build):
    source = """def slopes(X: i32[H + 1, W + 2]) -> i32[H, W]:
        Square[y, x] = X[y, x] * X[y, x]
        Down[y, x] = Square[y + 1, x] - Square[y, x]
        Out[y, x] = Down[y, x + 2] - Down[y, x]
        return Out
    """
    schedule = """
        Down.compute_at(Out, y)
        Square.compute_at(Down, x)
        yo, yi = Out.split(y, 2)
        both = Down.fuse(y, x)
    """
    x = whole_numbers((6, 7))
    down = np.diff(x * x, axis=0)
    assert_same(build(source, schedule)(x), down[:, 2:] - down[:, :-2])


@either_way
def test_a_tail_does_not_start_reductions_past_the_edge(build):
    source = """def headroom(X: i32[M, N], Limit: i32[M]) -> i32[M]:
        Peak[m] = max(X[m, n] for n in range(N))
        Room[m] = Limit[m] - Peak[m]
        return Room
    """
    schedule = """
        mo, mi = Room.split(m, 4)
        Peak.compute_at(Room, mi)
        Peak.store_root()
    """
    x, limit = whole_numbers((9, 3)), whole_numbers(9)
    assert_same(build(source, schedule, {"M": 9})(x, limit), limit - x.max(1))


@either_way
def test_indices_round_down_and_use_64_bits(build):
    source = """def scatter_read(X: i32[N], Jump: size) -> (i64[N], i32[N]):
        Code[p] = p * p - p % 5
        Low[i] = Code[(3 - 2 * i) // 4] + (i - 9) % 4 + (i - 9) // -2
        Hop[i] = X[(i * Jump + 1) % N]
        return Low, Hop
    """
    schedule = """
        io, ii = Low.split(i, 3)
        Code.compute_at(Low, io)
        Hop.vectorize(i)
    """
    x, i, jump = whole_numbers(23), np.arange(23), 3_000_000_019
    p = (3 - 2 * i) // 4
    expected = p * p - p % 5 + (i - 9) % 4 + (i - 9) // -2, x[(i * jump + 1) % 23]
    assert_same(build(source, schedule)(x, Jump=jump), expected)


@either_way
@pytest.mark.parametrize(
    "schedule",
    [
        "Out.reorder(b, a, i)",
        "Out.vectorize(i)",
        "Out.vectorize(b, 4)",
        "both = Out.fuse(a, b)\nouter, inner = Out.split(both, 5)\nOut.unroll(inner)",
        "ao, ai = Out.split(a, nparts=3)\nPart = Out.rfactor(ao)\nPart.parallel(ao)",
    ],
)
def test_bounds_that_depend_on_other_loops(build, schedule):
    source = """def wedge(X: i32[N, N]) -> i32[N]:
        Out[i] = sum(X[a, b] for a in range(i, N) for b in range(1, a, 2))
        return Out
    """
    x = whole_numbers((11, 11), low=1)
    expected = [sum(x[a, 1:a:2].sum() for a in range(i, 11)) for i in range(11)]
    assert_same(build(source, schedule)(x), np.array(expected, np.int32))


def test_a_partial_tile_is_chosen_outside_the_reduction():
    schedule = "co, ci = Sum.split(c, 16)\nSum.reorder(co, r, ci)\nSum.vectorize(ci)"
    program = lowered(COLUMN_SUMS, schedule, {"R": 100, "C": 53}, finished=True)
    reductions = [s for s in statements(program.run.body) if isinstance(s, For) and s.reduces]
    assert len(reductions) == 2
    assert not any(isinstance(s, If) for loop in reductions for s in statements(loop))
