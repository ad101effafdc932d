"""What makes a launch fast: few barriers, no guards inside, shared work among virtual threads, and swizzles."""

import numpy as np
import pytest

from loopwright_compiler.ir.expr import Const
from loopwright_compiler.ir.numeric import evaluate_index
from loopwright_compiler.ir.stmt import Allocate, Barrier, Copy, For, If, Lanes, Produce, Store, buffers_written
from loopwright_runtime.errors import ScheduleError
from tests.compiler.lower.tiles import PRODUCT, SM_75, SM_90, STAGED, TILES, Lowered, found, staging
from tests.compiler.support import assert_same, example, whole_numbers


def test_partial_tiles_accumulate_with_no_guard_and_interior_blocks_load_whole_vectors():
    product = Lowered(PRODUCT, STAGED)
    for sizes in ((11, 9, 10), (1, 4, 1), (16, 8, 16)):
        product.assert_multiplies(*sizes)
    choice = product.loop("ko").body.body.body.statements[-1]
    assert {variable.label for variable in choice.condition.variables} == {"ko", "K"}
    assert not found(choice.then, If) and not found(choice.otherwise, If)
    assert choice.then.stop is Const(4)
    for stage in ("AS", "BS"):
        choice = product.production(stage).body
        assert {variable.label for variable in choice.condition.variables} <= {"io", "jo", "ko", "M", "N", "K"}
        assert not found(choice.then, If | For)
        assert [lanes.count for lanes in found(choice.then, Lanes)] == [Const(4)]


@pytest.mark.parametrize(("schedule", "rows"), [(TILES + staging("A"), 11), (STAGED, 7)], ids=["global", "too small"])
def test_a_tile_keeps_its_guards_unless_all_that_it_would_read_is_in_shared_memory(schedule, rows):
    product = Lowered(PRODUCT, schedule, {"M": rows, "N": 8, "K": 8})
    product.assert_multiplies(rows, 8, 8)
    assert not any(store.is_speculative for store in found(product.body, Store))


def test_a_tile_keeps_the_guards_that_choose_terms():
    source = PRODUCT.replace("in range(K))", "in range(K) if k <= i)")
    a, b = whole_numbers((11, 9)), whole_numbers((9, 10))
    assert_same(Lowered(source, STAGED)(a, b), np.tril(a) @ b)


def test_the_example_has_two_barriers_a_step_and_vectors_that_follow_each_other():
    product = Lowered(example("matmul.op"), example("matmul.cuda.schedule"), dict.fromkeys("MNK", 1024))
    assert len(found(product.body, Barrier)) == 2
    assert not found(product.body, If)
    (store,) = found(product.production("BS"), Store)
    assert str(store.writes[0].value.children[-1]) == "128 * jo + 4 * (bf.thread % 32) + bf.lane"


def test_a_barrier_for_what_comes_before_a_loop_stays_outside_it():
    schedule = (
        TILES + staging("A", "jo") + 'Again = AS.cache_read("shared")\nAgain.compute_at(C, ko)\nAgain.cooperate(i0)'
    )
    product = Lowered(PRODUCT, schedule + "\nAgain.pipeline(2)", {"M": 8, "N": 8, "K": 16})
    product.assert_multiplies(8, 16, 8)
    assert len(found(product.body, Barrier)) == 2
    assert len(found(product.loop("ko"), Barrier)) == 1


VIRTUAL = (
    TILES.replace("io, i1 = C.split(i, 8)", "io, i2 = C.split(i, 24)\niv, i1 = C.split(i2, 8)").replace(
        "io, jo, it", "io, jo, iv, it"
    )
    + 'C.bind(iv, "vthread")'
    + staging("A")
    + staging("B")
)


@pytest.mark.parametrize("steps", ["", "AS.pipeline(3)\nBS.pipeline(2)"])
def test_virtual_threads_share_loops_fills_and_barriers(steps):
    product = Lowered(PRODUCT, VIRTUAL + steps, {"M": 24, "N": 8, "K": 16})
    product.assert_multiplies(24, 16, 8)
    step = product.loop("ko")
    assert len(found(product.body, Barrier)) == (1 if steps else 2)
    assert sorted(part.stage for part in found(step, Produce)) == ["AS", "BS"]
    assert [len(found(loop, Store)) for loop in found(step, For)[1:]] == [3 * 2]
    for rows in (1, 13, 31):
        Lowered(PRODUCT, VIRTUAL + steps).assert_multiplies(rows, 9, 5)


