"""Pipelines that bulk copies fill, with and without a producer, in the simulator."""

import numpy as np
import pytest

from loopwright_compiler.ir.bulk import AwaitPhase, BulkLoad, Release, box_copies
from loopwright_compiler.ir.matrix import WaitForProducts
from loopwright_compiler.ir.stmt import Barrier
from loopwright_runtime.errors import ScheduleError
from tests.compiler.lower.bulk_schedules import (
    FILLS,
    HALVES,
    WARP_TILES,
    attention,
    both_filled,
    filled,
    flash,
    on_tensor_cores,
)
from tests.compiler.lower.tiles import PRODUCT, SM_75, TILES, Lowered, found, staging
from tests.compiler.simulator.support import assert_right
from tests.compiler.support import assert_same, native, simulated, whole_numbers

either_fill = pytest.mark.parametrize("fill", FILLS)


@either_fill
def test_any_number_of_steps_with_any_depths(fill):
    product = Lowered(PRODUCT, both_filled(fill, (4, 2)))
    for terms in (0, 1, 8, 20, 75):
        product.assert_multiplies(19, terms, 18)


@pytest.mark.parametrize(("fill", "terms"), [("bulk", 4), ("producer", 4), ("bulk", 20), ("producer", 44)])
def test_a_fixed_loop_may_be_shorter_than_the_pipeline_and_unrolled(fill, terms):
    schedule = both_filled(fill) + "C.unroll(ko)"
    Lowered(PRODUCT, schedule, {"M": 17, "N": 20, "K": terms}).assert_multiplies(17, terms, 20)


@pytest.mark.parametrize(
    ("outer", "inner"), [("bulk", "bulk"), ("producer", "producer"), ("producer", "bulk"), ("threads", "producer")]
)
def test_a_pipeline_may_start_again_after_any_number_of_steps(outer, inner):
    far = staging("A", "far") + "AS.pipeline(2)" if outer == "threads" else filled("A", outer, 2, "far")
    product = Lowered(PRODUCT, f"{WARP_TILES}far, near = C.split(ko, 4){far}{filled('B', inner, 3, 'near')}")
    for terms in (5, 75):
        product.assert_multiplies(17, terms, 9)


@either_fill
def test_blocks_may_take_different_numbers_of_steps(fill):
    source = PRODUCT.replace("range(K)", "range(min(K, i + 1))")
    a, b = whole_numbers((50, 44)), whole_numbers((44, 12), seed=1)
    assert_same(simulated(source, both_filled(fill))(a, b), np.tril(a) @ b)


def test_only_a_producer_frees_the_loop_of_barriers():
    steps = {fill: Lowered(PRODUCT, both_filled(fill)).loop("ko") for fill in FILLS}
    kinds = {fill: [type(s) for s in found(steps[fill], Barrier | BulkLoad | AwaitPhase | Release)] for fill in FILLS}
    assert kinds["bulk"] == [Barrier, BulkLoad, BulkLoad, AwaitPhase, AwaitPhase]
    assert kinds["producer"] == [AwaitPhase, AwaitPhase, Release, Release]


SMOOTH = """def smooth(X: DTYPE[B, R, N]) -> i32[B, R, N]:
    E = pad(X, 0)
    Y[b, r, x] = sum(i32(E[b, r + d - 2, x - 16]) for d in range(5))
    return Y
"""
STRIPS = """
xo, xi = Y.split(x, 128)
Y.reorder(b, r, xo, xi, d)
strip = Y.fuse(b, r, xo)
Y.bind(strip, "blockIdx.x")
Y.bind(xi, "threadIdx.x")
E.compute_at(Y, d)
E.store_in("shared")
E.pipeline(2, fill="{}")
"""


@pytest.mark.parametrize(("fill", "dtype"), [("bulk", "i8"), ("producer", "i64")])
def test_padding_with_zeros_on_every_side(fill, dtype):
    assert_right(SMOOTH.replace("DTYPE", dtype), STRIPS.format(fill), {"B": 2, "R": 4, "N": 150})


