"""What a stage's reads cost along each of its loops, and which operands are worth a copy in another layout."""

from dataclasses import dataclass
from math import ceil, prod
from typing import Final

from loopwright_compiler.ir.expr import Buffer, Const, Op, Var
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.lower.loops import native_lanes
from loopwright_compiler.schedule.tensorize import dot_factors
from loopwright_runtime.target import Target
from loopwright_tuner.structure import Access, Graph, Profile

LOADS_TO_TRANSPOSE: Final = 4
"""What a vector costs when it is shuffled out of rows along with its neighbours."""

_LINE_BYTES: Final = 64
_LONG_ROW_BYTES: Final = 2048
_FEWEST_TO_PAIR: Final = 8


@dataclass(frozen=True, slots=True)
class Packing:
    """An operand can be copied into panels, one for each tile along `axis`, which is its index number `dimension`."""

    buffer: Buffer
    axis: Var
    dimension: int
    cycles_per_element: float
    is_wanted: bool


class ReadModel:
    """A stage that `can_pair` is a sum of products of narrow integers, with steps enough to take two at a time."""

    def __init__(self, profile: Profile, graph: Graph, target: Target) -> None:
        self._profile, self._graph, self._target = profile, graph, target
        self.lanes = native_lanes(profile.stage, target.isa.vector_bytes)
        steps = profile.stage.reduction_variables
        self.can_pair = bool(dot_factors(profile.stage.reduction)) and profile.longest[steps[-1]] >= _FEWEST_TO_PAIR
        self._load_costs: dict[tuple[Access, Var | None], float] = {}
        self._lines: dict[tuple[Var | None, Var | None, int], float] = {}
        self._packings: dict[tuple[Var, bool], list[Packing]] = {}

    def load_cost(self, access: Access, vector: Var | None) -> float:
        """In dense vector loads."""
        if (access, vector) not in self._load_costs:
            self._load_costs[access, vector] = (
                1 if vector is None or vector not in access.variables else self._spread(access, vector)
            )
        return self._load_costs[access, vector]

    def _spread(self, access: Access, vector: Var) -> float:
        lanes, offsets = self.lanes, [0] * self.lanes
        for index, extent in zip(access.indices, self._graph.shape(access.buffer), strict=True):
            if vector not in index.expr.variables:
                offsets = [offset * extent for offset in offsets]
                continue
            divisors = [
                n.children[1]
                for n in nodes([index.expr])
                if isinstance(n, Op) and n.name in ("floordiv", "mod") and vector in n.variables
            ]
            if index.expr.from_data or not all(isinstance(d, Const) and lanes % d.value == 0 for d in divisors):
                return lanes * (3 + 4 * len(divisors))
            offsets = [
                offset * extent + step
                for offset, step in zip(offsets, self._profile.along(index.expr, vector, range(lanes)), strict=True)
            ]
        span = max(offsets) - min(offsets) + 1
        if offsets == list(range(offsets[0], offsets[0] + lanes)):
            return 1
        return 1 + 2 * ceil(span / lanes) if span <= 4 * lanes else 2.5 * lanes

    def axis_across(self, vector: Var | None) -> Var | None:
        """The axis along which the memory lies of an operand that the vector has to gather."""
        gathered = [a for a in self._profile.accesses if self.load_cost(a, vector) > 2 * self.lanes and a.indices]
        axes = [axis for a in gathered for axis, slope in a.indices[-1].slopes.items() if abs(slope) == 1]
        return next((axis for axis in axes if axis is not vector and self._profile.extents[axis] >= 4), None)

    def packings(self, axis: Var | None, *, is_vector: bool) -> list[Packing]:
        """The operands that move with this axis of the tile, and that other tiles use again."""
        if axis is None or axis in self._profile.lengths or self._profile.stage.reduction is None:
            return []
        if (axis, is_vector) not in self._packings:
            found = [self._packing(access, axis, is_vector) for access in self._profile.accesses]
            self._packings[axis, is_vector] = [packing for packing in found if packing]
        return self._packings[axis, is_vector]

    def packed(self, vector: Var | None) -> list[Packing]:
        """Those along the vector that the model chooses."""
        return [packing for packing in self.packings(vector, is_vector=True) if packing.is_wanted]

    def _packing(self, access: Access, axis: Var, is_vector: bool) -> Packing | None:
        profile, buffer = self._profile, access.buffer
        moving = [n for n, index in enumerate(access.indices) if axis in index.slopes]
        is_plain = len(moving) == 1 and access.indices[moving[0]].expr is axis and not access.is_gathered
        is_alone = sum(other.buffer is buffer for other in profile.accesses) == 1
        maker, is_constant = self._graph.makers.get(buffer), buffer in self._graph.constants
        if not (is_plain and is_alone) or access.variables.isdisjoint(profile.lengths):
            return None
        if (maker and not self._can_lay_out(maker)) or ((reuse := profile.reuse(access)) < 4 and not is_constant):
            return None
        cost = self.load_cost(access, axis)
        size = prod(profile.extents[variable] for variable in access.variables) * buffer.dtype.bytes
        if is_vector:
            # Rows that lie far apart crowd a few cache sets, and defeat the prefetcher.
            is_sprawling = min(size, profile.terms * _LONG_ROW_BYTES) > 4 * self._target.l1_bytes
            is_wanted = cost > 1 or self.can_pair or (is_sprawling and (is_constant or reuse >= 24))
        else:
            takes_a_line_a_step = profile.lengths.keys().isdisjoint(access.indices[-1].slopes)
            is_wanted = takes_a_line_a_step and size > self._target.l1_bytes and reuse >= 256
        cycles = 0 if is_constant else (min(cost, LOADS_TO_TRANSPOSE) + 3) / 2 / self.lanes
        return Packing(buffer, axis, moving[0], cycles, is_wanted)

    def streams_rows(self, vector: Var) -> bool:
        """Whether each step of the reduction takes its vectors from another row of a large operand, as it lies."""
        packed = [packing.buffer for packing in self.packed(vector)]
        return any(
            {vector, *self._profile.stage.reduction_variables[:1]} <= access.variables
            and access.buffer not in packed
            and access.buffer not in self._graph.makers
            and access.indices[-1].slopes.keys() == {vector}
            and self._graph.shape(access.buffer)[-1] * access.buffer.dtype.bytes >= _LONG_ROW_BYTES
            and prod(self._graph.shape(access.buffer)) * access.buffer.dtype.bytes > 2 * self._target.l2_bytes
            for access in self._profile.accesses
        )

    def _can_lay_out(self, maker: Profile) -> bool:
        stage = maker.stage
        is_private = self._graph.readers(maker) == [self._profile] and not stage.results
        return is_private and len(stage.buffers) == 1 and stage.reduction is None

    def scattered_lines(self, vector: Var | None, row_axis: Var | None, rows: int) -> float:
        """The cache lines from which a tile takes values to broadcast. Each is a wait that no prefetcher foresees."""
        if (vector, row_axis, rows) not in self._lines:
            profile, total = self._profile, 0.0
            lengths = {row_axis: rows} | {variable: profile.extents[variable] for variable in profile.lengths}
            for access in profile.accesses:
                if access.indices and vector not in access.variables:
                    *outer, last = [
                        1 + sum(abs(slope) * (lengths.get(variable, 1) - 1) for variable, slope in index.slopes.items())
                        for index in access.indices
                    ]
                    total += prod(outer) * min(1 + (last - 1) * access.buffer.dtype.bytes / _LINE_BYTES, 2)
            self._lines[vector, row_axis, rows] = total
        return self._lines[vector, row_axis, rows]
