"""What stands behind a kernel, on any device: its code, its bound values, and what it remembers between calls."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final, Generic, Self, TypeAlias, TypeVar

import numpy as np
from numpy import ndarray

from loopwright_runtime import arguments, signature
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.header import declaration
from loopwright_runtime.manifest import Tensor
from loopwright_runtime.memory import Array, new_block, size_class
from loopwright_runtime.names import as_identifier
from loopwright_runtime.repertoire import Code, Repertoire, Sizes, covers
from loopwright_runtime.tensors import refuse_tracing

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]
Preparation: TypeAlias = tuple[Code, tuple[int, ...]]
"""The code, and the sizes that its `prepare` reads. Calls that agree on these share their prepared constants."""
Sized = TypeVar("Sized")

MAX_PLANS: Final = 1024
_MAX_PREPARED: Final = 4
# To try for a size that has no range, if `bind` does not know it yet and preparing does not depend on it.
_STAND_IN_SIZES: Final = (1, 64)


@dataclass(slots=True)
class Plan(Generic[Sized]):
    """All that calls with the same shapes and sizes have in common."""

    code: Code
    program: Sized
    sizes: Sizes
    results: tuple[tuple[tuple[int, ...], np.dtype[Any], int], ...]
    """Each result's shape, element type and size class."""
    slot_bytes: tuple[int, ...]
    """The size of the tensor that each slot points to."""
    is_empty: bool
    preparation: Preparation
    calls: int = 0


