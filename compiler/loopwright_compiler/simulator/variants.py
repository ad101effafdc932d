"""A kernel with variants behind the runtime's `Program` interface."""

from collections.abc import Sequence
from typing import Any

from loopwright_compiler.bundle import Bundle
from loopwright_compiler.ir.stmt import NOTHING
from loopwright_compiler.lower.program import Program, Routine
from loopwright_compiler.schedule.variants import holds
from loopwright_compiler.simulator.program import SimulatedProgram
from loopwright_runtime.program import Slots


class SimulatedVariants:
    def __init__(self, bundle: Bundle) -> None:
        whole = self._whole = bundle.pipeline
        checks = Routine(NOTHING, whole.has_work, bundle.requirements)
        self._checks = SimulatedProgram(Program(whole, (), (), checks, checks))
        self._members = [(member.bounds, SimulatedProgram(member.program)) for member in bundle.members]

    def with_sizes(self, sizes: Sequence[int]) -> "SizedVariant":
        self._checks.with_sizes(sizes)
        point = {size.label: value for size, value in zip(self._whole.sizes, sizes, strict=True)}
        code = next(code for bounds, code in self._members if holds(bounds, point))
        return SizedVariant(code, [point[size.label] for size in code.program.pipeline.sizes])


class SizedVariant:
    """Each variant prepares for itself, at its first call."""

    def __init__(self, code: SimulatedProgram, sizes: Sequence[int]) -> None:
        self._code, self._sized = code, code.with_sizes(sizes)
        self.shapes = self._sized.shapes

    def prepare(self, slots: Slots) -> dict[object, object]:
        return {self._code: self._sized.prepare(slots)}

    def run(self, slots: Slots, prepared: Any) -> None:
        if prepared is not None and self._code not in prepared:
            prepared.update(self.prepare(slots))
        self._sized.run(slots, prepared and prepared[self._code])
