"""The innermost loops of a stage: which one runs across vector lanes, and the tile that stays in registers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil, prod
from typing import Final

from loopwright_compiler.ir.build import conjuncts, is_op
from loopwright_compiler.ir.expr import Buffer, Var
from loopwright_compiler.schedule.tensorize import DOT_TERMS
from loopwright_runtime.target import Target
from loopwright_tuner.reads import LOADS_TO_TRANSPOSE, ReadModel
from loopwright_tuner.structure import Access, Graph, Profile

SHORT_LOOP: Final = 7
"""A reduction loop of at most this many steps is a window, and can be unrolled whole."""

_LONGEST_ROW: Final = 32
_PORTS: Final = 2
_ISSUE_WIDTH: Final = 5
_LATENCY: Final = 4
_WAYS: Final = 8
_BYTES_PER_CYCLE_FROM_L2: Final = 20


@dataclass(frozen=True, slots=True)
class Tile:
    """`vectors` vectors of `lanes` along `vector`, for each of `rows` steps of `row_axis`. Either may be absent.

    One that `is_paired` adds two products of narrow integers with each instruction.
    """

    vector: Var | None
    lanes: int
    vectors: int = 1
    row_axis: Var | None = None
    rows: int = 1
    is_paired: bool = False

    def length(self, variable: Var) -> int:
        return self.lanes * self.vectors if variable is self.vector else self.rows if variable is self.row_axis else 1


class TileModel:
    """Estimates cycles from the instructions that a tile issues for each term: arithmetic, loads and their latency."""

    def __init__(self, profile: Profile, graph: Graph, target: Target) -> None:
        self.profile, self._graph, self._target = profile, graph, target
        self.reads = ReadModel(profile, graph, target)
        self.lanes = self.reads.lanes
        self._bounding = frozenset[Var]().union(*[length.variables for length in profile.lengths.values()])
        # A condition that can become a loop's bound is lost if an axis that it depends on moves inside that loop.
        tests = [c for c in (profile.stage.reduction.conditions if profile.stage.reduction else ()) if not c.from_data]
        inequalities = [part for test in tests for part in conjuncts(test) if is_op(part, "nonneg")]
        self._bounding = self._bounding.union(
            *[part.variables for part in inequalities if self._is_long(part.variables)]
        )

    def _is_long(self, variables: frozenset[Var]) -> bool:
        return any(self.profile.extents[loop] > _LONGEST_ROW for loop in self.profile.lengths if loop in variables)

    def ranked(self, extents: Mapping[Var, float], count: int) -> list[Tile]:
        """The best tiles for a region, and with them the best of each other kind that is not far behind."""
        groups = self.profile.groups.items()
        tiles = [tile for tile in self._candidates(extents) if not any(n % tile.length(axis) for axis, n in groups)]
        costs = {tile: self.cycles(tile, extents) for tile in tiles}
        order = sorted(costs, key=costs.__getitem__)
        firsts = {(tile.vector, tile.row_axis): tile for tile in reversed(order)}.values()
        kinds = [tile for tile in order if tile in firsts and costs[tile] <= 3 * costs[order[0]]]
        return list(dict.fromkeys([*order[: count // 2], *kinds[: count // 2], *order]))[:count]

    def _candidates(self, extents: Mapping[Var, float]) -> Iterator[Tile]:
        profile, stage = self.profile, self.profile.stage
        movable = [axis for axis in stage.axes if axis not in self._bounding and extents[axis] > 1]
        terms = () if profile.is_ordered else stage.reduction_variables[-1:]
        vectors = [*movable[::-1], *[loop for loop in terms if profile.extents[loop] > 2]]
        if stage.reduction is None:
            yield from (Tile(axis, self.lanes, count) for axis in vectors for count in (1, 2, 4))
            yield Tile(None, 1)
            return
        for vector in (*vectors, None):
            is_paired = self.reads.can_pair and vector in stage.axes
            room = (self._target.isa.vector_registers - 2) // len(stage.reduction.terms)
            room -= 1 if is_paired else 2 * (profile.work > 2)
            lanes = 1 if vector is None else self.lanes
            most = 1 if vector is None else ceil(extents.get(vector, profile.extents[vector]) / lanes)
            for count in (1, 2, 4, 8) if vector in profile.lengths else range(1, 9):
                if count > max(min(most, room), 1) or count * lanes > 256:
                    break
                yield Tile(vector, lanes, count, is_paired=is_paired)
                for axis in [axis for axis in movable[::-1] if axis is not vector]:
                    for rows in range(2, min(int(extents[axis]), 14) + 1):
                        if count * rows + (count if is_paired else min(count, rows)) - 1 <= room:
                            yield Tile(vector, lanes, count, axis, rows, is_paired)
        if not any(length.from_data for length in profile.lengths.values()):
            # Unrolled whole, an axis turns the bounds that depend on it into constants.
            for axis in profile.fixed.intersection(self._bounding, stage.axes[-1:]):
                if extents[axis] == profile.extents[axis] <= _LONGEST_ROW:
                    yield Tile(None, 1, 1, axis, profile.extents[axis])

    def cycles(self, tile: Tile, extents: Mapping[Var, float]) -> float:
        """For a whole region, with its partial tiles, and its share of the packing."""
        profile = self.profile
        packed = self.reads.packed(tile.vector)
        others = prod(
            extents[axis] for axis in profile.stage.axes if axis is not tile.vector and axis is not tile.row_axis
        )
        across = [(tile.vectors, 1.0)]
        if tile.vector is not None and tile.vector not in profile.lengths:
            across = _pieces(ceil(extents[tile.vector] / tile.lanes), tile.vectors)
        down = [(1, 1.0)] if tile.row_axis is None else _pieces(ceil(extents[tile.row_axis]), tile.rows)
        buffers = [packing.buffer for packing in packed]
        total = others * sum(
            m * n * self._one_tile(tile, vectors, rows, buffers) for vectors, m in across for rows, n in down
        )
        share = prod(extents[axis] for axis in profile.stage.axes) / profile.points
        return total + share * sum(prod(self._graph.shape(p.buffer)) * p.cycles_per_element for p in packed)

    def _cost_in(self, tile: Tile, access: Access) -> float:
        cost, steps = self.reads.load_cost(access, tile.vector), self.profile.stage.reduction_variables[-1:]
        if not steps:
            return (
                min(cost, LOADS_TO_TRANSPOSE) if cost > 1 and self.reads.axis_across(tile.vector) is not None else cost
            )
        return cost * (3 if tile.is_paired and tile.vector in access.variables else 1)

    def _gathers(self, vector: Var | None, packed: list[Buffer]) -> bool:
        direct = [access for access in self.profile.accesses if access.buffer not in packed]
        return any(self.reads.load_cost(access, vector) > 2 * self.lanes for access in direct)

    def _one_tile(self, tile: Tile, vectors: int, rows: int, packed: list[Buffer]) -> float:
        profile, stage = self.profile, self.profile.stage
        loads = sum(
            (1 if access.buffer in packed else self._cost_in(tile, access))
            * (vectors if tile.vector in access.variables else 1)
            * (rows if tile.row_axis in access.variables else 1)
            for access in profile.accesses
        )
        arithmetic = (1.2 if tile.is_paired else profile.work) * vectors * rows
        step = max(arithmetic / _PORTS, loads / _PORTS, (arithmetic + loads + 2) / _ISSUE_WIDTH) + loads / 25
        panel = vectors * tile.lanes * profile.terms * sum(buffer.dtype.bytes for buffer in packed)
        if panel > self._target.l1_bytes and rows > 1:
            step = max(step, panel / profile.terms / _BYTES_PER_CYCLE_FROM_L2)
        # Each row of a tile is a stream of its own, and the prefetcher follows only so many. Rows that share no
        # operand gain nothing once they hide the latency, and past the first cache's ways they may evict each other.
        shares_nothing = all(tile.row_axis in access.variables for access in profile.accesses)
        crowding = max(rows - _WAYS, 0) * (tile.row_axis not in stage.axes[-1:])
        step *= 1 + 0.02 * max(rows - 6, 0) + (0.03 * (rows - 1) + 0.15 * crowding) * shares_nothing
        if stage.reduction and tile.vector in stage.axes and self._gathers(tile.vector, packed):
            step *= 1 + 0.03 * max(vectors * tile.lanes - _WAYS, 0)  # Then so is each lane.
        if tile.vector in stage.axes and tile.row_axis in stage.axes[-1:] and self.lanes % tile.rows:
            step *= 1.02  # An epilogue's vectors run along the rows, and would not line up with the tiles.
        stores = vectors * rows * (1 if tile.vector is None or tile.vector in stage.axes[-1:] else 6 * tile.lanes)
        if stage.reduction:
            stores = min(stores, vectors * rows * LOADS_TO_TRANSPOSE)  # They wait in a small buffer, as they are.
        else:
            # Wider steps share the loop's overhead and hide latency, until they run out of registers.
            return (
                step
                + stores / 2
                + 0.3
                + 0.05 * arithmetic * abs(vectors - (4 if profile.work <= 20 else 2)) * (profile.work > 8)
                + 0.4 * (vectors > 2)
            )
        steps: float = profile.terms / (DOT_TERMS if tile.is_paired else 1)
        if tile.vector in profile.lengths and tile.vector is not None:
            length = profile.extents[tile.vector]
            steps, stores = steps / length * ceil(length / tile.length(tile.vector)), rows * (8 + vectors)
        innermost = stage.reduction_variables[-1]
        is_settled = profile.lengths[innermost].variables.intersection(stage.axes) <= {tile.row_axis}
        entries = (
            profile.terms
            / profile.extents[innermost]
            * (0.5 if is_settled and profile.longest[innermost] <= SHORT_LOOP else 6)
        )
        latency = _LATENCY * (1 + (len(stage.reduction.terms) > 1)) if stage.reduction.terms[0].dtype.is_float else 1
        waits = self.reads.scattered_lines(tile.vector, tile.row_axis, rows) if tile.vector in stage.axes else 0
        return steps * max(step, latency + 0.3) + entries + stores + waits + 4


def _pieces(total: int, size: int) -> list[tuple[int, float]]:
    """The sizes of a loop's tiles, and how many there are of each."""
    return [(length, count) for length, count in ((size, total // size), (total % size, 1)) if length and count]
