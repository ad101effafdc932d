"""Calling a candidate on a GPU, and timing it there with events."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Final, TypeAlias, cast

import numpy as np
from pycuda import driver as cuda

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.device import current_device
from loopwright_runtime.cuda.program import GpuProgram
from loopwright_runtime.errors import ArtifactError, DeviceError
from loopwright_workers.trials.device import Call, alarm, packed_sizes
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
        self._graphs: dict[tuple[bytes, int], Graph] = {}
        self._steps: list[_Step] = []
        self._latest_seconds = 0.0
        self._program = program = _GuardedProgram(artifact, packed_sizes(artifact, arguments), timer.stream)
        weakref.finalize(self, _unload, program, self._graphs)
        try:
            with alarm(_LOAD_SECONDS):
                program.load(current_device())
        except DeviceError as error:
            raise ArtifactError(f"the driver refuses its PTX: {error}") from None
        super().__init__(artifact, program, arguments, outputs)

    @property
    def _buffers(self) -> Sequence[Buffer]:
        return cast("Sequence[Buffer]", self._outputs)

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
        self._steps = list(self._program.steps)
        self._kernel.check()
        return seconds

    def _repeat(self, calls: int) -> float:
        size = min(1 << (calls.bit_length() - 1), _MOST_CALLS_PER_GRAPH)  # Few sizes, so few graphs to build.
        if (key := (self._sizes, size)) not in self._graphs:
            self._graphs[key] = Graph(self._timer.stream.handle, partial(self._program.replay, self._steps * size))
        graph, launches = self._graphs[key], math.ceil(calls / size)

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
    """Implements `GuardedProgram`, and notes each step that the code takes."""

    def __init__(self, artifact: Artifact, sizes: bytes, stream: cuda.Stream) -> None:
        super().__init__(artifact)
        self._block = partial(Buffer, np.dtype(np.uint8), placement=Placement.CENTRED, stream=stream)
        self.prepared = self._block((self.prepared_bytes(sizes),))
        self.steps: list[_Step] = []
        self._blocks = [self.prepared.address, 0]
        self.prepare: Any = _on_blocks(self.prepare, self._blocks, self.steps)
        self.run: Any = _on_blocks(self.run, self._blocks, self.steps)

    def new_workspace(self, sizes: bytes) -> Buffer:
        return self._block((self.workspace_bytes(sizes),))

    def work_in(self, workspace: Buffer) -> None:
        self._blocks[1] = workspace.address

    def replay(self, steps: Sequence[_Step]) -> None:
        for step in steps:
            if status := step():
                raise self.error(status)


def _on_blocks(entry: Callable[..., int], blocks: list[int], steps: list[_Step]) -> Callable[..., int]:
    def take_step(slots: bytes, _prepared: int, _workspace: int, stream: int) -> int:
        steps.append(partial(entry, slots, *blocks, stream))
        return steps[-1]()

    return take_step


def _unload(program: GpuProgram, graphs: dict[tuple[bytes, int], Graph]) -> None:
    """A job loads hundreds of kernels. Every call has been waited for, so only the graphs still hold this one."""
    graphs.clear()
    with suppress(DeviceError):  # After a fault, the process is about to be replaced.
        program.unload()
