"""Derives a schedule from an operator's structure, asking a chooser wherever the hardware model may be wrong.

Stages are taken from the results backward. One at the root is cut into blocks for the threads. Every other is computed
in the loop of its readers where that costs least, or else becomes a root itself. Each then gets a register tile.
Attention may instead go online, by a rule of its own.
"""

from collections.abc import Mapping
from dataclasses import replace
from math import ceil, lcm
from typing import Final

from loopwright_compiler.ir.expr import Buffer, Var
from loopwright_runtime.target import Target
from loopwright_tuner.arrange import Arranger
from loopwright_tuner.blocks import BlockModel, length_of_piece
from loopwright_tuner.costs import Costs
from loopwright_tuner.draft import Draft
from loopwright_tuner.nests import Arrangement, NestWriter, Site
from loopwright_tuner.online import write_attentions
from loopwright_tuner.operands import Operands
from loopwright_tuner.packing import write_panels
from loopwright_tuner.placing import Placer
from loopwright_tuner.prefetching import Prefetcher
from loopwright_tuner.rewrites import buffer_transposed_results, factor_long_reductions, inline_cheap_stages
from loopwright_tuner.structure import Graph, Profile, Region

_OTHER_CUTS: Final = (2, 0.5, 4, 0.25, 1.5, 16)
"""The numbers of blocks to try along an axis, as multiples of the model's."""

_COLUMNS_TRANSPOSED: Final = 4


def write_cpu_schedule(draft: Draft, target: Target) -> None:
    written = write_attentions(draft, target)
    inline_cheap_stages(draft, kept=written)
    factor_long_reductions(draft, target, written)
    buffer_transposed_results(draft, target, written)
    _Sketch(draft, written, target).write()


