"""Products whose rows add different terms, as under a causal mask.

A term that a row leaves out cannot simply get a factor of 0, since 0 times an infinity in the other operand is NaN.
So where the mask cuts through a block of products, the team first looks whether that operand is finite. If it is not,
the block is multiplied a term at a time, in a loop that is slow and short.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Load, Reducer, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Interval
from loopwright_compiler.ir.matrix import COLUMN, ROW, TERM, TERMS, Product
from loopwright_compiler.ir.stmt import Allocate, AllReduce, For, Stmt, Store, Write, block, when
from loopwright_compiler.ir.walk import substitute, substituter
from loopwright_compiler.lower.cores.teams import LANES_IN_A_ROW, MEMBER, own_position
from loopwright_compiler.lower.loops import Loop
from loopwright_compiler.pipeline.stage import Numbering
from loopwright_runtime.cuda.target import WARP
from loopwright_runtime.dtypes import F32

_NOUGHT: Final = Const(0.0, F32)
_TWO: Final = Const(2)

Span = tuple[Var, Expr]


def _unrolled(spans: Sequence[Span], body: Stmt) -> Stmt:
    for variable, stop in reversed(spans):
        body = For(variable, ZERO, stop, body, "unrolled")
    return body


def or_zero(condition: Expr, operand: Expr) -> Expr:
    """A conversion stays outermost, where one instruction does it for two elements."""
    value = operand.children[0] if build.is_op(operand, "cast") else operand
    return build.cast(build.select(condition, value, build.constant(0, value.dtype)), operand.dtype)


def _set(target: Load, value: Expr) -> Stmt:
    return Store((Write(target.buffer, target.children, value),))


@dataclass(frozen=True, slots=True)
class RaggedBlock:
    """`whole` at every step of `loops`, which have constant lengths, for the terms where all the `masks` hold.

    `rows` say which rows exist. Unless the right operand `is_padded`, it may be read only for a term that counts.
    """

    whole: Product
    loops: Sequence[Loop]
    masks: Sequence[Expr]
    rows: Sequence[Expr]
    is_padded: bool
    adding: Reducer
    numbering: Numbering

    def statement(self, facts: Facts) -> Stmt:
        spans = self._spans(self.loops)
        extents = [*spans, *[(variable, Const(n)) for variable, n in self.whole.own_variables.items()]]
        points = Iterations({variable: Interval.of_extent(stop) for variable, stop in extents}, facts)
        margins = [mask.children[0] if build.is_op(mask, "nonneg") else None for mask in self.masks]
        best, worst = [[None if m is None else points.highest(sign * m) for m in margins] for sign in (1, -1)]
        some = build.all_of([TRUE if bound is None else bound >= 0 for bound in best])
        every = build.all_of([FALSE if bound is None else bound <= 0 for bound in worst])
        first = substituter({variable: ZERO for variable, _ in extents})
        has_a_row = TRUE if self.is_padded else build.all_of(map(first, self.rows))
        cut = self._unless_infinite(self._by_terms()) if self.is_padded else self._by_terms()
        return when(every & has_a_row, _unrolled(spans, self.whole), when(some, cut))

    def _spans(self, loops: Sequence[Loop], used_by: Expr | None = None) -> list[Span]:
        return [(loop.variable, loop.stop) for loop in loops if used_by is None or loop.variable in used_by.variables]

    def _own_columns(self) -> tuple[list[Span], Expr]:
        tile, pair = self.numbering.variable("tile"), self.numbering.variable("pair")
        spans: list[Span] = [(tile, Const(self.whole.instruction.columns // 8)), (pair, _TWO)]
        return spans, own_position("columns", WARP, (pair, tile))

    def _unless_infinite(self, otherwise: Stmt) -> Stmt:
        """Each warp reads all of the right operand, so the team agrees."""
        left, right = self.whole.left, self.whole.right
        probe, half = Load(self.numbering.buffer("probe", F32), ()), self.numbering.variable("half")
        columns, column = self._own_columns()
        element = substitute(right, {TERM: own_position("rows", WARP, (half, ZERO)), COLUMN: column})
        look = _set(probe, probe + build.cast(element, F32) * _NOUGHT)
        masked = or_zero(build.all_of(self.masks), left)
        steps = [
            _set(probe, _NOUGHT),
            _unrolled([*self._spans(self.loops, right), (half, _TWO), *columns], look),
            AllReduce((probe.buffer,), (), self.adding, (MEMBER,), WARP),
            when(
                build.apply("isnan", probe),
                otherwise,
                _unrolled(self._spans(self.loops), replace(self.whole, left=masked)),
            ),
        ]
        return Allocate(probe.buffer, (), "register", block(steps))

    def _by_terms(self) -> Stmt:
        """At each step, the lane that holds a row's term hands it to the three others."""
        numbering, whole = self.numbering, self.whole
        counters = [*self._spans([loop for loop in self.loops if loop.reduces]), (TERM, Const(TERMS))]
        turns = {variable: numbering.variable(f"{variable.label}.turn") for variable, _ in counters}
        half = numbering.variable("half")
        spatial = [loop for loop in self.loops if not loop.reduces]
        counts = build.all_of([*self.rows, *self.masks])
        left = build.select(counts, build.cast(whole.left, F32), _NOUGHT)
        rows, row = (
            [*self._spans(spatial, left), (half, _TWO)],
            own_position("rows", whole.instruction.threads, (half, ZERO)),
        )
        handed = Load(numbering.buffer("handed", F32), tuple([variable for variable, _ in rows]))
        picks = []
        for slot in product((ZERO, ONE), repeat=2):
            own = substituter({ROW: row, TERM: own_position("columns", WARP, slot)})
            is_due = build.all_of([build.apply("eq", own(variable), turn) for variable, turn in turns.items()])
            picks.append(_set(handed, build.select(is_due, own(left), handed)))
        columns, column = self._own_columns()
        here = substituter({**turns, ROW: row, COLUMN: column})
        total = here(whole.total)
        assert isinstance(total, Load)
        add = _set(total, build.select(here(counts), total + handed * here(build.cast(whole.right, F32)), total))
        body = block(
            [
                _unrolled(rows, block([_set(handed, _NOUGHT), _unrolled(counters[:-1], block(picks))])),
                _unrolled(rows, AllReduce((handed.buffer,), handed.children, self.adding, (MEMBER,), LANES_IN_A_ROW)),
                _unrolled([*self._spans(spatial), (half, _TWO), *columns], add),
            ]
        )
        body = Allocate(handed.buffer, tuple([stop for _, stop in rows]), "register", body)
        for variable, stop in reversed(counters):
            body = For(turns[variable], ZERO, stop, body, reduces=True)
        return body
