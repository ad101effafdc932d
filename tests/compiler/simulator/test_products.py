"""The tensor cores' statements, in programs written by hand."""

from dataclasses import replace

import numpy as np
import pytest

from loopwright_compiler.ir.matrix import (
    INSTRUCTIONS,
    MMA,
    CommitProducts,
    FenceRegisters,
    FenceShared,
    LoadMatrices,
    Product,
    WaitForProducts,
)
from loopwright_compiler.ir.stmt import NOTHING, Barrier, Block, If, map_children
from loopwright_compiler.simulator import SimulationError
from tests.compiler.simulator.handmade import BS, DEPTH, LEFT, THREAD, TOTAL, Handmade, assign, at

WGMMA = INSTRUCTIONS["wgmma_m64n64k16"]


def changed(statement, kind, change):
    statement = map_children(statement, lambda child: changed(child, kind, change))
    return change(statement) if isinstance(statement, kind) else statement


def assert_multiplies(kernel, body=None):
    random = np.random.default_rng(0)
    a, b = random.integers(-4, 5, (kernel.rows, DEPTH)), random.integers(-4, 5, (DEPTH, kernel.columns))
    assert (kernel(a.astype(np.float16), b.astype(np.float16), body) == a @ b).all()


def assert_caught(kernel, kind, change, message):
    with pytest.raises(SimulationError, match=message):
        kernel.on_ones(changed(kernel.body, kind, change))


@pytest.mark.parametrize("transposed", [(False, True), (True, False)])
@pytest.mark.parametrize("left", ["ldmatrix", "stores"])
def test_a_warp_multiplies(left, transposed):
    assert_multiplies(Handmade(MMA, 0, transposed, left))


@pytest.mark.parametrize("transposed", [(False, True), (True, False)])
@pytest.mark.parametrize("swizzle", [0, 32, 64, 128])
def test_four_warps_multiply_from_every_layout(swizzle, transposed):
    assert_multiplies(Handmade(WGMMA, swizzle, transposed, "descriptor"))


@pytest.mark.parametrize("left", ["ldmatrix", "stores"])
def test_four_warps_multiply_from_registers(left):
    assert_multiplies(Handmade(WGMMA, 128, left=left))


@pytest.mark.parametrize("instruction", [MMA, WGMMA])
def test_a_product_runs_from_its_meaning_alone(instruction):
    kernel = Handmade(instruction)
    assert_multiplies(kernel, changed(kernel.body, Product, lambda product: replace(product, feeds=None)))


@pytest.mark.parametrize(("instruction", "left"), [(MMA, "ldmatrix"), (WGMMA, "descriptor")])
def test_missing_lines_spoil_only_their_own_totals(instruction, left):
    kernel = Handmade(instruction, left=left, filled=(11, 5, DEPTH))
    assert_multiplies(kernel)
    with pytest.raises(SimulationError, match=r"total\[0\] is read before it is written"):
        Handmade(instruction, left=left, filled=(None, None, DEPTH - 1)).on_ones()


def swapped(loads):
    return (loads[1], loads[0], *loads[2:])


@pytest.mark.parametrize("role", ["total", "left", "right"])
def test_a_wrong_slot_shows_though_all_values_are_equal(role):
    def swap(product):
        return replace(product, feeds=replace(product.feeds, **{role: swapped(getattr(product.feeds, role))}))

    assert_caught(Handmade(MMA, left="stores"), Product, swap, f"fed the wrong element of its {role} at")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda load: replace(load, targets=swapped(load.targets)), "wrong element"),
        (lambda load: replace(load, is_transposed=True), "wrong element"),
        (lambda load: replace(load, row=at(load.row.buffer, load.row.children[0] ^ 8)), "wrong element"),
        (lambda load: replace(load, row=at(load.row.buffer, load.row.children[0] ^ 4)), "not aligned to 16 bytes"),
        (lambda load: replace(load, row=at(LEFT, 0)), "not shared memory"),
        (lambda load: If(THREAD < 31, load), "only part of a team of 32 threads reaches ldmatrix"),
    ],
)
def test_a_wrong_ldmatrix(change, message):
    assert_caught(Handmade(MMA), LoadMatrices, change, message)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"start": at(BS, 8)}, "wrong element"),
        ({"start": at(BS, 4)}, "not aligned"),
        ({"start": at(BS, 16)}, "first row of its swizzle"),
        ({"start": at(BS, THREAD // 64 * 128)}, "different descriptors"),
        ({"leading_bytes": 256}, "wrong element"),
        ({"stride_bytes": 512}, "wrong element"),
        ({"stride_bytes": 1 << 16}, "out of bounds"),
        ({"stride_bytes": 264}, "no descriptor of BS can hold"),
        ({"swizzle_bytes": 0}, "wrong element"),
        ({"is_transposed": False}, "wrong element"),
    ],
)
def test_a_wrong_descriptor(fields, message):
    def alter(product):
        return replace(product, feeds=replace(product.feeds, right=replace(product.feeds.right, **fields)))

    assert_caught(Handmade(WGMMA, 32, (False, True), "descriptor"), Product, alter, message)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        (WaitForProducts, lambda _: NOTHING, r"total\[0\] is read before the wait for its product"),
        (WaitForProducts, lambda _: WaitForProducts(1), "before the wait for its product"),
        (CommitProducts, lambda _: NOTHING, "before the wait for its product"),
        (FenceRegisters, lambda _: NOTHING, r"total\[0\] is used by a product with no fence"),
        (FenceRegisters, lambda fence: Block((fence, assign(at(TOTAL, 3), at(TOTAL, 3)))), r"total\[3\] is used by"),
        (FenceShared, lambda _: NOTHING, "is read by a product with no fence since it was written"),
        (FenceShared, lambda fence: If(THREAD > 0, fence), r"AS\[0\] is read by a product with no fence"),
        (Barrier, lambda _: NOTHING, "a race between threads"),
        (FenceShared | Barrier, lambda s: FenceShared() if s == Barrier() else Barrier(), "no barrier since its fence"),
        (Product, lambda product: If(THREAD < 96, product), "only part of a team of 128 threads reaches wgmma"),
        (WaitForProducts, lambda wait: If(THREAD < 32, wait), "only part of a team of 128 threads reaches a wait"),
    ],
)
def test_a_missing_safeguard(kind, change, message):
    assert_caught(Handmade(WGMMA, 128, left="descriptor"), kind, change, message)


REWRITE = assign(at(BS, THREAD), at(BS, THREAD))


@pytest.mark.parametrize(
    ("instead", "message"),
    [
        ((Barrier(), REWRITE, WaitForProducts(0)), "is written before the wait for a product that reads it"),
        ((Barrier(), WaitForProducts(0), REWRITE), "is read by .* and written by .* no barrier in between"),
        ((WaitForProducts(1),), r"left\[0\] is written before the wait for its product"),
    ],
)
def test_an_operand_overwritten_too_soon(instead, message):
    assert_caught(Handmade(WGMMA, 128), WaitForProducts, lambda _: Block(instead), message)
