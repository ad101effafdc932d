"""Writes one stage's loops: blocks, chunks of the reduction, the walk over tiles, and the tile itself."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import ceil

from loopwright_compiler.ir.expr import Var
from loopwright_tuner.draft import Draft
from loopwright_tuner.structure import Profile, Region, Span
from loopwright_tuner.tiles import Packing, Tile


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
        # The outer of a tile's two loops is the one whose operands need not all stay in registers.
        inside.sort(key=lambda axis: (axis is tile.vector) == (tile.vectors <= tile.rows or not stage.reduction))
        for place, variable in enumerate(reversed(stage.reduction_variables)):
            if variable is not tile.vector and variable in self._rest and place < arrangement.windows:
                self._marks.append(f"unroll({self._rest[variable]})")
        for variable in stage.reduction_variables:
            is_last = variable is stage.reduction_variables[-1]
            if is_last and arrangement.unroll > 1 and not arrangement.windows and variable is not tile.vector:
                self._order.append(self._peel(variable, arrangement.unroll, "run"))
                self._marks.append(f"unroll({self._rest[variable]})")
            self._order += [self._rest[variable]] if variable in self._rest else []
        self._order += [self._rest[axis] for axis in inside]
        if stage.reduction and tile.row_axis in inside and tile.row_axis is not None:
            self._marks.append(f"unroll({self._rest[tile.row_axis]})")
        if tile.vector is not None and tile.vector in self._rest:
            is_split = tile.vector in arrangement.steps
            lanes = "" if is_split or tile.vectors == 1 else f", {tile.length(tile.vector)}"
            self._marks.append(f"vectorize({self._rest[tile.vector]}{lanes})")


def write_packing(draft: Draft, name: str, packing: Packing, reader: Profile, tile: Tile, *, is_parallel: bool) -> None:
    """Lays a copy out in panels, so that a tile reads it from front to back."""
    access = next(access for access in reader.accesses if access.buffer is packing.buffer)
    labels = [axis.label for axis in draft.stage(name).axes]
    panel, lane = draft.split(name, labels[packing.dimension], tile.length(packing.axis), "panel", "lane")
    others = [
        (label, index)
        for n, (label, index) in enumerate(zip(labels, access.indices, strict=True))
        if n != packing.dimension
    ]
    outside = [label for label, index in others if reader.lengths.keys().isdisjoint(index.slopes)]
    inside = [label for label, _ in others if label not in outside]
    stored = [*outside, panel, *inside, lane]
    draft.write(f"{name}.layout({', '.join(stored)})")
    # A source whose rows run along the panels is read row by row, and any other panel by panel.
    order = [*outside, *inside, panel, lane] if packing.dimension == len(labels) - 1 else stored
    draft.write(f"{name}.reorder({', '.join(order)})")
    draft.write(f"{name}.{'vectorize' if packing.axis is tile.vector else 'unroll'}({lane})")
    if is_parallel:
        tasks = order[: len(outside) + 1]
        task = draft.new_loop(name, "task") if len(tasks) > 1 else tasks[0]
        if len(tasks) > 1:
            draft.write(f"{task} = {name}.fuse({', '.join(tasks)})")
        draft.write(f"{name}.parallel({task})")
