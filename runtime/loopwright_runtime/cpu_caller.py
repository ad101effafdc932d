"""Calling a kernel on arrays in this machine's own memory. `cpu_entry` has the usual path, and this has the rest."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Self

from loopwright_runtime import arguments, signature
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.caller import Caller, Plan, Preparation, remember
from loopwright_runtime.cpu_entry import ABSENT, Layout, new_function
from loopwright_runtime.glue import address_to_write
from loopwright_runtime.manifest import Tensor
from loopwright_runtime.memory import POINTERS
from loopwright_runtime.native import NativeProgram
from loopwright_runtime.program import Program, SizedProgram, Slots
from loopwright_runtime.repertoire import Repertoire
from loopwright_runtime.tensors import Tensors, tensors_of


class CpuCaller(Caller):
    def __init__(self, repertoire: Repertoire, bound: dict[str, Any]) -> None:
        super().__init__(repertoire, bound)
        self._prepared: dict[Preparation, object] = {}
        self._by_position = [name for name in self.manifest.parameters if name not in bound]
        self._required = [name for name in signature.required(self.manifest) if name not in bound]
        slots = enumerate(self.manifest.inputs, len(self.manifest.scalars))
        passed = [(slot, tensor) for slot, tensor in slots if tensor.name not in bound]
        self._passed = [(place, *pair) for place, pair in enumerate(passed)]

    @staticmethod
    def load(artifact: Artifact) -> Program:
        return NativeProgram(artifact)

    def entry(self) -> Callable[..., Any]:
        return self._function(self._required + ["out"] * self._has_parameter_out)

    @cached_property
    def _entry_for_every_size(self) -> Callable[..., Any]:
        """Any size may be passed by name, but each parameter adds to the time of the calls that leave it out."""
        return self._function([name for name in signature.size_names(self.manifest) if name not in self.bound])

    def _function(self, named: Sequence[str]) -> Callable[..., Any]:
        manifest = self.manifest
        names = list(dict.fromkeys([*self._by_position, *named]))
        route = signature.route_of(manifest, self.bound, {name: place for place, name in enumerate(names)})
        layout = Layout(
            by_position=len(self._by_position),
            by_name_only=len(names) - len(self._by_position),
            required=tuple(map(names.index, self._required)),
            inputs=tuple((int(place), slot) for place, slot, _, _ in route.inputs),
            scalars=tuple((int(place), slot) for place, slot, _ in route.scalars),
            sizes=tuple(int(place) for place, _ in route.sizes),
            result_slots=range(len(route.slots), len(route.slots) + len(manifest.results)),
            returns_tuple=manifest.returns_tuple,
            takes_out=not self._has_parameter_out,
            keeps_prepared=self._keeps_prepared,
        )
        helpers = {
            "admit": _admit,
            "call_unusually": partial(self._call_unusually, names),
            "home": tensors_of(self.home[0]) if self.home and not route.inputs else None,
            "new_plan": partial(self._new_plan, route.inputs),
            "plans": self._plans,
            "prepare": self._prepare,
            "prepared": self._prepared,
            "take_out": self._take_out,
        }
        return new_function(manifest.name, names, layout, route, helpers)

    def _call_unusually(
        self, names: Sequence[str], values: Sequence[Any], surplus: Sequence[Any], others: dict[str, Any], out: Any
    ) -> Any:
        """The call is wrong, names a size that it need not, or spells a name in another way."""
        if surplus:
            signature.name_arguments(self.manifest, self.bound, len(self._by_position) + len(surplus), [])
        passed = {name: value for name, value in zip(names, values, strict=True) if value is not ABSENT}
        known = signature.name_arguments(self.manifest, self.bound, 0, [*passed, *others])
        signature.require_all(self.manifest, self.bound, known)
        named = dict(zip(known, [*passed.values(), *others.values()], strict=True))
        return self._entry_for_every_size(**named if out is None else {**named, "out": out})

    def _take_over(self, origin: Self, values: Mapping[str, Any]) -> None:
        kinds = (type(values.get(tensor.name)) for tensor in self.manifest.inputs)
        self.home = origin.home or next(((kind, -1) for kind in kinds if tensors_of(kind)), None)
        self._prepared |= {key: kept for key, kept in origin._prepared.copy().items() if key[0] in self.repertoire}
        for plan in self._plans_to_prepare(origin):
            if plan.preparation not in self._prepared:
                self._prepare(plan, [*signature.bound_slots(self.manifest, self.bound), *[0] * len(plan.results)])

    def _prepare(self, plan: Plan[SizedProgram], slots: Slots) -> object:
        prepared = plan.program.prepare(slots)
        remember(self._prepared, plan.preparation, prepared, self._most_prepared)
        return prepared

    def _take_out(
        self, out: Any, plan: Plan[SizedProgram], inputs: Sequence[Any], denses: Sequence[Any], starts: Sequence[int]
    ) -> tuple[Sequence[Any], Sequence[int]]:
        """The checked results and their addresses. `denses`, at `starts`, are the inputs or else copies of them."""
        results, sizes = self.manifest.results, plan.slot_bytes
        out = out if isinstance(out, (tuple, list)) else (out,)
        if len(out) != len(results):
            raise arguments.wrong_out_count(results, out)
        addresses: list[int] = []
        for index, array in enumerate(out):
            shape, dtype, _ = plan.results[index]
            start = address_to_write(array, dtype)
            if not start or array.shape != shape:
                start = _admit_out(results[index], shape, array)
            end = start + sizes[index - len(out)]
            for place, slot, other in self._passed:
                # Unless an input was copied, it is one range of bytes, which is quick to compare.
                if inputs[place] is not denses[place] or start - sizes[slot] < starts[place] < end:
                    arguments.check_apart(results[index], array, other, inputs[place])
            if index:
                for other, earlier in zip(results, out[:index], strict=False):
                    arguments.check_apart(results[index], array, other, earlier)
            addresses.append(start)
        return out, addresses


def _admit(tensor: Tensor, value: Any, tensors: Tensors | None) -> tuple[Any, int, Tensors | None]:
    """A dense input and its address; and PyTorch's tensors, if this input or an earlier one is among them."""
    if own := tensors_of(type(value)):
        if address := own.address_on_host(value, tensor.dtype):
            return value, address, own
        own.check_gradient(tensor.name, value)
        own.require_on_host(tensor.name, value)
        dense = value.contiguous()  # Unlike NumPy, PyTorch copies on all its threads.
        if address := own.address_on_host(dense, tensor.dtype):
            return dense, address, own
    dense = arguments.as_input(tensor, value)
    return dense, POINTERS[id(dense) >> 3], own or tensors


def _admit_out(tensor: Tensor, shape: tuple[int, ...], value: Any) -> int:
    tensors = tensors_of(type(value))
    address = tensors and tensors.address_on_host(value, tensor.dtype)
    if not address or value.shape != shape:
        array = arguments.as_out(tensor, shape, value)
        address = POINTERS[id(array) >> 3]
    if tensors:
        tensors.overwritten((value,))
    return address
