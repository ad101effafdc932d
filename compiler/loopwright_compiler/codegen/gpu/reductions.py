"""Reductions across threads: shuffles within each warp, then shared memory between the warps.

They are spelled out as ordinary statements, with two operations that only a GPU has. `lanes` counts the warp's threads.

    shuffle_xor(value, distance, lanes)   the value that the lane `own ^ distance` holds
    shuffle_from(value, source, lanes)    the value that the lane `source` holds
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Final, TypeAlias

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, ONE, ZERO, Buffer, Const, Expr, Load, Op, Reducer, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.folds import combined
from loopwright_compiler.ir.simplify import proves
from loopwright_compiler.ir.stmt import (
    NOTHING,
    THREAD_INDICES,
    Allocate,
    AllReduce,
    Barrier,
    For,
    Produce,
    Scope,
    Stmt,
    Store,
    Write,
    block,
    when,
)
from loopwright_compiler.lower.tidy import tidy
from loopwright_compiler.pipeline.stage import Numbering
from loopwright_runtime.cuda.target import MOST_THREADS_PER_BLOCK, WARP
from loopwright_runtime.dtypes import F32

_MOST_EXCHANGED_BYTES: Final = 8 << 10
_MOST_READ_IN_TURN: Final = 4
"""With more partial results than this, a second round of shuffles is shorter than a thread reading them all."""
_SYMMETRIC_ON_INTEGERS: Final = ("min", "max", "and", "or", "xor")

State: TypeAlias = tuple[Load, ...]


def _numbered(indices: Sequence[Var], extents: Sequence[Expr]) -> Expr:
    """The first index runs fastest."""
    return build.linear([(index * build.product(extents[:n]), 1) for n, index in enumerate(indices)])


def _is_power_of_two(number: Expr) -> bool:
    return isinstance(number, Const) and not number.value & number.value - 1


def _store(states: Sequence[State], values: Sequence[Sequence[Expr]]) -> Stmt:
    pairs = [pair for state, new in zip(states, values, strict=True) for pair in zip(state, new, strict=True)]
    return Store(tuple([Write(element.buffer, element.children, value) for element, value in pairs]))


@dataclass(frozen=True, slots=True)
class _Team:
    """`width` threads whose numbers in the block lie `stride` apart. This thread is their number `member`.

    They differ along a run of neighbouring `axes`. Unless the team `may_shuffle`, it meets only in shared memory.
    """

    axes: slice
    member: Expr
    width: Expr
    stride: Expr
    may_shuffle: bool = True

    @property
    def is_regular(self) -> bool:
        """Whether all warps hold equally many members, in lanes that differ only in some bits."""
        fills_warps = build.linear_parts(self.width * self.stride % WARP) == ((), 0)
        return _is_power_of_two(self.stride) and (_is_power_of_two(self.width) or fills_warps)


class Reductions:
    """Spells out the reductions of one launch."""

    def __init__(self, shape: tuple[Expr, ...], numbering: Numbering, facts: Facts, capability: int) -> None:
        self._shape, self._numbering, self._facts = shape, numbering, facts
        self._has_float_extremes = capability >= 80
        self._thread, self._threads = _numbered(THREAD_INDICES, shape), build.product(shape)
        self._lane = self._thread % WARP
        is_whole = self._threads % WARP is ZERO
        self._lanes = Const(WARP) if is_whole else build.minimum(WARP, self._threads - self._thread // WARP * WARP)

    def spell_out(self, group: Sequence[AllReduce], *, repeats: bool) -> Stmt:
        """The group's elements share their barriers. `repeats` says that it is inside a loop."""
        first = group[0]
        states = [tuple([Load(buffer, part.indices) for buffer in part.buffers]) for part in group]
        if first.width:
            run = _Team(slice(1), THREAD_INDICES[0] % first.width, Const(first.width), ONE)
            return tidy(self._within_warp(run, states, first.reducer), self._facts)
        steps = [self._along(team, states, first.reducer, repeats) for team in self._teams(first.axes)]
        return tidy(block(steps), self._facts)

    def _teams(self, axes: Sequence[Var]) -> Iterator[_Team]:
        """One for each run of neighbouring axes, to be reduced in turn."""
        is_taken = [index in axes or extent is ONE for index, extent in zip(THREAD_INDICES, self._shape, strict=True)]
        runs = [list(members) for taken, members in groupby(range(3), is_taken.__getitem__) if taken]
        for number, run in enumerate([slice(run[0], run[-1] + 1) for run in runs]):
            extents, stride = self._shape[run], build.product(self._shape[: run.start])
            team = _Team(run, _numbered(THREAD_INDICES[run], extents), build.product(extents), stride)
            if team.width is not ONE:
                # Later teams hold equal values, and must round alike even if warps divide them at other members.
                yield replace(team, may_shuffle=not number or team.is_regular)

    def _along(self, team: _Team, states: list[State], reducer: Reducer, repeats: bool) -> Stmt:
        span = team.width * team.stride
        if proves(self._facts, self._threads <= WARP) or (isinstance(span, Const) and WARP % span.value == 0):
            return self._within_warp(team, states, reducer)
        slots = self._shape_of_slots(team)
        count = min(self._facts.upper(build.product(slots)), MOST_THREADS_PER_BLOCK)
        step = max(_MOST_EXCHANGED_BYTES // int(count * sum(element.dtype.bytes for element in states[0])), 1)
        groups = [states[start : start + step] for start in range(0, len(states), step)]
        exchanges = [self._between_warps(team, group, reducer, repeats) for group in groups]
        return block([self._gather(team, states, reducer) if team.may_shuffle else NOTHING, *exchanges])

    def _fresh(self, states: list[State], role: str, place: tuple[Expr, ...] = ()) -> list[State]:
        buffers = [self._numbering.buffer(f"{element.buffer.name}.{role}", element.dtype) for element in states[0]]
        return [tuple([Load(buffer, (Const(n), *place)) for buffer in buffers]) for n in range(len(states))]

    def _shuffled(self, name: str, states: list[State], which: Expr) -> list[list[Expr]]:
        return [[Op(name, (element, which, self._lanes), element.dtype) for element in state] for state in states]

    def _gather(self, team: _Team, states: list[State], reducer: Reducer) -> Stmt:
        """Leaves what a warp has of a team in the first of its members there."""
        # A reducer may read an operand in one branch only, and the whole warp must shuffle. So shuffles are stored.
        others, steps = self._fresh(states, "other"), list[Stmt]()
        merge = _merged(reducer, states, others)
        for distance in (1, 2, 4, 8, 16):
            gap = team.stride * distance
            if proves(self._facts, gap >= WARP) or proves(self._facts, team.width <= distance):
                break
            if team.is_regular:
                steps += [_store(others, self._shuffled("shuffle_xor", states, gap)), merge]
            else:
                has_partner = (self._lane + gap < WARP) & (team.member + distance < team.width)
                source = build.select(has_partner, self._lane + gap, self._lane)
                steps += [_store(others, self._shuffled("shuffle_from", states, source)), when(has_partner, merge)]
        return _allocated(others, (), "register", block(steps))

    def _within_warp(self, team: _Team, states: list[State], reducer: Reducer) -> Stmt:
        gather = self._gather(team, states, reducer)
        if team.is_regular and _is_symmetric(reducer, has_float_extremes=self._has_float_extremes):
            return gather
        first = self._lane - team.member * team.stride
        return block([gather, _store(states, self._shuffled("shuffle_from", states, first))])

    def _shape_of_slots(self, team: _Team) -> tuple[Expr, ...]:
        """Each team has a slot for every warp that it reaches into."""
        span = team.width * team.stride
        warps = span // WARP if team.is_regular else (span - team.stride) // WARP + 2
        count = build.minimum(warps, team.width) if team.may_shuffle else team.width
        return build.product(self._shape[team.axes.stop :]), count, team.stride

    def _between_warps(self, team: _Team, states: list[State], reducer: Reducer, repeats: bool) -> Stmt:
        shape, axes = self._shape_of_slots(team), team.axes
        shares_warps = team.stride < WARP if team.may_shuffle else FALSE
        inner, outer = [_numbered(THREAD_INDICES[s], self._shape[s]) for s in (slice(axes.start), slice(axes.stop, 3))]
        if team.is_regular:
            own, count = team.member // build.maximum(Const(WARP) // team.stride, 1), shape[1]
        else:
            first = self._thread - team.member * team.stride
            last = first + (team.width - 1) * team.stride
            own = build.select(shares_warps, self._thread // WARP - first // WARP, team.member)
            count = build.select(shares_warps, last // WARP - first // WARP + 1, team.width)
        written = self._fresh(states, "partial", (outer, own, inner))

        def partials(slot: Expr) -> list[State]:
            return [tuple([Load(e.buffer, (e.children[0], outer, slot, inner)) for e in state]) for state in written]

        leads = ~shares_warps | (self._lane < team.stride) | (team.member <= 0)
        publish = Produce(written[0][0].buffer.name, when(leads, _store(written, states)))
        if team.is_regular and team.stride is ONE and isinstance(count, Const) and count.value > _MOST_READ_IN_TURN:
            width = Const(1 << (count.value - 1).bit_length())
            second = _Team(axes, self._lane % width, width, ONE)
            nothing = _store(states, [reducer.identity] * len(states))
            take = when(second.member < count, _store(states, partials(second.member)), nothing)
            collect = [take, self._within_warp(second, states, reducer)]
        else:
            slot = self._numbering.variable("warp")
            rest = For(slot, ONE, count, _merged(reducer, states, partials(slot)), reduces=True)
            collect = [_store(states, partials(ZERO)), rest]
        # In a loop, a slow thread may still be reading the last step's slots.
        return _allocated(written, shape, "shared", block([*[Barrier()] * repeats, publish, Barrier(), *collect]))


def _merged(reducer: Reducer, states: list[State], others: list[State]) -> Stmt:
    return _store(states, [combined(reducer, *pair) for pair in zip(states, others, strict=True)])


def _allocated(states: list[State], shape: tuple[Expr, ...], scope: Scope, body: Stmt) -> Stmt:
    buffers: list[Buffer] = [element.buffer for element in states[0]]
    for buffer in buffers:
        body = Allocate(buffer, (Const(len(states)), *shape), scope, body)
    return body


def _is_symmetric(reducer: Reducer, *, has_float_extremes: bool) -> bool:
    """Whether swapping its operands changes no bit, so that a butterfly leaves the same total in every lane.

    The instructions for the least and the greatest `f32`, where there are those, order the zeros and have one NaN.
    """
    return all(
        isinstance(formula, Op)
        and set(formula.children) == {left, right}
        and (
            formula.name in ("add", "mul")
            or (formula.name in _SYMMETRIC_ON_INTEGERS and not left.dtype.is_float)
            or (formula.name in ("min", "max") and left.dtype is F32 and has_float_extremes)
        )
        for formula, left, right in zip(reducer.combine, reducer.left, reducer.right, strict=True)
    )
