"""Wraps a stage's loops around a body, and puts each guard as far out as it can go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import inf
from typing import Protocol, TypeAlias

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Var
from loopwright_compiler.ir.interval import Interval, solve
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import NOTHING, THREAD_INDICES, For, Lanes, Let, Stmt, when
from loopwright_compiler.ir.walk import substitute
from loopwright_compiler.lower.loops import Binding, Guard, Loop, StageLoops
from loopwright_compiler.lower.place import Place
from loopwright_compiler.schedule.state import Mark, refusal
from loopwright_compiler.schedule.unfold import highest


@dataclass(frozen=True, slots=True)
class Frontier:
    """A place in a stage's nest, with the guards and bindings that are still to come."""

    place: Place
    guards: tuple[Guard, ...]
    bindings: tuple[Binding, ...]
    unbound: frozenset[Var]

    def with_guards(self, guards: Sequence[Guard]) -> Frontier:
        return replace(self, guards=(*self.guards, *guards))


Body: TypeAlias = Callable[[Frontier], Stmt]


class Surroundings(Protocol):
    """What a stage's nest needs from the rest of the program."""

    def attach(self, loops: StageLoops, level: int, place: Place, rest: Callable[[Place], Stmt]) -> Stmt:
        """The body of a loop: the stages that are placed there, then the rest."""

    def hardware_index(self, mark: Mark, extent: Expr) -> tuple[Expr, Expr]:
        """The value of a bound loop that needs this extent, and the extent that the launch gives it."""


