"""The statements of a reduction whose innermost loops are one instruction of the tensor cores.

An instruction cannot be cut short, so its guards move into its operands: a row, a column or a term that is left out
reads nothing and gives 0. Guards that pick terms row by row are left to `ragged`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import TRUE, ZERO, Const, Expr, Load, Reduction, Var
from loopwright_compiler.ir.interval import Interval
from loopwright_compiler.ir.matrix import COLUMN, ROW, TERM, TERMS, Instruction, Product
from loopwright_compiler.ir.stmt import Stmt
from loopwright_compiler.ir.walk import substituter
from loopwright_compiler.lower.compute import Computation
from loopwright_compiler.lower.cores.ragged import RaggedBlock, or_zero
from loopwright_compiler.lower.loops import Guard, Loop
from loopwright_compiler.lower.nest import Frontier
from loopwright_compiler.lower.operands import is_zero_unless, lies_in_tile
from loopwright_compiler.lower.place import Place
from loopwright_compiler.lower.reduce import Element, Reducing
from loopwright_compiler.schedule.state import Role, refusal
from loopwright_compiler.schedule.teams import half_factors

_VARIABLES: Final[dict[Role, Var]] = {"rows": ROW, "columns": COLUMN, "terms": TERM}


@dataclass(frozen=True, slots=True)
class _Guards:
    """Conditions on ROW, COLUMN and TERM. Those on terms that also depend on the row are `ragged`."""

    rows: list[Guard]
    columns: list[Guard]
    terms: list[Guard]
    ragged: list[Expr]


class Multiplying(Reducing):
    def __init__(self, computation: Computation, reduction: Reduction, place: Place, instruction: Instruction) -> None:
        super().__init__(computation, reduction, place)
        self._instruction, self._plan = instruction, self._loops.plan
        self._at = self._plan.marks[self._plan.roles["rows"]].at
        self._tile = [loop for loop in self._loops.loops if loop.mark and loop.mark.role]
        # A position is linear in its digits, so the lowest can stand for them all.
        self._in_tile = self._by_digits(lambda position, worth, _: position if worth == 1 else ZERO)
        self._in_registers = self._by_digits(lambda position, worth, radix: position // worth % radix)
        extents = {ROW: instruction.rows, COLUMN: instruction.columns, TERM: TERMS}
        self._spans = {variable: Interval.of_extent(Const(extent)) for variable, extent in extents.items()}
        self._factors = self._sides([self._in_tile(self._loops.lowered(f)) for f in half_factors(reduction) or ()])

    @property
    def spare_loops(self) -> list[Var]:
        return []

    def _by_digits(self, value: Callable[[Var, int, Expr], Expr]) -> Callable[[Expr], Expr]:
        """Replaces each loop of the tile, given which of ROW, COLUMN and TERM it counts in, its worth and its radix."""
        values: dict[Var, Expr] = {}
        for loop in self._tile:
            assert loop.mark and loop.mark.role
            worth = build.coefficient_of(self._loops.value(self._plan.roles[loop.mark.role]), loop.variable)
            values[loop.variable] = value(_VARIABLES[loop.mark.role], worth, loop.stop)
        return substituter(values)

    def _sides(self, factors: Sequence[Expr]) -> Sequence[Expr]:
        for pair in (factors, factors[::-1]):
            if COLUMN not in pair[0].variables and ROW not in pair[1].variables:
                return pair
        rows, columns = self._plan.roles["rows"].label, self._plan.roles["columns"].label
        raise refusal(
            f"a matrix product has one factor that stays the same along {columns} and another that does along {rows},"
            f" and {self._plan.name} has not; choose other loops",
            self._at,
        )

    def _advance(self, frontier: Frontier, loops: Sequence[Loop], accumulators: list[Element]) -> Stmt:
        spanned = {loop.variable for loop in loops if loop.kind == "unrolled"}
        moved = [guard for guard in frontier.guards if self._moves(guard, spanned)]
        guards = self._sorted(moved)
        staying = replace(frontier, guards=tuple([guard for guard in frontier.guards if guard not in moved]))
        around = [self._whole(loop, frontier.place) for loop in loops if loop not in self._tile]
        total = Load(accumulators[0][0], tuple(map(self._in_registers, accumulators[0][1])))

        def instruction(at: Frontier) -> Product:
            left = self._guarded(self._factors[0], [*guards.rows, *guards.terms], at.place)
            right = self._guarded(self._factors[1], [*guards.columns, *guards.terms], at.place)
            return Product(self._instruction, total, left, right, at=self._at)

        if not guards.ragged:
            return self._wrap(2, staying, instruction, around)
        depth, numbering = self._start_of_block(around, staying), self._computation.numbering

        def ragged(at: Frontier) -> Stmt:
            place = at.place
            for loop in around[depth:]:
                place = place.inside(loop.variable, ZERO, loop.stop, sequential=False)
            whole, rows = instruction(replace(at, place=place)), [guard.condition for guard in guards.rows]
            is_padded = self._is_padded(self._factors[1], place)
            block = RaggedBlock(whole, around[depth:], guards.ragged, rows, is_padded, self._reducer, numbering)
            return block.statement(at.place.facts)

        return self._wrap(2, staying, ragged, around[:depth])

    def _start_of_block(self, loops: Sequence[Loop], frontier: Frontier) -> int:
        """From here inward the loops are unrolled whole, with no guard and no stage inside."""
        guarded = frozenset[Var]().union(*[guard.condition.variables for guard in frontier.guards])
        uneven = [
            level
            for level, loop in enumerate(loops, 1)
            if loop.kind != "unrolled" or not isinstance(loop.stop, Const) or loop.variable in guarded
        ]
        return max(0, self._computation.hosting - self._levels[1], *uneven)

    def _is_padded(self, operand: Expr, place: Place) -> bool:
        """A cached operand has room for whole tiles, and zeros past its end."""
        return lies_in_tile(operand, place.regions, Iterations(self._spans, place.facts).facts)

    def _guarded(self, operand: Expr, guards: Sequence[Guard], place: Place) -> Expr:
        if self._is_padded(operand, place):
            facts = Iterations(self._spans, place.facts).facts
            needed = [g for g in guards if g.counts_term and not is_zero_unless(operand, g.condition, facts)]
            # A guard that reads a tensor is safe only behind the others.
            guards = guards if any(guard.condition.buffers for guard in needed) else needed
        return or_zero(build.in_turn([guard.condition for guard in guards]), operand)

    def _side(self, variable: Var | None) -> Role | None:
        """The loop of the tile that comes from the same axes as this variable of the schedule."""
        if variable is None or not (own := self._loops.roots(variable)):
            return None
        sides = [role for role, loop in self._plan.roles.items() if own <= self._loops.roots(loop)]
        return sides[0] if len(sides) == 1 else None

    def _moves(self, guard: Guard, spanned: set[Var]) -> bool:
        variables = guard.condition.variables
        in_tile = any(loop.variable in variables for loop in self._tile)
        return in_tile or (self._side(guard.variable) is not None and not variables.isdisjoint(spanned))

    def _sorted(self, moved: list[Guard]) -> _Guards:
        guards = _Guards([], [], [], [])
        by_data = [Guard(self._counts, True)] if self._counts is not TRUE else []
        for guard in [*self._loops.of_whole_tiles(moved), *by_data]:
            guard = replace(guard, condition=self._in_tile(guard.condition))
            uses = guard.condition.variables
            if guard.counts_term and uses.isdisjoint((ROW, COLUMN)):
                guards.terms.append(guard)
            elif guard.counts_term and COLUMN not in uses and not guard.condition.from_data:
                guards.ragged.append(guard.condition)
            elif not guard.counts_term and not uses.issuperset((ROW, COLUMN)):
                is_row = ROW in uses or (COLUMN not in uses and self._side(guard.variable) == "rows")
                (guards.rows if is_row else guards.columns).append(guard)
            else:
                raise refusal(
                    f"all the columns of {self._instruction.name} add the same terms, and its rows may differ only by"
                    f" their indices; {self._plan.name} picks them in another way, so let a factor be 0 there instead",
                    self._at,
                )
        return guards

    def _whole(self, loop: Loop, place: Place) -> Loop:
        """The operands have the guards, so an edge runs as many instructions as any other tile."""
        is_guarded = loop.kind == "unrolled" and self._side(loop.site) is not None
        return replace(loop, stop=Const(self._length(loop, place))) if is_guarded else loop
