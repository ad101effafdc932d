"""Sliding windows, folded and hoisted storage, layouts, and stages that are computed once."""

from collections import Counter

import numpy as np
import pytest

from loopwright_compiler.ir.numeric import evaluate_index
from loopwright_compiler.ir.stmt import Allocate, For, If, Lanes, Let, Store, children, is_nothing, statements
from tests.compiler.support import allocations, assert_same, either_way, lowered, nest, whole_numbers

SMOOTH = """def smooth(X: i32[H + 2, W, 2]) -> i32[H, W]:
    Mono[y, x] = sum(X[y, x, c] for c in range(2))
    Out[y, x] = Mono[y, x] - 3 * Mono[y + 1, x] + Mono[y + 2, x]
    return Out
"""
BY_ROW = "Mono.compute_at(Out, y)\n"
STRIPS = "yo, yi = Out.split(y, 4)\nMono.compute_at(Out, yi)\n"


def smooth(x):
    mono = x.sum(2, dtype=np.int32)
    return mono[:-2] - 3 * mono[1:-1] + mono[2:]


def writes(statement, values):
    """Runs the control flow alone, and counts the writes to each buffer."""

    def value(expr):
        return int(evaluate_index(expr, values))

    match statement:
        case Store():
            return Counter(write.buffer.name for write in statement.writes)
        case If(condition, then, otherwise):
            return writes(then if value(condition) else otherwise, values)
        case For(variable, start, stop, body):
            steps = range(value(start), value(stop))
        case Lanes(variable, _, count, body):
            steps = range(value(count))
        case Let(variable, only, _, body):
            steps = [value(only)]
        case _:
            return sum((writes(child, values) for child in children(statement)), Counter())
    return sum((writes(body, {**values, variable: step}) for step in steps), Counter())


def size_values(program, **sizes):
    return {size: sizes[size.label] for size in program.pipeline.sizes}


def shape_of(program, name, **sizes):
    return tuple(int(evaluate_index(e, size_values(program, **sizes))) for e in allocations(program)[name].shape)


def loops_around(statement, name, around=()):
    if isinstance(statement, Allocate) and statement.buffer.name == name:
        return [around]
    inside = (*around, statement.variable.label) if isinstance(statement, For) else around
    return [found for child in children(statement) for found in loops_around(child, name, inside)]


@pytest.mark.parametrize("fixed", [{}, {"H": 10, "W": 3}], ids=["symbolic", "fixed"])
@pytest.mark.parametrize(
    ("schedule", "rows_computed", "rows_stored"),
    [
        (BY_ROW, 30, 3),
        (BY_ROW + "Mono.hoist_storage_root()", 30, 3),
        (BY_ROW + "Mono.store_root()", 12, 4),
        (STRIPS + "Mono.store_root()", 12, 8),
        (STRIPS + "Mono.store_at(Out, yo)\nOut.parallel(yo)", 16, 4),
    ],
    ids=["recomputed", "hoisted", "sliding", "sliding across a split", "sliding in strips"],
)
def test_a_window_computes_only_new_rows_and_keeps_few(schedule, rows_computed, rows_stored, fixed):
    program = lowered(SMOOTH, schedule, fixed, finished=True)
    assert writes(program.run.body, size_values(program, H=10, W=3))["Mono"] == rows_computed * 3
    assert shape_of(program, "Mono", H=1000, W=3)[0] <= rows_stored


@either_way
@pytest.mark.parametrize(
    "schedule",
    [
        BY_ROW + "Mono.store_root()\nMono.vectorize(x)",
        STRIPS + "Mono.store_root()\nOut.unroll(yi)",
        STRIPS + "Mono.store_at(Out, yo)\nOut.parallel(yo)",
        STRIPS + "Mono.hoist_storage_root()\nOut.parallel(yo)",
        "Mono.compute_at(Out, x)\nMono.store_root()\nMono.reorder(c, y)",
    ],
)
def test_a_window_of_a_reduction_gives_right_results(build, schedule):
    kernel = build(SMOOTH, schedule)
    for shape in [(3, 1, 2), (17, 9, 2)]:
        x = whole_numbers(shape)
        assert_same(kernel(x), smooth(x))


@either_way
@pytest.mark.parametrize(
    "indices", [("i - 2", "i + 1"), ("N - i", "N - i - 3"), ("2 * i", "2 * i + 4"), ("i // 3", "i"), ("i % 4", "5 - i")]
)
def test_a_window_along_a_split_loop_moves_at_any_pace(build, indices):
    source = f"""def pair(X: i32[N]) -> i32[N]:
        Wide = mirror(X)
        Box[p] = sum(Wide[p + r] for r in range(-1, 2))
        Out[i] = 5 * Box[{indices[0]}] - Box[{indices[1]}]
        return Out
    """
    schedule = "io, ii = Out.split(i, 4)\nBox.compute_at(Out, ii)\nBox.store_root()"
    x = whole_numbers(14)
    box = np.convolve(np.pad(x, 41, "reflect"), np.ones(3, np.int32), "valid")
    first, second = [box[40 + eval(index, {"i": np.arange(14), "N": 14})] for index in indices]
    assert_same(build(source, schedule)(x), 5 * first - second)


