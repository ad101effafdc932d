"""Pipelined shared stages, in the simulator, where a copy lands only at its wait."""

import numpy as np
import pytest

from loopwright_compiler.ir.expr import TRUE
from loopwright_compiler.ir.stmt import Allocate, Barrier, Commit, Copy, Store, Wait, buffers_read, buffers_written
from tests.compiler.lower.tiles import PRODUCT, SM_75, SM_90, STAGED, TILES, Lowered, found, staging
from tests.compiler.support import assert_same, whole_numbers

WHOLE = {"M": 8, "N": 8, "K": 24}
either_machine = pytest.mark.parametrize("machine", [SM_75, SM_90], ids=["sm_75", "sm_90"])


@either_machine
@pytest.mark.parametrize("depths", [(2, 2), (4, 4), (2, 4), (3, 1)])
def test_any_number_of_steps_with_any_depths(depths, machine):
    product = Lowered(PRODUCT, STAGED + "AS.pipeline({})\nBS.pipeline({})".format(*depths), machine=machine)
    for terms in (0, 1, 4, 7, 12, 16, 23):
        product.assert_multiplies(11, terms, 10)


@pytest.mark.parametrize("terms", [0, 3, 8, 13])
def test_a_fixed_loop_may_be_shorter_than_the_pipeline_and_unrolled(terms):
    schedule = STAGED + "AS.pipeline(4)\nBS.pipeline(3)\nC.unroll(ko)"
    Lowered(PRODUCT, schedule, {"M": 9, "N": 8, "K": terms}).assert_multiplies(9, terms, 8)


def test_a_step_has_one_barrier_and_copies_sixteen_bytes_at_a_time():
    product = Lowered(PRODUCT, STAGED + "AS.pipeline(3)\nBS.pipeline(3)", WHOLE)
    step = product.loop("ko")
    assert found(product.body, Barrier | Commit | Wait) == [Commit(), Wait(1), Barrier(), Commit()]
    assert [copy.target.length for copy in found(step, Copy)] == [4, 4]
    shapes = {a.buffer.name: [n.value for n in a.shape] for a in found(product.body, Allocate) if a.scope == "shared"}
    assert shapes == {"AS": [3, 8, 4], "BS": [3, 4, 8]}


def test_the_wait_for_a_shallow_stage_leaves_a_deeper_one_in_flight():
    step = Lowered(PRODUCT, STAGED + "AS.pipeline(4)\nBS.pipeline(2)", WHOLE).loop("ko")
    order = [s.target.buffer.name if isinstance(s, Copy) else s for s in found(step, Copy | Commit | Wait)]
    assert order == [Wait(1), "BS", Commit(), "AS", Commit()]


def test_without_asynchronous_copies_loads_come_before_the_work_and_stores_after_it():
    product = Lowered(PRODUCT, STAGED + "AS.pipeline(2)\nBS.pipeline(2)", WHOLE, SM_75)
    assert not found(product.body, Copy | Commit | Wait)
    assert len(found(product.body, Barrier)) == 1
    written = [buffers_written(store)[0].name for store in found(product.loop("ko"), Store)]
    assert list(dict.fromkeys(written)) == ["AS.next", "BS.next", "C.acc", "AS", "BS"]


@either_machine
@pytest.mark.parametrize("outer", ["", "AS.pipeline(2)"])
def test_a_pipeline_may_start_again_inside_another_loop_or_pipeline(outer, machine):
    schedule = TILES + "far, near = C.split(ko, 3)" + staging("A", "far") + staging("B", "near")
    product = Lowered(PRODUCT, f"{schedule}BS.pipeline(3)\n{outer}", machine=machine)
    for terms in (5, 29):
        product.assert_multiplies(9, terms, 9)


