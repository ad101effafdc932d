"""Calling a candidate on a GPU, and timing it there with events."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final, TypeAlias

import numpy as np
from pycuda import driver as cuda

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.device import current_device
from loopwright_runtime.cuda.program import GpuProgram
from loopwright_runtime.errors import ArtifactError, DeviceError
from loopwright_runtime.kernel import Kernel
from loopwright_workers.trials.device import NO_FREE_SIZES, Call, alarm
from loopwright_workers.trials.gpu.buffers import Buffer
from loopwright_workers.trials.gpu.graphs import Graph
from loopwright_workers.trials.guarded import Placement

_Step: TypeAlias = Callable[[], int]
"""An entry point with its arguments. It enqueues work, and gives a status."""

_LOAD_SECONDS: Final = 30.0
"""The limit for the driver to compile the PTX."""

_WIDEST_ACCESS_BYTES: Final = 16
_MOST_CALLS_PER_GRAPH: Final = 128
_HEAD_START_BELOW_SECONDS: Final = 0.005
"""Beside a longer call, the host's time to launch it is lost in the noise."""

_EVENT_RESOLUTION_SECONDS: Final = 5e-7


class GpuCall(Call):
    """`once` goes through the kernel's Python interface. `repeat` replays the work that the last such call enqueued."""

    def __init__(
        self, artifact: Artifact, arguments: Mapping[str, Any], outputs: Sequence[Buffer], timer: "StreamTimer"
    ) -> None:
        self._timer = timer
        self._buffers = outputs
        self._graphs: dict[int, Graph] = {}
        self._latest_seconds = 0.0
        self._program = program = _GuardedProgram(artifact, timer.stream)
        weakref.finalize(self, _unload, program, self._graphs)
        try:
            with alarm(_LOAD_SECONDS):
                program.load(current_device())
        except DeviceError as error:
            raise ArtifactError(f"the driver refuses its PTX: {error}") from None
        kernel = Kernel(artifact, lambda _: program)
        super().__init__(artifact, kernel, arguments, outputs, workspace=program.workspace, prepared=program.prepared)

    def set_up(self, *, bind: bool, poison: int) -> None:
        """Misaligned tensors call for a kernel's general version, which the driver compiles during the call."""
        tensors = [value for value in (*self._arguments.values(), *self._buffers) if isinstance(value, Buffer)]
        if any(tensor.address % _WIDEST_ACCESS_BYTES for tensor in tensors):
            self.limit_seconds += _LOAD_SECONDS
        super().set_up(bind=bind, poison=poison)

    def once(self) -> float:
        """Copying a large result takes far longer than computing it, so that is outside the limit."""
        for buffer in self._buffers:
            buffer.upload()
        seconds = super().once()
        for buffer in self._buffers:
            buffer.download()
        return seconds

    def _as_argument(self, output: Buffer) -> Buffer:
        return output

    def _once(self) -> float:
        self._program.steps.clear()
        seconds = self._timer.time(self._call)
        self._kernel.check()
        return seconds

    def _repeat(self, calls: int) -> float:
        size = min(1 << (calls.bit_length() - 1), _MOST_CALLS_PER_GRAPH)  # Few sizes, so few graphs to build.
        if size not in self._graphs:
            self._graphs[size] = Graph(self._timer.stream.handle, partial(self._program.replay, size))
        graph, launches = self._graphs[size], math.ceil(calls / size)

        def launch_all() -> None:
            for _ in range(launches):
                graph.launch()

        if self._latest_seconds < _HEAD_START_BELOW_SECONDS:
            graph.launch()  # While this runs, the host enqueues the timed work, and so the GPU never waits for it.
        self._latest_seconds = self._timer.time(launch_all) / (launches * size)
        return calls * self._latest_seconds


class StreamTimer:
    """A stream, and a pair of events to time its work by the GPU's clock."""

    def __init__(self) -> None:
        self.stream = cuda.Stream()
        self._start, self._end = cuda.Event(), cuda.Event()

    def time(self, enqueue: Callable[[], object]) -> float:
        self._start.record(self.stream)
        enqueue()
        self._end.record(self.stream)
        self._end.synchronize()
        milliseconds: float = self._end.time_since(self._start)
        return max(milliseconds / 1e3, _EVENT_RESOLUTION_SECONDS)


class _GuardedProgram(GpuProgram):
    """Hands the code guarded blocks of exactly the sizes that it asked for, and notes each step that it takes."""

    def __init__(self, artifact: Artifact, stream: cuda.Stream) -> None:
        super().__init__(artifact)
        self.workspace, self.prepared = (
            Buffer(np.dtype(np.uint8), (size(NO_FREE_SIZES),), Placement.CENTRED, stream)
            for size in (self.workspace_bytes, self.prepared_bytes)
        )
        self.steps: list[_Step] = []
        blocks = self.prepared.address, self.workspace.address
        self.prepare: Any = _on_blocks(self.prepare, *blocks, self.steps)
        self.run: Any = _on_blocks(self.run, *blocks, self.steps)

    def replay(self, times: int) -> None:
        for step in self.steps * times:
            if status := step():
                raise self.error(status)


def _on_blocks(entry: Callable[..., int], prepared: int, workspace: int, steps: list[_Step]) -> Callable[..., int]:
    def take_step(slots: bytes, _prepared: int, _workspace: int, stream: int) -> int:
        steps.append(partial(entry, slots, prepared, workspace, stream))
        return steps[-1]()

    return take_step


def _unload(program: GpuProgram, graphs: dict[int, Graph]) -> None:
    """A job loads hundreds of kernels. Every call has been waited for, so only the graphs still hold this one."""
    graphs.clear()
    with suppress(DeviceError):  # After a fault, the process is about to be replaced.
        program.unload()
