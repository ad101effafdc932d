"""What the bench needs of the hardware that it runs kernels on: guarded memory, and calls against the clock."""

import copy
import signal
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import DeviceError
from loopwright_runtime.kernel import Kernel
from loopwright_workers.trials.guarded import Banded, Placement

Buffer = TypeVar("Buffer", bound=Banded)


class DeviceRefusedError(DeviceError):
    """It lacks the memory or the registers for a kernel, but still works."""


@dataclass(frozen=True, slots=True)
class Layout:
    inputs: Placement
    outputs: Placement


class Device(Protocol[Buffer]):
    @property
    def timed(self) -> Layout:
        """Where the tensors lie on which every candidate is checked and timed."""

    @property
    def fresh(self) -> Layout:
        """The same for a winner's further inputs."""

    @property
    def moved(self) -> Sequence[Layout]:
        """In each of these a winner must give the same bits again."""

    def turn(self) -> AbstractContextManager[object]:
        """All use of the device is inside this. Its failures come out as `DeviceError`."""

    def input(self, array: NDArray[Any], placement: Placement) -> object:
        """A copy to pass to kernels, which they cannot change unnoticed."""

    def output(self, dtype: np.dtype[Any], shape: tuple[int, ...], placement: Placement) -> Buffer:
        """`Call.once` finds there what its `array` holds, and leaves the result in that."""

    def load(self, artifact: Artifact, arguments: Mapping[str, Any], outputs: Sequence[Buffer]) -> "Call":
        """`arguments` include the sizes that the artifact leaves free. Raises ArtifactError."""


class GuardedProgram(Protocol):
    """Hands the code guarded blocks of exactly the sizes that it asked for, in place of the runtime's."""

    @property
    def prepared(self) -> Banded: ...

    def new_workspace(self, sizes: bytes) -> Banded: ...

    def work_in(self, workspace: Any) -> None: ...


def packed_sizes(artifact: Artifact, arguments: Mapping[str, Any]) -> bytes:
    """As the entry points take them."""
    values = [arguments[size.name] for size in artifact.manifest.free_sizes]
    return struct.pack(f"{len(values)}q", *values)


class Call(ABC):
    """A candidate, called as its users will call it, but on guarded memory and against the clock."""

    limit_seconds: float
    """The process ends if a step takes longer."""

    _origin: "Call"

    def __init__(
        self, artifact: Artifact, program: GuardedProgram, arguments: Mapping[str, Any], outputs: Sequence[Banded]
    ) -> None:
        self._artifact, self._guarded_program = artifact, program
        self._kernel = Kernel(artifact, lambda _: program)
        self._take(arguments, outputs)

    def set_up(self, *, bind: bool, poison: int) -> None:
        """With `bind`, constant inputs are bound and prepared here; without it, at each call."""
        inputs, program = self._artifact.manifest.inputs, self._guarded_program
        self._poison = poison
        program.prepared.fill(poison)
        program.work_in(self._workspace)
        self._workspace.fill(poison)
        self._constants = {tensor.name: self._arguments[tensor.name] for tensor in inputs if tensor.constant and bind}
        with alarm(self.limit_seconds):
            self._bound = self._kernel.bind(**self._constants)
        self._aim()

    def at(self, arguments: Mapping[str, Any], outputs: Sequence[Banded]) -> Self | None:
        """The same bound kernel at other sizes. None if they call for other constants, or for preparing them anew."""
        constants = self._constants.items()
        if self._artifact.manifest.prepare_sizes or any(arguments[name] is not value for name, value in constants):
            return None
        other = copy.copy(self)
        other._origin = self  # Its end unloads the code.
        other._take(arguments, outputs)
        other._aim()
        return other

    def once(self) -> float:
        """Call it on a poisoned workspace, and give the seconds. They include the host's time to make the call."""
        self._guarded_program.work_in(self._workspace)
        self._workspace.fill(self._poison)
        with alarm(self.limit_seconds):
            return self._once()

    def repeat(self, calls: int) -> float:
        """The seconds for that many calls in a row."""
        self._guarded_program.work_in(self._workspace)
        with alarm(self.limit_seconds):
            return self._repeat(calls)

    def _take(self, arguments: Mapping[str, Any], outputs: Sequence[Banded]) -> None:
        results, program = self._artifact.manifest.results, self._guarded_program
        self._arguments, self._outputs, self._sizes = arguments, outputs, packed_sizes(self._artifact, arguments)
        self._workspace = program.new_workspace(self._sizes)
        self._guarded = {
            **{f"the result {tensor.name}": output for tensor, output in zip(results, outputs, strict=True)},
            **{f"the input {name}": value for name, value in arguments.items() if isinstance(value, Banded)},
            "its workspace": self._workspace,
            "its prepared constants": program.prepared,
        }

    def _aim(self) -> None:
        out = tuple(map(self._as_argument, self._outputs))
        # Users leave out the sizes that a kernel knows or can see. Naming one would time the call's slow path.
        manifest = self._artifact.manifest
        known = {*self._constants, *manifest.fixed_sizes, *(size.name for size in manifest.free_sizes if size.sources)}
        given = {name: value for name, value in self._arguments.items() if name not in known}
        self._call = partial(self._bound, **given, out=out if manifest.returns_tuple else out[0])

    def trespass(self) -> str | None:
        """Where it has written that it may not, if anywhere."""
        for name, guarded in self._guarded.items():
            if place := guarded.trespass():
                return f"it wrote {place} of {name}"
        return None

    @abstractmethod
    def _as_argument(self, output: Any) -> object:
        """What a kernel takes as `out`."""

    @abstractmethod
    def _once(self) -> float: ...

    @abstractmethod
    def _repeat(self, calls: int) -> float: ...


@contextmanager
def alarm(seconds: float) -> Iterator[None]:
    """End this process if the block takes longer. Nothing gentler can stop machine code."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
