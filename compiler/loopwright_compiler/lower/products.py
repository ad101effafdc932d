"""The statements of a reduction whose innermost loops are one instruction of the tensor cores.

An instruction cannot be cut short, so its guards move into its operands: a row, a column or a term that is left out
reads nothing and gives 0. A guard that picks terms row by row, as under a causal mask, cannot move, since 0 times an
infinity in the other operand is NaN. The few tiles that it cuts through are multiplied a term at a time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import ONE, TRUE, ZERO, Const, Expr, Load, Reduction, Var
from loopwright_compiler.ir.interval import Interval
from loopwright_compiler.ir.matrix import COLUMN, ROW, TERM, TERMS, Instruction, Product
from loopwright_compiler.ir.stmt import Allocate, AllReduce, For, Stmt, Store, Write, block, when
from loopwright_compiler.ir.walk import substitute, substituter
from loopwright_compiler.lower.compute import Computation
from loopwright_compiler.lower.loops import Guard, Loop
from loopwright_compiler.lower.nest import Frontier
from loopwright_compiler.lower.operands import is_zero_unless, lies_in_tile
from loopwright_compiler.lower.place import Place
from loopwright_compiler.lower.reduce import Element, Reducing
from loopwright_compiler.lower.teams import LANES_IN_A_ROW, MEMBER, own_position
from loopwright_compiler.schedule.state import Role, refusal
from loopwright_compiler.schedule.teams import half_factors
from loopwright_runtime.dtypes import F32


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
        self._positions = {role: self._loops.value(loop) for role, loop in self._plan.roles.items()}
        # A position is linear in its digits, so the lowest can stand for them all.
        values: dict[Var, Expr] = {loop.variable: ZERO for loop in self._tile}
        for role, variable in (("rows", ROW), ("columns", COLUMN), ("terms", TERM)):
            terms, _ = build.linear_parts(self._positions[role])
            values |= {atom: variable for atom, factor in terms if factor == 1 and isinstance(atom, Var)}
        self._in_tile = substituter(values)
        extents = {ROW: instruction.rows, COLUMN: instruction.columns, TERM: TERMS}
        self._spans = {variable: Interval.of_extent(Const(extent)) for variable, extent in extents.items()}
        self._factors = self._sides([self._in_tile(self._loops.lowered(f)) for f in half_factors(reduction) or ()])

    @property
    def spare_loops(self) -> list[Var]:
        return []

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
        spanned = {loop.variable for loop in loops if loop.kind == "unrolled" and not loop.reduces}
        moved = [guard for guard in frontier.guards if self._moves(guard, spanned)]
        guards = self._sorted(moved)
        staying = replace(frontier, guards=tuple([guard for guard in frontier.guards if guard not in moved]))
        around = [self._whole(loop, frontier.place) for loop in loops if loop not in self._tile]

        def instruction(at: Frontier) -> Product:
            left = self._guarded(self._factors[0], [*guards.rows, *guards.terms], at.place)
            right = self._guarded(self._factors[1], [*guards.columns, *guards.terms], at.place)
            return Product(self._instruction, self._total(Load(*accumulators[0])), left, right)

        if not guards.ragged:
            return self._wrap(2, staying, instruction, around)
        has_rows = [substitute(guard.condition, {ROW: ZERO}) for guard in guards.rows]
        deciding = frozenset[Var]().union(*[expr.variables for expr in (self._factors[0], *guards.ragged, *has_rows)])
        levels = [n for n, loop in enumerate(around, 1) if loop.reduces or loop.variable in deciding]
        depth = max(0, self._computation.meeting - self._levels[1], *levels)

        def either(at: Frontier) -> Stmt:
            whole = self._nest.wrap(around[depth:], at, instruction, attach=True)
            by_terms = self._by_terms(guards, at, around[depth:], accumulators[0])
            some, every = [[self._holds(g, at.place, every=every) for g in guards.ragged] for every in (False, True)]
            return when(build.all_of([*has_rows, *some]), when(build.all_of(every), whole, by_terms))

        return self._wrap(2, staying, either, around[:depth])

    def _guarded(self, operand: Expr, guards: Sequence[Guard], place: Place) -> Expr:
        """A cached operand has room for whole tiles, and zeros past its end."""
        facts = Iterations(self._spans, place.facts).facts
        if lies_in_tile(operand, place.regions, facts):
            guards = [g for g in guards if g.counts_term and not is_zero_unless(operand, g.condition, facts)]
        counts = build.in_turn([guard.condition for guard in guards])
        return build.select(counts, operand, build.constant(0, operand.dtype))

    def _side(self, variable: Var | None) -> Role | None:
        """The loop of the tile that comes from the same axes as this variable of the schedule."""
        if variable is None or not (own := self._loops.roots(variable)):
            return None
        sides = [role for role, loop in self._plan.roles.items() if own <= self._loops.roots(loop)]
        return sides[0] if len(sides) == 1 else None

    def _moves(self, guard: Guard, spanned: set[Var]) -> bool:
        variables = guard.condition.variables
        in_tile = any(loop.variable in variables for loop in self._tile)
        return in_tile or (self._side(guard.variable) in ("rows", "columns") and not variables.isdisjoint(spanned))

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
                raise self._uneven()
        return guards

    def _uneven(self) -> Exception:
        return refusal(
            f"all the columns of {self._instruction.name} add the same terms, and its rows may differ only by a bound"
            f" on their indices; {self._plan.name} picks them in another way, so let a factor be 0 there instead",
            self._at,
        )

    def _whole(self, loop: Loop, place: Place) -> Loop:
        """The operands guard the rows and columns, so an edge runs as many instructions as any other tile."""
        is_guarded = loop.kind == "unrolled" and self._side(loop.site) in ("rows", "columns")
        return replace(loop, stop=Const(self._length(loop, place))) if is_guarded else loop

    def _total(self, accumulator: Load) -> Load:
        values: dict[Var, Expr] = {}
        for role, variable in (("rows", ROW), ("columns", COLUMN)):
            stops = {loop.variable: loop.stop for loop in self._tile}
            for atom, factor in build.linear_parts(self._positions[role])[0]:
                assert isinstance(atom, Var)
                values[atom] = variable // factor % stops[atom]
        return Load(accumulator.buffer, tuple(map(substituter(values), accumulator.children)))

    def _holds(self, condition: Expr, place: Place, *, every: bool) -> Expr:
        """Whether it holds at every row and term of the tile, or may at some."""
        tile = Iterations(self._spans, place.facts)
        margin = condition.children[0] if build.is_op(condition, "nonneg") else None
        bound = None if margin is None else tile.highest(-margin if every else margin)
        if bound is None:
            raise self._uneven()
        return bound <= 0 if every else bound >= 0

    def _by_terms(self, guards: _Guards, at: Frontier, loops: Sequence[Loop], total: Element) -> Stmt:
        """Each of the lanes that hold a row hands its terms to the others in turn."""
        numbering, threads = self._computation.numbering, self._instruction.threads
        lane, handed = numbering.variable("lane"), numbering.buffer(f"{self._plan.name}.terms", F32)
        counts, own_lane = build.all_of(guards.ragged), MEMBER % LANES_IN_A_ROW
        terms = {slot: own_position("columns", threads, slot[::-1]) for slot in product((ZERO, ONE), repeat=2)}
        rows = {half: own_position("rows", threads, (half, ZERO)) for half in (ZERO, ONE)}
        left = build.cast(self._guarded(self._factors[0], [*guards.rows, *guards.terms], at.place), F32)
        left = build.select(build.apply("eq", own_lane, lane) & counts, left, Const(0.0, F32))
        writes = [
            Write(handed, (half, *slot), substitute(left, {ROW: row, TERM: term}))
            for half, row in rows.items()
            for slot, term in terms.items()
        ]
        hand = [AllReduce((handed,), write.indices, self._reducer, (MEMBER,), LANES_IN_A_ROW) for write in writes]

        def add(inside: Frontier) -> Stmt:
            right = build.cast(self._guarded(self._factors[1], [*guards.columns, *guards.terms], inside.place), F32)
            point = {ROW: self._positions["rows"], COLUMN: self._positions["columns"]}
            counted = build.all_of([*[guard.condition for guard in guards.rows], counts])
            steps: list[Stmt] = []
            for slot, term in terms.items():
                here = substituter({**point, TERM: term + 2 * (lane - own_lane)})
                addend = Load(handed, (here(ROW // 8 % 2), *slot)) * here(right)
                steps.append(when(here(counted), Store((Write(*total, Load(*total) + addend),))))
            return block(steps)

        points = [*loops, *[loop for loop in self._tile if not loop.reduces]]
        body = block([Store(tuple(writes)), *hand, self._nest.wrap(points, at, add, attach=True)])
        return Allocate(handed, (Const(2),) * 3, "register", For(lane, ZERO, Const(LANES_IN_A_ROW), body))
