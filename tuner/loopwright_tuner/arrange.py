"""The rules for a stage's own loops: its tile, the walk over tiles, unrolling, and where the reduction goes."""

from dataclasses import replace
from math import ceil, prod
from typing import Final

from loopwright_compiler.ir.expr import Var
from loopwright_runtime.target import Target
from loopwright_tuner.blocks import length_of_piece
from loopwright_tuner.costs import Costs
from loopwright_tuner.draft import Draft
from loopwright_tuner.nests import Arrangement
from loopwright_tuner.structure import Profile, Region
from loopwright_tuner.tiles import SHORT_LOOP, Tile

_LARGEST_UNROLLED_STEP: Final = 128
"""The instructions that the model lets one step of a reduction come to, by unrolling."""


class Arranger:
    def __init__(self, draft: Draft, costs: Costs, target: Target) -> None:
        self._draft, self._costs, self._target = draft, costs, target

    def arrange(self, profile: Profile, region: Region) -> Arrangement:
        name, weight = profile.stage.name, self._costs.weight(profile)
        tiles = self._costs.tiles(profile, region)
        if profile.stage.reduction is None:
            return self._pointwise(profile, region, tiles)
        tile, lengths = self._draft.choose(name, "tile", tiles, 3 * weight), profile.lengths_of(region)
        steps = {axis: tile.length(axis) for axis in profile.stage.axes}
        arrangement = self._unrolled(profile, Arrangement(tile, steps))
        if tile.vector in steps and sum(lengths[axis] > step for axis, step in steps.items()) > 1:
            arrangement = replace(arrangement, vector_first=self._draft.choose(name, "order", [False, True], weight))
        return replace(arrangement, chunk=self._chunk(profile, tile))

    def _pointwise(self, profile: Profile, region: Region, tiles: list[Tile]) -> Arrangement:
        name, weight, vector = profile.stage.name, self._costs.weight(profile), tiles[0].vector
        across = self._costs.models[name].reads.axis_across(vector)
        if across is None or vector is None:
            tile = self._draft.choose(name, "tile", tiles[:4], weight)
            steps = {axis: 1 for axis in profile.stage.axes if axis is not tile.vector}
            if (sharing := self._axis_that_shares(profile, region, tile)) is not None:
                steps[sharing] = self._draft.choose(name, "sharers", [4, 1, 2], weight)
            return Arrangement(tile, steps)
        # A transposition goes in squares, so that a cache line is used up before it is evicted.
        sides = [16, 8, 4] if profile.work <= 4 and not self._draft.pipeline.sizes else [4, 8]
        squares = [Tile(vector, tiles[0].lanes, vectors, across, rows) for rows in sides for vectors in (1, 2)]
        tile = self._draft.choose(name, "tile", squares, weight)
        steps = {axis: tile.length(axis) for axis in profile.stage.axes}
        return Arrangement(tile, steps, vector_first=self._draft.choose(name, "order", [False, True], weight))

    def _axis_that_shares(self, profile: Profile, region: Region, tile: Tile) -> Var | None:
        """An outer axis whose steps all go through one table of short rows that is too large for the first cache.

        A few of them can take each row together, as the heads of a model do with a table of positions.
        """
        axes, lengths = profile.stage.axes, profile.lengths_of(region)
        for access in profile.accesses:
            moving = [axis for axis in axes if axis in access.variables]
            if len(moving) < 2 or moving[-1] is not tile.vector:
                continue
            row_bytes = lengths[moving[-1]] * access.buffer.dtype.bytes
            if 4 * row_bytes <= self._target.l1_bytes < row_bytes * prod(lengths[axis] for axis in moving[:-1]):
                outer = [axis for axis in axes[: axes.index(moving[-2])] if axis not in moving and lengths[axis] >= 4]
                if outer:
                    return outer[-1]
        return None

    def _unrolled(self, profile: Profile, arrangement: Arrangement) -> Arrangement:
        name, tile, weight = profile.stage.name, arrangement.tile, self._costs.weight(profile)
        step = tile.vectors * tile.rows * (2 if tile.is_paired else max(profile.work, len(profile.accesses) / 2))
        # With symbolic sizes every partial tile needs general code, which is several times as long.
        largest = _LARGEST_UNROLLED_STEP / (6 if self._draft.pipeline.sizes else 1)
        sizes = [step]
        for variable in reversed(profile.stage.reduction_variables):
            if profile.longest[variable] > SHORT_LOOP or variable is tile.vector or sizes[-1] > 4 * largest:
                break
            sizes.append(sizes[-1] * profile.longest[variable])
        if len(sizes) > 1:
            fitting = [count for count, size in enumerate(sizes) if size <= largest]
            options = [*fitting[::-1], *range(len(sizes))]
            return replace(arrangement, windows=self._draft.choose(name, "windows", options, weight))
        if tile.vector in profile.lengths or step > largest / 2:
            return arrangement
        options = [2, 4, 1] if profile.extents[profile.stage.reduction_variables[-1]] >= 32 else [1, 2, 4]
        return replace(arrangement, unroll=self._draft.choose(name, "unroll", options, weight))

    def _chunk(self, profile: Profile, tile: Tile) -> int | None:
        """So that what a row of tiles shares stays in the first cache, or that few rows are streamed at once."""
        first = profile.stage.reduction_variables[0]
        extent = profile.extents[first]
        if tile.vector not in profile.stage.axes or profile.lengths[first].from_data or extent <= SHORT_LOOP:
            return None
        shared = [a.buffer for a in profile.accesses if tile.vector not in a.variables and first in a.variables]
        if shared:
            size = profile.terms * tile.rows * sum(buffer.dtype.bytes for buffer in shared)
            fitting = ceil(size / (0.8 * self._target.l1_bytes))
            panel = ceil(
                profile.terms * tile.length(tile.vector) * shared[0].dtype.bytes / (0.5 * self._target.l1_bytes)
            )
            counts = (fitting, 2 * fitting, max(panel, 4 * fitting), 1)
            options = [None if count == 1 else length_of_piece(extent, 4, count) for count in counts]
            if self._costs.models[profile.stage.name].reads.streams_rows(tile.vector):
                options = [16, 8, 32, *options[:1]]
        else:
            options = [None, 8, 4] if extent <= 64 else [8, 16, None, 4]
        options = [chunk for chunk in options if chunk is None or chunk < extent]
        return self._draft.choose(profile.stage.name, "chunk", options, self._costs.weight(profile))
