"""A kernel as Python calls it."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import numpy as np
from numpy import ndarray

from loopwright_runtime import arguments, signature
from loopwright_runtime.arguments import DENSE, WRITABLE_DENSE
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.header import declaration
from loopwright_runtime.manifest import Manifest
from loopwright_runtime.memory import POINTERS, Array, new_block, size_class, take_block
from loopwright_runtime.native import NativeProgram
from loopwright_runtime.program import Program, SizedProgram, Slots

Loader: TypeAlias = Callable[[Artifact], Program]

_MAX_ROUTES: Final = 64
_MAX_PLANS: Final = 1024
_MAX_PREPARED: Final = 4
# Values to try for the sizes that `bind` does not know yet, and that preparing does not depend on.
_STAND_IN_SIZES: Final = (1, 64)


@dataclass(frozen=True, slots=True)
class _Plan:
    """All that calls with the same shapes and sizes have in common."""

    program: SizedProgram
    results: tuple[tuple[tuple[int, ...], np.dtype[Any], int], ...]
    """Each result's shape, element type and size class."""
    is_empty: bool
    prepare_sizes: tuple[int, ...]


class _Code:
    """An artifact's program, loaded at first need and shared by a kernel and those bound from it."""

    def __init__(self, artifact: Artifact, loader: Loader) -> None:
        self.artifact = artifact
        self.loader = loader
        self._program: Program | None = None

    def program(self) -> Program:
        if self._program is None:
            self._program = self.loader(self.artifact)
        return self._program

    def __reduce__(self) -> tuple[Any, ...]:
        return _Code, (self.artifact, self.loader)


