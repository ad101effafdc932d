"""Reductions over blocks of terms, with bounds that hold for every order in which a kernel may take them."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import numpy as np

from loopwright_compiler.reference.floats import FORMATS, overflow
from loopwright_compiler.reference.integers import wrap, wrap_bounded
from loopwright_compiler.reference.values import (
    Array,
    Value,
    bounded,
    ends,
    exact,
    residue_bit,
    select,
    spread,
)
from loopwright_runtime.dtypes import DType

_LARGEST_DRIFT: Final = 1 / 64
_WORTH_BLAS: Final = 1 << 23
"""Below this many products BLAS is left asleep: its threads spin after a call, and would disturb a timing."""


@dataclass(frozen=True, slots=True)
class Block:
    """Some steps of a reduction's loops. The loops are the leading axes, innermost first; the points follow."""

    steps: tuple[int, ...]
    rank: int
    """The number of axes, those of the loops included."""
    present: Value | None
    """Which steps are taken, if not all."""
    terms: tuple[Value, ...]
    """A term for each value; or the two factors of a contraction's term."""
    position: Array
    """The innermost loop's variable."""

    def flat(self, array: Array) -> Array:
        """With one leading axis for all the steps."""
        points = self.aligned(array).shape[len(self.steps) :]
        return np.broadcast_to(array, self.steps + points).reshape(math.prod(self.steps), *points)

    def aligned(self, array: Array) -> Array:
        return np.reshape(array, (1,) * (self.rank - array.ndim) + array.shape)

    def term(self, identity: Value) -> Value:
        """The first term, with the identity in the steps that are not taken."""
        return self.terms[0] if self.present is None else select(self.present, self.terms[0], identity)

    @property
    def count(self) -> Any:
        if self.present is None:
            return math.prod(self.steps)
        return self.flat(self.present.nominal | self.present.uncertain).sum(0)


def sum_of(blocks: Iterable[Block], dtype: DType, rescaled: Array | None = None, undivided: bool = False) -> Value:
    """Each term may be `rescaled`, with that relative error, and summed `undivided` by a total of up to their count."""
    total: Any = exact(0, dtype).nominal
    magnitude: Any = 0.0
    inherited: Any = None
    count: Any = 0
    whole: Any = True
    roundings = -1  # n terms take n - 1 additions.
    for block in blocks:
        factors = block.terms if len(block.terms) == 2 else (block.term(exact(0, dtype)),)
        roundings = len(factors) - 2
        total = total + contract(block, *(factor.nominal for factor in factors))
        count = count + block.count
        if not dtype.is_float and all(factor.error is None for factor in factors):
            continue
        sizes = [np.abs(factor.nominal) for factor in factors]
        magnitude = magnitude + contract(block, *sizes)
        for place, factor in enumerate(factors):
            if factor.error is not None:
                error = contract(block, factor.error, *sizes[:place], *sizes[place + 1 :])
                inherited = error if inherited is None else inherited + error
                sizes[place] = sizes[place] + factor.error
            if np.any(whole):
                whole = whole & block.flat(np.rint(factor.nominal) == factor.nominal).all(0)
    if not dtype.is_float:
        return wrap_bounded(total, None if inherited is None else np.where(inherited >= 0, inherited, np.inf), dtype)

    form = FORMATS[dtype.bits]
    inherited = np.zeros(()) if inherited is None else inherited
    reach = magnitude + inherited
    # Roundings mostly cancel. But those of like terms of one sign drift one way, in step with the running sum.
    random = 8 * np.sqrt(count) * form.roundoff * reach
    drift = np.minimum(count / 2 * form.roundoff, _LARGEST_DRIFT) * np.abs(total)
    worst_case = np.maximum(count + roundings, 0) * 1.01 * form.roundoff * reach
    rounding = np.minimum(np.maximum(random, drift), worst_case) + np.where(worst_case > 0, count * form.tiny, 0)
    error = inherited + np.where(whole & (inherited == 0) & (magnitude <= form.integers), 0, rounding)
    if rescaled is not None:
        error = error + np.where(rescaled > 0, rescaled * reach + count * form.tiny, 0)
    if undivided:
        error = np.where(np.isfinite(total) & (reach * count > form.largest), np.inf, error)
    if np.max(reach, initial=0) < form.largest / 2:
        return bounded(total, error)
    error = np.where(np.isfinite(total), error, np.where(np.isfinite(inherited), 0, np.inf))
    # Large terms of both signs overflow in some orders and cancel in others.
    either = np.isfinite(total) & (reach > form.largest) & (magnitude > np.abs(total) * (1 + form.roundoff))
    return overflow(total, error, form).unknown_where(either)


