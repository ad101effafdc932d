"""Calling a kernel on arrays in this machine's own memory."""

from collections.abc import Mapping
from typing import Any, Self

from numpy import ndarray

from loopwright_runtime import arguments, signature
from loopwright_runtime.arguments import DENSE, WRITABLE_DENSE
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.kernel import MAX_PREPARED, Code, Kernel, Plan, remember
from loopwright_runtime.memory import POINTERS, Array, take_block
from loopwright_runtime.native import NativeProgram
from loopwright_runtime.program import Program, SizedProgram, Slots
from loopwright_runtime.signature import Values


class CpuKernel(Kernel):
    @staticmethod
    def _load(artifact: Artifact) -> Program:
        return NativeProgram(artifact)

    def _start(self, code: Code, bound: dict[str, Any]) -> None:
        super()._start(code, bound)
        self._prepared: dict[object, object] = {}

    def __call__(self, /, *positional: Any, out: Any = None, **named: Any) -> Any:
        # Every microsecond here counts: whatever depends only on names or on shapes is looked up, not worked out.
        if out is not None and self._has_parameter_out:
            named["out"], out = out, None
        form: object
        values: Values
        if not named:
            form, values = len(positional), positional
        elif not positional:
            form, values = tuple(named), named
        else:
            form, values = (len(positional), *named), (*positional, *named.values())
        route = self._routes.get(form) or self._new_route(form, len(positional), list(named))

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
        if route.sizes:  # A test is quicker than an empty loop.
            for place, name in route.sizes:
                size = values[place]
                key += (name, size if type(size) is int else arguments.as_size(name, size))
        if route.scalars:
            for place, slot, encode in route.scalars:
                slots[slot] = encode(values[place])
        plan: Plan[SizedProgram] = self._plans.get(key) or self._new_plan(route, key)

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

    def _take_over(self, origin: Self, values: Mapping[str, Any]) -> None:
        self._prepared.update(origin._prepared)
        plan = self._plan_to_prepare()
        if plan and plan.prepare_sizes not in self._prepared:
            self._prepare(plan, [*signature.bound_slots(self._manifest, self._bound), *[0] * len(plan.results)])

    def _prepare(self, plan: Plan[SizedProgram], slots: Slots) -> object:
        prepared = plan.program.prepare(slots)
        remember(self._prepared, plan.prepare_sizes, prepared, MAX_PREPARED)
        return prepared

    def _add_out(
        self,
        slots: Slots,
        out: tuple[Any, ...],
        plan: Plan[SizedProgram],
        route: signature.Route,
        values: Values,
        converted: tuple[Array, ...],
    ) -> None:
        tensors, sizes = self._manifest.results, plan.slot_bytes
        if len(out) != len(tensors):
            raise arguments.wrong_out_count(tensors, out)
        for index, array in enumerate(out):
            shape, dtype, _ = plan.results[index]
            is_plain = type(array) is ndarray and array.dtype is dtype and array.shape == shape
            if not is_plain or array.flags.num & WRITABLE_DENSE != WRITABLE_DENSE:
                arguments.check_out(tensors[index], shape, array)
            start = POINTERS[id(array) >> 3]
            end = start + sizes[len(slots)]
            slots.append(start)
            for place, slot, _, other in route.inputs:
                # Unless an input was converted, each is one range of bytes, which is quick to compare.
                if converted or (slots[slot] < end and start < slots[slot] + sizes[slot]):
                    arguments.check_apart(tensors[index], array, other, values[place])
            if index:
                for other, earlier in zip(tensors, out[:index], strict=False):
                    arguments.check_apart(tensors[index], array, other, earlier)
