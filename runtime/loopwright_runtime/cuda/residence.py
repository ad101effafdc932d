"""A kernel's bound inputs and prepared constants, in each context that it is called in. A GPU usually has only one."""

from collections.abc import Mapping
from dataclasses import dataclass

from loopwright_runtime.caller import Plan, Preparation, remember
from loopwright_runtime.cuda.device import Device
from loopwright_runtime.cuda.driver import driver
from loopwright_runtime.cuda.memory import Allocation, upload
from loopwright_runtime.cuda.program import GpuProgram
from loopwright_runtime.errors import DeviceError
from loopwright_runtime.memory import Array
from loopwright_runtime.native import SizedCode
from loopwright_runtime.program import Slots
from loopwright_runtime.repertoire import Repertoire


@dataclass(slots=True)
class Resident:
    """All that a call needs of them. It is complete before any call sees it, so every stream may read it."""

    inputs: tuple[tuple[int, Allocation], ...]
    """By slot."""
    prepared: Allocation | None
    is_captured: bool = False


class Residence:
    """The device must be current in each method."""

    def __init__(self, inputs: Mapping[int, Array], keeps_prepared: bool, most_prepared: int) -> None:
        self._inputs = inputs
        self._keeps_prepared = keeps_prepared
        self._most_prepared = most_prepared
        self._copies: dict[tuple[int, int], Allocation] = {}
        self._prepared: dict[tuple[int, Preparation], Allocation] = {}
        self.residents: dict[object, Resident] = {}
        """By the context's id and the plan's preparation."""

    def inherit(self, origin: "Residence", repertoire: Repertoire) -> None:
        self._copies.update(origin._copies)
        self._prepared |= {key: kept for key, kept in origin._prepared.copy().items() if key[1][0] in repertoire}

    def devices(self) -> list[Device]:
        return [copy.device for copy in self._copies.copy().values()]

    def copies(self, device: Device, stream: int) -> tuple[tuple[int, Allocation], ...]:
        context_id = driver().context_id()
        for slot, array in self._inputs.items():
            if (context_id, slot) not in self._copies:
                if driver().is_capturing(stream):
                    raise DeviceError(
                        f"the kernel's bound inputs are not on {device} yet; call it there once before the capture"
                    )
                copy = Allocation(device, array.nbytes)
                upload(copy.address, array, stream)
                driver().wait(stream)
                self._copies.setdefault((context_id, slot), copy)
        return tuple((slot, self._copies[context_id, slot]) for slot in self._inputs)

    def settle(self, plan: Plan[SizedCode], slots: Slots, device: Device, stream: int) -> Resident:
        program: GpuProgram = plan.code.program()
        key, sized = (driver().context_id(), plan.preparation), plan.program
        inputs, prepared = self.copies(device, stream), self._prepared.get(key)
        if prepared is None and self._keeps_prepared and sized.prepared_bytes:
            if driver().is_capturing(stream):
                return Resident(inputs, None)  # The graph will prepare for itself, at each replay.
            prepared, workspace = Allocation(device, sized.prepared_bytes), Allocation(device, sized.workspace_bytes)
            for slot, copy in inputs:
                slots[slot] = copy.address
            if status := program.prepare(sized.pack(*slots), prepared.address, workspace.address, stream):
                raise program.error(status)
            driver().wait(stream)
            remember(self._prepared, key, prepared, self._limit())
        resident = Resident(inputs, prepared)
        remember(self.residents, key, resident, self._limit())
        return resident

    def _limit(self) -> int:
        return self._most_prepared * len({context_id for context_id, _ in list(self._copies)})