@pytest.mark.parametrize(
    ("layout", "boxes"),
    [
        ("", [(64, 16)] * 5),
        ("AS.layout(i0, i1, pad=4)", [(64, 20)] * 5),
        ("panel, column = AS.split(i1, 8)\nAS.layout(panel, i0, column)\nAS.swizzle()", [(64, 8)] * 10),
    ],
    ids=["tall", "padded", "panels"],
)
def test_a_tile_that_is_no_single_box_takes_several_copies(layout, boxes):
    tiles = TILES.replace("(i, 8)", "(i, 320)").replace("(i1, 2)", "(i1, 10)").replace("(k, 4)", "(k, 16)")
    product = Lowered(PRODUCT, tiles + filled("A", "producer", more=layout))
    assert [copy.map.sides for copy in box_copies(product.body)] == boxes
    product.assert_multiplies(330, 20, 5)


@pytest.mark.parametrize("constant", [(), ("B",)], ids=["a stage", "a prepared constant"])
def test_the_source_may_be_a_stage_with_a_layout_of_its_own(constant):
    packing = f"""
Packed = B.cache_read("global")
panel, column = Packed.split(i1, 16)
Packed.layout(panel, i0, column)
{"Packed.precompute()" * len(constant)}
"""
    schedule = WARP_TILES + packing + filled("Packed", "producer")
    assert_right(PRODUCT, schedule, {"M": 5, "N": 21, "K": 13}, constant=constant)