class Nest:
    """Up to `meeting`, the number of loops inside which all threads must still meet, no thread is turned away."""

    def __init__(self, loops: StageLoops, surroundings: Surroundings) -> None:
        self._loops, self._surroundings = loops, surroundings

    def start(self, place: Place, guards: Sequence[Guard]) -> Frontier:
        loops = self._loops
        unbound = [loop.variable for loop in loops.loops] + [binding.variable for binding in loops.bindings]
        return Frontier(replace(place, idle=()), tuple(guards), tuple(loops.bindings), frozenset(unbound))

    def wrap(
        self,
        loops: Sequence[Loop],
        frontier: Frontier,
        body: Body,
        *,
        attach: bool = False,
        meeting: int = 0,
        hold: bool = False,
    ) -> Stmt:
        """With `attach`, the loops hold the stages placed in them. With `hold`, threads also meet in the body."""

        def level(depth: int, frontier: Frontier) -> Stmt:
            if depth == len(loops):
                return self._settle(frontier, body, together=hold)
            together = hold or depth < meeting
            return self._settle(
                frontier, lambda ready: self._loop(loops[depth], ready, together, inside(depth)), together=together
            )

        def inside(depth: int) -> Body:
            def attached(frontier: Frontier) -> Stmt:
                waiting = [guard.condition for guard in frontier.guards if self._is_due(guard, frontier)]
                idle = [condition for condition in waiting if condition.variables.isdisjoint(THREAD_INDICES)]
                return self._surroundings.attach(
                    self._loops,
                    self._level(loops[depth]),
                    replace(frontier.place, idle=tuple(idle)),
                    lambda place: level(depth + 1, replace(frontier, place=replace(place, idle=()))),
                )

            if not attach:
                return lambda frontier: level(depth + 1, frontier)
            return lambda frontier: self._settle(frontier, attached, together=hold or depth < meeting)

        return level(0, frontier)

    def _level(self, loop: Loop) -> int:
        return [other.variable for other in self._loops.loops].index(loop.variable)

    def _is_due(self, guard: Guard, frontier: Frontier) -> bool:
        return frontier.unbound.isdisjoint(guard.condition.variables)

    def _parts_threads(self, expr: Expr, frontier: Frontier) -> bool:
        return not expr.variables.isdisjoint([*frontier.place.threads, *THREAD_INDICES])

    def _settle(self, frontier: Frontier, body: Body, *, together: bool) -> Stmt:
        """Emits the guards and bindings whose variables are in scope. Guards that read tensors come last."""
        due = [guard for guard in frontier.guards if self._is_due(guard, frontier)]
        ready = [guard for guard in due if not (together and self._parts_threads(guard.condition, frontier))]
        guard = next((guard for guard in ready if not guard.condition.buffers), None)
        binding = next((b for b in frontier.bindings if frontier.unbound.isdisjoint(b.value.variables)), None)
        if guard is None and binding is not None:
            place = frontier.place.inside(binding.variable, ZERO, binding.stop, sequential=False)
            bindings = tuple([other for other in frontier.bindings if other is not binding])
            inner = Frontier(place, frontier.guards, bindings, frontier.unbound - {binding.variable})
            return Let(binding.variable, binding.value, binding.stop, self._settle(inner, body, together=together))
        if guard is None and ready and ready[0] is due[0]:
            guard = ready[0]
        if guard is None:
            return body(frontier)
        condition = simplify(guard.condition, frontier.place.facts)
        if condition is FALSE:
            return NOTHING
        place = frontier.place if condition is TRUE else frontier.place.given(condition)
        rest = tuple([other for other in frontier.guards if other is not guard])
        return when(condition, self._settle(replace(frontier, place=place, guards=rest), body, together=together))

    def _loop(self, loop: Loop, frontier: Frontier, together: bool, body: Body) -> Stmt:
        if loop.kind == "bound":
            return self._bound_loop(loop, frontier, body)
        if loop.mark and loop.mark.is_virtual:
            return self._virtual_loop(loop, frontier, body)
        variable, place = loop.variable, frontier.place
        unbound = frontier.unbound - {variable}
        starts: list[Expr] = [ZERO]
        stops, left = [self._uniform(loop, frontier) if together else loop.stop], list[Guard]()
        is_blocked = any(self._is_due(guard, frontier) for guard in frontier.guards)
        for guard in frontier.guards:
            relaxed = self._relaxed(guard.condition, unbound) if variable in guard.condition.variables else None
            least, greatest = (None, None) if relaxed is None else solve(relaxed, variable)
            # Idle lanes of an accumulator may be overwritten, so the lanes of a vector are cut only by the region.
            # A team's loops count the digits of a row or a column, which is simpler to test whole.
            if (loop.kind == "lanes" and guard.counts_term) or (loop.mark and loop.mark.role):
                least = greatest = None
            if (together and self._parts_threads(guard.condition, frontier)) or (
                is_blocked and guard.condition.buffers
            ):
                least = greatest = None
            if loop.kind in ("lanes", "unrolled"):
                least = None
            starts += [] if least is None else [least]
            stops += [] if greatest is None else [greatest + 1]
            if relaxed is not guard.condition or (least is None and greatest is None):
                left.append(guard)
        first, end = simplify(build.maximum(*starts), place.facts), simplify(build.minimum(*stops), place.facts)
        if loop.kind == "lanes" and loop.reduces:
            first, end = ZERO, build.index(loop.width)
        most_steps = self._loops.longest(replace(loop, stop=end), place.facts) if loop.kind == "unrolled" else inf
        if place.facts.at_most(end, first):
            return NOTHING
        inside = place.inside(variable, first, end, sequential=loop.kind in ("serial", "unrolled"))
        inner = body(Frontier(inside, tuple(left), frontier.bindings, unbound))
        if loop.kind == "lanes":
            return Lanes(variable, loop.width, end, inner)
        return For(variable, first, end, inner, loop.kind, loop.reduces, most_steps)

    def _uniform(self, loop: Loop, frontier: Frontier) -> Expr:
        """An extent on which all the block's threads agree."""
        if not self._parts_threads(loop.stop, frontier):
            return loop.stop
        stop = highest(loop.stop, Iterations(frontier.place.threads, frontier.place.facts))
        if stop is None:
            raise refusal(
                f"all the block's threads must run {self._loops.plan.name}'s loop {loop.variable.label} together,"
                " but each reads its length from a tensor; place the shared stages outside that loop",
                next((mark.at for mark in self._loops.plan.marks.values()), self._loops.plan.compute.at),
            )
        return stop

    def _bound_loop(self, loop: Loop, frontier: Frontier, body: Body) -> Stmt:
        assert loop.mark is not None
        # A constant bound is worth some idle threads, but not the idle blocks of a range's largest size.
        variable, extent = loop.variable, frontier.place.largest(loop.stop, rounds_sizes=bool(loop.mark.thread_indices))
        if extent is None:
            raise refusal(
                f"the length of {variable.label} comes from tensor values, so a launch cannot be sized for it; split it"
                " by a factor, and bind the inner loop",
                loop.mark.at,
            )
        value, launched = (
            self._surroundings.hardware_index(loop.mark, extent) if loop.lane is None else (loop.lane, extent)
        )
        place = frontier.place.inside(variable, ZERO, launched, sequential=False)
        if loop.mark.thread_indices:
            place = replace(place, threads={**place.threads, variable: Interval.of_extent(extent)})
        return Let(
            variable, value, launched, body(replace(frontier, place=place, unbound=frontier.unbound - {variable}))
        )

    def _virtual_loop(self, loop: Loop, frontier: Frontier, body: Body) -> Stmt:
        """Like real threads, all virtual ones start, and their guards wait until they have met."""
        variable, steps = loop.variable, self._loops.longest(loop, frontier.place.facts)
        place = frontier.place.inside(variable, ZERO, Const(steps), sequential=False)
        place = replace(place, threads={**place.threads, variable: Interval.of_extent(Const(steps))})
        inner = body(replace(frontier, place=place, unbound=frontier.unbound - {variable}))
        return For(variable, ZERO, Const(steps), inner, "unrolled", most_steps=steps)

    def _relaxed(self, condition: Expr, inner: frozenset[Var]) -> Expr | None:
        """What must hold for the condition to hold at some step of the inner loops."""
        variables = condition.variables & inner
        if variables and condition.buffers:
            return None
        stops = {loop.variable: loop.stop for loop in self._loops.loops if isinstance(loop.stop, Const)}
        likeliest: dict[Var, Expr] = {}
        for variable in variables:
            least, greatest = solve(condition, variable)
            if greatest is None and (least is None or variable not in stops):
                return None
            likeliest[variable] = ZERO if greatest is not None else stops[variable] - 1
        return substitute(condition, likeliest)
