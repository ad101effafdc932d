"""Whole results, for cases that are small enough."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

import numpy as np

from loopwright_compiler.language import tree
from loopwright_compiler.reference.evaluator import Reference
from loopwright_compiler.reference.values import Array, Value

_SLAB_POINTS: Final = 1 << 19


def evaluate(operator: tree.Operator, sizes: Mapping[str, int], arguments: Mapping[str, Any]) -> tuple[Array, ...]:
    """The results in their declared types. Sizes that an input shows, and defaults, may be left out.

    Raises IndexError if a result needs a read that is out of bounds.
    """
    reference = Reference(operator, sizes, arguments)
    results = []
    for number, (tensor, shape) in enumerate(zip(operator.results, reference.result_shapes, strict=True)):
        result = np.empty(shape, tensor.dtype.numpy)
        for slab in slabs(shape):
            result[slab] = reference.at(number, slab).nominal
        results.append(result)
    return tuple(results)


def find_mismatch(
    operator: tree.Operator, sizes: Mapping[str, int], arguments: Mapping[str, Any], results: Array | Sequence[Array]
) -> str | None:
    """None if every element of a kernel's results (an array, or a tuple) is right; else what is first wrong."""
    reference = Reference(operator, sizes, arguments)
    arrays = [np.asarray(result) for result in (results if isinstance(results, tuple | list) else [results])]
    if len(arrays) != len(operator.results):
        return f"{operator.name} has {len(operator.results)} results, not {len(arrays)}"
    for number, (tensor, array) in enumerate(zip(operator.results, arrays, strict=True)):
        shape = reference.result_shapes[number]
        if (array.dtype, array.shape) != (tensor.dtype.numpy, shape):
            return f"{tensor.name} is {array.dtype} of shape {array.shape}, but should be {tensor.dtype} of {shape}"
        for slab in slabs(shape):
            if fault := describe_mismatch(tensor.name, slab, reference.at(number, slab), np.asarray(array[slab])):
                return fault
    return None


def describe_mismatch(name: str, coordinates: Sequence[Array], expected: Value, actual: Array) -> str | None:
    """Name the first of these elements of result `name` that is out of its bounds, if one is."""
    wrong = np.flatnonzero(~expected.admits(actual))
    if not wrong.size:
        return None

    def first(array: Array) -> Any:
        return np.broadcast_to(array, actual.shape).flat[wrong[0]].item()

    place = ", ".join(str(first(coordinate)) for coordinate in coordinates) or "()"
    found = first(actual.view(np.uint8)) if actual.dtype == bool and first(actual.view(np.uint8)) > 1 else first(actual)
    bound = f" ± {first(expected.radius):.3g}" if first(expected.radius) else ""
    if bound and expected.residues is not None:
        bound = " or an index that ties with it"
    return (
        f"{name}[{place}] is {found}, but should be {first(expected.nominal)}{bound}"
        f" ({wrong.size} of {actual.size} elements compared are wrong)"
    )


def slabs(shape: tuple[int, ...], limit: int = _SLAB_POINTS) -> Iterator[tuple[Array, ...]]:
    """Grids of at most `limit` points that cover a shape in row-major order."""
    if 0 in shape:
        return
    if not shape:
        yield ()
        return
    cut = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= limit)
    step = limit // math.prod(shape[cut + 1 :])
    for outer in np.ndindex(*shape[:cut]):
        for start in range(0, shape[cut], step):
            middle = np.arange(start, min(start + step, shape[cut]))
            yield np.ix_(*([place] for place in outer), middle, *map(np.arange, shape[cut + 1 :]))
