"""The statements that compute a reduction over a region."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, TRUE, ZERO, Buffer, Const, Expr, Load, Reduction, Var
from loopwright_compiler.ir.folds import combined
from loopwright_compiler.ir.stmt import Allocate, AllReduce, For, Lanes, Scope, Stmt, Store, Write, block, when
from loopwright_compiler.lower.compute import Computation
from loopwright_compiler.lower.cores.teams import LANES_IN_A_ROW
from loopwright_compiler.lower.loops import Guard, Loop
from loopwright_compiler.lower.nest import Body, Frontier
from loopwright_compiler.lower.place import Place
from loopwright_compiler.schedule.tensorize import as_dot

_MOST_ACCUMULATORS: Final = 256

Element = tuple[Buffer, tuple[Expr, ...]]


def _store(targets: Sequence[Element], values: Sequence[Expr]) -> Store:
    return Store(tuple([Write(*target, value) for target, value in zip(targets, values, strict=True)]))


def _loaded(elements: Sequence[Element]) -> tuple[Expr, ...]:
    return tuple([Load(*element) for element in elements])


def _allocated(buffers: Sequence[Buffer], shape: Sequence[Expr], scope: Scope, body: Stmt) -> Stmt:
    for buffer in reversed(buffers):
        body = Allocate(buffer, tuple(shape), scope, body)
    return body


class Reducing:
    """A reduction's loops fall in three runs.

    The outer run is spatial. The inner run starts at a reduction loop and has only spatial loops that registers can
    span; it works on accumulators. Across the middle run, if there is one, the state waits in memory.
    """

    def __init__(self, computation: Computation, reduction: Reduction, place: Place) -> None:
        self._computation, self._nest, self._loops = computation, computation.nest, computation.loops
        self._reducer = reduction.reducer
        loops = self._loops.loops
        conditions = [part for whole in reduction.conditions for part in build.conjuncts(self._loops.lowered(whole))]
        self._term_guards = [guard for guard in self._loops.guards if guard.counts_term]
        self._term_guards += [Guard(condition, True) for condition in conditions if not condition.from_data]
        self._counts = build.in_turn([condition for condition in conditions if condition.from_data])
        lowered = replace(reduction, terms=tuple(map(self._loops.lowered, reduction.terms)))
        for step in [
            loop.variable for loop in loops if loop.mark and loop.mark.step == "tensorize" and not loop.mark.role
        ]:
            own = [guard for guard in self._term_guards if step in guard.condition.variables]
            lowered = as_dot(lowered, step, [*[guard.condition for guard in own], self._counts])
            self._term_guards, self._counts = [guard for guard in self._term_guards if guard not in own], TRUE
        self._terms = lowered.terms
        threaded = [loop for loop in loops if loop.reduces and loop.kind == "bound"]
        self._across = [index for loop in threaded if loop.mark for index in loop.mark.thread_indices]
        self._width = LANES_IN_A_ROW if any(loop.lane is not None for loop in threaded) else None
        first = next(level for level, loop in enumerate(loops) if loop.reduces)
        self._levels = first, self._start_of_inner_run(place)
        self._outer, self._middle, self._inner = loops[:first], loops[first : self._levels[1]], loops[self._levels[1] :]

    @property
    def spare_loops(self) -> list[Var]:
        """The loops across accumulators that only the region cuts short, and that no merge runs through whole."""
        if self._across or any(loop.reduces and loop.kind == "lanes" for loop in self._inner):
            return []
        counting = frozenset[Var]().union(*[guard.condition.variables for guard in self._term_guards])
        spanned = [loop.variable for loop in self._inner if not loop.reduces and loop.kind in ("lanes", "unrolled")]
        return [variable for variable in spanned if variable not in counting]

    def _start_of_inner_run(self, place: Place) -> int:
        loops = self._loops.loops
        start = len(loops) - (loops[-1].kind == "lanes" and bool(self._across))
        registers = 1
        for level, loop in reversed(list(enumerate(loops))):
            if loop.reduces:
                start = level
            elif loop.kind in ("serial", "parallel") or (
                loop.kind == "unrolled" and (registers := registers * self._length(loop, place)) > _MOST_ACCUMULATORS
            ):
                break
        return start

    def _length(self, loop: Loop, place: Place) -> int:
        return loop.width if loop.kind == "lanes" else self._loops.longest(loop, place.facts)

    def _wrap(self, run: int, frontier: Frontier, body: Body, loops: Sequence[Loop] | None = None) -> Stmt:
        """One of the three runs, with the stages that are placed in it."""
        before, after = (0, *self._levels, len(self._loops.loops))[run : run + 2]
        meeting = self._computation.meeting
        hold = meeting > after or (run < 2 and bool(self._across))
        loops = self._loops.loops[before:after] if loops is None else loops
        return self._nest.wrap(loops, frontier, body, attach=True, meeting=meeting - before, hold=hold)

    def _each_point(self, loops: Sequence[Loop], frontier: Frontier, body: Stmt) -> Stmt:
        """Runs `body` at each of the stage's points in these loops."""
        guards = tuple([guard for guard in frontier.guards if not guard.counts_term])
        points = [loop for loop in loops if not loop.reduces]
        return self._nest.wrap(points, replace(frontier, guards=guards), lambda _: body)

    def statement(self, place: Place) -> Stmt:
        return self._wrap(0, self._computation.start(place), self._with_state if self._middle else self._at_once)

    def _at_once(self, frontier: Frontier) -> Stmt:
        def finish(totals: tuple[Expr, ...]) -> Stmt:
            return self._owned(self._computation.finish(totals))

        return self._accumulate(frontier.with_guards(self._term_guards), None, finish)

    def _owned(self, statement: Stmt) -> Stmt:
        members = [index for index in self._across if index in self._computation.writers]
        return when(
            build.all_of([(index % self._width if self._width else index) <= 0 for index in members]), statement
        )

    def _update(self, state: Sequence[Element]) -> Stmt:
        update = _store(state, combined(self._reducer, _loaded(state), self._terms, in_order=self._loops.in_order))
        return block([self._computation.prefetches, when(self._counts, update)])

    def _with_state(self, frontier: Frontier) -> Stmt:
        computation, reducer = self._computation, self._reducer
        rest = [*self._middle, *self._inner]
        spanned = [loop for loop in rest if not loop.reduces and loop.kind != "bound"]
        stage = computation.stage
        in_place = {
            value: buffer
            for value, buffer in zip(stage.values, stage.buffers, strict=True)
            if buffer in computation.kept
        }
        scratch = {
            variable: computation.numbering.buffer(self._name(variable, "partial"), variable.dtype)
            for variable in reducer.left
            if variable not in in_place
        }
        tile = tuple([loop.variable for loop in spanned])
        state = [(scratch[v], tile) if v in scratch else (in_place[v], self._loops.point) for v in reducer.left]
        finish = computation.finish(_loaded(state), [in_place[v] for v in reducer.left if v in in_place])
        body = block([self._passes(frontier, state), self._each_point(rest, frontier, self._owned(finish))])
        shape = [frontier.place.largest(loop.stop) for loop in spanned] if scratch else []
        return _allocated(list(scratch.values()), [extent for extent in shape if extent is not None], "local", body)

    def _passes(self, frontier: Frontier, state: list[Element]) -> Stmt:
        """The middle run. If its first step is sure to reach every point, that step starts from the identity."""
        reducer, middle = self._reducer, self._middle
        passes = [loop for loop in middle if loop.reduces]
        first_pass_is_certain = (
            any(loop.reduces for loop in self._inner)
            and not self._across
            and not any(guard.condition.buffers for guard in self._term_guards)
            and not any(loop.variable in binding.value.variables for loop in passes for binding in frontier.bindings)
        )
        if first_pass_is_certain:
            is_first = build.all_of([loop.variable <= 0 for loop in passes])
            loops = [replace(loop, stop=build.maximum(loop.stop, 1)) if loop.reduces else loop for loop in middle]
            return self._wrap(
                1, frontier, lambda at: self._resume(at.with_guards(self._term_guards), state, is_first), loops
            )
        clear = self._each_point([*middle, *self._inner], frontier, self._owned(_store(state, reducer.identity)))
        update = self._wrap(1, frontier.with_guards(self._term_guards), lambda at: self._resume(at, state, FALSE))
        return block([clear, update])

    def _resume(self, frontier: Frontier, state: list[Element], is_first: Expr) -> Stmt:
        if not self._across and not any(loop.reduces for loop in self._inner):
            return self._wrap(2, frontier, lambda _: self._update(state))
        if not self._across and not any(loop.reduces and loop.kind == "lanes" for loop in self._inner):
            return self._accumulate(frontier, (state, is_first), lambda totals: _store(state, totals))

        def merge(totals: tuple[Expr, ...]) -> Stmt:
            merged = _store(state, combined(self._reducer, _loaded(state), totals))
            return self._owned(when(is_first, _store(state, totals), merged))

        return self._accumulate(frontier, None, merge)

    def _name(self, variable: Var, role: str) -> str:
        stage = self._computation.stage.name
        return f"{stage}.{role}" if len(self._reducer.left) == 1 else f"{stage}.{role}.{variable.label}"

    def _accumulate(
        self, frontier: Frontier, saved: tuple[list[Element], Expr] | None, use: Callable[[tuple[Expr, ...]], Stmt]
    ) -> Stmt:
        """The inner run. Accumulators start from the identity or, but for the first pass, from the `saved` state."""
        reducer, inner = self._reducer, self._inner
        spanned = [loop for loop in inner if loop.kind == "lanes" or (loop.kind == "unrolled" and not loop.reduces)]
        lengths = [self._length(loop, frontier.place) for loop in spanned]
        buffers = [self._computation.numbering.buffer(self._name(v, "acc"), v.dtype) for v in reducer.left]
        tile: tuple[Expr, ...] = tuple([loop.variable for loop in spanned])
        accumulators = [(buffer, tile) for buffer in buffers]

        def whole(body: Stmt, loops: Sequence[Loop]) -> Stmt:
            for loop, length in reversed(list(zip(loops, lengths, strict=False))):
                stop = Const(length)
                body = (
                    Lanes(loop.variable, length, stop, body)
                    if loop.kind == "lanes"
                    else For(loop.variable, ZERO, stop, body, "unrolled")
                )
            return body

        start = whole(_store(accumulators, reducer.identity), spanned)
        if saved:
            start = when(saved[1], start, self._each_point(inner, frontier, _store(accumulators, _loaded(saved[0]))))
        updating, loops = frontier, inner
        if self._across:
            # Threads merge whole tiles, so here too no lane may be left holding anything but the identity.
            updating = replace(frontier, guards=tuple([Guard(guard.condition, True) for guard in frontier.guards]))
            loops = [replace(loop, stop=Const(loop.width)) if loop.kind == "lanes" else loop for loop in inner]
        steps = [start, self._advance(updating, loops, accumulators)]
        if spanned and spanned[-1].reduces:
            steps.append(whole(self._merge_lanes(buffers, tile[:-1], spanned[-1].variable, lengths[-1]), spanned[:-1]))
            tile, spanned = (*tile[:-1], ZERO), spanned[:-1]
        if self._across:
            points = [replace(loop, kind="unrolled") for loop in spanned]
            steps.append(whole(AllReduce(tuple(buffers), tile, reducer, tuple(self._across), self._width), points))
        steps.append(self._each_point(inner, frontier, use(_loaded([(buffer, tile) for buffer in buffers]))))
        return _allocated(buffers, [Const(length) for length in lengths], "register", block(steps))

    def _advance(self, frontier: Frontier, loops: Sequence[Loop], accumulators: list[Element]) -> Stmt:
        return self._wrap(2, frontier, lambda _: self._update(accumulators), loops)

    def _merge_lanes(self, buffers: list[Buffer], row: tuple[Expr, ...], lane: Var, width: int) -> Stmt:
        """Halves the lanes until the first holds them all."""
        steps: list[Stmt] = []
        while width > 1:
            moved, width = width // 2, (width + 1) // 2
            low = [(buffer, (*row, lane)) for buffer in buffers]
            high = [(buffer, (*row, lane + width)) for buffer in buffers]
            steps.append(
                Lanes(lane, moved, Const(moved), _store(low, combined(self._reducer, _loaded(low), _loaded(high))))
            )
        return block(steps)
