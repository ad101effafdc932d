"""A lowered program behind the runtime's `Program` interface. It keeps the contract of `codegen.entry`."""

import ctypes
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.expr import FAULT_FLAG, Buffer, Expr, Var
from loopwright_compiler.ir.numeric import Array
from loopwright_compiler.ir.stmt import when
from loopwright_compiler.lower.program import Program
from loopwright_compiler.pipeline.stage import Tensor
from loopwright_compiler.simulator.errors import SimulationError
from loopwright_compiler.simulator.frame import Execute, Frame, Memories, Value
from loopwright_compiler.simulator.memory import Memory
from loopwright_compiler.simulator.statements import Interpreter
from loopwright_runtime.program import Slots, fault_error


class SimulatedProgram:
    @deep_recursion()
    @np.errstate(all="ignore")
    def __init__(self, program: Program) -> None:
        self.program = program
        self.prepare = Interpreter().executor(when(program.prepare.has_work, program.prepare.body))
        self.run = Interpreter().executor(when(program.run.has_work, program.run.body))

    def with_sizes(self, sizes: Sequence[int]) -> "SizedSimulatedProgram":
        return SizedSimulatedProgram(self, dict(zip(self.program.pipeline.sizes, map(int, sizes), strict=True)))


class SizedSimulatedProgram:
    @deep_recursion()
    @np.errstate(all="ignore")
    def __init__(self, code: SimulatedProgram, sizes: Mapping[Var, int]) -> None:
        self._code, self._pipeline, self._sizes = code, code.program.pipeline, sizes
        routine = code.program.run
        (has_work,) = self._values([routine.has_work])
        for requirement in routine.requirements:
            # A proof of bounds applies only to a call that has work.
            if (has_work or requirement.buffer is None) and not self._values([requirement.condition])[0]:
                raise fault_error(self._pipeline.faults[requirement.fault - 1], self._values(requirement.details))
        tensors = (*self._pipeline.inputs, *self._pipeline.results)
        self.shapes = [tuple(self._values(tensor.shape)) for tensor in tensors]

    def _values(self, exprs: Sequence[Expr]) -> list[Value]:
        frame = Frame(Memories())
        frame.update(self._sizes.items())
        return Interpreter().evaluator(exprs)(frame)

    @deep_recursion()
    @np.errstate(all="ignore")
    def prepare(self, slots: Slots) -> dict[Buffer, Memory]:
        """Sees only the constants and the sizes that it claims to need, since other calls will reuse its work."""
        program, pipeline = self._code.program, self._pipeline
        (has_work,) = self._values([program.prepare.has_work])
        prepared = {
            tensor.buffer: Memory.fresh(tensor.buffer, tuple(self._values(tensor.shape)))
            for tensor in (program.prepared if has_work else ())
        }
        frame = Frame(Memories(prepared))
        frame.update([(size, self._sizes[size]) for size in program.prepare_sizes])
        self._attach(frame, slots, [tensor for tensor in pipeline.inputs if tensor.buffer in pipeline.constants])
        self._execute(self._code.prepare, frame)
        # A kernel takes an empty answer for none at all.
        return {**prepared, FAULT_FLAG: frame.memories[FAULT_FLAG]}

    @deep_recursion()
    @np.errstate(all="ignore")
    def run(self, slots: Slots, prepared: Any) -> None:
        pipeline = self._pipeline
        frame = Frame(Memories(prepared or (self.prepare(slots) if self._code.program.prepared else {})))
        frame.update(self._sizes.items())
        for scalar, slot in zip(pipeline.scalars, slots, strict=False):
            frame[scalar] = np.frombuffer(slot, scalar.dtype.numpy, 1)[0]
        self._attach(frame, slots, (*pipeline.inputs, *pipeline.results))
        self._execute(self._code.run, frame)
        for result in pipeline.results:
            frame.memories[result.buffer].require_complete()

    def _attach(self, frame: Frame, slots: Slots, wanted: Iterable[Tensor]) -> None:
        pipeline = self._pipeline
        tensors = (*pipeline.inputs, *pipeline.results)
        for tensor in wanted:
            number, buffer = tensors.index(tensor), tensor.buffer
            data = _array_at(slots[len(pipeline.scalars) + number], buffer, math.prod(self.shapes[number]))
            written = None if number < len(pipeline.inputs) else np.zeros(len(data), bool)
            frame.memories[buffer] = Memory(buffer.name, self.shapes[number], data, written)

    def _execute(self, routine: Execute, frame: Frame) -> None:
        flag = np.zeros(1, FAULT_FLAG.dtype.numpy)
        frame.memories[FAULT_FLAG] = Memory(FAULT_FLAG.name, (), flag, np.ones(1, bool))
        routine(frame)
        if status := int(flag[0]):
            if not 1 <= status <= len(self._pipeline.faults):
                raise SimulationError(f"the program ends with the unknown status {status}")
            raise fault_error(self._pipeline.faults[status - 1])


def _array_at(address: int, buffer: Buffer, count: int) -> Array:
    contents = (ctypes.c_char * (count * buffer.dtype.bytes)).from_address(address)
    return np.frombuffer(memoryview(contents), buffer.dtype.numpy)
