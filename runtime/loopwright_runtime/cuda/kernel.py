"""Calling a kernel on a GPU."""

from collections.abc import Mapping
from typing import Any, Self

from numpy import ndarray

from loopwright_runtime import arguments, signature
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.arrays import library_of, view_of
from loopwright_runtime.cuda.device import devices
from loopwright_runtime.cuda.driver import PER_THREAD_STREAM, driver
from loopwright_runtime.cuda.faults import Watch, read_record
from loopwright_runtime.cuda.launch import Launch, Shortcut
from loopwright_runtime.cuda.passage import HostPassage, LibraryPassage, Passage, passage_for
from loopwright_runtime.cuda.program import GpuProgram, lasting_program
from loopwright_runtime.cuda.residence import Residence
from loopwright_runtime.errors import DeviceError
from loopwright_runtime.kernel import MAX_PLANS, Code, Kernel, remember
from loopwright_runtime.manifest import Tensor
from loopwright_runtime.memory import Array
from loopwright_runtime.program import Slots
from loopwright_runtime.signature import Route, Values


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
        self._watch = Watch()
        self._shortcuts: dict[object, Shortcut] = {}
        self._home: tuple[type, int] | None = None
        """The type and the device of a bound array, for the results of calls that pass no array."""

    def __call__(self, /, *positional: Any, out: Any = None, **named: Any) -> Any:
        # It opens as `CpuKernel.__call__` does. A shared method would add its own cost to both.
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
        if out is not None:
            out = tuple(out) if isinstance(out, (tuple, list)) else (out,)
            if len(out) != len(self._manifest.results):
                raise arguments.wrong_out_count(self._manifest.results, out)
        slots = route.slots.copy()
        sizes: tuple[Any, ...] = ()
        for place, name in route.sizes:
            sizes += (name, arguments.as_size(name, values[place]))
        for place, slot, encode in route.scalars:
            slots[slot] = encode(values[place])

        results: tuple[Any, ...] = ()
        library = library_of(type(values[route.inputs[0][0]])) if route.inputs else None
        if library and (reading := library.read(route.inputs, values, slots)):
            key = reading + sizes
            results = (self._shortcuts.get(key) or self._new_shortcut(route, key)).call(slots, out)
        results = results or self._call_through_passage(route, values, slots, sizes, out)
        return results if self._manifest.returns_tuple else results[0]

    def check(self) -> None:
        if status := self._watch.take_fault():
            raise self._code.program().error(status)

    def _new_shortcut(self, route: Route, key: tuple[Any, ...]) -> Shortcut:
        library, ordinal = key[:2]
        plan = self._new_plan(route, key[2:])
        launch = Launch(self._code.program(), plan, devices()[ordinal], self._residence, self._watch)
        shortcut = Shortcut(launch, library, route)
        remember(self._shortcuts, key, shortcut, MAX_PLANS)
        return shortcut

    def _call_through_passage(
        self, route: Route, values: Values, slots: Slots, sizes: tuple[Any, ...], out: tuple[Any, ...] | None
    ) -> tuple[Any, ...]:
        program, tensors = self._code.program(), self._manifest.results
        arrays = {tensor.name: values[place] for place, _, _, tensor in route.inputs}
        arrays |= {f"out for {tensor.name}": array for tensor, array in zip(tensors, out or (), strict=False)}
        passage = passage_for(arrays) if arrays else self._passage_home()
        with passage.open():
            shapes = []
            for place, slot, _, tensor in route.inputs:
                shape, slots[slot] = passage.input(tensor, values[place])
                shapes.append(shape)
            key = (*shapes, *sizes)
            plan = self._plans.get(key) or self._new_plan(route, key)
            results = []
            for index, (tensor, (shape, _, _)) in enumerate(zip(tensors, plan.results, strict=True)):
                array, address = passage.out(tensor, shape, out[index]) if out else passage.new(tensor, shape)
                results.append(array)
                slots.append(address)
            if not plan.is_empty:
                launch = Launch(program, plan, passage.device, self._residence, self._watch)
                record = passage.own_record() if program.has_fault_record else None
                launch.enqueue(slots, passage.stream, passage, record)
                if record and (status := read_record(record, passage.stream)):
                    raise program.error(status)
            return tuple(passage.collect(results))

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
        manifest, self._watch = self._manifest, origin._watch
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
                unread = [0] * (len(plan.results) + program.has_fault_record)
                slots = [*signature.bound_slots(manifest, self._bound), *unread]
                self._residence.settle(program, plan, slots, device, PER_THREAD_STREAM)

    def __getstate__(self) -> tuple[Any, ...]:
        return super().__getstate__(), self._home

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[0])
        self._home = state[1]
