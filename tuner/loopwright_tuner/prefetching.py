"""The rules for prefetching, where the processor's own prefetcher cannot see ahead or is left idle."""

from dataclasses import dataclass
from math import ceil, prod
from typing import Final

from loopwright_compiler.ir.expr import Buffer, Fold, Load, Var
from loopwright_compiler.ir.walk import nodes
from loopwright_runtime.target import Target
from loopwright_tuner.costs import Costs
from loopwright_tuner.draft import Draft
from loopwright_tuner.nests import Arrangement
from loopwright_tuner.structure import Access, Graph, Profile, Region

_STREAMS_FOLLOWED: Final = 8
_MOST_READS: Final = 9
_MOST_REUSE: Final = 4
_BYTES_AHEAD: Final = 256
"""In each of many streams. One stream alone needs eight times that."""


@dataclass(frozen=True, slots=True)
class Ahead:
    variable: Var
    distance: int


class Prefetcher:
    def __init__(self, draft: Draft, graph: Graph, costs: Costs, target: Target) -> None:
        self._draft, self._graph, self._costs, self._target = draft, graph, costs, target

    def write(self, profile: Profile, arrangement: Arrangement, region: Region, inputs: list[Buffer]) -> None:
        """`region` is what the stage computes at a time, and `inputs` are those that it reads directly."""
        name = profile.stage.name
        for buffer in inputs:
            accesses = [access for access in profile.accesses if access.buffer is buffer]
            is_far = prod(self._graph.shape(buffer)) * buffer.dtype.bytes > 2 * self._target.l2_bytes
            if not is_far or len(accesses) > _MOST_READS or not all(self._can_look_ahead(a, inputs) for a in accesses):
                continue
            options = self._options(profile, arrangement, region, accesses[0])
            role = f"prefetch{profile.accesses.index(accesses[0])}"
            weight = self._costs.weight(profile) * (1 if options[0] else 0.3)
            if ahead := self._draft.choose(name, role, options, weight):
                self._draft.write(f"{name}.prefetch({buffer.name}, {ahead.variable.label}, {ahead.distance})")

    def _can_look_ahead(self, access: Access, inputs: list[Buffer]) -> bool:
        """An index that comes from a stage, or from a copy of an input, may not be there yet."""
        exprs = [index.expr for index in access.indices]
        known = access.variables.union(self._graph.pipeline.sizes, self._graph.pipeline.scalars)
        return all(expr.variables <= known for expr in exprs) and not any(
            isinstance(node, Fold) or (isinstance(node, Load) and node.buffer not in inputs) for node in nodes(exprs)
        )

    def _options(
        self, profile: Profile, arrangement: Arrangement, region: Region, access: Access
    ) -> list[Ahead | None]:
        tile = arrangement.tile
        reuse = prod(ceil(n / tile.length(v)) for v, n in profile.extents.items() if v not in access.variables)
        vector = tile.vector
        if vector is None or vector not in access.variables or reuse > _MOST_REUSE or access.indices[-1].expr.from_data:
            return [None]
        if access.is_gathered:
            return [*self._of_picked_rows(profile, access), None]
        slope = abs(access.indices[-1].slopes.get(vector, 0))
        if not slope:
            return [None]
        near = ceil(_BYTES_AHEAD / access.buffer.dtype.bytes / slope / tile.length(vector)) * tile.length(vector)
        across = [v for v in profile.lengths if v in access.variables and v not in access.indices[-1].slopes]
        streams = min(prod(profile.extents[v] for v in across), arrangement.chunk or profile.terms)
        if vector in profile.stage.axes and streams > _STREAMS_FOLLOWED:
            return [Ahead(vector, near), Ahead(vector, 2 * near), Ahead(vector, 4 * near), Ahead(across[-1], 8), None]
        if following := self._of_next_visit(profile, region, access):
            return [following, None]
        return [None, Ahead(vector, near if across else 8 * near)]

    def _of_picked_rows(self, profile: Profile, access: Access) -> list[Ahead]:
        """A short reduction looks to the next point's rows, since its own would end too soon."""
        picking = [v for v in profile.extents if any(i.expr.from_data and v in i.slopes for i in access.indices)]
        options = [Ahead(variable, distance) for variable in picking[-1:] for distance in (8, 16, 4)]
        axes = [variable for variable in picking if variable in profile.stage.axes]
        if axes and picking[-1] in profile.lengths:
            points = [Ahead(axes[-1], times * ceil(16 / profile.terms)) for times in (1, 2)]
            options = [*points, *options] if profile.terms <= 64 else [*options, points[0]]
        return options

    def _of_next_visit(self, profile: Profile, region: Region, access: Access) -> Ahead | None:
        """Of several passes over a row only the first waits for memory, so the longest fetches the next row."""
        readers = self._graph.readers_of(access.buffer)
        longest = max(readers, key=lambda reader: self._costs.cycles[reader.stage.name])
        lengths = profile.lengths_of(region)
        cut = [axis for axis, length in lengths.items() if length < profile.extents[axis] and axis in access.variables]
        size = prod(lengths.get(v, profile.extents[v]) for v in access.variables) * access.buffer.dtype.bytes
        if len(readers) < 2 or longest is not profile or not cut or size > self._target.l2_bytes / 2:
            return None
        return Ahead(cut[-1], max(int(lengths[cut[-1]]), 1))
