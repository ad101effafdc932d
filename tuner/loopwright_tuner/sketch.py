"""Derives a schedule from an operator's structure, asking a chooser wherever the hardware model may be wrong.

Stages are taken from the results backward. One at the root is cut into blocks for the threads. Every other is computed
in the loop of its readers where that costs least, or else becomes a root itself. Each then gets a register tile.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from math import ceil, lcm, prod
from typing import Final

from loopwright_compiler import Problem
from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.expr import FALSE, Buffer, Var
from loopwright_runtime.target import Target
from loopwright_tuner.blocks import (
    CYCLES_PER_FAR_BYTE,
    CYCLES_TO_SHARE,
    MOST_FUSED,
    BlockModel,
    cycles_at_root,
    length_of_piece,
    stored_bytes,
)
from loopwright_tuner.draft import Chooser, Draft
from loopwright_tuner.nests import Arrangement, NestWriter, Site, write_packing
from loopwright_tuner.rewrites import factor_long_reductions, inline_cheap_stages
from loopwright_tuner.structure import Graph, Profile, Region, hull
from loopwright_tuner.tiles import SHORT_LOOP, Packing, Tile, TileModel

_TILE_CHOICES: Final = 12
_CYCLES_PER_VISIT: Final = 12
_LARGEST_UNROLLED_STEP: Final = 128
"""The instructions that the model lets one step of a reduction come to, by unrolling."""


def default_schedule(problem: Problem, target: Target) -> str:
    """The model's first choice at every knob."""
    return write_schedule(problem, target, lambda _: 0)


@deep_recursion()
def write_schedule(problem: Problem, target: Target, chooser: Chooser) -> str:
    if problem.pipeline.has_work is FALSE:
        return ""
    draft = Draft(problem.pipeline, chooser)
    inline_cheap_stages(draft)
    factor_long_reductions(draft, target)
    _Sketch(draft, target).write()
    return draft.text


def _lengths(profile: Profile, region: Region) -> dict[Var, float]:
    return {axis: round(region[axis].length) for axis in profile.stage.axes}


