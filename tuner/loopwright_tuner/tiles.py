"""The innermost loops of a stage: which one runs across vector lanes, and the tile that stays in registers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import ceil, prod
from typing import Final

from loopwright_compiler.ir.build import conjuncts, is_op
from loopwright_compiler.ir.expr import Buffer, Const, Op, Var
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.lower.loops import native_lanes
from loopwright_compiler.schedule.tensorize import DOT_TERMS, dot_factors
from loopwright_runtime.target import Target
from loopwright_tuner.structure import Access, Graph, Profile

SHORT_LOOP: Final = 7
"""A reduction loop of at most this many steps is a window, and can be unrolled whole."""

_LONGEST_ROW: Final = 32
_LONG_ROW_BYTES: Final = 2048
_PORTS: Final = 2
_ISSUE_WIDTH: Final = 5
_LATENCY: Final = 4
_LOADS_TO_TRANSPOSE: Final = 4
_LINE_BYTES: Final = 64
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


@dataclass(frozen=True, slots=True)
class Packing:
    """An operand can be copied into panels, one for each tile along `axis`, which is its index number `dimension`."""

    buffer: Buffer
    axis: Var
    dimension: int
    cycles_per_element: float
    is_wanted: bool


class TileModel:
    """Estimates cycles from the instructions that a tile issues for each term: arithmetic, loads and their latency."""

    def __init__(self, profile: Profile, graph: Graph, target: Target) -> None:
        self.profile, self._graph, self._target = profile, graph, target
        self.lanes = native_lanes(profile.stage, target.isa.vector_bytes)
        self._bounding = frozenset[Var]().union(*[length.variables for length in profile.lengths.values()])
        # A condition that can become a loop's bound is lost if an axis that it depends on moves inside that loop.
        tests = [c for c in (profile.stage.reduction.conditions if profile.stage.reduction else ()) if not c.from_data]
        inequalities = [part for test in tests for part in conjuncts(test) if is_op(part, "nonneg")]
        self._bounding = self._bounding.union(
            *[part.variables for part in inequalities if self._is_long(part.variables)]
        )
        steps = profile.stage.reduction_variables[-1:]
        self._can_pair = bool(dot_factors(profile.stage.reduction)) and profile.longest[steps[0]] > SHORT_LOOP
        self._load_costs: dict[tuple[Access, Var | None], float] = {}
        self._lines: dict[tuple[Var | None, Var | None, int], float] = {}
        self._packings: dict[Var, list[Packing]] = {}

    def _is_long(self, variables: frozenset[Var]) -> bool:
        return any(self.profile.extents[loop] > _LONGEST_ROW for loop in self.profile.lengths if loop in variables)

    def ranked(self, extents: Mapping[Var, float], count: int) -> list[Tile]:
        """The best tiles for a region, and with them the best of each other kind that is not far behind."""
        costs = {tile: self.cycles(tile, extents) for tile in self._candidates(extents)}
        order = sorted(costs, key=costs.__getitem__)
        firsts = {(tile.vector, tile.row_axis): tile for tile in reversed(order)}.values()
        kinds = [tile for tile in order if tile in firsts and costs[tile] <= 3 * costs[order[0]]]
        return list(dict.fromkeys([*order[: count // 2], *kinds[: count // 2], *order]))[:count]

    def _candidates(self, extents: Mapping[Var, float]) -> Iterator[Tile]:
        profile, stage = self.profile, self.profile.stage
        movable = [axis for axis in stage.axes if axis not in self._bounding and extents[axis] > 1]
        vectors = [*movable[::-1], *[v for v in stage.reduction_variables[-1:] if profile.extents[v] > 2]]
        if stage.reduction is None:
            yield from (Tile(axis, self.lanes, count) for axis in vectors for count in (1, 2, 4))
            yield Tile(None, 1)
            return
        for vector in (*vectors, None):
            is_paired = self._can_pair and vector in stage.axes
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
                for offset, step in zip(offsets, self.profile.along(index.expr, vector, range(lanes)), strict=True)
            ]
        span = max(offsets) - min(offsets) + 1
        if offsets == list(range(offsets[0], offsets[0] + lanes)):
            return 1
        return 1 + 2 * ceil(span / lanes) if span <= 4 * lanes else 2.5 * lanes

    def axis_across(self, vector: Var | None) -> Var | None:
        """The axis along which the memory lies of an operand that the vector has to gather."""
        gathered = [a for a in self.profile.accesses if self.load_cost(a, vector) > 2 * self.lanes and a.indices]
        axes = [axis for a in gathered for axis, slope in a.indices[-1].slopes.items() if abs(slope) == 1]
        return next((axis for axis in axes if axis is not vector and self.profile.extents[axis] >= 4), None)

    def packings(self, axis: Var | None, *, is_vector: bool) -> list[Packing]:
        """The operands that move with this axis of the tile, and that other tiles use again."""
        profile = self.profile
        if axis is None or axis in profile.lengths or profile.stage.reduction is None:
            return []
        if is_vector and axis in self._packings:
            return self._packings[axis]
        found: list[Packing] = []
        for access in profile.accesses:
            moving = [n for n, index in enumerate(access.indices) if axis in index.slopes]
            is_plain = (
                len(moving) == 1
                and access.indices[moving[0]].expr is axis
                and not any(i.expr.from_data for i in access.indices)
            )
            is_alone = sum(other.buffer is access.buffer for other in profile.accesses) == 1
            maker = self._graph.makers.get(access.buffer)
            if (
                not is_plain
                or not is_alone
                or access.variables.isdisjoint(profile.lengths)
                or (maker and not self._can_lay_out(maker))
            ):
                continue
            is_constant = access.buffer in self._graph.constants
            reuse = prod(profile.extents[other] for other in profile.stage.axes if other not in access.variables)
            if reuse < 4 and not is_constant:
                continue
            cost = self.load_cost(access, axis)
            # Rows that lie far apart crowd a few cache sets, and defeat the prefetcher.
            size = prod(profile.extents[variable] for variable in access.variables) * access.buffer.dtype.bytes
            is_sprawling = min(size, profile.terms * _LONG_ROW_BYTES) > 4 * self._target.l1_bytes
            is_wanted = is_vector and (cost > 1 or self._can_pair or (is_sprawling and (is_constant or reuse >= 24)))
            if not is_vector and profile.lengths.keys().isdisjoint(access.indices[-1].slopes):
                is_wanted = size > self._target.l1_bytes and reuse >= 8 * _LONGEST_ROW
            cycles = 0 if is_constant else (min(cost, _LOADS_TO_TRANSPOSE) + 3) / 2 / self.lanes
            found.append(Packing(access.buffer, axis, moving[0], cycles, is_wanted))
        if is_vector:
            self._packings[axis] = found
        return found

    def streams_rows(self, tile: Tile) -> bool:
        """Whether each step of the reduction takes its vectors from another row of a large operand, as it lies."""
        packed = [packing.buffer for packing in self.packings(tile.vector, is_vector=True) if packing.is_wanted]
        return any(
            {tile.vector, *self.profile.stage.reduction_variables[:1]} <= access.variables
            and access.buffer not in packed
            and access.buffer not in self._graph.makers
            and access.indices[-1].slopes.keys() == {tile.vector}
            and self._graph.shape(access.buffer)[-1] * access.buffer.dtype.bytes >= _LONG_ROW_BYTES
            and prod(self._graph.shape(access.buffer)) * access.buffer.dtype.bytes > 2 * self._target.l2_bytes
            for access in self.profile.accesses
        )

    def _can_lay_out(self, maker: Profile) -> bool:
        stage = maker.stage
        is_private = self._graph.readers(maker) == [self.profile] and not stage.results
        return is_private and len(stage.buffers) == 1 and stage.reduction is None

    def cycles(self, tile: Tile, extents: Mapping[Var, float]) -> float:
        """For a whole region, with its partial tiles, and its share of the packing."""
        profile = self.profile
        packed = [packing for packing in self.packings(tile.vector, is_vector=True) if packing.is_wanted]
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
        cost, steps = self.load_cost(access, tile.vector), self.profile.stage.reduction_variables[-1:]
        if not steps:
            return min(cost, _LOADS_TO_TRANSPOSE) if cost > 1 and self.axis_across(tile.vector) is not None else cost
        return cost * (3 if tile.is_paired and tile.vector in access.variables else 1)

    def _scattered_lines(self, tile: Tile, rows: int) -> float:
        """The cache lines from which a tile takes values to broadcast. Each is a wait that no prefetcher foresees."""
        if (tile.vector, tile.row_axis, rows) not in self._lines:
            profile, total = self.profile, 0.0
            lengths = {tile.row_axis: rows} | {variable: profile.extents[variable] for variable in profile.lengths}
            for access in profile.accesses:
                if access.indices and tile.vector not in access.variables:
                    *outer, last = [
                        1 + sum(abs(slope) * (lengths.get(variable, 1) - 1) for variable, slope in index.slopes.items())
                        for index in access.indices
                    ]
                    total += prod(outer) * min(1 + (last - 1) * access.buffer.dtype.bytes / _LINE_BYTES, 2)
            self._lines[tile.vector, tile.row_axis, rows] = total
        return self._lines[tile.vector, tile.row_axis, rows]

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
        # Each row of a tile is a stream of its own, and the prefetcher follows only so many.
        step *= (
            1
            + 0.02 * max(rows - 6, 0)
            + 0.03 * (rows - 1) * all(tile.row_axis in a.variables for a in profile.accesses)
        )
        if tile.vector in stage.axes and tile.row_axis in stage.axes[-1:] and self.lanes % tile.rows:
            step *= 1.02  # An epilogue's vectors run along the rows, and would not line up with the tiles.
        stores = vectors * rows * (1 if tile.vector is None or tile.vector in stage.axes[-1:] else 6 * tile.lanes)
        if stage.reduction:
            stores = min(stores, vectors * rows * _LOADS_TO_TRANSPOSE)  # They wait in a small buffer, as they are.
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
        waits = self._scattered_lines(tile, rows) if tile.vector in stage.axes else 0
        return steps * max(step, latency + 0.3) + entries + stores + waits + 4


def _pieces(total: int, size: int) -> list[tuple[int, float]]:
    """The sizes of a loop's tiles, and how many there are of each."""
    return [(length, count) for length, count in ((size, total // size), (total % size, 1)) if length and count]