class Caller(ABC):
    """Its code and its bound values never change: `bind` and a swap each make a new one."""

    def __init__(self, repertoire: Repertoire, bound: dict[str, Any]) -> None:
        self.repertoire = repertoire
        self.bound = bound
        self.manifest = manifest = repertoire.manifest
        self.home: tuple[type, int] | None = None
        """The type of a bound array and its GPU, or -1, for the results of calls that pass no array."""
        constants = {tensor.name for tensor in manifest.inputs if tensor.constant}
        self._keeps_prepared = bool(constants) and constants <= bound.keys()
        self._most_prepared = _MAX_PREPARED + len(repertoire.special)
        self._has_parameter_out = "out" in {*manifest.parameters, *signature.size_names(manifest)} - bound.keys()
        self._plans: dict[object, Plan[Any]] = {}

    @staticmethod
    @abstractmethod
    def load(artifact: Artifact) -> object:
        """The device's usual `Loader`."""

    @abstractmethod
    def entry(self) -> Callable[..., Any]:
        """The function that a call of the kernel is."""

    @abstractmethod
    def _take_over(self, origin: Self, values: Mapping[str, Any]) -> None:
        """Ends `bind` and a swap: keep what the original has prepared, and prepare what can be prepared now."""

    def check(self) -> None:  # noqa: B027
        """Raise for a fault that a call could not wait for."""

    def bind(self, values: Mapping[str, Any]) -> Self:
        names = signature.name_arguments(self.manifest, self.bound, 0, list(values))
        return self._successor(self.repertoire, dict(zip(names, values.values(), strict=True)))

    def running(self, repertoire: Repertoire) -> Self:
        return self._successor(repertoire, {})

    def take_counts(self) -> Counter[Sizes]:
        counts = Counter[Sizes]()
        for plan in self._plans.copy().values():
            if calls := plan.calls:
                plan.calls -= calls
                counts[plan.sizes] += calls
        return counts

    def code_for(self, sizes: Mapping[str, object]) -> Code:
        """Sizes that are fixed, or that bound values settle, may be left out."""
        manifest, (shapes, given) = self.manifest, self.bound_shapes_and_sizes()
        names = signature.size_names(manifest)
        for name, value in sizes.items():
            if (name := as_identifier(name)) not in names:
                raise TypeError(f"{manifest.name} has no size {name!r}; it has {', '.join(names) or 'none'}")
            given[name] = arguments.as_size(name, value)
        known = arguments.settle_sizes(manifest, shapes, given) | manifest.fixed_sizes
        if missing := [name for name in names if name not in known]:
            raise TypeError(f"the artifact depends on {', '.join(missing)} too; give each by name")
        return self.repertoire.code_for(known)

    def result_shapes(self, sizes: Mapping[str, int]) -> list[tuple[int, ...]]:
        """`sizes` has them all."""
        return [shape for shape, _, _ in self._plan(self.repertoire.general, sizes, {}).results]

    def bound_shapes_and_sizes(self) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
        bound = self.bound
        shapes = {tensor.name: bound[tensor.name].shape for tensor in self.manifest.inputs if tensor.name in bound}
        return shapes, {name: bound[name] for name in signature.size_names(self.manifest) if name in bound}

    def __getstate__(self) -> tuple[Any, ...]:
        return self.repertoire, self.bound, self.home

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        repertoire, bound, home = state
        self.manifest = repertoire.manifest
        type(self).__init__(self, repertoire, self._snapshots(bound))
        self.home = home

    def _successor(self, repertoire: Repertoire, values: Mapping[str, Any]) -> Self:
        caller = type(self)(repertoire, self.bound | self._snapshots(values))
        caller._take_over(self, values)
        return caller

    def _on_host(self, tensor: Tensor, value: object) -> Array:
        return arguments.as_input(tensor, value)

    def _snapshots(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._snapshot(name, value) for name, value in values.items()}

    def _snapshot(self, name: str, value: Any) -> object:
        """A checked copy of an argument, which its owner can no longer change."""
        for tensor in self.manifest.inputs:
            if tensor.name == name:
                array = self._on_host(tensor, value)
                owner, offset, _ = new_block(array.nbytes)
                copy = ndarray(array.shape, tensor.dtype.numpy, owner, offset)
                copy[...] = array
                return copy
        for scalar in self.manifest.scalars:
            if scalar.name == name:
                arguments.scalar_encoder(scalar)(value)
                return value.item() if isinstance(value, ndarray) else value
        return arguments.as_size(name, value)

    def _new_plan(self, inputs: signature.Inputs, key: tuple[Any, ...]) -> Plan[Any]:
        """A key is the shapes of the inputs passed, then the name and the value of each size, or None if left out."""
        refuse_tracing()  # Traced shapes hold tensors, so each such call comes here, and the others pay nothing.
        shapes, given = self.bound_shapes_and_sizes()
        shapes |= {tensor.name: tuple(shape) for (*_, tensor), shape in zip(inputs, key, strict=False)}
        named = key[len(inputs) :]
        pairs = zip(named[::2], named[1::2], strict=True)
        given |= {name: arguments.as_size(name, value) for name, value in pairs if value is not None}
        sizes = arguments.settle_sizes(self.manifest, shapes, given) | self.manifest.fixed_sizes
        plan = self._plan(self.repertoire.code_for(sizes), sizes, shapes)
        remember(self._plans, key, plan, MAX_PLANS)
        return plan

    def _plan(self, code: Code, sizes: Mapping[str, int], shapes: Shapes) -> Plan[Any]:
        manifest = code.artifact.manifest
        program = code.program().with_sizes([sizes[size.name] for size in manifest.free_sizes])
        for tensor, wanted in zip(manifest.inputs, program.shapes, strict=False):
            if shapes.get(tensor.name, wanted) != wanted:
                settled = ", ".join(f"{size.name}={sizes[size.name]}" for size in manifest.free_sizes)
                raise ValueError(
                    f"{tensor.name} has shape {shapes[tensor.name]}, but {settled and f'with {settled}, '}"
                    f"{declaration(tensor)} must have shape {wanted}"
                )
        results = tuple(
            (shape, tensor.dtype.numpy, size_class(math.prod(shape) * tensor.dtype.bytes))
            for tensor, shape in zip(manifest.results, program.shapes[len(manifest.inputs) :], strict=True)
        )
        tensors = zip((*manifest.inputs, *manifest.results), program.shapes, strict=True)
        slot_bytes = (0,) * len(manifest.scalars) + tuple(math.prod(shape) * t.dtype.bytes for t, shape in tensors)
        is_empty = not any(size for _, _, size in results)
        preparation = code, tuple(sizes[name] for name in manifest.prepare_sizes if name in sizes)
        return Plan(code, program, tuple(sorted(sizes.items())), results, slot_bytes, is_empty, preparation)

    def _plans_to_prepare(self, origin: Self) -> Iterator[Plan[Any]]:
        """Check the bound values against each other, and find calls to prepare for, if the constants are all bound."""
        shapes, given = self.bound_shapes_and_sizes()
        known = arguments.settle_sizes(self.manifest, shapes, given) | self.manifest.fixed_sizes
        if not self._keeps_prepared:
            return
        if self.repertoire is not origin.repertoire:
            for plan in list(origin._plans.copy().values())[-_MAX_PREPARED:]:
                if not plan.is_empty:
                    yield self._plan(self.repertoire.code_for(dict(plan.sizes)), dict(plan.sizes), shapes)
        for code in self.repertoire:
            if covers(code.artifact.manifest, known):
                yield from self._stand_in_plan(code, known, shapes)

    def _stand_in_plan(self, code: Code, known: Mapping[str, int], shapes: Shapes) -> list[Plan[Any]]:
        """Reads are proved in bounds only for a whole, valid call. Failing one, the first real call prepares."""
        manifest = code.artifact.manifest
        unknown = [size.name for size in manifest.free_sizes if size.name not in known]
        if set(unknown) & set(manifest.prepare_sizes):
            return []
        for end in (0, 1):
            guesses = {name: max(1, manifest.size_ranges.get(name, _STAND_IN_SIZES)[end]) for name in unknown}
            try:
                plan = self._plan(code, {**known, **manifest.fixed_sizes, **guesses}, shapes)
            except (OperatorError, ValueError):
                if not unknown and code is self.repertoire.general:
                    raise
                continue
            if not plan.is_empty:
                return [plan]
        return []


def remember(cache: dict[Any, Any], key: object, value: object, limit: int) -> None:
    """Add to a cache, and drop its oldest entries. Each step is atomic, so threads need no lock."""
    cache[key] = value
    if len(cache) > limit:
        for oldest in list(cache)[: max(1, limit // 4)]:
            cache.pop(oldest, None)