class _Sketch:
    def __init__(self, draft: Draft, target: Target) -> None:
        self._draft, self._target = draft, target
        graph = self._graph = Graph(draft.stages, draft.pipeline)
        self._models = {name: TileModel(profile, graph, target) for name, profile in graph.profiles.items()}
        self._tiles = {name: model.ranked(model.profile.extents, _TILE_CHOICES) for name, model in self._models.items()}
        self._cycles = {
            name: model.cycles(self._tiles[name][0], model.profile.extents) for name, model in self._models.items()
        }
        self._sites: dict[str, list[Site]] = {}
        """For each stage that has been written: the loops around it, then its own."""
        self._regions: dict[Site, dict[str, Region]] = {}
        self._settled: dict[str, tuple[Arrangement, Site | None]] = {}
        """The stages whose arrangement and place came with their reader's."""

    def _weight(self, profile: Profile) -> float:
        return 0.03 + self._cycles[profile.stage.name] / sum(self._cycles.values())

    def write(self) -> None:
        for name, profile in self._graph.profiles.items():
            arrangement, site = self._settled.get(name) or (None, self._place(profile))
            if site is None:
                self._write_root(profile)
                continue
            self._draft.write(f"{name}.compute_at({site.stage}, {site.loop})")
            around = self._common_sites(profile)
            around = around[: around.index(site) + 1]
            region = self._region_at(profile, site)
            self._write_loops(profile, arrangement or self._arrange(profile, region), region, around)

    # Where a stage is computed

    def _common_sites(self, profile: Profile) -> list[Site]:
        paths = [self._sites_for(reader, profile) for reader in self._graph.readers(profile)]
        return [sites[0] for sites in zip(*paths, strict=False) if all(site is sites[0] for site in sites)]

    def _sites_for(self, reader: Profile, profile: Profile) -> list[Site]:
        outside_terms = (*reader.lengths.values(), *reader.stage.values)
        needs_early = any(not expr.buffers.isdisjoint(profile.stage.buffers) for expr in outside_terms)
        name = reader.stage.name
        return [site for site in self._sites[name] if not (needs_early and site.in_reduction and site.stage == name)]

    def _region_at(self, profile: Profile, site: Site) -> Region:
        regions = self._regions.setdefault(site, {site.stage: site.region})
        if profile.stage.name not in regions:
            for reader in self._graph.readers(profile):
                self._region_at(reader, site)
            regions[profile.stage.name] = self._graph.region(profile, regions)
        return regions[profile.stage.name]

    def _place(self, profile: Profile) -> Site | None:
        name, model = profile.stage.name, self._models[profile.stage.name]
        if profile.stage.results:
            return None
        costs: dict[Site | None, float] = {
            None: cycles_at_root(profile, self._cycles[name])
            + self._cycles_to_hold(self._shared_bytes(profile, profile.whole))
        }
        sites = self._common_sites(profile)
        # One function that holds many stages is slow to compile, and their borders add up.
        is_full = sites and sum(path[:1] == sites[:1] for path in self._sites.values()) > MOST_FUSED
        for site in [] if is_full else sites:
            region = self._region_at(profile, site)
            cycles = min(model.cycles(tile, _lengths(profile, region)) for tile in self._tiles[name])
            held = stored_bytes(profile, region) + self._shared_bytes(profile, region)
            costs[site] = site.trips * (cycles + self._cycles_to_hold(held))
        return self._cheapest(name, "place", costs, self._weight(profile))

    def _shared_bytes(self, profile: Profile, region: Region) -> float:
        """What the stage reads that another stage has just written, or is about to read again."""
        graph = self._graph
        shared = [a for a in profile.accesses if a.buffer in graph.makers or len(graph.readers_of(a.buffer)) > 1]
        boxes = {a.buffer: hull(profile.reach([a], region), graph.shape(a.buffer)) for a in shared}
        return sum(prod(span.length for span in box) * buffer.dtype.bytes for buffer, box in boxes.items())

    def _cycles_to_hold(self, size: float) -> float:
        beyond = max(size - self._target.l1_bytes / 2, 0) / 2 + 3 * max(size - self._target.l2_bytes / 2, 0)
        return _CYCLES_PER_VISIT + CYCLES_PER_FAR_BYTE * beyond

    def _cheapest(self, name: str, knob: str, costs: Mapping[Site | None, float], weight: float) -> Site | None:
        # Loops of one step make equal places. Of those, the innermost leaves the most choice to the stage's producers.
        distinct = {round(cost): site for site, cost in costs.items()}
        affordable = min(distinct) + sum(self._cycles.values())
        return self._draft.choose(
            name, knob, [distinct[cost] for cost in sorted(distinct) if cost <= affordable], weight + 0.2
        )

    # How its loops are arranged

    def _arrange(self, profile: Profile, region: Region) -> Arrangement:
        name, model, weight = profile.stage.name, self._models[profile.stage.name], self._weight(profile)
        lengths = _lengths(profile, region)
        is_whole = all(lengths[axis] == profile.extents[axis] for axis in lengths)
        tiles = self._tiles[name] if is_whole else model.ranked(lengths, _TILE_CHOICES)
        if profile.stage.reduction is None:
            tile = self._draft.choose(name, "tile", tiles[:4], weight)
            steps = {axis: 1 for axis in profile.stage.axes if axis is not tile.vector}
            if (across := model.axis_across(tile.vector)) is not None and tile.vector is not None:
                # A transposition goes in squares, so that a cache line is used up before it is evicted.
                side = self._draft.choose(name, "square", [16, 32, 8, 64], weight)
                steps = {**steps, across: side, tile.vector: tile.length(tile.vector)}
            return Arrangement(tile, steps)
        tile = self._draft.choose(name, "tile", tiles, 3 * weight)
        steps = {axis: tile.length(axis) for axis in profile.stage.axes}
        arrangement = self._unrolled(profile, Arrangement(tile, steps))
        if tile.vector in steps and sum(lengths[axis] > step for axis, step in steps.items()) > 1:
            arrangement = replace(arrangement, vector_first=self._draft.choose(name, "order", [False, True], weight))
        return replace(arrangement, chunk=self._chunk(profile, tile))

    def _unrolled(self, profile: Profile, arrangement: Arrangement) -> Arrangement:
        name, tile, weight = profile.stage.name, arrangement.tile, self._weight(profile)
        step = tile.vectors * tile.rows * max(profile.work, len(profile.accesses) / 2)
        # With symbolic sizes every partial tile needs general code, which is several times as long.
        largest = _LARGEST_UNROLLED_STEP / (6 if self._draft.pipeline.sizes else 1)
        sizes = [step]
        for variable in reversed(profile.stage.reduction_variables):
            if not profile.longest[variable] <= SHORT_LOOP or variable is tile.vector or sizes[-1] > 4 * largest:
                break
            sizes.append(sizes[-1] * profile.longest[variable])
        if len(sizes) > 1:
            options = sorted(
                range(len(sizes)),
                key=lambda count: (sizes[count] > largest, count if sizes[count] > largest else -count),
            )
            return replace(arrangement, windows=self._draft.choose(name, "windows", options, weight))
        if tile.vector in profile.lengths or step > largest / 2:
            return arrangement
        is_long = profile.extents[profile.stage.reduction_variables[-1]] >= 32
        return replace(
            arrangement, unroll=self._draft.choose(name, "unroll", [2, 4, 1] if is_long else [1, 2, 4], weight)
        )

    def _chunk(self, profile: Profile, tile: Tile) -> int | None:
        """So that what a row of tiles shares stays in the first cache, or that few rows are streamed at once."""
        first = profile.stage.reduction_variables[0]
        extent = profile.extents[first]
        if tile.vector not in profile.stage.axes or profile.lengths[first].from_data or extent <= SHORT_LOOP:
            return None
        shared = [
            access for access in profile.accesses if tile.vector not in access.variables and first in access.variables
        ]
        if not shared:
            options = [None, 8, 4] if extent <= 64 else [8, 16, None, 4]
        else:
            per_step = profile.terms / extent * sum(access.buffer.dtype.bytes * tile.rows for access in shared)
            fitting = ceil(extent * per_step / (0.8 * self._target.l1_bytes))
            options = [
                None if n == 1 else length_of_piece(extent, 4, n) for n in (fitting, 2 * fitting, 4 * fitting, 1)
            ]
        options = [chunk for chunk in options if chunk is None or chunk < extent]
        return self._draft.choose(profile.stage.name, "chunk", options or [None], self._weight(profile))

    def _lead(self, root: Profile) -> tuple[Profile, dict[Var, Var]] | None:
        """The costliest reduction of which the root is only an epilogue, and the root's axis for each of its own."""
        leads: list[tuple[Profile, dict[Var, Var]]] = []
        for access in root.accesses if root.stage.reduction is None else ():
            maker = self._graph.makers.get(access.buffer)
            if not maker or not maker.stage.reduction or maker.stage.results or self._graph.readers(maker) != [root]:
                continue
            indices = [index.expr for index in access.indices]
            alike = [
                [index.expr for index in other.indices]
                for other in root.accesses
                if other.buffer in maker.stage.buffers
            ]
            axes = {
                own: axis
                for own, index in zip(maker.stage.axes, indices, strict=True)
                for axis in root.stage.axes
                if index is axis
            }
            if len(set(axes.values())) == len(indices) == len(root.stage.axes) > 0 and all(
                other == indices for other in alike
            ):
                leads.append((maker, axes))
        return max(leads, key=lambda lead: self._cycles[lead[0].stage.name], default=None)

    def _write_root(self, root: Profile) -> None:
        name = root.stage.name
        arrangement = self._arrange(root, root.whole)
        tile = arrangement.tile
        granule = {axis: arrangement.steps.get(axis, tile.length(axis)) for axis in root.stage.axes}
        leader, led = root, arrangement
        if lead := self._lead(root):
            leader, led = lead[0], self._arrange(lead[0], lead[0].whole)
            for own, axis in lead[1].items():
                width = tile.lanes if axis is tile.vector else 1
                granule[axis] = led.tile.length(own) if own is led.tile.vector else lcm(led.tile.length(own), width)
            if not led.chunk:
                is_first = (
                    led.vector_first and led.tile.vector is not None and lead[1].get(led.tile.vector) is tile.vector
                )
                arrangement = replace(arrangement, steps=granule, vector_first=is_first)
        blocks = self._blocks(root, granule, leader, led)
        is_parallel = self._target.threads > 1
        self._write_loops(root, replace(arrangement, blocks=blocks, is_parallel=is_parallel), root.whole, [])
        if lead:
            sites = self._sites[name]
            has_blocks = any(blocks[axis] < root.extents[axis] or axis not in root.fixed for axis in blocks)
            if not led.chunk or has_blocks:
                self._settled[leader.stage.name] = led, sites[0 if led.chunk else -1]
            else:
                self._tiles[leader.stage.name] = [led.tile]
                self._settled[leader.stage.name] = led, None

    def _blocks(self, root: Profile, granule: Mapping[Var, int], leader: Profile, led: Arrangement) -> dict[Var, int]:
        packing: dict[Buffer, float] = {}
        panels: dict[Buffer, float] = {}
        for name, model in self._models.items():
            profile = model.profile
            tile, chunk = (led.tile, led.chunk) if profile is leader else (self._tiles[name][0], None)
            packing |= {
                p.buffer: p.cycles_per_element for p in model.packings(tile.vector, is_vector=True) if p.is_wanted
            }
            for access in profile.accesses if tile.row_axis is not None else ():
                across = tile.vector if profile is leader and led.vector_first else tile.row_axis
                if across not in access.variables:
                    panels[access.buffer] = (
                        chunk / profile.extents[profile.stage.reduction_variables[0]] if chunk else 1
                    )
        best = BlockModel(root, self._graph, self._target, self._cycles, packing, panels).best(granule)
        blocks: dict[Var, int] = {}
        for number, (axis, length) in enumerate(best.items()):
            extent, pieces = root.extents[axis], ceil(root.extents[axis] / length)
            counts = (
                pieces,
                2 * pieces,
                ceil(pieces / 2),
                4 * pieces,
                ceil(pieces / 4),
                ceil(1.5 * pieces),
                16 * pieces,
            )
            options = [length, *[length_of_piece(extent, granule[axis], count) for count in counts[1:]]]
            blocks[axis] = self._draft.choose(root.stage.name, f"block{number}", options, 0.2 + self._weight(leader))
        # An axis of unknown length that is not worth cutting stays whole, however long it turns out.
        return {axis: length for axis, length in blocks.items() if length < root.extents[axis]}

    def _write_loops(self, profile: Profile, arrangement: Arrangement, region: Region, around: list[Site]) -> None:
        writer = NestWriter(self._draft, profile, region, around[-1].trips if around else 1)
        writer.write(arrangement)
        self._sites[profile.stage.name] = [*around, *writer.sites]
        model, tile = self._models[profile.stage.name], arrangement.tile
        for packing in (*model.packings(tile.vector, is_vector=True), *model.packings(tile.row_axis, is_vector=False)):
            self._pack(profile, packing, tile, region)

    def _pack(self, reader: Profile, packing: Packing, tile: Tile, region: Region) -> None:
        draft, buffer, name = self._draft, packing.buffer, reader.stage.name
        access = next(access for access in reader.accesses if access.buffer is buffer)
        role = f"pack{reader.accesses.index(access)}"
        if buffer in self._graph.makers or not draft.choose(
            name, role, [packing.is_wanted, not packing.is_wanted], self._weight(reader)
        ):
            return
        copy = draft.new_stage(f"{buffer.name}_packed", name, role)
        draft.apply(f'{copy} = {buffer.name}.cache_read("global", readers=[{name}])')
        shape = self._graph.shape(buffer)
        site: Site | None = None
        if buffer in draft.pipeline.constants:
            draft.write(f"{copy}.precompute()")
        else:
            size = prod(shape) * buffer.dtype.bytes
            costs: dict[Site | None, float] = {
                None: prod(shape) * packing.cycles_per_element + 4 * CYCLES_PER_FAR_BYTE * size + CYCLES_TO_SHARE
            }
            for place in self._sites[name]:
                elements = prod(
                    span.length for span in hull(reader.reach([access], self._region_at(reader, place)), shape)
                )
                costs[place] = place.trips * (
                    elements * packing.cycles_per_element + self._cycles_to_hold(elements * buffer.dtype.bytes)
                )
            if site := self._cheapest(copy, "place", costs, self._weight(reader)):
                draft.write(f"{copy}.compute_at({site.stage}, {site.loop})")
        write_packing(draft, copy, packing, reader, tile, is_parallel=site is None and self._target.threads > 1)
