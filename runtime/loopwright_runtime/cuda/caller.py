"""Calling a kernel on a GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final, Self

from numpy import ndarray

from loopwright_runtime import arguments, signature
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.caller import MAX_PLANS, Caller, Plan, remember
from loopwright_runtime.cuda.arrays import library_of, view_of
from loopwright_runtime.cuda.device import Device, devices
from loopwright_runtime.cuda.driver import PER_THREAD_STREAM, driver
from loopwright_runtime.cuda.faults import Watch, read_record
from loopwright_runtime.cuda.launch import Launch, Shortcut
from loopwright_runtime.cuda.passage import HostPassage, LibraryPassage, Passage, passage_for
from loopwright_runtime.cuda.program import GpuProgram, lasting_program
from loopwright_runtime.cuda.residence import Residence
from loopwright_runtime.errors import DeviceError
from loopwright_runtime.manifest import Tensor
from loopwright_runtime.memory import Array
from loopwright_runtime.program import Slots
from loopwright_runtime.repertoire import Repertoire
from loopwright_runtime.signature import Route, Values
from loopwright_runtime.tensors import is_being_compiled, tensors_of, uncompiled

_MAX_ROUTES: Final = 64


class GpuCaller(Caller):
    """Bound inputs are kept on the host, where they can be pickled, and copied once to each device that needs them."""

    def __init__(self, repertoire: Repertoire, bound: dict[str, Any]) -> None:
        super().__init__(repertoire, bound)
        tensors = enumerate(self.manifest.inputs, len(self.manifest.scalars))
        inputs = {slot: bound[tensor.name] for slot, tensor in tensors if tensor.name in bound}
        self._residence = Residence(inputs, self._keeps_prepared, self._most_prepared) if inputs else None
        self._watches: dict[GpuProgram, Watch] = {}
        """Shared by a family, and kept through swaps. Each program numbers its faults in its own way."""
        self._routes: dict[object, Route] = {}
        self._shortcuts: dict[object, Shortcut] = {}

    @staticmethod
    def load(artifact: Artifact) -> GpuProgram:
        return lasting_program(artifact)

    def entry(self) -> Callable[..., Any]:
        return self._call

    def _call(self, /, *positional: Any, out: Any = None, **named: Any) -> Any:
        # Every microsecond here counts: whatever depends only on names or on shapes is looked up, not worked out.
        if is_being_compiled():
            return uncompiled(self._call, *positional, out=out, **named)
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
            if len(out) != len(self.manifest.results):
                raise arguments.wrong_out_count(self.manifest.results, out)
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
        return results if self.manifest.returns_tuple else results[0]

    def check(self) -> None:
        faults = [(program, watch.take_fault()) for program, watch in self._watches.copy().items()]
        for program, status in faults:
            if status:
                raise program.error(status)

    def _new_route(self, form: object, positional: int, named: Sequence[str]) -> Route:
        route = signature.route_call(self.manifest, self.bound, positional, named)
        remember(self._routes, form, route, _MAX_ROUTES)
        return route

    def _new_shortcut(self, route: Route, key: tuple[Any, ...]) -> Shortcut:
        library, ordinal = key[:2]
        plan = self._plans.get(key[2:]) or self._new_plan(route.inputs, key[2:])
        shortcut = Shortcut(self._launch(plan, devices()[ordinal]), library, route)
        remember(self._shortcuts, key, shortcut, MAX_PLANS)
        return shortcut

    def _launch(self, plan: Plan[Any], device: Device) -> Launch:
        program = plan.code.program()
        watch = self._watches.get(program) or self._watches.setdefault(program, Watch())
        return Launch(plan, device, self._residence, watch)

    def _call_through_passage(
        self, route: Route, values: Values, slots: Slots, sizes: tuple[Any, ...], out: tuple[Any, ...] | None
    ) -> tuple[Any, ...]:
        self.repertoire.general.program()  # On a machine that cannot run it, this gives the clearest error.
        tensors = self.manifest.results
        arrays = {tensor.name: values[place] for place, _, _, tensor in route.inputs}
        arrays |= {f"out for {tensor.name}": array for tensor, array in zip(tensors, out or (), strict=False)}
        passage = passage_for(arrays) if arrays else self._passage_home()
        with passage.open():
            shapes = []
            for place, slot, _, tensor in route.inputs:
                shape, slots[slot] = passage.input(tensor, values[place])
                shapes.append(shape)
            key = (*shapes, *sizes)
            plan = self._plans.get(key) or self._new_plan(route.inputs, key)
            plan.calls += 1
            results = []
            for index, (tensor, (shape, _, _)) in enumerate(zip(tensors, plan.results, strict=True)):
                array, address = passage.out(tensor, shape, out[index]) if out else passage.new(tensor, shape)
                results.append(array)
                slots.append(address)
            if not plan.is_empty:
                launch = self._launch(plan, passage.device)
                record = passage.own_record() if launch.program.has_fault_record else None
                launch.enqueue(slots, passage.stream, passage, record)
                if record and (status := read_record(record, passage.stream)):
                    raise launch.program.error(status)
            return tuple(passage.collect(results))

    def _passage_home(self) -> Passage:
        kind, ordinal = self.home or (ndarray, -1)
        if ordinal >= 0 and (library := library_of(kind)):
            return LibraryPassage(library, ordinal, "a bound input")
        return HostPassage(tensors_of(kind))

    def _on_host(self, tensor: Tensor, value: object) -> Array:
        if isinstance(value, ndarray):
            return super()._on_host(tensor, value)
        self.repertoire.general.program()
        passage = passage_for({tensor.name: value})
        if (view := view_of(tensor.name, value, passage.stream)) is None:
            return super()._on_host(tensor, value)
        view.require_type(tensor.name, tensor)
        with passage.open():
            if driver().is_capturing(passage.stream):
                raise DeviceError("a graph cannot capture bind, which copies and waits; bind before the capture")
            return view.to_host(passage.stream)

    def _take_over(self, origin: Self, values: Mapping[str, Any]) -> None:
        manifest, self._watches = self.manifest, origin._watches
        arrays = {tensor.name: values[tensor.name] for tensor in manifest.inputs if tensor.name in values}
        places = ((type(array), library_of(type(array)), array) for array in arrays.values())
        homes = [(kind, library.ordinal(array)) for kind, library, array in places if library]
        self.home = max(filter(None, [origin.home, *homes]), key=lambda home: home[1] >= 0, default=None)
        plans = list(self._plans_to_prepare(origin))

        wanted = []
        if self._residence and origin._residence:
            self._residence.inherit(origin._residence, self.repertoire)
            wanted += origin._residence.devices()
        if self.repertoire is not origin.repertoire:
            wanted += [device for watch in self._watches.copy().values() for device in watch.devices.copy().values()]
        elif self._residence:
            wanted += [devices()[self.home[1]] if self.home and self.home[1] >= 0 else passage_for(arrays).device]
        for device in {device.ordinal: device for device in wanted}.values():
            with device.current(), driver().apart_from_captures():
                self._settle(device, plans)

    def _settle(self, device: Device, plans: Sequence[Plan[Any]]) -> None:
        """Done now, none of this can hold up a call or fall into a capture."""
        for code in self.repertoire:
            code.program().load(device)
        if self._residence:
            self._residence.copies(device, PER_THREAD_STREAM)
            for plan in plans:
                unread = [0] * (len(plan.results) + plan.code.program().has_fault_record)
                slots = [*signature.bound_slots(self.manifest, self.bound), *unread]
                self._residence.settle(plan, slots, device, PER_THREAD_STREAM)