class _Sketch:
    """The `written` stages have their loops and places already."""

    def __init__(self, draft: Draft, written: set[str], target: Target) -> None:
        self._draft, self._written, self._target = draft, written, target
        self._graph = Graph(draft.stages, draft.pipeline)
        self._costs = Costs(self._graph, target)
        self._arranger = Arranger(draft, self._costs, target)
        self._placer = Placer(draft, self._graph, self._costs, target)
        self._operands = Operands(draft, self._graph, self._costs, self._placer, target)
        self._prefetcher = Prefetcher(draft, self._graph, self._costs, target)
        self._transposed: set[str] = set()
        """The stages that are stored along their own vectors, and whose reader transposes them."""
        self._settled: dict[str, tuple[Arrangement, Site | None]] = {}
        """The stages whose arrangement and place came with their reader's."""

    def write(self) -> None:
        for name, profile in self._graph.profiles.items():
            if name in self._written:
                self._placer.paths[name] = []
                continue
            if is_constant := self._is_constant(profile):
                self._draft.write(f"{name}.precompute()")
            arrangement, site = self._settled.get(name) or (None, None if is_constant else self._placer.place(profile))
            around: list[Site] = []
            if site is not None:
                self._draft.write(f"{name}.compute_at({site.stage}, {site.loop})")
                around = self._placer.common_sites(profile)
                around = around[: around.index(site) + 1]
            if panels := self._operands.panels.get(name):
                is_parallel = site is None and self._target.threads > 1
                write_panels(
                    self._draft,
                    name,
                    panels.packing,
                    panels.reader,
                    panels.tile,
                    is_parallel=is_parallel,
                    is_once=is_constant,
                )
                self._placer.paths[name] = around
                continue
            region = self._placer.region_at(profile, site) if site else profile.whole
            arrangement = arrangement or self._arranger.arrange(profile, region)
            if site is None:
                self._write_root(profile, arrangement)
            else:
                self._write_loops(profile, arrangement, region, around)

    def _is_constant(self, profile: Profile) -> bool:
        return profile.stage.buffers[0] in self._graph.constants

    def _lead(self, root: Profile) -> tuple[Profile, dict[Var, Var]] | None:
        """The costliest reduction of which the root is only an epilogue, and the root's axis for each of its own."""
        makers = [self._graph.makers.get(access.buffer) for access in root.accesses if not root.stage.reduction]
        leads: list[tuple[Profile, dict[Var, Var]]] = []
        for maker in makers:
            if not maker or maker.stage.results or self._is_constant(maker) or maker.stage.name in self._written:
                continue
            if maker.stage.reduction and self._graph.readers(maker) == [root]:
                reads = [access for access in root.accesses if access.buffer in maker.stage.buffers]
                indices, *others = {tuple([index.expr for index in read.indices]) for read in reads}
                axes = [index for index in indices if isinstance(index, Var)]
                if not others and len(indices) == len(root.stage.axes) > 0 and set(axes) == set(root.stage.axes):
                    leads.append((maker, dict(zip(maker.stage.axes, axes, strict=True))))
        return max(leads, key=lambda lead: self._costs.cycles[lead[0].stage.name], default=None)

    def _write_root(self, root: Profile, arrangement: Arrangement) -> None:
        """An epilogue walks its points in the tiles of its reduction, which is computed at each."""
        tile = arrangement.tile
        granule = {axis: arrangement.steps.get(axis, tile.length(axis)) for axis in root.stage.axes}
        leader, led = root, arrangement
        if lead := self._lead(root):
            leader, axes = lead
            led = self._arranger.arrange(leader, leader.whole)
            across = axes.get(led.tile.vector) if led.tile.vector is not None else None
            if across is not None and tile.vector not in (None, across) and tile.row_axis is None:
                tile = replace(tile, vectors=1, row_axis=across, rows=min(led.tile.lanes, _COLUMNS_TRANSPOSED))
                arrangement = replace(arrangement, tile=tile, steps={**arrangement.steps, across: tile.rows})
                self._transposed.add(leader.stage.name)
            for own, axis in axes.items():
                lanes = tile.lanes if axis is tile.vector and own is not led.tile.vector else 1
                granule[axis] = lcm(led.tile.length(own), lanes)
                # Where the two tiles are far from lining up, one long step has fewer partial ones.
                if lanes > 1 and axis in root.fixed and lanes < granule[axis] < root.extents[axis] < 3 * granule[axis]:
                    granule[axis] = root.extents[axis]
            if not led.chunk:
                is_aligned = any(own is led.tile.vector and axis is tile.vector for own, axis in axes.items())
                arrangement = replace(arrangement, steps=granule, vector_first=led.vector_first and is_aligned)
        blocks = self._blocks(root, granule, leader, led)
        self._write_loops(
            root, replace(arrangement, blocks=blocks, is_parallel=self._target.threads > 1), root.whole, []
        )
        if leader is not root:
            # Chunks of the reduction go around a whole block's tiles.
            path = self._placer.paths[root.stage.name]
            self._settled[leader.stage.name] = led, path[-1] if not led.chunk else path[0] if blocks else None

    def _blocks(self, root: Profile, granule: Mapping[Var, int], leader: Profile, led: Arrangement) -> dict[Var, int]:
        packing: dict[Buffer, float] = {}
        panels: dict[Buffer, float] = {}
        for model in self._costs.models.values():
            profile = model.profile
            tile = led.tile if profile is leader else self._costs.tiles(profile, profile.whole)[0]
            packing |= {operand.buffer: operand.cycles_per_element for operand in model.reads.packed(tile.vector)}
            if tile.row_axis is not None and profile.stage.reduction:
                outer = tile.vector if profile is leader and led.vector_first else tile.row_axis
                length = profile.extents[profile.stage.reduction_variables[0]]
                in_use = led.chunk / length if profile is leader and led.chunk else 1
                panels |= {access.buffer: in_use for access in profile.accesses if outer not in access.variables}
        best = BlockModel(root, self._graph, self._target, self._costs.cycles, packing, panels).best(granule)
        blocks: dict[Var, int] = {}
        for number, (axis, length) in enumerate(best.items()):
            extent, pieces = root.extents[axis], ceil(root.extents[axis] / length)
            options = [length, *[length_of_piece(extent, granule[axis], ceil(cut * pieces)) for cut in _OTHER_CUTS]]
            blocks[axis] = self._draft.choose(
                root.stage.name, f"block{number}", options, 0.2 + self._costs.weight(leader)
            )
        # An axis of unknown length that is not worth cutting stays whole, however long it turns out.
        return {axis: length for axis, length in blocks.items() if length < root.extents[axis]}

    def _write_loops(self, profile: Profile, arrangement: Arrangement, region: Region, around: list[Site]) -> None:
        stage, tile = profile.stage, arrangement.tile
        if stage.name in self._transposed:
            order = sorted(stage.axes, key=lambda axis: axis is tile.vector)
            self._draft.write(f"{stage.name}.layout({', '.join([axis.label for axis in order])})")
        writer = NestWriter(self._draft, profile, region, around[-1].trips if around else 1)
        writer.write(arrangement)
        self._placer.paths[stage.name] = [*around, *writer.sites]
        inputs = self._operands.write(profile, tile)
        visit = region if around or not writer.sites else writer.sites[-1].region
        if not self._is_constant(profile):
            self._prefetcher.write(profile, arrangement, visit, inputs)
