"""How far an online softmax may move a sum, whatever the length of its blocks.

Each time that the running maximum grows, the terms so far are multiplied by an `exp`. The exponents add up to the one
of plain loops, and so do their errors, which leaves the error of each `exp` and of each product.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import inf
from typing import Any, Final

import numpy as np

from loopwright_compiler.language import tree
from loopwright_compiler.reference.floats import FORMATS
from loopwright_compiler.reference.reductions import Block, contract
from loopwright_compiler.reference.values import Array, Value, distance, ends, exact
from loopwright_compiler.reference.weights import Weights
from loopwright_runtime.dtypes import DType

_ULPS_OF_A_RESCALING: Final = 4 + 1
_ULPS_OF_A_ROUGH_WEIGHT: Final = 8
"""A GPU takes `2 ** (x * log2(e))`. That constant's error, at the least x with a normal result, is this far over."""


@dataclass(frozen=True, slots=True)
class Rescaling:
    """A sum's weights, as reductions over its own loop: one of the scores, and one for each cast that rounds them."""

    scores: tree.Reduction
    shift: tree.Expr
    deviations: tuple[tree.Reduction, ...]
    is_normalised: bool

    @staticmethod
    def of(reduction: tree.Reduction, weights: Weights) -> "Rescaling":
        deviations = tuple([replace(reduction, terms=(term,)) for term in weights.deviations])
        scores = replace(reduction, kind="max", terms=(weights.score,))
        return Rescaling(scores, weights.shift, deviations, weights.is_normalised)

    @property
    def roots(self) -> list[tree.Expr]:
        return [self.shift, *[reduction.terms[0] for reduction in (self.scores, *self.deviations)]]


def rises(blocks: Iterable[Block], dtype: DType, shift: Value) -> tuple[Array, Array]:
    """Where `shift` is the maximum of the scores, and there, how often that may rise after the first that counts."""
    lowest = exact(-inf, dtype)
    floor: Any = lowest.nominal
    ceiling: Any = lowest.nominal
    count: Any = 0
    for block in blocks:
        low, high = map(block.flat, ends(block.term(lowest), dtype))
        low, high = np.broadcast_arrays(low, high, np.asarray(floor)[None])[:2]
        so_far = np.maximum(np.maximum.accumulate(low), floor)
        before = np.concatenate([np.broadcast_to(floor, so_far[:1].shape), so_far[:-1]])
        count, floor, ceiling = count + (high > before).sum(0), so_far[-1], np.maximum(ceiling, high.max(0))
    least, most = ends(shift, dtype)
    applies = ((least <= ceiling) & (floor <= most)) | (distance(np.asarray(floor), shift.nominal) == 0)
    return applies, np.where(applies, np.maximum(count - 1, 0), 0)


def drift(applies: Array, count: Array, dtype: DType) -> Array:
    """The relative error of a term that is rescaled so many times."""
    ulps = count * _ULPS_OF_A_RESCALING + applies * _ULPS_OF_A_ROUGH_WEIGHT
    return np.asarray(np.expm1(2 * FORMATS[dtype.bits].roundoff * ulps))


def magnitude_of(blocks: Iterable[Block], dtype: DType) -> Array:
    """The most that the terms' absolute values may add up to."""
    total: Any = np.zeros(())
    for block in blocks:
        factors = block.terms if len(block.terms) == 2 else (block.term(exact(0, dtype)),)
        total = total + contract(block, *[np.abs(factor.nominal) + factor.radius for factor in factors])
    return np.asarray(total)
