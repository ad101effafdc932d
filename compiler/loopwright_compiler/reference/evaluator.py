"""Evaluates a result at chosen points, and each stage only where those need it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final

import numpy as np

from loopwright_compiler.language import tree
from loopwright_compiler.reference.binding import bind
from loopwright_compiler.reference.interpreter import Interpreter, Scope
from loopwright_compiler.reference.operations import cast
from loopwright_compiler.reference.points import Points
from loopwright_compiler.reference.structure import Structure
from loopwright_compiler.reference.values import Array, Value, assemble, exact

_TILE_POINTS: Final = 1 << 16
_KEPT_POINTS: Final = 1 << 14
"""A table up to this size outlives its readers: the next call may want the same totals and maxima."""
_UNMERGED_REQUESTS: Final = 256


@dataclass(frozen=True, slots=True)
class _Table:
    points: Points
    values: list[Value]


class Reference:
    """An operator on one set of arguments. Sizes that an input shows, and defaults, may be left out."""

    def __init__(self, operator: tree.Operator, sizes: Mapping[str, int], arguments: Mapping[str, Any]) -> None:
        with np.errstate(all="ignore"):
            binding = bind(operator, sizes, arguments)
        self.operator = operator
        self.result_shapes = binding.result_shapes
        self._structure = Structure(operator.stages)
        self._interpreter = Interpreter(operator, binding, self._structure, self._lookup)
        self._tables: dict[int, _Table] = {}
        self._requests: defaultdict[int, list[Points]] = defaultdict(list)

    @property
    def work(self) -> int:
        """The effort spent so far, in elements computed. Unlike a time, it is the same on every run."""
        return self._interpreter.work

    def at(self, result: int, coordinates: Sequence[Array]) -> Value:
        """Result number `result` at some points, with its bounds.

        `coordinates` has an array for each axis, and they broadcast to the shape of the answer. A grid (`np.ix_`)
        costs far less than as many scattered points. Raises IndexError if these points need a bad read.
        """
        tensor = self.operator.results[result]
        number, item = self._structure.places[tensor.name]
        coordinates = [np.asarray(coordinate, np.int64) for coordinate in coordinates]
        shape = np.broadcast_shapes(*(coordinate.shape for coordinate in coordinates))
        if 0 in shape:
            return exact(0, tensor.dtype).broadcast(shape)
        with np.errstate(all="ignore"):
            self._requests.clear()
            if (value := self._lookup(number, item, coordinates)) is None:
                self._satisfy_requests()
                value = self._lookup(number, item, coordinates)
                assert value is not None
            self._tables = {at: table for at, table in self._tables.items() if table.points.size <= _KEPT_POINTS}
            self._interpreter.faults.raise_first(value.fault)
            dtype = self.operator.stages[number].values[item].dtype
            return cast(replace(value, fault=None), dtype, tensor.dtype).broadcast(shape)

    def _lookup(self, stage: int, item: int, coordinates: Sequence[Array]) -> Value | None:
        table = self._tables.get(stage)
        if table is not None and (places := table.points.locate(coordinates)) is not None:
            return table.values[item].map(lambda field: np.asarray(field.reshape(-1).take(places)))
        requests = self._requests[stage]
        requests.append(Points.covering(coordinates))
        if len(requests) % _UNMERGED_REQUESTS == 0:
            requests[:] = [Points.union(requests)]
        return None

    def _satisfy_requests(self) -> None:
        """Go down the stages to learn where each is wanted by all its readers, then up again to compute them.

        A stage is tried twice, and once more for each level of indices that come from other stages' values.
        """
        wanted: dict[int, Points] = {}
        waiting: set[int] = set()
        while self._requests or waiting:
            if self._requests:
                number = max(self._requests)
                earlier = [wanted[number]] if number in wanted else []
                wanted[number] = Points.union(self._requests.pop(number) + earlier)
                waiting.add(number)
            else:
                number = min(waiting)
            self._tables.pop(number, None)
            table = self._compute(number, wanted[number])
            if stale := (self._requests.keys() & self._tables.keys()) - wanted.keys():
                # These are from an earlier call, and will be replaced: the reads that they served must be counted.
                for source in stale:
                    del self._tables[source]
                self._requests[number].append(wanted[number])
            elif table is not None:
                self._tables[number] = table
                waiting.remove(number)
                self._release(self._structure.sources[number], waiting | self._requests.keys())

    def _compute(self, number: int, points: Points) -> _Table | None:
        """None if stages that it reads are missing, and have now been requested."""
        stage = self.operator.stages[number]
        pieces: list[list[tuple[tuple[slice, ...], Value]]] = [[] for _ in stage.values]
        complete = True
        for tile in points.tiles(_TILE_POINTS):
            scope = Scope(dict(zip(stage.variables, points.coordinates(tile), strict=True)), len(points.shape))
            for piece, value in zip(pieces, self._interpreter.evaluate(stage.values, scope), strict=True):
                if value is None:
                    complete = False
                else:
                    piece.append((tile, value))
        return _Table(points, [assemble(points.shape, piece) for piece in pieces]) if complete else None

    def _release(self, sources: set[int], unfinished: set[int]) -> None:
        if self._interpreter.stalled:
            return  # More points may be wanted later, and computing a whole chain again each time would be exponential.
        for source in sources.difference(*(self._structure.sources[reader] for reader in unfinished)):
            if source in self._tables and self._tables[source].points.size > _KEPT_POINTS:
                del self._tables[source]
