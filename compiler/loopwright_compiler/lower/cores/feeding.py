"""Chooses how the operands of each product reach the tensor cores.

In order of preference: `wgmma` reads shared memory through a descriptor, a warp loads its fragments with `ldmatrix`, or
each thread evaluates the operand at its own elements. A fragment is made once for a run of products that share it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Final, TypeAlias

from loopwright_compiler.ir.expr import ZERO, Buffer, Const, Expr, Load, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.matrix import COLUMN, ROW, TERM, Descriptor, Feeds, Instruction, LoadMatrices, Product
from loopwright_compiler.ir.numeric import evaluate_index
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import (
    Allocate,
    Block,
    Stmt,
    Store,
    Write,
    block,
    statements,
)
from loopwright_compiler.ir.walk import rewriter, substitute
from loopwright_compiler.lower.cores.matrix_layouts import CHUNK, SharedMatrix, blended
from loopwright_compiler.lower.cores.teams import MEMBER
from loopwright_compiler.lower.tidy import facts_inside, map_inside
from loopwright_compiler.pipeline.stage import Numbering
from loopwright_compiler.schedule.state import refusal
from loopwright_runtime.cuda.target import WARP

Allocations: TypeAlias = Mapping[Buffer, Allocate]
Fragment: TypeAlias = tuple[Load, ...]

_FIRST_ID: Final = 1 << 39

_LANE: Final = MEMBER % WARP
_WARP_ROW: Final = MEMBER // WARP * 16


def _own_elements(columns: int) -> list[tuple[Expr, Expr]]:
    """A thread's rows and columns of a total or a left operand, in the order of its registers."""
    return [
        (_WARP_ROW + _LANE // 4 + down, _LANE % 4 * 2 + across + step)
        for across in range(0, columns, 8)
        for down in (0, 8)
        for step in (0, 1)
    ]


_OWN_POINTS: Final = {
    ROW: [{ROW: row, TERM: term} for row, term in _own_elements(16)],
    COLUMN: [{COLUMN: _LANE // 4, TERM: _LANE % 4 * 2 + step} for step in (0, 1, 8, 9)],
}

# Where the row that a lane names for `ldmatrix` starts, along the side and the terms: as it is, and transposed.
_ROW_STARTS: Final = {
    ROW: (
        (_WARP_ROW + _LANE % 16, _LANE // 16 * CHUNK),
        (_WARP_ROW + _LANE // 8 % 2 * CHUNK, _LANE // 16 * CHUNK + _LANE % 8),
    ),
    COLUMN: ((_LANE % 8, _LANE // 8 % 2 * CHUNK), (ZERO, _LANE % 16)),
}


def feed_products(root: Stmt, facts: Facts) -> Stmt:
    parts = list(statements(root))
    if not any(isinstance(part, Product) for part in parts):
        return root
    storage = {part.buffer: part for part in parts if isinstance(part, Allocate)}
    numbering = Numbering(_FIRST_ID)

    def visit(statement: Stmt, facts: Facts) -> Stmt:
        if not isinstance(statement, Block | Product):
            return map_inside(statement, facts, visit)
        done: list[Stmt] = []
        # No operand reads its own total, so within a run nothing changes what the operands read.
        for kind, run in groupby(statement.statements if isinstance(statement, Block) else [statement], _kind):
            if kind is None:
                done += [visit(part, facts) for part in run]
            else:
                done.append(_Run([part for part in run if isinstance(part, Product)], facts, storage, numbering).fed())
        return block(done)

    return visit(root, facts)


def _kind(statement: Stmt) -> tuple[Instruction, Buffer] | None:
    return (statement.instruction, statement.total.buffer) if isinstance(statement, Product) else None


class _Run:
    """Consecutive products of one instruction, whose totals are in one buffer."""

    def __init__(self, products: Sequence[Product], facts: Facts, storage: Allocations, numbering: Numbering) -> None:
        first = products[0]
        self._instruction, self._storage = first.instruction, storage
        self._products = products if self._instruction.is_asynchronous else list(_by_fewest_registers(products))
        self._facts, self._inner_facts = facts, facts_inside(first, facts)
        self._buffer = numbering.buffer(f"{first.total.buffer.name}.fragments", first.left.dtype)
        self._length = 0
        self._totals: dict[Load, Fragment] = {}
        self._ready: dict[tuple[Var, Expr], Fragment | Descriptor] = {}
        self._steps: list[Stmt] = []

    def fed(self) -> Stmt:
        for number, product in enumerate(self._products):
            left = self._operand(ROW, product.left, ())
            right = self._operand(COLUMN, product.right, self._products[number + 1 :])
            self._steps.append(replace(product, feeds=Feeds(self._total(product.total), left, right)))
        if self._instruction.is_asynchronous:  # One fence then serves them all.
            self._steps.sort(key=lambda step: isinstance(step, Product))
        body = block(self._steps)
        return Allocate(self._buffer, (Const(self._length),), "register", body) if self._length else body

    def _at(self, expr: Expr, point: Mapping[Var, Expr]) -> Expr:
        return simplify(substitute(expr, point), self._facts)

    def _total(self, total: Load) -> Fragment:
        if total not in self._totals:
            points = [{ROW: row, COLUMN: column} for row, column in _own_elements(self._instruction.columns)]
            places = [tuple([self._at(index, point) for index in total.children]) for point in points]
            self._totals[total] = tuple([Load(total.buffer, place) for place in places])
        return self._totals[total]

    def _operand(self, side: Var, operand: Expr, later: Sequence[Product]) -> Fragment | Descriptor:
        if (side, operand) in self._ready:
            return self._ready[side, operand]
        matrix = self._in_shared_memory(side, operand)
        if self._instruction.is_asynchronous and matrix and (descriptor := matrix.descriptor()):
            self._ready[side, operand] = descriptor
        elif self._instruction.is_asynchronous and side is COLUMN:
            raise refusal(self._why_not_described(operand, is_shared=matrix is not None), self._products[0].at)
        elif matrix and (row := self._row(matrix)):
            self._load(side, operand, *row, later)
        else:
            self._evaluate(side, operand)
        return self._ready[side, operand]

    def _reserve(self, side: Var, operand: Expr) -> Fragment:
        start, self._length = self._length, self._length + len(_OWN_POINTS[side])
        fragment = tuple([Load(self._buffer, (Const(n),)) for n in range(start, self._length)])
        self._ready[side, operand] = fragment
        return fragment

    def _evaluate(self, side: Var, operand: Expr) -> None:
        """Each row or column has a store of its own, since the others must keep their values if it has none."""
        lines, pinned = defaultdict[Expr, list[Write]](list), rewriter(self._pinned, lambda node: node.buffers)
        for target, point in zip(self._reserve(side, operand), _OWN_POINTS[side], strict=True):
            lines[point[side]].append(Write(self._buffer, target.children, pinned(self._at(operand, point))))
        self._steps += [Store(tuple(writes), is_speculative=True) for writes in lines.values()]

    def _pinned(self, node: Expr) -> Expr:
        """Under a guard, `row // 8 % 2` may have become `row // 8 - 6`. Only a constant index can name a register."""
        if (
            not isinstance(node, Load)
            or (storage := self._storage.get(node.buffer)) is None
            or storage.scope != "local"
        ):
            return node
        indices = list(node.children)
        for axis, (index, extent) in enumerate(zip(indices, storage.shape, strict=True)):
            if index.variables == {MEMBER} and not index.from_data and isinstance(extent, Const):
                values = set(evaluate_index(index, {MEMBER: range(self._instruction.threads)}).tolist())
                if len(possible := values.intersection(range(extent.value))) <= 1:
                    indices[axis] = Const(min(possible, default=0))
        return Load(node.buffer, tuple(indices))

    def _in_shared_memory(self, side: Var, operand: Expr) -> SharedMatrix | None:
        if not isinstance(operand, Load) or (storage := self._storage.get(operand.buffer)) is None:
            return None
        if storage.scope != "shared" or any(index.buffers for index in operand.children):
            return None
        length = self._instruction.rows if side is ROW else self._instruction.columns
        return SharedMatrix.of(operand, storage.shape, side, length, self._inner_facts)

    def _row(self, matrix: SharedMatrix) -> tuple[Load, bool] | None:
        """What each lane gives to `ldmatrix`, and whether that must transpose."""
        for is_transposed, axis in ((False, TERM), (True, matrix.side)):
            if matrix.is_chunked_along(axis):
                return matrix.element(*_ROW_STARTS[matrix.side][is_transposed], self._facts), is_transposed
        return None

    def _load(self, side: Var, operand: Expr, row: Load, is_transposed: bool, later: Sequence[Product]) -> None:
        """A right fragment takes the addresses of only half the lanes, so the others load the next one."""
        targets = self._reserve(side, operand)
        following = next((product.right for product in later if (COLUMN, product.right) not in self._ready), ZERO)
        matrix = self._in_shared_memory(COLUMN, following)
        if matrix and matrix.load.buffer is row.buffer and (other := self._row(matrix)) and other[1] == is_transposed:
            targets += self._reserve(COLUMN, following)
            pairs = zip(row.children, other[0].children, strict=True)
            row = Load(row.buffer, tuple([simplify(blended(*pair, _LANE // 16), self._facts) for pair in pairs]))
        self._steps.append(LoadMatrices(targets, row, is_transposed))

    def _why_not_described(self, operand: Expr, *, is_shared: bool) -> str:
        name, source = self._instruction.name, " and ".join(sorted([buffer.name for buffer in operand.buffers]))
        if not is_shared:
            return (
                f"{name} takes its right factor straight from shared memory, with no test or arithmetic on the way,"
                f" and that from {source or 'no tensor'} is not such a read; give it a copy with cache_operand"
            )
        return (
            f"{name} cannot read {source} as it lies in shared memory; give it swizzle() and no padding, with rows of"
            " 16, 32 or 64 elements along the terms or the columns, and a multiple of 8 rows. Split a longer row by 64,"
            " and put the outer part first with layout"
        )


def _by_fewest_registers(products: Sequence[Product]) -> Iterator[Product]:
    """A step's products have different totals, so they may go in any order.

    The operands of the inner loop stay in registers throughout, and those should be the side that takes fewer.
    """
    steps: list[dict[Load, Product]] = [{}]
    for product in products:
        if product.total in steps[-1]:
            steps.append({})
        steps[-1][product.total] = product
    for step in [list(step.values()) for step in steps]:
        lefts = {left: n for n, left in enumerate(dict.fromkeys([product.left for product in step]))}
        pairs = {right: n // 2 for n, right in enumerate(dict.fromkeys([product.right for product in step]))}
        ranks = [pairs[p.right] if len(pairs) > 2 * len(lefts) else lefts[p.left] for p in step]
        yield from [step[n] for n in sorted(range(len(step)), key=ranks.__getitem__)]
