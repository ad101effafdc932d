"""Arrays of numbers, each with a bound on how far a right kernel's number may lie from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Final, TypeAlias

import numpy as np
import numpy.typing as npt

from loopwright_runtime.dtypes import DType

Array: TypeAlias = npt.NDArray[Any]

ANY_RESIDUE: Final = np.uint64(2**64 - 1)


@dataclass(frozen=True, slots=True)
class Value:
    """The fields broadcast against each other. None stands for an array of the field's default, and costs nothing."""

    nominal: Array
    """float64, int64 or bool, whatever the type in the operator."""

    error: Array | None = None
    """The furthest that a kernel's number may be, 0 by default. `inf` admits anything, NaN too."""

    residues: Array | None = None
    """For an argmax with near ties: bit `k % 64` is set if `k` is admitted, which rules out most indices in between."""

    fault: Array | None = None
    """Not 0 where the number depends on a bad read or loop. It is raised only if it reaches a result."""

    @property
    def radius(self) -> Array:
        return np.zeros(()) if self.error is None else self.error

    @property
    def uncertain(self) -> Array:
        return self.radius > 0

    @property
    def unknown(self) -> Array:
        return np.isinf(self.radius)

    def map(self, function: Callable[[Array], Array]) -> Value:
        """Rearrange every field alike."""
        error, residues, fault = (
            None if field is None else function(field) for field in (self.error, self.residues, self.fault)
        )
        return Value(function(self.nominal), error, residues, fault)

    def broadcast(self, shape: tuple[int, ...]) -> Value:
        return self.map(lambda field: np.broadcast_to(field, shape))

    def with_faults(self, *faults: Array | None) -> Value:
        fault = worst((self.fault, *faults))
        return self if fault is self.fault else replace(self, fault=fault)

    def unknown_where(self, mask: Array) -> Value:
        if not mask.any():
            return self
        return Value(self.nominal, np.where(mask, np.inf, self.radius), fault=self.fault)

    def admits(self, actual: Array) -> Array:
        """Which of a kernel's numbers are right."""
        if actual.dtype == bool:
            actual = actual.view(np.uint8)  # A byte other than 0 or 1 is wrong.
            return np.asarray((distance(actual, self.nominal) <= self.radius) & (actual <= 1))
        with np.errstate(all="ignore"):
            actual = actual.astype(self.nominal.dtype)
            admitted = distance(actual, self.nominal) <= self.radius
        if self.residues is not None:
            admitted &= self.residues & residue_bit(actual) != 0
        return np.asarray(admitted)


def holder(dtype: DType) -> type[np.generic]:
    """The NumPy type in which numbers of this type are worked on."""
    return np.float64 if dtype.is_float else np.int64 if dtype.is_integer else np.bool_


def exact(number: object, dtype: DType) -> Value:
    return Value(np.asarray(number, holder(dtype)))


def bounded(nominal: Array, error: Array) -> Value:
    """A value that drops its bound if that is 0 throughout, so that later operations take their fast paths."""
    return Value(nominal, error if error.any() else None)


def worst(arrays: Iterable[Array | None]) -> Array | None:
    present = [array for array in arrays if array is not None]
    return reduce(np.maximum, present) if present else None


def residue_bit(integers: Array) -> Array:
    return np.asarray(np.uint64(1) << (integers & 63).astype(np.uint64))


def distance(left: Array, right: Array) -> Array:
    """`|left - right|` as float64: 0 between equal infinities or two NaNs, and `inf` from NaN to a number."""
    gap: Array = np.abs(np.subtract(left, right, dtype=np.float64))
    if left.dtype.kind != "f":
        return np.asarray(np.maximum(gap, left != right))  # float64 cannot tell large integers apart.
    if np.isnan(gap.max(initial=0)):
        same = (left == right) | (np.isnan(left) & np.isnan(right))
        return np.where(same, 0, np.where(np.isnan(gap), np.inf, gap))
    return gap


def ends(value: Value, dtype: DType) -> tuple[Array, Array]:
    """The least and the greatest number admitted."""
    if value.error is None:
        return value.nominal, value.nominal
    if dtype.is_float:
        low, high = value.nominal - value.error, value.nominal + value.error
        if (unknown := value.unknown).any():
            return np.where(unknown, -np.inf, low), np.where(unknown, np.inf, high)
        return low, high
    if not dtype.is_integer:
        return value.nominal & ~value.uncertain, value.nominal | value.uncertain
    huge = value.error >= 2.0**62
    radius = np.where(huge, 0, value.error).astype(np.int64)
    return (
        np.where(huge, dtype.lowest, np.maximum(value.nominal, dtype.lowest + radius) - radius),
        np.where(huge, dtype.highest, np.minimum(value.nominal, dtype.highest - radius) + radius),
    )


def spread(nominal: Array, extremes: Iterable[Array]) -> Array:
    """The bound that reaches from `nominal` to each of `extremes`."""
    return reduce(np.maximum, (distance(extreme, nominal) for extreme in extremes))


def select(condition: Value, then: Value, otherwise: Value) -> Value:
    """`then if condition else otherwise`. The branch that is not taken cannot raise."""
    taken = condition.nominal
    nominal = np.where(taken, then.nominal, otherwise.nominal)
    error = residues = fault = None
    if then.error is not None or otherwise.error is not None:
        error = np.where(taken, then.radius, otherwise.radius)
    if condition.error is not None:
        either = distance(then.nominal, otherwise.nominal) + np.maximum(then.radius, otherwise.radius)
        error = np.where(condition.uncertain, either, 0 if error is None else error)
    elif then.residues is not None or otherwise.residues is not None:
        residues = np.where(taken, *(ANY_RESIDUE if v.residues is None else v.residues for v in (then, otherwise)))
    if then.fault is not None or otherwise.fault is not None:
        fault = np.where(taken, *(0 if v.fault is None else v.fault for v in (then, otherwise)))
        fault = fault if fault.any() else None
    return Value(nominal, error, residues, fault).with_faults(condition.fault)


def assemble(shape: tuple[int, ...], pieces: Sequence[tuple[tuple[slice, ...], Value]]) -> Value:
    """One value of this shape, from pieces that cover it."""

    def join(fields: list[Array | None], default: Any) -> Array | None:
        if all(field is None for field in fields):
            return None
        whole = np.full(shape, default)
        for (place, _), field in zip(pieces, fields, strict=True):
            if field is not None:
                whole[place] = field
        return whole

    nominal = np.empty(shape, pieces[0][1].nominal.dtype)
    for place, piece in pieces:
        nominal[place] = piece.nominal
    return Value(
        nominal,
        join([piece.error for _, piece in pieces], 0.0),
        join([piece.residues for _, piece in pieces], ANY_RESIDUE),
        join([piece.fault for _, piece in pieces], 0),
    )


def concatenate(values: Sequence[Value]) -> Value:
    """The elements of all these values, in one row."""
    pieces, length = [], 0
    for value in values:
        pieces.append(((slice(length, length + value.nominal.size),), value.map(np.ravel)))
        length += value.nominal.size
    return assemble((length,), pieces)
