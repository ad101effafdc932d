"""The processor as a device. Inputs lie in read-only pages, so a kernel that writes to one crashes."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.kernel import Kernel
from loopwright_runtime.native import NativeProgram
from loopwright_workers.trials.device import NO_FREE_SIZES, Call, Layout
from loopwright_workers.trials.guarded import GuardedArray, Placement


class Cpu:
    """Implements `Device`."""

    timed = Layout(Placement.HIGH, Placement.CENTRED)
    fresh = Layout(Placement.LOW, Placement.SKEWED)
    moved = (Layout(Placement.SKEWED, Placement.HIGH),)

    def turn(self) -> AbstractContextManager[None]:
        """The tuning loop takes the turns on the cores, since it has to suspend its builders too."""
        return nullcontext()

    def input(self, array: NDArray[Any], placement: Placement) -> NDArray[Any]:
        return GuardedArray.frozen_copy(array, placement).array

    def output(self, dtype: np.dtype[Any], shape: tuple[int, ...], placement: Placement) -> GuardedArray:
        return GuardedArray(dtype, shape, placement)

    def load(self, artifact: Artifact, arguments: Mapping[str, Any], outputs: Sequence[GuardedArray]) -> Call:
        program = _GuardedProgram(artifact)
        kernel = Kernel(artifact, lambda _: program)
        return _CpuCall(artifact, kernel, arguments, outputs, workspace=program.workspace, prepared=program.prepared)


class _CpuCall(Call):
    def _as_argument(self, output: GuardedArray) -> NDArray[Any]:
        return output.array

    def _once(self) -> float:
        return self._repeat(1)

    def _repeat(self, calls: int) -> float:
        call = self._call
        started = time.perf_counter()
        for _ in range(calls):
            call()
        return time.perf_counter() - started


class _GuardedProgram(NativeProgram):
    """Hands the code guarded blocks of exactly the sizes that it asked for, in place of the runtime's."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        self.workspace = GuardedArray(np.dtype(np.uint8), (self.workspace_bytes(NO_FREE_SIZES),), Placement.CENTRED)
        self.prepared = GuardedArray(np.dtype(np.uint8), (self.prepared_bytes(NO_FREE_SIZES),), Placement.CENTRED)
        blocks = self.prepared.bytes.ctypes.data, self.workspace.bytes.ctypes.data
        self.prepare: Any = _on_blocks(self.prepare, *blocks)
        self.run: Any = _on_blocks(self.run, *blocks)


def _on_blocks(step: Callable[..., int], prepared: int, workspace: int) -> Callable[..., int]:
    return lambda slots, _prepared, _workspace, pool: step(slots, prepared, workspace, pool)