def test_each_virtual_thread_has_its_own_local_stages_and_reductions_across_threads():
    source = """def centre(X: i32[M, N]) -> i32[M, N]:
        Low[i] = min(X[i, k] for k in range(N))
        Y[i, j] = X[i, j] - Low[i]
        return Y
    """
    schedule = """
        block, row = Y.split(i, 3)
        turn, lane = Y.split(j, 4)
        Y.reorder(block, row, lane, turn)
        Y.bind(block, "blockIdx.x")
        Y.bind(row, "vthread")
        Y.bind(lane, "threadIdx.x")
        Low.compute_at(Y, row)
        Low.store_in("local")
        ko, ki = Low.split(k, 4)
        Low.bind(ki, "threadIdx.x")
    """
    x = whole_numbers((7, 10))
    assert_same(Lowered(source, schedule)(x), x - x.min(1, keepdims=True))


TRANSPOSE = "def f(X: {0}[M, N]) -> {0}[N, M]:\n    Y[j, i] = X[i, j]\n    return Y"


def swizzled(columns, step):
    return f"""
        io, ii = Y.split(i, 32)
        jo, ji = Y.split(j, {columns})
        Y.reorder(io, jo, ii, ji)
        Y.bind(io, "blockIdx.x")
        Y.bind(jo, "blockIdx.y")
        Y.bind(ii, "threadIdx.x")
        Tile = X.cache_read("shared")
        Tile.compute_at(Y, jo)
        Tile.cooperate(i1)
        Tile.{step}
    """


@pytest.mark.parametrize(
    ("dtype", "columns", "rows"),
    [("f32", 32, 1), ("f32", 16, 1), ("f32", 8, 1), ("f32", 48, 1), ("f32", 30, 1), ("f32", 32, 4), ("i16", 64, 1)],
)
def test_a_swizzle_puts_eight_rows_of_a_column_in_different_banks_and_keeps_chunks_whole(dtype, columns, rows):
    transpose = Lowered(TRANSPOSE.format(dtype), swizzled(columns, f"swizzle(rows={rows})"), {"M": 32, "N": columns})
    x = whole_numbers((32, columns), {"f32": np.float32, "i16": np.int16}[dtype], -999, 999)
    assert_same(transpose(x), x.T)
    (tile,), load = found(transpose.body, Allocate), found(transpose.body, Store)[-1].writes[0].value
    grid = dict(zip(("ii", "ji"), np.indices((32, columns)), strict=True))
    row, column = [evaluate_index(index, {v: grid[v.label] for v in index.variables}) for index in load.children]
    address = (row * tile.shape[1].value + column) * x.itemsize
    assert (address % 16 == grid["ji"] * x.itemsize % 16).all()
    assert (address // 16 == address[:, grid["ji"][0] - grid["ji"][0] % (16 // x.itemsize)] // 16).all()
    assert all(len(set(banks)) == 8 for banks in (address[: 8 * rows : rows] % 128 // 16).T)


def test_a_swizzled_stage_is_still_copied_sixteen_bytes_at_a_time():
    schedule = STAGED.replace("C.split(k, 4)", "C.split(k, 8)") + "BS.swizzle()\nBS.pipeline(2)"
    product = Lowered(PRODUCT, schedule, {"M": 8, "N": 8, "K": 24})
    product.assert_multiplies(8, 24, 8)
    assert {copy.target.length for copy in found(product.body, Copy)} == {4}
    assert not any(buffers_written(store)[0].name == "BS" for store in found(product.body, Store))


def test_shared_memory_is_held_to_the_architecture():
    schedule = STAGED.replace("C.split(k, 4)", "C.split(k, 512)") + "AS.pipeline(4)"
    Lowered(PRODUCT, schedule, machine=SM_90)
    with pytest.raises(ScheduleError) as refusal:
        Lowered(PRODUCT, schedule, machine=SM_75)
    assert refusal.value.line == len(schedule.splitlines())
    assert refusal.value.cause == (
        "a block would need 81,920 bytes of shared memory (65,536 for AS, 16,384 for BS), and the limit on cuda:sm_75"
        " is 65,536; use smaller tiles, or a pipeline of fewer stages"
    )


def test_a_local_stage_is_held_to_what_a_thread_may_have():
    schedule = 'C.bind(i, "blockIdx.x")\nAll = B.cache_read("local")\nAll.compute_at(C, i)'
    with pytest.raises(ScheduleError, match=r"^line 3.* 640,000 bytes of a thread's local memory.*further in"):
        Lowered(PRODUCT, schedule, dict.fromkeys("MNK", 400))
