"""One GPU, which this process shares with other jobs' trial processes."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycuda import driver as cuda

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import DeviceError
from loopwright_workers.trials.cores import GpuTurns
from loopwright_workers.trials.device import Call, DeviceRefusedError, Layout
from loopwright_workers.trials.gpu.buffers import Buffer, InputBuffer
from loopwright_workers.trials.gpu.calls import GpuCall, StreamTimer
from loopwright_workers.trials.guarded import Placement


class Gpu:
    """Implements `Device`. Its context stays current for the life of the process, which must end by `os._exit`."""

    # Code for aligned tensors is what users run, so that meets every input. Its fallbacks must then give the same bits,
    # whether the inputs or the results call for them.
    timed = Layout(Placement.CENTRED, Placement.CENTRED)
    fresh = Layout(Placement.LOW, Placement.CENTRED)
    moved = (
        Layout(Placement.SKEWED, Placement.CENTRED),
        Layout(Placement.CENTRED, Placement.SKEWED),
        Layout(Placement.HIGH, Placement.CENTRED),
    )

    def __init__(self, number: int, lock_folder: Path) -> None:
        # Left to itself, the driver compiles a kernel's PTX at its first launch, which is timed and has a limit.
        os.environ["CUDA_MODULE_LOADING"] = "EAGER"
        try:
            cuda.init()
            device = cuda.Device(number)
            # Numbers differ between processes, by CUDA_VISIBLE_DEVICES.
            self._turns = GpuTurns(lock_folder, device.pci_bus_id())
            self._context = device.retain_primary_context()
            self._context.push()
            self._timer = StreamTimer()
        except cuda.Error as error:
            raise DeviceError(str(error)) from None

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A turn is one request to this process, so a job that is suspended or killed keeps nobody waiting."""
        with self._turns.turn():
            try:
                yield
            except (cuda.Error, DeviceError) as error:
                raise (DeviceRefusedError if self._still_works() else DeviceError)(str(error)) from None

    def input(self, array: NDArray[Any], placement: Placement) -> InputBuffer:
        return InputBuffer(array, placement, self._timer.stream)

    def output(self, dtype: np.dtype[Any], shape: tuple[int, ...], placement: Placement) -> Buffer:
        return Buffer(dtype, shape, placement, self._timer.stream)

    def load(self, artifact: Artifact, arguments: Mapping[str, Any], outputs: Sequence[Buffer]) -> Call:
        return GpuCall(artifact, arguments, outputs, self._timer)

    def _still_works(self) -> bool:
        """Once a kernel has faulted, every call in its context fails."""
        try:
            self._timer.stream.synchronize()
        except cuda.Error:
            return False
        return True
