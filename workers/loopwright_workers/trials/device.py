"""What the bench needs of the hardware that it runs kernels on: guarded memory, and calls against the clock."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import DeviceError
from loopwright_runtime.kernel import Kernel
from loopwright_workers.trials.guarded import Banded, Placement

Buffer = TypeVar("Buffer", bound=Banded)

NO_FREE_SIZES: Final = b""
"""The `sizes` for a candidate's entry points, since a job fixes them all."""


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
        """Raises ArtifactError."""


class Call(ABC):
    """A candidate, called as its users will call it, but on guarded memory and against the clock.

    `kernel` works in `workspace` and `prepared`, and not in the blocks that the runtime would give it.
    """

    limit_seconds: float
    """The process ends if a step takes longer."""

    def __init__(
        self,
        artifact: Artifact,
        kernel: Kernel,
        arguments: Mapping[str, Any],
        outputs: Sequence[Banded],
        *,
        workspace: Banded,
        prepared: Banded,
    ) -> None:
        self._manifest = manifest = artifact.manifest
        self._kernel, self._arguments, self._outputs = kernel, arguments, outputs
        self._workspace, self._prepared = workspace, prepared
        self._guarded = {
            **{f"the result {tensor.name}": output for tensor, output in zip(manifest.results, outputs, strict=True)},
            **{f"the input {name}": value for name, value in arguments.items() if isinstance(value, Banded)},
            "its workspace": workspace,
            "its prepared constants": prepared,
        }

    def set_up(self, *, bind: bool, poison: int) -> None:
        """With `bind`, constant inputs are bound and prepared here; without it, at each call."""
        manifest, arguments = self._manifest, self._arguments
        self._poison = poison
        self._prepared.fill(poison)
        self._workspace.fill(poison)
        bound = {tensor.name: arguments[tensor.name] for tensor in manifest.inputs if tensor.constant and bind}
        with alarm(self.limit_seconds):
            kernel = self._kernel.bind(**bound)
        out = tuple(map(self._as_argument, self._outputs))
        given = {name: value for name, value in arguments.items() if name not in bound}
        self._call = partial(kernel, **given, out=out if manifest.returns_tuple else out[0])

    def once(self) -> float:
        """Call it on a poisoned workspace, and give the seconds. They include the host's time to make the call."""
        self._workspace.fill(self._poison)
        with alarm(self.limit_seconds):
            return self._once()

    def repeat(self, calls: int) -> float:
        """The seconds for that many calls in a row."""
        with alarm(self.limit_seconds):
            return self._repeat(calls)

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
