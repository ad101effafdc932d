"""Enqueuing a call. Every microsecond here counts, so all that can be is worked out beforehand."""

from functools import partial
from typing import Any, Protocol

from loopwright_runtime.caller import Plan
from loopwright_runtime.cuda.arrays.library import Library
from loopwright_runtime.cuda.device import Device
from loopwright_runtime.cuda.driver import driver
from loopwright_runtime.cuda.faults import Watch
from loopwright_runtime.cuda.memory import ALIGNMENT, keep_if_captured
from loopwright_runtime.cuda.program import GpuProgram
from loopwright_runtime.cuda.residence import Residence
from loopwright_runtime.native import SizedCode
from loopwright_runtime.program import Slots
from loopwright_runtime.signature import Route


class Allocator(Protocol):
    def scratch(self, size: int, ordinal: int) -> tuple[object, int]: ...


class Launch:
    """One plan on one device."""

    def __init__(self, plan: Plan[SizedCode], device: Device, residence: Residence | None, watch: Watch) -> None:
        program: GpuProgram = plan.code.program()
        program.load(device)
        watch.devices[device.ordinal] = device
        self.program = program
        self.plan = plan
        self.device = device
        self._residence = residence
        self._watch = watch if program.has_fault_record else None
        self._context_id = driver().context_id

    def enqueue(self, slots: Slots, stream: int, allocator: Allocator, own_record: int | None = None) -> None:
        """The device must be current. Each call has its own workspace, so streams share only the fault record."""
        program, sized = self.program, self.plan.program
        prepared = workspace = None
        if self._watch:
            slots.append(own_record or self._watch.record(self.device))
        if residence := self._residence:
            resident = residence.residents.get((self._context_id(), self.plan.preparation))
            resident = resident or residence.settle(self.plan, slots, self.device, stream)
            resident.is_captured = resident.is_captured or keep_if_captured(resident, stream)
            for slot, copy in resident.inputs:
                slots[slot] = copy.address
            prepared = resident.prepared.address if resident.prepared else None

        arguments = sized.pack(*slots)
        if sized.prepared_bytes and prepared is None:
            offset = sized.workspace_bytes + -sized.workspace_bytes % ALIGNMENT
            _held, workspace = allocator.scratch(offset + sized.prepared_bytes, self.device.ordinal)
            prepared = workspace + offset
            if status := program.prepare(arguments, prepared, workspace, stream):
                raise program.error(status)
        elif sized.workspace_bytes:
            _held, workspace = allocator.scratch(sized.workspace_bytes, self.device.ordinal)
        if status := program.run(arguments, prepared, workspace, stream):
            raise program.error(status)


class Shortcut:
    """A launch for inputs that are ready as they are: dense arrays of one library, on its device."""

    def __init__(self, launch: Launch, library: Library, route: Route) -> None:
        ordinal, first = launch.device.ordinal, len(route.slots)
        results = list(zip(launch.program.manifest.results, launch.plan.results, strict=True))
        self._launch = launch
        self._library = library
        self._current_device = driver().current_device
        self._current_stream = partial(library.stream, ordinal)
        self._makers = [library.maker(shape, tensor.dtype, ordinal) for tensor, (shape, _, _) in results]

        self._out = tuple((n, first + n, dtype, tensor) for n, (tensor, (_, dtype, _)) in enumerate(results))
        self._out_reading = library, ordinal, *(shape for _, (shape, _, _) in results)
        sizes, slots = launch.plan.slot_bytes, [slot for _, slot, _, _ in (*route.inputs, *self._out)]
        self._apart = [(a, sizes[a], b, sizes[b]) for a in slots for b in slots if a < b and b >= first]
        """The pairs of slots whose tensors may not overlap, each with its size."""

    def call(self, slots: Slots, out: tuple[Any, ...] | None) -> tuple[Any, ...]:
        """Gives no results, and does nothing, if there is any doubt about `out`."""
        launch, library = self._launch, self._library
        if out is None:
            out = ()
            for make in self._makers:
                array = make()
                out += (array,)
                slots.append(library.address(array))
        else:
            slots = slots + [0] * len(out)
            if library.read(self._out, out, slots) != self._out_reading:
                return ()
            for one, size, other, other_size in self._apart:
                if -size < slots[one] - slots[other] < other_size:
                    return ()
            library.overwritten(out)

        launch.plan.calls += 1
        if launch.plan.is_empty:
            return out
        if self._current_device() == launch.device.handle:
            launch.enqueue(slots, self._current_stream(), library)
        else:
            with launch.device.current():
                launch.enqueue(slots, self._current_stream(), library)
        return out