@pytest.mark.parametrize(
    ("fill", "depth", "instruction", "waits"),
    [
        ("producer", 2, "wgmma", [1]),
        ("bulk", 3, "wgmma", [1]),
        ("bulk", 2, "wgmma", [0]),
        ("threads", 3, "wgmma", [1]),
        ("producer", 3, "mma", []),
    ],
)
def test_products_run_on_into_the_next_step_if_there_is_a_slot_to_spare(fill, depth, instruction, waits):
    product = Lowered(HALVES, on_tensor_cores(fill, depth, 64, instruction))
    assert [wait.pending for wait in found(product.loop("ko"), WaitForProducts)] == waits
    for terms in (0, 9, 270):
        a, b = whole_numbers((35, terms), np.float16, -3, 3), whole_numbers((terms, 70), np.float16, -3, 3, seed=1)
        assert_same(product(a, b), a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize(
    ("fill", "near"), [("producer", ""), ("bulk", "C.unroll(near)"), ("threads", "C.unroll(near)")]
)
def test_overlapping_products_end_before_their_pipeline_starts_again(fill, near):
    schedule = on_tensor_cores(fill, 3, 64).replace("(C, ko)", "(C, near)")
    schedule = schedule.replace("AS.compute_at", f"far, near = C.split(ko, 2)\n{near}\nAS.compute_at")
    assert_right(HALVES, schedule, {"M": 9, "N": 8, "K": 384}, fixed=True)


def test_a_producer_is_told_when_attention_must_take_its_keys_again():
    source, sizes = attention(is_causal=False), {"B": 1, "L": 70, "D": 32}
    kernel, (q, k, v) = simulated(source, flash("producer"), sizes), np.random.default_rng(0).random((3, 1, 70, 32))
    v[0, 3, 5] = np.inf
    arguments = [array.astype(np.float16) for array in (q, k, v)]
    np.testing.assert_allclose(kernel(*arguments), native(source, "", sizes)(*arguments), rtol=0.01)


SIXTH = """def sixth(A: i32[M, K], B: i32[2, 2, 2, 2, K, N]) -> i32[M, N]:
    C[i, j] = sum(A[i, k] * B[0, 1, 0, 1, k, j] for k in range(K))
    return C
"""


def through(stage, definitions):
    return PRODUCT.replace("    C[i", f"    {definitions}\n    C[i").replace("B[k, j] for", f"{stage}[k, j] for")


def in_shared(fill="bulk"):
    return f'{WARP_TILES}T.compute_at(C, ko)\nT.store_in("shared")\nT.pipeline(2, fill="{fill}")'


@pytest.mark.parametrize(
    ("source", "schedule", "options", "words"),
    [
        (PRODUCT, WARP_TILES + filled("A", "dma"), {}, "there is no fill 'dma'"),
        (PRODUCT, WARP_TILES + filled("A", "bulk", 1), {}, "2 to 16 stages"),
        (PRODUCT, both_filled("bulk"), {"machine": SM_75}, "sm_75 has none; build for sm_90"),
        (PRODUCT, WARP_TILES + filled("A", "bulk", more="AS.cooperate(i1)"), {}, "remove the cooperate of line"),
        (PRODUCT, WARP_TILES + filled("A", "bulk", more="AS.layout(i1, i0)"), {}, "along i0, are no runs"),
        (PRODUCT, WARP_TILES + filled("A", "bulk", more="AS.layout(i0, i1, pad=1)"), {}, "its rows have 36 bytes"),
        (PRODUCT, WARP_TILES + filled("B", "bulk", more="BS.swizzle(rows=4)"), {}, "does not wait for 4 rows"),
        (PRODUCT, WARP_TILES.replace("(j, 16)", "(j, 64)") + filled("B", "bulk", more="BS.swizzle()"), {}, "have 256"),
        (PRODUCT, TILES.replace("(i, 8)", "(i, 6)") + filled("A", "bulk"), {}, "96 bytes, no multiple of 128"),
        (PRODUCT, both_filled("bulk"), {"sizes": {"M": 16, "N": 16, "K": 9}}, "the rows of A have 36 bytes"),
        (PRODUCT, WARP_TILES + "C.reorder(ki, ko)\nC.reorder(ki, ko)" + filled("A", "bulk", 2, "ki"), {}, "constant"),
        (PRODUCT, TILES + filled("A", "producer"), {}, "the block has 8 threads; give it a constant multiple of 32"),
        (PRODUCT, TILES.replace("(j, 8)", "(j, 1024)") + filled("A", "producer"), {}, "would have 1280 threads"),
        (SIXTH, WARP_TILES + filled("B", "bulk"), {}, "B has 6 dimensions"),
        (through("T", "T[k, j] = B[k, j] + 1"), in_shared(), {}, "more than a copy"),
        (through("T", "P = pad(B, 7)\n    T[k, j] = P[k - 1, j]"), "P.inline()" + in_shared(), {}, "more than a copy"),
        (through("T", "T[k, j] = B[k, j] if k > 2 else 0"), in_shared(), {}, "zeros elsewhere"),
        (through("T", "T[k, j] = B[k, j] if j < k else 0"), in_shared(), {}, "zeros elsewhere"),
        (through("T", "P = pad(B, 0)\n    T[k, j] = P[k, j - 1]"), "P.inline()" + in_shared(), {}, "every 16 bytes"),
        (through("T", "T[k, j] = B[k, j // 2]"), in_shared(), {}, "no runs"),
    ],
)
def test_refusals(source, schedule, options, words):
    with pytest.raises(ScheduleError, match=words) as caught:
        Lowered(source, schedule, **options)
    assert ".pipeline(" in schedule.splitlines()[caught.value.line - 1]


def test_rows_that_are_not_neighbours_in_the_source_are_a_copy_each():
    source = through("T", "T[k, j] = B[k // 2, j]")
    schedule = in_shared().replace("(j, 16)", "(j, 32)")
    assert len(box_copies(Lowered(source, schedule).loop("ko"))) == 8
    assert_right(source, schedule, {"M": 3, "N": 40, "K": 16}, fixed=True)


LENGTHS = """def product(A: i32[M, K], B: i32[K, N], Used: i32[1]) -> i32[M, N]:
    Length[n] = min(2 * Used[n], K)
    C[i, j] = sum(A[i, k] * B[k, j] for k in range(Length[0]))
    return C
"""


def test_a_producer_can_read_the_length_of_its_loop_only_from_global_memory():
    a, b = whole_numbers((5, 40)), whole_numbers((40, 8), seed=1)
    kernel = simulated(LENGTHS, both_filled("producer"))
    assert_same(kernel(a, b, np.array([15], np.int32)), a[:, :30] @ b[:30])
    with pytest.raises(ScheduleError, match="depend on what the block's threads compute"):
        simulated(LENGTHS, both_filled("producer") + "Length.compute_at(C, jo)")


def test_a_producer_may_serve_a_stage_that_is_itself_filled_ahead():
    source = through("T", "T[k, j] = sum(B[r, j] * (k + r) for r in range(K))")
    inner = "ro, ri = T.split(r, 2)\nT.reorder(ro, k, j, ri)\n" + filled("B", "producer", 2, "ro", "T")
    assert_right(source, f"{in_shared('threads')}\n{inner}", {"M": 3, "N": 20, "K": 19})
