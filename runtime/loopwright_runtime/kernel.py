"""A kernel as Python sees it, on any device: its signature, its bound values, and what it remembers between calls."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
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

Loader: TypeAlias = Callable[[Artifact], Any]
"""Gives a `Program`, or for a GPU a `GpuProgram`."""
Sized = TypeVar("Sized")

MAX_PLANS: Final = 1024
MAX_PREPARED: Final = 4
_MAX_ROUTES: Final = 64
# Values to try for the sizes that `bind` does not know yet, and that preparing does not depend on.
_STAND_IN_SIZES: Final = (1, 64)


@dataclass(frozen=True, slots=True)
class Plan(Generic[Sized]):
    """All that calls with the same shapes and sizes have in common."""

    program: Sized
    results: tuple[tuple[tuple[int, ...], np.dtype[Any], int], ...]
    """Each result's shape, element type and size class."""
    slot_bytes: tuple[int, ...]
    """The size of the tensor that each slot points to."""
    is_empty: bool
    prepare_sizes: tuple[int, ...]


class Code:
    """An artifact's program, loaded at first need and shared by a kernel and those bound from it."""

    def __init__(self, artifact: Artifact, loader: Loader) -> None:
        self.artifact = artifact
        self.loader = loader
        self._program: Any = None

    def program(self) -> Any:
        if self._program is None:
            self._program = self.loader(self.artifact)
        return self._program

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self.artifact, self.loader)


