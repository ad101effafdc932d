"""One team's matrix product, written by hand from NVIDIA's description of the instructions and not by lowering."""

from dataclasses import replace
from itertools import product

import numpy as np

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import ONE, ZERO, Buffer, Const, Load, Var
from loopwright_compiler.ir.matrix import (
    COLUMN,
    ROW,
    TERM,
    CommitProducts,
    Descriptor,
    Feeds,
    FenceRegisters,
    FenceShared,
    LoadMatrices,
    Product,
    WaitForProducts,
)
from loopwright_compiler.ir.stmt import THREAD_INDICES, Allocate, Barrier, For, Launch, Store, Write, block, when
from loopwright_compiler.simulator import lower_for_simulator, simulate_program
from loopwright_runtime.dtypes import F16, F32
from tests.compiler.support import problem_of

SOURCE = """def product(A: f16[M, K], B: f16[K, N]) -> f32[M, N]:
    C[i, j] = sum(f32(A[i, k]) * f32(B[k, j]) for k in range(K))
    return C
"""
DEPTH = 64
THREAD, STEP, FILL = THREAD_INDICES[0], Var(900, "step"), Var(901, "fill")
LANE = THREAD % 32
AS, BS, LEFT, RIGHT = [Buffer(900 + n, name, F16) for n, name in enumerate(["AS", "BS", "left", "right"])]
TOTAL = Buffer(904, "total", F32)


def at(buffer, *indices):
    return Load(buffer, tuple(ZERO + index for index in indices))


def assign(target, value):
    return Store((Write(target.buffer, target.children, value),))


def slots(buffer, count):
    return tuple(at(buffer, slot) for slot in range(count))


class Tile:
    """An operand in panels of `swizzle` bytes, or of 16. A line is a row of the left or a column of the right."""

    def __init__(self, buffer, lines, swizzle, is_transposed):
        self.buffer, self.lines, self.swizzle, self.is_transposed = buffer, lines, swizzle, is_transposed
        self.width, self.height = (swizzle or 16) // 2, DEPTH if is_transposed else lines

    def element(self, line, term, is_swizzled=True):
        down, across = (ZERO + term, ZERO + line) if self.is_transposed else (ZERO + line, ZERO + term)
        place = (across // self.width * self.height + down) * self.width + across % self.width
        return at(self.buffer, place ^ (place // 64 % (self.width // 8) * 8) if is_swizzled else place)

    def descriptor(self, term):
        eight_rows, panel = 16 * self.width, 2 * self.width * self.height
        steps = (eight_rows, panel) if self.is_transposed and not self.swizzle else (panel, eight_rows)
        return Descriptor(self.element(0, term, is_swizzled=False), *steps, self.swizzle, self.is_transposed)

    def load(self, target, line, term, count):
        """`line` and `term` are those of the first element of the lane's matrix."""
        row = self.element(line, term + LANE % 8) if self.is_transposed else self.element(line + LANE % 8, term)
        return LoadMatrices(slots(target, count), row, self.is_transposed)

    def fill(self, threads, read, lines=None, terms=DEPTH):
        line, term = (FILL * threads + THREAD) // DEPTH, (FILL * threads + THREAD) % DEPTH
        store = when(
            (line < (lines or self.lines)) & (term < terms), assign(self.element(line, term), read(line, term))
        )
        return For(FILL, ZERO, Const(self.lines * DEPTH // threads), store)


class Handmade:
    """With `left="stores"` or `"ldmatrix"` the left operand goes through registers. `filled` cuts the tiles short."""

    def __init__(self, instruction, swizzle=0, transposed=(False, False), left="ldmatrix", filled=(None, None, DEPTH)):
        self.instruction, threads = instruction, instruction.threads
        self.rows, self.columns = filled[0] or instruction.rows, filled[1] or instruction.columns
        self.problem = problem_of(SOURCE, {"M": self.rows, "N": self.columns, "K": DEPTH})
        self.program = lower_for_simulator(self.problem, "")
        a, b, c = [tensor.buffer for tensor in (*self.program.pipeline.inputs, *self.program.pipeline.results)]
        tiles = (
            Tile(AS, instruction.rows, swizzle, transposed[0]),
            Tile(BS, instruction.columns, swizzle, transposed[1]),
        )
        totals = slots(TOTAL, instruction.columns // 2)
        work = [For(STEP, ZERO, Const(DEPTH // 16), self._step(*tiles, totals, left)), *self._results(c)]
        fills = [
            tiles[0].fill(threads, lambda line, term: at(a, line, term), filled[0], filled[2]),
            tiles[1].fill(threads, lambda line, term: at(b, term, line), filled[1]),
        ]
        zeros = [assign(total, build.constant(0, F32)) for total in totals]
        body = block([*zeros, *fills, *[FenceShared()] * instruction.is_asynchronous, Barrier(), *work])
        for buffer, size in ((LEFT, 8), (RIGHT, 4), (TOTAL, len(totals))):
            body = Allocate(buffer, (Const(size),), "local", body)
        for tile in tiles:
            body = Allocate(tile.buffer, (Const(tile.lines * DEPTH),), "shared", body)
        self.body = Launch((ONE,) * 3, (Const(threads), ONE, ONE), body)

    def _step(self, left, right, totals, way):
        term, first_row = 16 * STEP, THREAD // 32 * 16
        loads, feeds = [], Feeds(totals, slots(LEFT, 8), slots(RIGHT, 4))
        if way == "ldmatrix":
            loads.append(left.load(LEFT, first_row + LANE // 8 % 2 * 8, term + LANE // 16 * 8, 8))
        elif way == "stores":
            for target, (far, low, near) in zip(feeds.left, product((0, 8), (0, 8), (0, 1)), strict=True):
                loads.append(
                    assign(target, left.element(first_row + LANE // 4 + low, term + LANE % 4 * 2 + far + near))
                )
        else:
            feeds = replace(feeds, left=left.descriptor(term))
        total = at(TOTAL, COLUMN // 8 * 4 + ROW // 8 % 2 * 2 + COLUMN % 2)
        meant = Product(self.instruction, total, left.element(ROW, term + TERM), right.element(COLUMN, term + TERM))
        if not self.instruction.is_asynchronous:
            return block([*loads, right.load(RIGHT, 0, term + LANE // 8 * 8, 4), replace(meant, feeds=feeds)])
        fed = replace(meant, feeds=replace(feeds, right=right.descriptor(term)))
        return block([*loads, FenceRegisters(), fed, CommitProducts(), WaitForProducts(0)])

    def _results(self, c):
        places = product(range(0, self.instruction.columns, 8), (0, 8), (0, 1))
        for slot, (far, low, near) in enumerate(places):
            row, column = THREAD // 32 * 16 + LANE // 4 + low, LANE % 4 * 2 + far + near
            yield when((row < self.rows) & (column < self.columns), assign(at(c, row, column), at(TOTAL, slot)))

    def __call__(self, a, b, body=None):
        program = replace(self.program, run=replace(self.program.run, body=body or self.body))
        return simulate_program(self.problem, program)(a, b)

    def on_ones(self, body=None):
        return self(np.ones((self.rows, DEPTH), np.float16), np.ones((DEPTH, self.columns), np.float16), body)
