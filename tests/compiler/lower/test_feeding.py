"""How products are fed and waited for. The simulator holds each choice against what the product means."""

from dataclasses import replace

import pytest

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import ZERO, Buffer, Const, Load, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.matrix import (
    ROW,
    TERM,
    CommitProducts,
    Descriptor,
    FenceRegisters,
    FenceShared,
    LoadMatrices,
    Product,
    WaitForProducts,
)
from loopwright_compiler.ir.stmt import NOTHING, For, statements
from loopwright_compiler.lower.cores.matrix_layouts import SharedMatrix
from loopwright_compiler.simulator import SimulationError, lower_for_simulator
from loopwright_runtime.dtypes import F16
from loopwright_runtime.errors import ScheduleError
from tests.compiler.products import CASES, MMA, ORDERS, PIPELINED, RAGGED, Matmul
from tests.compiler.simulator.support import run_doctored
from tests.compiler.support import assert_same, problem_of, simulated

WHOLE = {"M": 256, "N": 256, "K": 1024}


def parts(matmul, kind, schedule=None):
    program = lower_for_simulator(problem_of(matmul.source, WHOLE), schedule or matmul.schedule)
    return [part for part in statements(program.run.body) if isinstance(part, kind)]


def assert_right(matmul, schedule=None):
    arguments, expected = matmul.case(**RAGGED)
    assert_same(simulated(matmul.source, schedule or matmul.schedule, RAGGED)(*arguments), expected)


@pytest.mark.parametrize("name", CASES)
def test_results(name):
    assert_right(CASES[name])


@pytest.mark.parametrize("order", ORDERS)
def test_each_fragment_is_loaded_once_and_four_matrices_at_a_time(order):
    loads = parts(Matmul(MMA, (64, 32, 32), order), LoadMatrices)
    assert {len(load.targets) for load in loads} == {8}
    kinds = sorted([(load.row.buffer.name, load.is_transposed) for load in loads])
    assert kinds == [("AS", order[0] == "ki")] * 4 + [("BS", order[1] == "kj")] * 4


def test_the_side_with_fewer_registers_is_the_one_that_waits():
    steps = parts(Matmul(MMA, (64, 64, 16)), LoadMatrices | Product)
    names = "".join([step.row.buffer.name[0] if isinstance(step, LoadMatrices) else "." for step in steps])
    assert names == "AB..A..B....B....B...."


@pytest.mark.parametrize(("padding", "count"), [(8, 4), (4, 0)])
def test_rows_that_are_not_aligned_are_read_by_each_thread(padding, count):
    matmul = Matmul(MMA, (32, 16, 32), storage=(f"layout({{axes}}, pad={padding})",))
    assert len(parts(matmul, LoadMatrices)) == count
    assert_right(matmul)


@pytest.mark.parametrize("row", [16, 32, 64])
def test_a_swizzle_is_the_one_that_the_hardware_has_for_rows_of_that_length(row):
    products = parts(Matmul(f"wgmma_m64n{row}k16", (128, row, row)), Product)
    for product in products:
        assert [(side.swizzle_bytes, side.stride_bytes) for side in (product.feeds.left, product.feeds.right)] == [
            (2 * row, 16 * row)
        ] * 2
    assert len(products) == row // 16


@pytest.mark.parametrize("way", ["padded", "global"])
def test_a_left_operand_that_no_descriptor_fits_goes_through_registers(way):
    matmul = Matmul("wgmma_m64n32k16", (64, 32, 32), teams=1, storage=PIPELINED)
    schedule = matmul.schedule.replace("AS.swizzle()", "AS.layout(i, k, pad=8)")
    if way == "global":
        schedule = "\n".join([line for line in schedule.splitlines() if "AS" not in line])
    assert not any(isinstance(product.feeds.left, Descriptor) for product in parts(matmul, Product, schedule))
    assert len(parts(matmul, LoadMatrices, schedule)) == (2 if way == "padded" else 0)
    assert_right(matmul, schedule)


def test_steps_of_terms_need_not_be_unrolled():
    matmul = Matmul("wgmma_m64n32k16", (64, 32, 64), teams=1)
    schedule = matmul.schedule.replace("C.unroll(km)\n", "")
    (inner,) = [loop for loop in parts(matmul, For, schedule) if loop.variable.label == "km"]
    assert not any(isinstance(part, WaitForProducts) for part in statements(inner))
    assert_right(matmul, schedule)


def test_a_tile_that_starts_at_a_bound_has_a_descriptor_if_the_bound_is_aligned():
    tile, step, facts = Var(1, "tile"), Var(2, "step"), Facts()
    for variable, stop in ((tile, 100), (step, 100), (ROW, 64), (TERM, 16)):
        facts = facts.inside(variable, ZERO, Const(stop))

    def descriptor(start):
        load = Load(Buffer(3, "AS", F16), (start + ROW, (TERM // 8 ^ (start + ROW) % 8) * 8 + TERM % 8))
        return SharedMatrix.of(load, (Const(8192), Const(64)), ROW, 64, facts).descriptor()

    assert descriptor(build.maximum(64 * tile, 32 * step)).swizzle_bytes == 128
    assert descriptor(build.maximum(64 * tile, 4 * step)) is None
    assert descriptor(Const(4)) is None


@pytest.mark.parametrize(
    ("storage", "change", "cause"),
    [
        ((), ("", ""), r"cannot read BS as it lies in shared memory; give it swizzle\(\)"),
        (("swizzle(2)",), ("", ""), "cannot read BS"),
        ((), ("BS.layout(panel, k, inner)", "BS.layout(panel, k, inner, pad=8)"), "cannot read BS"),
        (("swizzle()",), ("BS.layout(panel, k, inner)", ""), "Split a longer row by 64"),
    ],
)
def test_a_right_operand_must_fit_a_descriptor(storage, change, cause):
    matmul = Matmul("wgmma_m64n128k16", (128, 128, 32), storage=storage)
    with pytest.raises(ScheduleError, match=f"line [0-9]+.*{cause}"):
        parts(matmul, Product, matmul.schedule.replace(*change))


def test_a_right_operand_must_be_in_shared_memory():
    matmul = Matmul("wgmma_m64n8k16", (128, 8, 16))
    with pytest.raises(ScheduleError, match="that from B is not such a read; give it a copy with cache_operand"):
        parts(matmul, Product, matmul.loops)


@pytest.mark.parametrize("kind", [FenceRegisters, FenceShared, CommitProducts, WaitForProducts])
def test_no_fence_or_wait_is_spare(kind):
    matmul = Matmul("wgmma_m64n16k16", (64, 16, 16), teams=1, storage=("swizzle()", "pipeline(2)"))
    assert len(parts(matmul, kind)) == 1
    sizes = {"M": 64, "N": 16, "K": 64}
    run = run_doctored(matmul.source, matmul.schedule, sizes, lambda part: NOTHING if isinstance(part, kind) else part)
    with pytest.raises(SimulationError):
        run()


def test_a_fragment_in_another_order_is_caught():
    def change(part):
        return replace(part, targets=part.targets[2:] + part.targets[:2]) if isinstance(part, LoadMatrices) else part

    matmul = Matmul(MMA, (32, 16, 16))
    with pytest.raises(SimulationError):
        run_doctored(matmul.source, matmul.schedule, {"M": 32, "N": 16, "K": 32}, change)()
