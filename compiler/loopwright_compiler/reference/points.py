"""Sets of points of a stage, without repeats."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from loopwright_compiler.reference.values import Array


@dataclass(frozen=True, slots=True)
class Points:
    """The grid of all combinations of some coordinates, or a scattered part of that grid.

    A grid is evaluated by broadcasting, which is far faster; so a set that fills much of its grid becomes all of it.
    """

    axes: tuple[Array, ...]
    """The coordinates along each axis, ascending."""
    cells: Array | None = None
    """For scattered points, their row-major places in the grid, ascending."""

    @staticmethod
    def covering(*groups: Sequence[Array]) -> Points:
        """A set with all the points of the groups. A group has an array for each axis, and they broadcast."""
        grid = Points(
            tuple(_distinct(np.concatenate([part.ravel() for part in parts])) for parts in zip(*groups, strict=True))
        )
        count = sum(math.prod(np.broadcast_shapes(*(part.shape for part in group))) for group in groups)
        if grid.size <= 2 * count:
            return grid
        cells = [np.asarray(grid.locate(group)).ravel() for group in groups]
        return Points(grid.axes, _distinct(np.concatenate(cells)))

    @staticmethod
    def union(sets: Sequence[Points]) -> Points:
        return sets[0] if len(sets) == 1 else Points.covering(*(points.coordinates() for points in sets))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of an array with a number for each point."""
        return tuple(map(len, self.axes)) if self.cells is None else self.cells.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def coordinates(self, part: tuple[slice, ...] | None = None) -> tuple[Array, ...]:
        """An array for each axis. Together they broadcast to `shape`, or to this part of it."""
        part = part or (slice(None),) * len(self.shape)
        if self.cells is None:
            return np.ix_(*(axis[piece] for axis, piece in zip(self.axes, part, strict=True)))
        cells, coordinates = self.cells[part], []
        for axis in reversed(self.axes):
            coordinates.append(axis[(cells % len(axis)).astype(np.int64)])
            cells = cells // len(axis)
        return tuple(reversed(coordinates))

    def locate(self, coordinates: Sequence[Array]) -> Array | None:
        """The row-major places of these points in an array of `shape`, or None if one is not in the set."""
        # The grid around a few scattered points of high rank can have more cells than int64 counts.
        cell_type = np.int64 if math.prod(map(len, self.axes)) < 2**63 else object
        cells: Array = np.zeros((), cell_type)
        for axis, coordinate in zip(self.axes, coordinates, strict=True):
            if (places := _find(axis, coordinate)) is None:
                return None
            cells = np.asarray(cells * len(axis) + places.astype(cell_type, copy=False), cell_type)
        return cells if self.cells is None else _find(self.cells, cells)

    def tiles(self, limit: int) -> Iterator[tuple[slice, ...]]:
        """Parts of `shape` with at most `limit` points, near to cubes so that their points share many reads."""
        tile = list(self.shape)
        while math.prod(tile) > limit:
            longest = tile.index(max(tile))
            tile[longest] = (tile[longest] + 1) // 2
        for corner in np.ndindex(*(-(-extent // step) for extent, step in zip(self.shape, tile, strict=True))):
            yield tuple(slice(place * step, (place + 1) * step) for place, step in zip(corner, tile, strict=True))


def _distinct(numbers: Array) -> Array:
    """`np.unique`, which hashes integers and takes many times as long."""
    numbers = np.sort(numbers)
    return np.asarray(numbers[np.concatenate([[True], numbers[1:] != numbers[:-1]])])


def _find(ascending: Array, wanted: Array) -> Array | None:
    first, last = int(ascending[0]), int(ascending[-1])
    if wanted.min() < first or wanted.max() > last:
        return None
    if last - first == len(ascending) - 1:
        return np.asarray(wanted - first, np.int64)
    places = np.asarray(np.searchsorted(ascending, wanted))
    return places if np.all(ascending[places] == wanted) else None