class Kernel:
    """A compiled operator. Call it with arrays, by position or by name; it returns an array, or a tuple of them.

    A call releases the GIL, and any number of threads may call one kernel at once.
    """

    def __new__(cls, artifact: Artifact | None = None, loader: Loader | None = None) -> "Kernel":
        """Makes the subclass for the artifact's device. Only `pickle` passes no artifact."""
        if artifact is None:
            return super().__new__(cls)
        if artifact.manifest.is_gpu:
            from loopwright_runtime.cuda.kernel import GpuKernel

            return super().__new__(GpuKernel)
        from loopwright_runtime.cpu_kernel import CpuKernel

        return super().__new__(CpuKernel)

    def __init__(self, artifact: Artifact, loader: Loader | None = None) -> None:
        self._start(Code(artifact, loader or self._load), {})

    @staticmethod
    def _load(artifact: Artifact) -> object:
        raise NotImplementedError

    def _start(self, code: Code, bound: dict[str, Any]) -> None:
        self._code = code
        self._manifest = manifest = code.artifact.manifest
        self._bound = bound
        constants = {tensor.name for tensor in manifest.inputs if tensor.constant}
        self._keeps_prepared = bool(constants) and constants <= bound.keys()
        self._has_parameter_out = (
            "out" in (*manifest.parameters, *signature.size_names(manifest)) and "out" not in bound
        )
        self._routes: dict[object, signature.Route] = {}
        self._plans: dict[object, Plan[Any]] = {}

    @property
    def name(self) -> str:
        return self._manifest.name

    @property
    def artifact(self) -> str:
        """The SHA-256 of the kernel's `.lwk` file, which is its name in the service."""
        return self._code.artifact.sha256

    @property
    def source(self) -> str:
        """The operator's text."""
        return self._code.artifact.operator

    @property
    def schedule(self) -> str:
        """The schedule's text."""
        return self._code.artifact.schedule

    @property
    def target(self) -> str:
        return self._manifest.isa

    @property
    def threads(self) -> int:
        """The most threads that a call uses."""
        return self._manifest.threads

    @property
    def sizes(self) -> dict[str, int]:
        """The sizes that were fixed when the kernel was built."""
        return dict(self._manifest.fixed_sizes)

    def __call__(self, /, *positional: Any, out: Any = None, **named: Any) -> Any:
        raise NotImplementedError

    def bind(self, /, **values: Any) -> "Kernel":
        """A kernel that takes only the remaining arguments.

        Arrays are copied, so later changes to them have no effect. Constant inputs are repacked once, not at each call.
        """
        names = signature.name_arguments(self._manifest, self._bound, 0, list(values))
        values = dict(zip(names, values.values(), strict=True))
        kernel = object.__new__(type(self))
        kernel._start(self._code, self._bound | self._snapshots(values))
        kernel._take_over(self, values)
        return kernel

    def check(self) -> None:
        """Wait for the kernel's work on GPUs, and raise, once, the `IndexError` that calls on device arrays have met.

        Kernels bound from one another answer for each other's calls. Any other call raises for itself, so on a CPU
        this does nothing.
        """

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.lwk` file, atomically. Bound values are not part of it."""
        self._code.artifact.save(path)

    def __repr__(self) -> str:
        manifest = self._manifest
        results = ", ".join(declaration(tensor).partition(": ")[2] for tensor in manifest.results)
        returns = f"({results})" if manifest.returns_tuple else results
        threads = "" if manifest.is_gpu else ", 1 thread" if manifest.threads == 1 else f", {manifest.threads} threads"
        bound = f", {', '.join(self._bound)} bound" if self._bound else ""
        parameters = signature.describe(manifest, self._bound)
        return f"<Kernel {manifest.name}({parameters}) -> {returns} for {manifest.isa}{threads}{bound}>"

    def __getstate__(self) -> tuple[Any, ...]:
        return self._code, self._bound

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        code, bound = state
        self._manifest = code.artifact.manifest
        self._start(code, self._snapshots(bound))

    def _take_over(self, origin: Self, values: Mapping[str, Any]) -> None:
        """Ends `bind`: keep what the original has prepared, and prepare what these new values allow."""
        raise NotImplementedError

    def _on_host(self, tensor: Tensor, value: object) -> Array:
        return arguments.as_input(tensor, value)

    def _snapshots(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self._snapshot(name, value) for name, value in values.items()}

    def _snapshot(self, name: str, value: Any) -> object:
        """A checked copy of an argument, which its owner can no longer change."""
        for tensor in self._manifest.inputs:
            if tensor.name == name:
                array = self._on_host(tensor, value)
                owner, offset, _ = new_block(array.nbytes)
                copy = ndarray(array.shape, tensor.dtype.numpy, owner, offset)
                copy[...] = array
                return copy
        for scalar in self._manifest.scalars:
            if scalar.name == name:
                arguments.scalar_encoder(scalar)(value)
                return value.item() if isinstance(value, ndarray) else value
        return arguments.as_size(name, value)

    def _new_route(self, form: object, positional: int, named: Sequence[str]) -> signature.Route:
        route = signature.route_call(self._manifest, self._bound, positional, named)
        remember(self._routes, form, route, _MAX_ROUTES)
        return route

    def _new_plan(self, route: signature.Route, key: tuple[Any, ...]) -> Plan[Any]:
        """A key is the shapes of the inputs passed, then the name and the value of each size passed."""
        shapes, given = self._bound_shapes_and_sizes()
        shapes |= {tensor.name: tuple(shape) for (*_, tensor), shape in zip(route.inputs, key, strict=False)}
        sizes = key[len(route.inputs) :]
        given |= {name: arguments.as_size(name, value) for name, value in zip(sizes[::2], sizes[1::2], strict=True)}
        plan = self._plan(arguments.settle_sizes(self._manifest, shapes, given), shapes)
        remember(self._plans, key, plan, MAX_PLANS)
        return plan

    def _bound_shapes_and_sizes(self) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
        bound = self._bound
        shapes = {tensor.name: bound[tensor.name].shape for tensor in self._manifest.inputs if tensor.name in bound}
        return shapes, {name: bound[name] for name in signature.size_names(self._manifest) if name in bound}

    def _plan(self, sizes: Mapping[str, int], shapes: Mapping[str, tuple[int, ...]]) -> Plan[Any]:
        manifest = self._manifest
        program = self._code.program().with_sizes([sizes[size.name] for size in manifest.free_sizes])
        for tensor, wanted in zip(manifest.inputs, program.shapes, strict=False):
            if shapes.get(tensor.name, wanted) != wanted:
                settled = ", ".join(f"{name}={value}" for name, value in sizes.items())
                raise ValueError(
                    f"{tensor.name} has shape {shapes[tensor.name]}, but with {settled}, "
                    f"{declaration(tensor)} must have shape {wanted}"
                )
        results = tuple(
            (shape, tensor.dtype.numpy, size_class(math.prod(shape) * tensor.dtype.bytes))
            for tensor, shape in zip(manifest.results, program.shapes[len(manifest.inputs) :], strict=True)
        )
        tensors = zip((*manifest.inputs, *manifest.results), program.shapes, strict=True)
        slot_bytes = (0,) * len(manifest.scalars) + tuple(math.prod(shape) * t.dtype.bytes for t, shape in tensors)
        is_empty = not any(size for _, _, size in results)
        prepare_sizes = tuple(sizes[name] for name in manifest.prepare_sizes if name in sizes)
        return Plan(program, results, slot_bytes, is_empty, prepare_sizes)

    def _plan_to_prepare(self) -> Plan[Any] | None:
        """Check the bound values against each other. There is a plan if they settle all that preparing reads."""
        manifest = self._manifest
        shapes, given = self._bound_shapes_and_sizes()
        known = arguments.settle_sizes(manifest, shapes, given)
        unknown = [size.name for size in manifest.free_sizes if size.name not in known]
        if not self._keeps_prepared or set(unknown) & set(manifest.prepare_sizes):
            return None
        # Reads are proved in bounds only for a whole, valid call. Find one; failing that, the first real call prepares.
        for stand_in in _STAND_IN_SIZES:
            try:
                plan = self._plan(known | dict.fromkeys(unknown, stand_in), shapes)
            except (OperatorError, ValueError):
                if not unknown:
                    raise
                continue
            if not plan.is_empty:
                return plan
        return None


def load(artifact: Artifact) -> Kernel:
    """A kernel that is linked at once, so that an artifact which this machine cannot run fails here, not at a call."""
    kernel = Kernel(artifact)
    kernel._code.program()
    return kernel


def remember(cache: dict[object, Any], key: object, value: object, limit: int) -> None:
    """Add to a cache, and drop its oldest entries. Each step is atomic, so threads need no lock."""
    cache[key] = value
    if len(cache) > limit:
        for oldest in list(cache)[: max(1, limit // 4)]:
            cache.pop(oldest, None)
