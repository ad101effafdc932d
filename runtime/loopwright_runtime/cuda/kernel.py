"""Calling a kernel on a GPU."""

from collections.abc import Mapping
from typing import Any, Self

from numpy import ndarray

from loopwright_runtime import arguments, signature
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.arrays import library_of, view_of
from loopwright_runtime.cuda.arrays.library import Library
from loopwright_runtime.cuda.device import Device, devices
from loopwright_runtime.cuda.driver import PER_THREAD_STREAM, driver
from loopwright_runtime.cuda.memory import ALIGNMENT, keep_if_captured
from loopwright_runtime.cuda.passage import HostPassage, LibraryPassage, Passage, passage_for
from loopwright_runtime.cuda.program import GpuProgram, lasting_program
from loopwright_runtime.cuda.residence import Residence
from loopwright_runtime.errors import DeviceError
from loopwright_runtime.kernel import Code, Kernel, Plan
from loopwright_runtime.manifest import Tensor
from loopwright_runtime.memory import Array
from loopwright_runtime.native import SizedCode
from loopwright_runtime.program import Slots
from loopwright_runtime.signature import Route


class GpuKernel(Kernel):
    """Bound inputs are kept on the host, where they can be pickled, and copied once to each device that needs them."""

    @staticmethod
    def _load(artifact: Artifact) -> GpuProgram:
        return lasting_program(artifact)

    def _start(self, code: Code, bound: dict[str, Any]) -> None:
        super()._start(code, bound)
        tensors = enumerate(self._manifest.inputs, len(self._manifest.scalars))
        inputs = {slot: bound[tensor.name] for slot, tensor in tensors if tensor.name in bound}
        self._residence = Residence(inputs, self._keeps_prepared) if inputs else None
        self._home: tuple[type, int] | None = None
        """The type and the device of a bound array, for the results of calls that pass no array."""

    def __call__(self, /, *positional: Any, out: Any = None, **named: Any) -> Any:
        if out is not None and self._has_parameter_out:
            named["out"], out = out, None
        form: object = len(positional)
        values = positional
        if named:
            form, values = (form, tuple(named)), positional + tuple(named.values())
        route = self._routes.get(form) or self._new_route(form, len(positional), list(named))
        if out is not None:
            out = tuple(out) if isinstance(out, (tuple, list)) else (out,)
            if len(out) != len(self._manifest.results):
                raise arguments.wrong_out_count(self._manifest.results, out)
        results = self._call_directly(route, values, out) or self._call_through_passage(route, values, out)
        return results if self._manifest.returns_tuple else results[0]

    def _call_directly(self, route: Route, values: tuple[Any, ...], out: tuple[Any, ...] | None) -> tuple[Any, ...]:
        """The quick way, for dense arrays of one library on one device. At any doubt it gives up, with no results."""
        if not route.inputs:
            return ()
        first = values[route.inputs[0][0]]
        library = library_of(type(first))
        if library is None or (ordinal := library.ordinal(first)) < 0:
            return ()
        slots = route.slots.copy()
        key: tuple[Any, ...] = ()
        for place, slot, dtype, tensor in route.inputs:
            array = values[place]
            slots[slot] = address = library.plain_address(array, tensor.dtype, ordinal)
            if not address or address % dtype.itemsize:
                return ()
            key += (array.shape,)
        plan = self._plan_call(route, values, slots, key)

        if out is None:
            out = ()
            for tensor in self._manifest.results:
                array, address = library.empty(plan.results[len(out)][0], tensor.dtype, ordinal)
                out += (array,)
                slots.append(address)
        elif not self._add_plain_out(library, ordinal, plan, route, slots, out):
            return ()
        if plan.is_empty:
            return out
        device, stream = devices()[ordinal], library.stream(ordinal)
        if device.is_current():
            self._enqueue(plan, slots, device, stream, library)
        else:
            with device.current():
                self._enqueue(plan, slots, device, stream, library)
        return out

    def _add_plain_out(
        self, library: Library, ordinal: int, plan: Plan[SizedCode], route: Route, slots: Slots, out: tuple[Any, ...]
    ) -> bool:
        sizes, first = plan.slot_bytes, len(slots)
        for array, tensor, (shape, dtype, _) in zip(out, self._manifest.results, plan.results, strict=True):
            start = library.plain_address(array, tensor.dtype, ordinal)
            if not start or start % dtype.itemsize or array.shape != shape:
                return False
            end = start + sizes[len(slots)]
            for _, slot, _, _ in route.inputs:
                if slots[slot] < end and start < slots[slot] + sizes[slot]:
                    return False
            for slot in range(first, len(slots)):
                if slots[slot] < end and start < slots[slot] + sizes[slot]:
                    return False
            slots.append(start)
            library.overwritten(array)
        return True

    def _call_through_passage(
        self, route: Route, values: tuple[Any, ...], out: tuple[Any, ...] | None
    ) -> tuple[Any, ...]:
        self._code.program()  # If this machine lacks something, its message is the best.
        tensors = self._manifest.results
        arrays = {tensor.name: values[place] for place, _, _, tensor in route.inputs}
        arrays |= {f"out for {tensor.name}": array for tensor, array in zip(tensors, out or (), strict=False)}
        passage = passage_for(arrays) if arrays else self._passage_home()
        with passage.open():
            slots = route.slots.copy()
            key: tuple[Any, ...] = ()
            for place, slot, _, tensor in route.inputs:
                shape, slots[slot] = passage.input(tensor, values[place])
                key += (shape,)
            plan = self._plan_call(route, values, slots, key)
            results = []
            for index, (tensor, (shape, _, _)) in enumerate(zip(tensors, plan.results, strict=True)):
                array, address = (
                    (out[index], passage.out(tensor, shape, out[index])) if out else passage.new(tensor, shape)
                )
                results.append(array)
                slots.append(address)
            if not plan.is_empty:
                self._enqueue(plan, slots, passage.device, passage.stream, passage)
            return tuple(passage.collect(results))

    def _plan_call(self, route: Route, values: tuple[Any, ...], slots: Slots, key: tuple[Any, ...]) -> Plan[SizedCode]:
        """Fills in the scalars. `key` holds the inputs' shapes."""
        for place, name in route.sizes:
            key += (name, arguments.as_size(name, values[place]))
        for place, slot, encode in route.scalars:
            slots[slot] = encode(values[place])
        return self._plans.get(key) or self._new_plan(route, key)

    def _enqueue(
        self, plan: Plan[SizedCode], slots: Slots, device: Device, stream: int, allocator: Library | Passage
    ) -> None:
        """The device must be current."""
        program: GpuProgram = self._code.program()
        if device.ordinal not in program.loaded_on:
            program.load(device)

        sized, prepared, workspace = plan.program, None, None
        if residence := self._residence:
            resident = residence.residents.get((device.ordinal, plan.prepare_sizes))
            resident = resident or residence.settle(program, plan, slots, device, stream)
            resident.is_captured = resident.is_captured or keep_if_captured(resident, stream)
            for slot, copy in resident.inputs:
                slots[slot] = copy.address
            prepared = resident.prepared and resident.prepared.address

        # Each call has its own workspace, so calls on different streams share nothing that they write.
        packed, status = sized.pack(*slots), 0
        if prepared is None and sized.prepared_bytes:
            offset = sized.workspace_bytes + -sized.workspace_bytes % ALIGNMENT
            _held, workspace = allocator.scratch(offset + sized.prepared_bytes, device.ordinal)
            prepared = workspace + offset
            status = program.prepare(packed, prepared, workspace, stream)
        elif sized.workspace_bytes:
            _held, workspace = allocator.scratch(sized.workspace_bytes, device.ordinal)
        if status := status or program.run(packed, prepared, workspace, stream):
            raise program.error(status)

    def _passage_home(self) -> Passage:
        if self._home and (library := library_of(self._home[0])):
            return LibraryPassage(library, self._home[1], "a bound input")
        return HostPassage()

    def _on_host(self, tensor: Tensor, value: object) -> Array:
        if isinstance(value, ndarray):
            return super()._on_host(tensor, value)
        self._code.program()
        passage = passage_for({tensor.name: value})
        if (view := view_of(tensor.name, value, passage.stream)) is None:
            return super()._on_host(tensor, value)
        view.require_type(tensor.name, tensor)
        with passage.open():
            if driver().is_capturing(passage.stream):
                raise DeviceError("a graph cannot capture bind, which copies and waits; bind before the capture")
            return view.to_host(passage.stream)

    def _take_over(self, origin: Self, values: Mapping[str, Any]) -> None:
        manifest = self._manifest
        arrays = {tensor.name: values[tensor.name] for tensor in manifest.inputs if tensor.name in values}
        places = ((type(array), library_of(type(array)), array) for array in arrays.values())
        homes = ((kind, library.ordinal(array)) for kind, library, array in places if library)
        self._home = origin._home or next((home for home in homes if home[1] >= 0), None)
        plan = self._plan_to_prepare()
        if self._residence is None:
            return
        if origin._residence:
            self._residence.inherit(origin._residence)
        # Done now, none of this can fall into a capture.
        program: GpuProgram = self._code.program()
        device = devices()[self._home[1]] if self._home else passage_for(arrays).device
        with device.current():
            program.load(device)
            self._residence.copies(device, PER_THREAD_STREAM)
            if plan:
                slots = [*signature.bound_slots(manifest, self._bound), *[0] * len(plan.results)]
                self._residence.settle(program, plan, slots, device, PER_THREAD_STREAM)

    def __getstate__(self) -> tuple[Any, ...]:
        return super().__getstate__(), self._home

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[0])
        self._home = state[1]
