"""The processor as a device. Inputs lie in read-only pages, so a kernel that writes to one crashes."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.native import NativeProgram
from loopwright_workers.trials.device import Call, Layout, packed_sizes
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
        return _CpuCall(artifact, _GuardedProgram(artifact, packed_sizes(artifact, arguments)), arguments, outputs)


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
    """Implements `GuardedProgram`."""

    def __init__(self, artifact: Artifact, sizes: bytes) -> None:
        super().__init__(artifact)
        self.prepared = _block(self.prepared_bytes(sizes))
        self._blocks = [self.prepared.bytes.ctypes.data, 0]
        self.prepare: Any = _on_blocks(self.prepare, self._blocks)
        self.run: Any = _on_blocks(self.run, self._blocks)

    def new_workspace(self, sizes: bytes) -> GuardedArray:
        return _block(self.workspace_bytes(sizes))

    def work_in(self, workspace: GuardedArray) -> None:
        self._blocks[1] = workspace.bytes.ctypes.data


def _block(size: int) -> GuardedArray:
    return GuardedArray(np.dtype(np.uint8), (size,), Placement.CENTRED)


def _on_blocks(step: Callable[..., int], blocks: list[int]) -> Callable[..., int]:
    return lambda slots, _prepared, _workspace, pool: step(slots, blocks[0], blocks[1], pool)
