"""The elements of a result at which the reference has been evaluated."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Final

import numpy as np

from loopwright_compiler.reference import Array, Reference, Value, concatenate, describe_mismatch, slabs

_GROWTH: Final = 4
_LARGEST_GRID: Final = 4096
_MOST_POINTS: Final = 1 << 16
_SMALLEST_SLAB: Final = 1 << 6
_LARGEST_SLAB: Final = 1 << 18
_SHARP: Final = 1 / 4
"""A bound says something if it is less than this part of the value, or of a typical one."""


class Evidence:
    """`places` are row-major, and `expected` has an element for each."""

    def __init__(self, reference: Reference, result: int) -> None:
        self._reference = reference
        self._result = result
        self.tensor = reference.operator.results[result]
        self.dtype = self.tensor.dtype.numpy
        self.shape = reference.result_shapes[result]
        self.size = math.prod(self.shape)
        corners = [np.unique([0, extent - 1][:extent]) for extent in self.shape]
        if 2 ** sum(extent > 1 for extent in self.shape) > _LARGEST_GRID:
            self.places = np.array([0, self.size - 1])
            self.expected = self.evaluate(self.places)
        else:
            self.places, self.expected = self._evaluate_grid(corners)

    def survey(self, work: float, rng: np.random.Generator) -> None:
        """Add points for about this much work: patches, grids that take in the edges, and a line along each axis.

        The points of a grid share most of their work, and a stencil's only if they are neighbours, as in a patch. A
        line meets every tile, whatever the tile's size.
        """
        if len(self.places) == self.size:
            return
        plans = [_grids(self.shape, _GROWTH**2, _spots, rng)]
        if self.size > _LARGEST_GRID:
            plans.insert(0, _grids(self.shape, _GROWTH**4, _neighbours, rng))
        if self.size > _LARGEST_GRID // _GROWTH and sum(extent > 1 for extent in self.shape) > 1:
            plans += [_lines(self.shape, axis, rng) for axis, extent in enumerate(self.shape) if extent > 2]
        found: list[tuple[Array, Value]] = []
        hard_limit = self._reference.work + _GROWTH * work
        for grids in plans:
            if self._reference.work > hard_limit:
                break
            allowance = work / len(plans)
            for grid in grids:
                before = self._reference.work
                found.append(self._evaluate_grid(grid))
                cost = self._reference.work - before
                allowance -= cost
                if cost * _GROWTH / 2 > allowance:
                    break
        self._add(found)

    def evaluate(self, places: Array) -> Value:
        return self._reference.at(self._result, self.coordinates(places)).broadcast(places.shape)

    def remember(self, places: Array, expected: Value) -> None:
        if len(self.places) < _MOST_POINTS:
            self._add([(places, expected)])

    def coordinates(self, places: Array) -> tuple[Array, ...]:
        return np.unravel_index(places, self.shape) if self.shape else ()

    def mismatch(self, output: Array) -> str | None:
        return self.mismatch_at(output, self.places, self.expected)

    def sweep(self, output: Array, seconds: float) -> str | None:
        """Hold every element against the reference, or as many as this much processor time reaches."""
        if len(self.places) == self.size or seconds <= 0:
            return None
        deadline, points = time.process_time() + seconds, _SMALLEST_SLAB
        # Larger slabs share more work, but one of them must not take up the whole time.
        while points < min(self.size, _LARGEST_SLAB):
            start = time.process_time()
            self._reference.at(self._result, next(slabs(self.shape, points)))
            if (time.process_time() - start) * _GROWTH**2 > seconds:
                break
            points *= 2 * _GROWTH
        for slab in slabs(self.shape, points):
            expected = self._reference.at(self._result, slab)
            if fault := describe_mismatch(self.tensor.name, slab, expected, np.asarray(output[slab])):
                return fault
            if time.process_time() > deadline:
                break
        return None

    def mismatch_at(self, output: Array, places: Array, expected: Value) -> str | None:
        actual = output.reshape(-1).take(places)
        if expected.admits(actual).all():
            return None
        return describe_mismatch(self.tensor.name, self.coordinates(places), expected, actual)

    @property
    def typical(self) -> float:
        """The size of a typical element that is not 0."""
        sizes = np.abs(self.expected.nominal.astype(np.float64))
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        return float(np.median(sizes)) if sizes.size else 0.0

    @property
    def looseness(self) -> float:
        """The usual bound, as a part of the typical element."""
        return float(np.median(self.expected.radius)) / self.typical if self.typical else 0.0

    def judge(self) -> tuple[float, str | None]:
        """How much a check of these points proves, from 0 to 1; and if nothing, why."""
        nominal, radius = self.expected.nominal.astype(np.float64), self.expected.radius
        finite = np.isfinite(nominal)
        sharp = finite & (radius <= _SHARP * np.maximum(np.abs(nominal), self.typical))
        if not finite.any():
            return 0, "is NaN or infinite everywhere"
        if not nominal[finite].any():
            return 0, "is 0 everywhere" if finite.all() else "is 0, NaN or infinite everywhere"
        if not nominal[sharp].any():
            return 0, "is lost in rounding: its error bounds are as large as its values"
        # -inf among good numbers is most often a mask, and meant.
        decisive = np.mean(sharp | (np.isneginf(nominal) & (radius == 0)))
        return float(decisive) * self._variety(nominal[sharp]), None

    def _variety(self, numbers: Array) -> float:
        """Less than 1 for a result that is constant or saturated, and so hides what went into it."""
        low, high = numbers.min(), numbers.max()
        if low == high:
            return 1 if self.size == 1 else 1 / 4
        if self.dtype == bool or self.size < _GROWTH**2:
            return 1
        return min(1, 1 / 2 + 2 * float(np.mean((low < numbers) & (numbers < high))))

    def _evaluate_grid(self, grid: list[Array]) -> tuple[Array, Value]:
        coordinates = np.ix_(*(np.asarray(axis, np.int64) for axis in grid))
        places = sum((x * math.prod(self.shape[axis + 1 :]) for axis, x in enumerate(coordinates)), np.int64(0))
        return np.ravel(places), self._reference.at(self._result, coordinates).map(np.ravel)

    def _add(self, found: list[tuple[Array, Value]]) -> None:
        places = np.concatenate([self.places, *(places for places, _ in found)])
        self.places, first = np.unique(places, return_index=True)
        self.expected = concatenate([self.expected, *(value for _, value in found)]).map(lambda field: field[first])


def _grids(
    shape: tuple[int, ...],
    points: int,
    pick: Callable[[int, int, np.random.Generator], Array],
    rng: np.random.Generator,
) -> Iterator[list[Array]]:
    """Ever larger grids from this many points up, each with coordinates of its own."""
    while points <= _LARGEST_GRID:
        counts = [1] * len(shape)
        axes = itertools.cycle(reversed(range(len(shape))))
        while math.prod(counts) < min(points, math.prod(shape)):
            axis = next(axes)
            counts[axis] = min(2 * counts[axis], shape[axis])
        yield [pick(extent, count, rng) for extent, count in zip(shape, counts, strict=True)]
        if points >= math.prod(shape):
            return
        points *= _GROWTH


def _neighbours(extent: int, count: int, rng: np.random.Generator) -> Array:
    return np.arange(count) + rng.integers(extent - count + 1)


def _spots(extent: int, count: int, rng: np.random.Generator) -> Array:
    """Random coordinates, up to half of them at the two edges."""
    if count >= extent:
        return np.arange(extent)
    depth = min(count // 4, 16)
    edges = np.concatenate([np.arange(depth), extent - 1 - np.arange(depth)])
    return np.concatenate([edges, depth + rng.choice(extent - 2 * depth, count - 2 * depth, replace=False)])


def _lines(shape: tuple[int, ...], axis: int, rng: np.random.Generator) -> Iterator[list[Array]]:
    """Ever larger parts of one line through a random point."""
    grid: list[Array] = [rng.integers(extent, size=1) for extent in shape]
    order = rng.choice(shape[axis], min(shape[axis], _LARGEST_GRID), replace=False)
    start, count = 0, _GROWTH**2
    while start < len(order):
        yield [*grid[:axis], order[start : start + count], *grid[axis + 1 :]]
        start, count = start + count, count * _GROWTH