GROWING = """def growing(X: i32[N], M: size) -> i32[M]:
    Edge = repeat_edge(X)
    Span[p] = max(Edge[k] + k for k in range(p - 1, 3 * p))
    Out[m] = Span[3 * m] - Span[m]
    return Out
"""
NESTED_HOISTS = """
    mo, mi = Out.split(m, 3)
    Span.compute_at(Out, mi)
    Span.hoist_storage_root()
    Edge.compute_at(Span, p)
    Edge.hoist_storage(Out, mo)
"""


@either_way
def test_nested_hoists_hold_the_largest_region(build):
    x = whole_numbers(9)
    span = np.array([max(x[np.clip(k, 0, 8)] + k for k in range(p - 1, 3 * p)) for p in range(24)], np.int32)
    assert_same(build(GROWING, NESTED_HOISTS)(x, M=8), span[::3] - span[:8])


def test_a_hoisted_allocation_moves_out_and_is_sized_by_the_last_step():
    program = lowered(GROWING, NESTED_HOISTS)
    assert loops_around(program.run.body, "Span") == [()]
    assert loops_around(program.run.body, "Edge") == [("mo",)]
    assert 15 <= shape_of(program, "Span", N=9, M=8)[0] <= 22
    assert 43 <= shape_of(program, "Edge", N=9, M=8)[0] <= 64


def test_an_allocation_is_not_hoisted_out_of_a_parallel_loop():
    program = lowered(SMOOTH, STRIPS + "Mono.hoist_storage_root()\nOut.parallel(yo)")
    assert loops_around(program.run.body, "Mono") == [("yo",)]


DENSE = """def dense(X: f32[M, K], W: f32[N, K]) -> f32[M, N]:
    Out[m, n] = sum(X[m, k] * W[n, k] for k in range(K))
    return Out
"""
PACKED = """
    Packed = W.cache_read("global")
    panel, lane = Packed.split(i0, 8)
    Packed.layout(panel, i1, lane, pad=1)
    Packed.precompute()
    no, ni = Out.split(n, 8)
    Out.reorder(no, m, k, ni)
    Out.vectorize(ni)
"""


def test_a_precomputed_stage_leaves_the_call_and_has_its_layout():
    program = lowered(DENSE, PACKED, {"N": 13, "K": 5}, ["W"])
    assert [[extent.value for extent in tensor.shape] for tensor in program.prepared] == [[2, 5, 9]]
    assert not is_nothing(program.prepare.body)
    written = {w.buffer.name for s in statements(program.run.body) if isinstance(s, Store) for w in s.writes}
    assert "Packed" not in written
    once, each_call = nest(DENSE, PACKED, {"N": 13, "K": 5}, ["W"]).split("# At each call:")
    assert "W[" in once and "W[" not in each_call


@either_way
@pytest.mark.parametrize("sizes", [{}, {"N": 13, "K": 5}, {"M": 3, "N": 13, "K": 5}], ids=["none", "some", "all"])
def test_a_precomputed_stage_is_right_bound_or_not(build, sizes):
    kernel = build(DENSE, PACKED, sizes, ["W"])
    weights, others = [whole_numbers((13, 5), np.float32, seed=seed) for seed in (1, 2)]
    original = weights.copy()
    bound, bound_to_others = kernel.bind(W=weights), kernel.bind(W=others)
    weights += 1
    for rows in [3] if "M" in sizes else [3, 0, 7]:
        x = whole_numbers((rows, 5), np.float32)
        assert_same(bound(x), x @ original.T)
        assert_same(bound_to_others(x), x @ others.T)
        assert_same(kernel(x, weights), x @ weights.T)


@either_way
def test_a_precomputed_region_may_depend_on_the_sizes_of_a_call(build):
    source = """def add_pattern(X: i32[N], Pattern: i32[P]) -> i32[N]:
        Tiled[i] = 2 * Pattern[i % P]
        Out[i] = X[i] + Tiled[i]
        return Out
    """
    pattern = whole_numbers(3)
    kernel = build(source, "Tiled.precompute()", constant=["Pattern"]).bind(Pattern=pattern)
    for length in (2, 200, 0, 7):
        x = whole_numbers(length)
        assert_same(kernel(x), x + 2 * np.resize(pattern, length))