def contract(block: Block, *factors: Array) -> Array:
    """The sum over the block's steps of the product of one or two factors, which is never held in memory."""
    if len(factors) == 1:
        return np.asarray(block.flat(factors[0]).sum(0))
    flat = [block.flat(factor) for factor in factors]
    shape = np.broadcast_shapes(*(factor.shape for factor in flat))
    if any((len(factor) == 1 or not factor.strides[0]) and np.isinf(factor[0]).any() for factor in flat):
        # NumPy would take the fixed factor out of the sum, but inf * a + inf * b is not inf * (a + b).
        left, right = [np.broadcast_to(factor, (shape[0], *factor.shape[1:])) for factor in flat]
        return np.asarray(sum(a * b for a, b in zip(left, right, strict=True)))
    arguments: list[Any] = []
    for factor in flat:
        axes = [axis for axis, extent in enumerate(factor.shape) if extent != 1]
        arguments += [factor.squeeze(), axes]
    kept = [axis for axis, extent in enumerate(shape) if axis > 0 and extent != 1]
    return np.reshape(np.einsum(*arguments, kept, optimize=math.prod(shape) >= _WORTH_BLAS), shape[1:])


def product_of(blocks: Iterable[Block], dtype: DType) -> Value:
    total: Any = exact(1, dtype).nominal
    # The products of the magnitudes above and below 1: the extremes of any partial product.
    rising: Any = np.ones(())
    falling: Any = np.ones(())
    upper: Any = 1.0
    count: Any = 0
    uncertain: Any = np.asarray(False)
    whole: Any = True
    for block in blocks:
        term = block.term(exact(1, dtype))
        total = total * block.flat(term.nominal).prod(0)
        uncertain = uncertain | block.flat(term.uncertain).any(0)
        if dtype.is_float:
            size = np.abs(term.nominal)
            upper = upper * block.flat(size + term.radius).prod(0)
            rising = rising * block.flat(np.maximum(size + term.radius, 1)).prod(0)
            falling = falling * block.flat(np.where((size < 1) & (size > 0), size, 1)).prod(0)
            whole = whole & block.flat(np.rint(size) == size).all(0)
            count = count + block.count
    if not dtype.is_float:
        return Value(wrap(total, dtype)).unknown_where(uncertain)

    form = FORMATS[dtype.bits]
    error = upper * np.exp(1.01 * count * form.roundoff) - np.abs(total)
    error = error + np.where(falling < form.tiny, count * form.tiny * rising, 0)
    error = np.where(whole & ~uncertain & (rising <= form.integers), 0, error)
    error = np.where(np.isfinite(total), error, np.where(uncertain, np.inf, 0))
    return overflow(total, error, form).unknown_where((rising > form.largest) & ((falling < 1) | (upper == 0)))


