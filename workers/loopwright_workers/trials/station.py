"""The test inputs for one set of sizes, on the device, and the checks of a kernel on them."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.numerics import FIXED_NUMERICS
from loopwright_workers.checking import Arguments, Checker, Verdict
from loopwright_workers.outcomes import Wrong
from loopwright_workers.task import Task
from loopwright_workers.trials.device import Call, Device, Layout
from loopwright_workers.trials.guarded import NAN_BYTE, Banded, Placement

_OTHER_POISON: Final = 0x7E


@dataclass(frozen=True, slots=True)
class Trespassed:
    """It wrote where it may not, so nothing in this process can be trusted any more."""

    detail: str


class Station:
    """`point` gives the ranged sizes their values. Inputs that it has in common with `beside` are not placed again."""

    def __init__(
        self, task: Task, device: Device[Any], checker: Checker, point: Mapping[str, int], beside: "Station | None"
    ) -> None:
        self._task, self._device, self._checker, self.point = task, device, checker, point
        common = {
            name: beside._arguments[name]
            for name, value in checker.arguments.items()
            if beside and value is beside._checker.arguments[name]
        }
        own = {name: value for name, value in checker.arguments.items() if name not in common}
        self._arguments: Arguments = {**common, **self._place(own, device.timed.inputs)}
        self._outputs = self._new_outputs(device.timed.outputs)
        self._first_bits: list[int] | None = None

    def call(self, artifact: Artifact, limit_seconds: float, bound: Call | None = None) -> Call:
        """If it can, it uses the constants that the same artifact has `bound` at other sizes, as users will."""
        call = (bound and bound.at(self._arguments, self._outputs)) or self._call(
            artifact, self._arguments, self._outputs, limit_seconds
        )
        call.limit_seconds = limit_seconds
        return call

    def check(self, call: Call) -> tuple[Verdict | Trespassed, float]:
        """And the seconds that a call took."""
        seconds: list[float] = []
        verdict = self._checker.check(lambda _: seconds.append(call.once()), _arrays(self._outputs))
        if trespass := call.trespass():
            return Trespassed(self.located(trespass)), min(seconds)
        if verdict.baseline_fault:
            self._first_bits = None
        fault = verdict.fault or self._check_fixed_bits()
        return Verdict(fault and self.located(fault), verdict.baseline_fault), min(seconds)

    def confirm(self, artifact: Artifact, call: Call) -> Wrong | Trespassed | None:
        """A winner's further checks. Each puts the tensors in other places, to try what the code assumes of them."""
        fault = self._check_other_inputs(artifact, call.limit_seconds) or self._check_same_bits(artifact, call)
        return fault and type(fault)(self.located(fault.detail))

    def located(self, fault: str) -> str:
        sizes = ", ".join(f"{name}={value}" for name, value in self.point.items())
        return f"at {sizes}, {fault}" if sizes else fault

    def lenient(self, limit_seconds: float) -> float:
        """The limit for what is not being timed, such as preparing constants, and for a winner."""
        return limit_seconds + self._task.generous_seconds

    def _check_fixed_bits(self) -> str | None:
        if self._task.numerics != FIXED_NUMERICS:
            return None
        bits = [_checksum(output.array) for output in self._outputs]
        self._first_bits = self._first_bits or bits
        return None if bits == self._first_bits else "numerics are fixed, yet its bits differ from the first kernel's"

    def _check_other_inputs(self, artifact: Artifact, limit_seconds: float) -> Wrong | Trespassed | None:
        layout = self._device.fresh
        outputs = self._new_outputs(layout.outputs)
        trespasses: list[str | None] = []
        latest: dict[int, Call] = {}

        def run(arguments: Arguments) -> None:
            if id(arguments) not in latest:  # A new baseline takes two calls.
                latest.clear()
                placed = self._place(arguments, layout.inputs)
                latest[id(arguments)] = self._call(artifact, placed, outputs, limit_seconds)
            latest[id(arguments)].once()
            trespasses.append(latest[id(arguments)].trespass())

        verdict = self._checker.check_winner(run, _arrays(outputs))
        if trespass := next(filter(None, trespasses), None):
            return Trespassed(trespass)
        return None if verdict.fault is None else Wrong(verdict.fault)

    def _check_same_bits(self, artifact: Artifact, call: Call) -> Wrong | Trespassed | None:
        call.once()
        faults = (self._call_again(artifact, call.limit_seconds, layout) for layout in self._device.moved)
        return next(filter(None, faults), None)

    def _call_again(self, artifact: Artifact, limit_seconds: float, layout: Layout) -> Wrong | Trespassed | None:
        """From its file, with other poison, and unbound, which puts the constant inputs under guard."""
        outputs = self._new_outputs(layout.outputs)
        for first, second in zip(self._outputs, outputs, strict=True):
            np.invert(first.bytes, out=second.bytes)
        artifact = Artifact.from_bytes(artifact.to_bytes())
        arguments = self._place(self._checker.arguments, layout.inputs)
        call = self._call(artifact, arguments, outputs, limit_seconds, bind=False, poison=_OTHER_POISON)
        call.once()
        if trespass := call.trespass():
            return Trespassed(trespass)
        for tensor, first, second in zip(artifact.manifest.results, self._outputs, outputs, strict=True):
            if not np.array_equal(first.bytes, second.bytes):
                element = int(np.argmax(first.bytes != second.bytes)) // tensor.dtype.bytes
                index = ", ".join(map(str, np.unravel_index(element, first.array.shape))) or "()"
                return Wrong(f"two calls on the same inputs gave different bits, first at {tensor.name}[{index}]")
        return None

    def _call(
        self,
        artifact: Artifact,
        arguments: Arguments,
        outputs: Sequence[Banded],
        limit_seconds: float,
        *,
        bind: bool = True,
        poison: int = NAN_BYTE,
    ) -> Call:
        call = self._device.load(artifact, arguments, outputs)
        call.limit_seconds = self.lenient(limit_seconds)
        call.set_up(bind=bind, poison=poison)
        return call

    def _place(self, arguments: Arguments, placement: Placement) -> Arguments:
        return {
            name: self._device.input(value, placement) if isinstance(value, np.ndarray) else value
            for name, value in {**arguments, **self.point}.items()
        }

    def _new_outputs(self, placement: Placement) -> list[Banded]:
        results = zip(self._task.problem.operator.results, self._checker.result_shapes, strict=True)
        return [self._device.output(tensor.dtype.numpy, shape, placement) for tensor, shape in results]


def _checksum(array: np.ndarray[Any, Any]) -> int:
    """All NaNs count as one."""
    return zlib.crc32(np.where(array == array, array, array.dtype.type(0)).tobytes())


def _arrays(outputs: Sequence[Banded]) -> list[np.ndarray[Any, Any]]:
    return [output.array for output in outputs]
