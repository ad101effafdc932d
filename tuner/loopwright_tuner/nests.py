"""Writes one stage's loops: blocks, chunks of the reduction, the walk over tiles, and the tile itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil

from loopwright_compiler.ir.expr import Var
from loopwright_compiler.schedule.tensorize import DOT_TERMS, PAIRWISE_DOT
from loopwright_tuner.draft import Draft
from loopwright_tuner.structure import Profile, Region, Span
from loopwright_tuner.tiles import Tile


@dataclass(frozen=True, slots=True, eq=False)
class Site:
    """A loop that other stages could be computed in. Its body runs `trips` times, for this `region` of its stage."""

    stage: str
    loop: str
    trips: float
    region: Region
    in_reduction: bool = False


@dataclass(frozen=True, slots=True)
class Arrangement:
    """`steps` are the lengths in which the axes are walked, inside `blocks`, which only a stage at the root has.

    `chunk` cuts the first reduction loop, and puts its outer part outside the walk. The last `windows` reduction loops
    are unrolled whole; without any, the last is unrolled `unroll` times.
    """

    tile: Tile
    steps: Mapping[Var, int]
    blocks: Mapping[Var, int] = field(default_factory=dict)
    vector_first: bool = False
    chunk: int | None = None
    windows: int = 0
    unroll: int = 1
    is_parallel: bool = False


class NestWriter:
    """`trips` and `region` say how often, and over what, the stage is computed."""

    def __init__(self, draft: Draft, profile: Profile, region: Region, trips: float) -> None:
        self._draft, self._profile, self._name = draft, profile, profile.stage.name
        self._region, self._trips = {**profile.whole, **region}, trips
        self._rest = {variable: variable.label for variable in profile.extents}
        """The loop that covers what is left of each variable."""
        self._order: list[str] = []
        self._marks: list[str] = []
        self.sites: list[Site] = []

    def _peel(self, variable: Var, length: int, role: str) -> str:
        """Takes off the loop that walks a variable in steps of `length`, and notes what one step covers."""
        span = self._region[variable]
        self._trips *= ceil(span.length / length) if length > 1 else span.length
        self._region = {
            **self._region,
            variable: Span(span.centre, span.length / ceil(span.length / length) if length > 1 else 1),
        }
        if length == 1:
            return self._rest.pop(variable)
        label = variable.label
        inner = f"{label}_in" if role != "block" else f"{label}_rest"
        outer, self._rest[variable] = self._draft.split(
            self._name, self._rest[variable], length, f"{label}_{role}", inner
        )
        return outer

    def _site(self, loop: str, *, in_reduction: bool = False) -> None:
        self.sites.append(Site(self._name, loop, self._trips, self._region, in_reduction))

    def write(self, arrangement: Arrangement) -> None:
        profile, tile, name = self._profile, arrangement.tile, self._name
        axes = profile.stage.axes
        tasks = [self._peel(axis, length, "block") for axis, length in arrangement.blocks.items()]
        self._order += tasks
        task = self._draft.new_loop(name, "task") if len(tasks) > 1 else tasks[0] if tasks else None
        if task:
            self._site(task)
        if arrangement.chunk:
            self._order.append(self._peel(profile.stage.reduction_variables[0], arrangement.chunk, "chunk"))
            self._site(self._order[-1], in_reduction=True)
        walked = [axis for axis in axes if axis in self._rest and axis in arrangement.steps]
        walked.sort(key=lambda axis: axis is not tile.vector or not arrangement.vector_first)
        for axis in walked:
            self._order.append(self._peel(axis, arrangement.steps[axis], "tile"))
            self._site(self._order[-1], in_reduction=bool(arrangement.chunk))
        self._write_tile(arrangement)
        if self._is_reordered():
            self._draft.write(f"{name}.reorder({', '.join(self._order)})")
        if len(tasks) > 1:
            self._draft.write(f"{task} = {name}.fuse({', '.join(tasks)})")
        for mark in [f"parallel({task})"] * bool(task and arrangement.is_parallel) + self._marks:
            self._draft.write(f"{name}.{mark}")

    def _is_reordered(self) -> bool:
        return len(self._order) > 1 and self._order != [variable.label for variable in self._profile.extents]

    def _write_tile(self, arrangement: Arrangement) -> None:
        tile, stage = arrangement.tile, self._profile.stage
        inside = [axis for axis in stage.axes if axis in self._rest]
        if stage.reduction:
            self._write_reduction(arrangement)
            # The outer of a tile's two loops is the one whose operands need not all stay in registers.
            inside.sort(key=lambda axis: (axis is tile.vector) == (tile.vectors <= tile.rows or tile.is_paired))
        else:
            # The rows of a transposition come last, side by side.
            inside.sort(key=lambda axis: (axis is tile.row_axis, axis is tile.vector))
            if (
                tile.row_axis is not None
                and tile.row_axis in inside
                and arrangement.steps.get(tile.row_axis) != tile.rows
            ):
                self._order.append(self._peel(tile.row_axis, tile.rows, "square"))
        self._order += [self._rest[axis] for axis in inside]
        if tile.row_axis in inside and tile.row_axis is not None:
            self._marks.append(f"unroll({self._rest[tile.row_axis]})")
        if tile.vector is None or tile.vector not in self._rest:
            return
        if tile.is_paired:
            self._order.append(self._rest[stage.reduction_variables[-1]])
            self._marks.append(f'tensorize({self._rest[tile.vector]}, "{PAIRWISE_DOT}")')
        else:
            is_split = tile.vector in arrangement.steps
            lanes = "" if is_split or tile.vectors == 1 else f", {tile.length(tile.vector)}"
            self._marks.append(f"vectorize({self._rest[tile.vector]}{lanes})")

    def _write_reduction(self, arrangement: Arrangement) -> None:
        """All its loops but the two steps that a paired tile takes at once."""
        tile, variables = arrangement.tile, self._profile.stage.reduction_variables
        terms = DOT_TERMS if tile.is_paired else 1
        for place, variable in enumerate(variables, -len(variables)):
            is_unrolled = variable is not tile.vector and -place <= arrangement.windows
            if place == -1 and arrangement.unroll > 1 and not arrangement.windows and variable is not tile.vector:
                self._order.append(self._peel(variable, arrangement.unroll * terms, "run"))
                is_unrolled = True
            if variable in self._rest:
                self._order.append(
                    self._peel(variable, terms, "pair") if place == -1 and terms > 1 else self._rest[variable]
                )
                self._marks += [f"unroll({self._order[-1]})"] * is_unrolled