class Kernel:
    """A compiled operator. Call it with NumPy arrays, by position or by name; it returns an array, or a tuple of them.

    A call releases the GIL, and any number of threads may call one kernel at once.
    """

    def __init__(self, artifact: Artifact, loader: Loader = NativeProgram) -> None:
        self._start(_Code(artifact, loader), {})

    def _start(self, code: _Code, bound: dict[str, Any]) -> None:
        self._code = code
        self._manifest = manifest = code.artifact.manifest
        self._bound = bound
        constants = {tensor.name for tensor in manifest.inputs if tensor.constant}
        self._keeps_prepared = bool(constants) and constants <= bound.keys()
        self._has_parameter_out = (
            "out" in (*manifest.parameters, *signature.size_names(manifest)) and "out" not in bound
        )
        self._routes: dict[object, signature.Route] = {}
        self._plans: dict[object, _Plan] = {}
        self._prepared: dict[object, object] = {}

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
        # Every microsecond here counts: whatever depends only on names or on shapes is looked up, not worked out.
        if out is not None and self._has_parameter_out:
            named["out"], out = out, None
        form = (len(positional), *named) if named else len(positional)
        route = self._routes.get(form) or self._new_route(form, len(positional), list(named))
        values = (*positional, *named.values()) if named else positional

        slots = route.slots.copy()
        key: tuple[Any, ...] = ()
        converted: tuple[Array, ...] = ()  # Keeps copies alive until the call ends.
        for place, slot, dtype, tensor in route.inputs:
            array = values[place]
            if type(array) is not ndarray or array.dtype is not dtype or array.flags.num & DENSE != DENSE:
                array = arguments.as_input(tensor, array)
                converted += (array,)
            slots[slot] = POINTERS[id(array) >> 3]
            key += (array.shape,)
        for place, name in route.sizes:
            size = values[place]
            key += (name, size if type(size) is int else arguments.as_size(name, size))
        for place, slot, encode in route.scalars:
            slots[slot] = encode(values[place])
        plan = self._plans.get(key) or self._new_plan(route, key)

        results: tuple[Array, ...] = ()
        if out is None:
            for shape, dtype, size in plan.results:
                owner, offset, address = take_block(size)
                results += (ndarray(shape, dtype, owner, offset),)
                slots.append(address)
        else:
            results = tuple(out) if isinstance(out, (tuple, list)) else (out,)
            self._add_out(slots, results, plan, route, values, converted)

        if not plan.is_empty:
            prepared = None
            if self._keeps_prepared:
                prepared = self._prepared.get(plan.prepare_sizes) or self._prepare(plan, slots)
            plan.program.run(slots, prepared)
        return results if self._manifest.returns_tuple else results[0]

    def bind(self, /, **values: Any) -> "Kernel":
        """A kernel that takes only the remaining arguments.

        Arrays are copied, so later changes to them have no effect. Constant inputs are repacked once, not at each call.
        """
        manifest = self._manifest
        named = zip(signature.name_arguments(manifest, self._bound, 0, list(values)), values.values(), strict=True)
        bound = {**self._bound, **{name: _snapshot(manifest, name, value) for name, value in named}}
        kernel = object.__new__(Kernel)
        kernel._start(self._code, bound)
        kernel._prepared.update(self._prepared)
        kernel._prepare_early()
        return kernel

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the `.lwk` file, atomically. Bound values are not part of it."""
        self._code.artifact.save(path)

    def __repr__(self) -> str:
        manifest = self._manifest
        results = ", ".join(declaration(tensor).partition(": ")[2] for tensor in manifest.results)
        returns = f"({results})" if manifest.returns_tuple else results
        threads = "1 thread" if manifest.threads == 1 else f"{manifest.threads} threads"
        bound = f", {', '.join(self._bound)} bound" if self._bound else ""
        parameters = signature.describe(manifest, self._bound)
        return f"<Kernel {manifest.name}({parameters}) -> {returns} for {manifest.isa}, {threads}{bound}>"

    def __getstate__(self) -> tuple[_Code, dict[str, Any]]:
        return self._code, self._bound

    def __setstate__(self, state: tuple[_Code, dict[str, Any]]) -> None:
        code, bound = state
        self._start(code, {name: _snapshot(code.artifact.manifest, name, value) for name, value in bound.items()})

    def _new_route(self, form: object, positional: int, named: Sequence[str]) -> signature.Route:
        route = signature.route_call(self._manifest, self._bound, positional, named)
        _remember(self._routes, form, route, _MAX_ROUTES)
        return route

    def _new_plan(self, route: signature.Route, key: tuple[Any, ...]) -> _Plan:
        """A key is the shapes of the inputs passed, then the name and the value of each size passed."""
        shapes, given = self._bound_shapes_and_sizes()
        shapes |= {tensor.name: shape for (*_, tensor), shape in zip(route.inputs, key, strict=False)}
        sizes = key[len(route.inputs) :]
        given |= {name: arguments.as_size(name, value) for name, value in zip(sizes[::2], sizes[1::2], strict=True)}
        plan = self._plan(arguments.settle_sizes(self._manifest, shapes, given), shapes)
        _remember(self._plans, key, plan, _MAX_PLANS)
        return plan

    def _bound_shapes_and_sizes(self) -> tuple[dict[str, tuple[int, ...]], dict[str, int]]:
        bound = self._bound
        shapes = {tensor.name: bound[tensor.name].shape for tensor in self._manifest.inputs if tensor.name in bound}
        return shapes, {name: bound[name] for name in signature.size_names(self._manifest) if name in bound}

    def _add_out(
        self,
        slots: Slots,
        out: tuple[Any, ...],
        plan: _Plan,
        route: signature.Route,
        values: tuple[Any, ...],
        converted: tuple[Array, ...],
    ) -> None:
        tensors = self._manifest.results
        if len(out) != len(tensors):
            wanted = "one array" if len(tensors) == 1 else f"a tuple of {len(tensors)} arrays"
            raise TypeError(f"out must be {wanted}, not {len(out)}")
        for index, array in enumerate(out):
            shape, dtype, _ = plan.results[index]
            is_plain = type(array) is ndarray and array.dtype is dtype and array.shape == shape
            if not is_plain or array.flags.num & WRITABLE_DENSE != WRITABLE_DENSE:
                arguments.check_out(tensors[index], shape, array)
            start = POINTERS[id(array) >> 3]
            end = start + array.nbytes
            slots.append(start)
            for place, slot, _, other in route.inputs:
                # Unless an input was converted, each is one range of bytes, which is quick to compare.
                if converted or (slots[slot] < end and start < slots[slot] + values[place].nbytes):
                    arguments.check_apart(tensors[index], array, other, values[place])
            if index:
                for other, earlier in zip(tensors, out[:index], strict=False):
                    arguments.check_apart(tensors[index], array, other, earlier)

    def _plan(self, sizes: Mapping[str, int], shapes: Mapping[str, tuple[int, ...]]) -> _Plan:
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
        is_empty = not any(size for _, _, size in results)
        return _Plan(program, results, is_empty, tuple(sizes[name] for name in manifest.prepare_sizes if name in sizes))

    def _prepare(self, plan: _Plan, slots: Slots) -> object:
        prepared = plan.program.prepare(slots)
        _remember(self._prepared, plan.prepare_sizes, prepared, _MAX_PREPARED)
        return prepared

    def _prepare_early(self) -> None:
        """Check the bound values against each other, and prepare now if they settle all that preparing reads."""
        manifest = self._manifest
        shapes, given = self._bound_shapes_and_sizes()
        known = arguments.settle_sizes(manifest, shapes, given)
        unknown = [size.name for size in manifest.free_sizes if size.name not in known]
        if not self._keeps_prepared or set(unknown) & set(manifest.prepare_sizes):
            return
        # Reads are proved in bounds only for a whole, valid call. Find one; failing that, the first real call prepares.
        for stand_in in _STAND_IN_SIZES:
            try:
                plan = self._plan(known | dict.fromkeys(unknown, stand_in), shapes)
            except (OperatorError, ValueError):
                if not unknown:
                    raise
                continue
            if not plan.is_empty:
                if plan.prepare_sizes not in self._prepared:
                    self._prepare(plan, [*signature.bound_slots(manifest, self._bound), *[0] * len(plan.results)])
                return


def load(artifact: Artifact) -> Kernel:
    """A kernel that is linked at once, so that an artifact which this machine cannot run fails here, not at a call."""
    kernel = Kernel(artifact)
    kernel._code.program()
    return kernel


def _snapshot(manifest: Manifest, name: str, value: Any) -> object:
    """A checked copy of an argument, which its owner can no longer change."""
    for tensor in manifest.inputs:
        if tensor.name == name:
            array = arguments.as_input(tensor, value)
            owner, offset, _ = new_block(array.nbytes)
            copy = ndarray(array.shape, tensor.dtype.numpy, owner, offset)
            copy[...] = array
            return copy
    for scalar in manifest.scalars:
        if scalar.name == name:
            arguments.scalar_encoder(scalar)(value)
            return value.item() if isinstance(value, ndarray) else value
    return arguments.as_size(name, value)


def _remember(cache: dict[object, Any], key: object, value: object, limit: int) -> None:
    """Add to a cache, and drop its oldest entries. Each step is atomic, so threads need no lock."""
    cache[key] = value
    if len(cache) > limit:
        for oldest in list(cache)[: max(1, limit // 4)]:
            cache.pop(oldest, None)