@either_machine
@pytest.mark.parametrize("filler", [0, 7])
def test_padding_with_zeros_is_part_of_the_copy(filler, machine):
    source = f"""def smooth(X: i32[R, N]) -> i32[N]:
        E = pad(X, {filler})
        Y[x] = sum(E[r, x + d - 2] for r in range(R) for d in range(5))
        return Y
    """
    schedule = """
        block, thread = Y.split(x, 6)
        Y.bind(block, "blockIdx.x")
        Y.bind(thread, "threadIdx.x")
        E.compute_at(Y, r)
        E.store_in("shared")
        E.cooperate(i1)
        E.pipeline(3)
    """
    smooth, x = Lowered(source, schedule, machine=machine), whole_numbers((5, 20))
    expected = np.convolve(np.pad(x, [(0, 0), (2, 2)], constant_values=filler).sum(0), np.ones(5), "valid")
    assert_same(smooth(x), expected.astype(np.int32))
    fills_zeros = any(copy.condition is not TRUE for copy in found(smooth.body, Copy))
    assert fills_zeros == (machine is SM_90 and filler == 0)


@pytest.mark.parametrize(("vector", "lengths"), [(1, set()), (2, set()), (4, {4}), (8, {8})])
def test_bytes_are_copied_only_in_vectors(vector, lengths):
    source = PRODUCT.replace("B: i32", "B: i8")
    schedule = TILES + staging("B", vector=vector) + "BS.pipeline(2)"
    product = Lowered(source, schedule, {"M": 8, "N": 13, "K": 10})
    a, b = whole_numbers((8, 10)), whole_numbers((10, 13), np.int8)
    assert_same(product(a, b), a @ b)
    assert {copy.source.length for copy in found(product.body, Copy)} == lengths


def test_a_transposing_copy_moves_single_elements():
    product = Lowered(PRODUCT, STAGED + "AS.layout(column, row, pad=4)\nAS.pipeline(2)", WHOLE)
    product.assert_multiplies(8, 24, 8)
    assert [copy.target.length for copy in found(product.loop("ko"), Copy)] == [1] * 4


@pytest.mark.parametrize(
    ("definition", "steps"),
    [
        ("i32(X[i, k]) * 3 + X[i, K - 1 - k]", ""),
        ("sum(i32(X[i, t]) for t in range(k + 1))", ""),
        (
            "i32(X[i, k]) * 3 + X[i, K - 1 - k]",
            'Raw = X.cache_read("shared")\nRaw.compute_at(C, jo)\nRaw.cooperate(i1)',
        ),
        ("i32(X[i, k]) * 3", 'Raw = X.cache_read("local")\nRaw.compute_at(A, both)'),
    ],
)
def test_a_stage_that_computes_is_pipelined_beside_a_copy(definition, steps):
    source = PRODUCT.replace("A: i32", "X: i16").replace("    C[i", f"    A[i, k] = {definition}\n    C[i")
    placing = 'A.compute_at(C, ko)\nA.store_in("shared")\nboth = A.fuse(i, k)\nA.cooperate(both)\nA.pipeline(3)\n'
    product = Lowered(source, TILES + staging("B") + "BS.pipeline(2)\n" + placing + steps)
    x, b = whole_numbers((9, 18), np.int16), whole_numbers((18, 9))
    assert_same(product(x, b), Lowered(source, "")(x, b))
    assert {copy.target.buffer.name for copy in found(product.body, Copy)} == {"BS"}


def test_a_conversion_waits_until_after_the_work():
    source = PRODUCT.replace("A: i32", "X: i16").replace("    C[i", "    A[i, k] = i32(X[i, k])\n    C[i")
    placing = 'A.compute_at(C, ko)\nA.store_in("shared")\nboth = A.fuse(i, k)\nA.cooperate(both)\nA.pipeline(2)\n'
    stores = found(Lowered(source, TILES + placing, WHOLE).loop("ko"), Store)
    assert [{b.name for b in buffers_read(store)} for store in (stores[0], stores[-1])] == [{"X"}, {"A.next"}]
    assert stores[0].writes[0].buffer.dtype.name == "i16"
