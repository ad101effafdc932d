"""The rules for where a stage is computed: little recomputation against staying in the cache."""

from collections.abc import Mapping
from math import prod
from typing import Final

from loopwright_compiler.ir.expr import Buffer
from loopwright_runtime.target import Target
from loopwright_tuner.blocks import CYCLES_PER_FAR_BYTE, CYCLES_TO_SHARE, MOST_FUSED, cycles_at_root, stored_bytes
from loopwright_tuner.costs import Costs
from loopwright_tuner.draft import Draft
from loopwright_tuner.nests import Site
from loopwright_tuner.structure import Access, Graph, Profile, Region, hull

_CYCLES_PER_VISIT: Final = 12


class Placer:
    """A place is a site, or None for the root."""

    def __init__(self, draft: Draft, graph: Graph, costs: Costs, target: Target) -> None:
        self._draft, self._graph, self._costs, self._target = draft, graph, costs, target
        self.paths: dict[str, list[Site]] = {}
        """For each stage that has been written: the loops around it, then its own."""
        self._regions: dict[Site, dict[str, Region]] = {}

    def common_sites(self, profile: Profile) -> list[Site]:
        """The loops that are around all reads of the stage."""
        paths = [self._sites_for(reader, profile.stage.buffers) for reader in self._graph.readers(profile)]
        return [sites[0] for sites in zip(*paths, strict=False) if all(site is sites[0] for site in sites)]

    def _sites_for(self, reader: Profile, buffers: tuple[Buffer, ...]) -> list[Site]:
        name, outside_terms = reader.stage.name, (*reader.lengths.values(), *reader.stage.values)
        needs_early = any(not expr.buffers.isdisjoint(buffers) for expr in outside_terms)
        return [site for site in self.paths[name] if not (needs_early and site.in_reduction and site.stage == name)]

    def region_at(self, profile: Profile, site: Site) -> Region:
        regions = self._regions.setdefault(site, {site.stage: site.region})
        if profile.stage.name not in regions:
            for reader in self._graph.readers(profile):
                self.region_at(reader, site)
            regions[profile.stage.name] = self._graph.region(profile, regions)
        return regions[profile.stage.name]

    def place(self, profile: Profile) -> Site | None:
        name = profile.stage.name
        if profile.stage.results:
            return None
        at_root = cycles_at_root(profile, self._costs.cycles[name])
        costs: dict[Site | None, float] = {None: at_root + self._holding(self._shared_bytes(profile, profile.whole))}
        sites = self.common_sites(profile)
        # One function that holds many stages is slow to compile, and their borders add up.
        is_full = sites and sum(path[:1] == sites[:1] for path in self.paths.values()) > MOST_FUSED
        for site in [] if is_full else sites:
            region = self.region_at(profile, site)
            held = stored_bytes(profile, region) + self._shared_bytes(profile, region)
            costs[site] = site.trips * (self._costs.cycles_over(profile, region) + self._holding(held))
        return self._choose(name, costs, self._costs.weight(profile))

    def place_copy(self, name: str, reader: Profile, access: Access, cycles_per_element: float) -> Site | None:
        whole, size = prod(self._graph.shape(access.buffer)), access.buffer.dtype.bytes
        at_root = whole * cycles_per_element + 4 * CYCLES_PER_FAR_BYTE * whole * size + CYCLES_TO_SHARE
        costs: dict[Site | None, float] = {None: at_root}
        for site in self._sites_for(reader, (access.buffer,)):
            elements = self._elements(reader, access, self.region_at(reader, site))
            costs[site] = site.trips * (elements * cycles_per_element + self._holding(elements * size))
        return self._choose(name, costs, self._costs.weight(reader))

    def _elements(self, reader: Profile, access: Access, region: Region) -> float:
        return prod(span.length for span in hull(reader.reach([access], region), self._graph.shape(access.buffer)))

    def _shared_bytes(self, profile: Profile, region: Region) -> float:
        """What the stage reads that another stage has just written, or is about to read again."""
        graph = self._graph
        shared = {
            a.buffer: a for a in profile.accesses if a.buffer in graph.makers or len(graph.readers_of(a.buffer)) > 1
        }
        return sum(self._elements(profile, access, region) * buffer.dtype.bytes for buffer, access in shared.items())

    def _holding(self, size: float) -> float:
        """The cycles for one visit to a stage that keeps this many bytes in use."""
        beyond = max(size - self._target.l1_bytes / 2, 0) / 2 + 3 * max(size - self._target.l2_bytes / 2, 0)
        return _CYCLES_PER_VISIT + CYCLES_PER_FAR_BYTE * beyond

    def _choose(self, name: str, costs: Mapping[Site | None, float], weight: float) -> Site | None:
        # Loops of one step make equal places. Of those, the innermost leaves the most choice to the stage's producers.
        distinct = {round(cost): site for site, cost in costs.items()}
        affordable = [distinct[cost] for cost in sorted(distinct) if cost <= min(distinct) + self._costs.total]
        return self._draft.choose(name, "place", affordable, weight + 0.2)