def extreme_of(blocks: Iterable[Block], dtype: DType, greatest: bool) -> Value:
    """`max` or `min`; on bool, `any` or `all`."""
    function = np.maximum if greatest else np.minimum
    lowest, highest = (-np.inf, np.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    identity = exact(lowest if greatest else highest, dtype)
    total = low = high = identity.nominal
    unknown = np.asarray(False)
    for block in blocks:
        term = block.term(identity)
        best = function.reduce(block.flat(term.nominal))
        least = most = best
        if term.error is not None:
            least, most = (function.reduce(block.flat(end)) for end in _ends_if_present(block, identity, dtype))
            if dtype.is_float:
                doubtful = block.terms[0].unknown | (term.unknown & np.isnan(block.terms[0].nominal))
                unknown = unknown | block.flat(doubtful & term.uncertain).any(0)
        total, low, high = function(total, best), function(low, least), function(high, most)
    return bounded(total, spread(total, (low, high))).unknown_where(unknown)


def _ends_if_present(block: Block, identity: Value, dtype: DType) -> tuple[Array, Array]:
    """A step that may or may not be taken reaches both its own term and the identity."""
    low, high = ends(block.terms[0], dtype)
    if block.present is None:
        return low, high
    taken, either, absent = block.present.nominal, block.present.uncertain, identity.nominal
    return (
        np.where(either, np.minimum(low, absent), np.where(taken, low, absent)),
        np.where(either, np.maximum(high, absent), np.where(taken, high, absent)),
    )


class _Leader:
    """The first of the greatest keys so far. NaN is the greatest of all."""

    def __init__(self, dtype: DType) -> None:
        self._lowest = np.asarray(-np.inf if dtype.is_float else np.iinfo(np.int64).min)
        self.key: Array = self._lowest
        self.position: Array = np.asarray(-1)
        self.found: Array = np.asarray(False)

    def update(self, block: Block, keys: Array, present: Array) -> None:
        keys, present, positions = np.broadcast_arrays(*map(block.flat, (keys, present, block.position)))
        key = np.where(present, keys, self._lowest).max(0)
        first = (present & _same(keys, key)).argmax(0)
        found = present.any(0)
        leads = found & (~self.found | _beats(key, self.key))
        self.key = np.where(leads, key, self.key)
        self.position = np.where(leads, np.take_along_axis(positions, first[None], 0)[0], self.position)
        self.found = self.found | found


def _beats(left: Array, right: Array) -> Array:
    return np.asarray((left > right) | ((left != left) & (right == right)))


def _same(left: Array, right: Array) -> Array:
    return np.asarray((left == right) | ((left != left) & (right != right)))


def position_of(blocks: Callable[[], Iterable[Block]], dtype: DType, greatest: bool) -> Value:
    """`argmax` or `argmin`. A rival is admitted if its best case would win against every other's worst."""

    def keys(numbers: Array) -> Array:
        numbers = numbers if dtype.is_float else numbers.astype(np.int64, copy=False)
        return numbers if greatest else -numbers if dtype.is_float else ~numbers

    def worst_and_best(block: Block) -> tuple[Array, Array]:
        low, high = map(keys, ends(block.terms[0], dtype))
        low, high = (low, high) if greatest else (high, low)
        return low, np.where(block.terms[0].unknown, np.nan, high) if dtype.is_float else high

    always = Value(np.asarray(True))
    leader, certain = _Leader(dtype), True
    for block in blocks():
        present = block.present or always
        leader.update(block, keys(block.terms[0].nominal), present.nominal)
        certain = certain and block.terms[0].error is None and present.error is None
    if certain:
        return Value(leader.position)

    floor = _Leader(dtype)
    for block in blocks():
        present = block.present or always
        floor.update(block, worst_and_best(block)[0], present.nominal & ~present.uncertain)
    error = np.where(floor.found, 0.0, np.abs(leader.position + 1))  # With no sure step, -1 is admitted.
    residues = residue_bit(np.where(floor.found, leader.position, -1))
    for block in blocks():
        present, best = block.present or always, worst_and_best(block)[1]
        wins = ~floor.found | _beats(best, floor.key) | (_same(best, floor.key) & (block.position <= floor.position))
        rival = wins & (present.nominal | present.uncertain)
        error = np.maximum(error, block.flat(rival * np.abs(block.position - leader.position)).max(0))
        residues = residues | np.bitwise_or.reduce(block.flat(rival * residue_bit(block.position)))
    return Value(leader.position, error, residues) if error.any() else Value(leader.position)


Combine: TypeAlias = Callable[[Sequence[Value], Sequence[Value], float], Sequence[Value]]
"""A custom reducer: its two arguments, and the factor on its roundings."""


def fold(blocks: Iterable[Block], start: Sequence[Value], combine: Combine) -> Sequence[Value]:
    """A custom reduction, taken pairwise. A step that joins m terms is charged for about √m roundings."""
    total, count = start, 0
    uncertain = np.asarray(False)
    for block in blocks:
        present = block.present or Value(np.asarray(True))
        uncertain = uncertain | block.flat(present.uncertain).any(0)
        # Each entry is the values of some partial results, and last whether each of those has any term.
        partials = [Value(v.nominal, v.error).map(block.flat) for v in (*block.terms, Value(present.nominal))]
        leftovers, joined = [], 1
        while (length := len(partials[0].nominal)) > 1:
            if length % 2:
                leftovers.append(_part(partials, -1))
            joined *= 2
            left, right = _part(partials, slice(0, length - 1, 2)), _part(partials, slice(1, length, 2))
            merged = combine(left[:-1], right[:-1], 4 * math.sqrt(joined))
            partials = [
                select(right[-1], select(left[-1], both, second), first)
                for both, first, second in zip(merged, left, right, strict=False)
            ] + [Value(left[-1].nominal | right[-1].nominal)]
            partials = [_lead_with(partial, length // 2, block.rank - len(block.steps)) for partial in partials]
        count += math.prod(block.steps)
        for *values, has_terms in (_part(partials, 0), *leftovers):
            merged = combine(total, values, 4 * math.sqrt(count))
            total = [select(has_terms, new, old) for new, old in zip(merged, total, strict=True)]
    return [value.unknown_where(uncertain) for value in total]


def _part(values: Sequence[Value], steps: int | slice) -> list[Value]:
    return [value.map(lambda field: field[steps]) for value in values]


def _lead_with(value: Value, length: int, point_rank: int) -> Value:
    shape = (length,) + (1,) * point_rank
    return value.map(lambda field: np.broadcast_to(field, np.broadcast_shapes(shape, field.shape)))
