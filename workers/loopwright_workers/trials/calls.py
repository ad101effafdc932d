"""Calling a candidate as its users will, but on guarded memory and against the clock."""

import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Final

import numpy as np

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.kernel import Kernel
from loopwright_runtime.native import NativeProgram
from loopwright_workers.trials.guarded import GuardedArray, Placement

NAN_BYTE: Final = 0xFF
"""Repeated, it is a NaN in every floating-point type."""


class Call:
    """A kernel with its arguments and outputs, and its own workspace and prepared constants.

    With `bind`, constant inputs are bound and prepared here; without it, at each call.
    """

    def __init__(
        self,
        artifact: Artifact,
        arguments: Mapping[str, Any],
        outputs: Sequence[GuardedArray],
        *,
        bind: bool,
        limit_seconds: float,
        poison: int = NAN_BYTE,
    ) -> None:
        manifest = artifact.manifest
        self.limit_seconds = limit_seconds
        self._poison = poison
        self._program = program = _GuardedProgram(artifact)
        self._guarded = {
            **{f"the result {tensor.name}": output for tensor, output in zip(manifest.results, outputs, strict=True)},
            "its workspace": program.workspace,
            "its prepared constants": program.prepared,
        }
        program.prepared.bytes.fill(poison)
        program.workspace.bytes.fill(poison)
        bound = {tensor.name: arguments[tensor.name] for tensor in manifest.inputs if tensor.constant and bind}
        with _alarm(limit_seconds):
            kernel = Kernel(artifact, lambda _: program).bind(**bound)
        arrays = tuple(output.array for output in outputs)
        given = {name: value for name, value in arguments.items() if name not in bound}
        self._call = partial(kernel, **given, out=arrays if manifest.returns_tuple else arrays[0])

    def once(self) -> float:
        """Call it on a poisoned workspace, and give the seconds."""
        self._program.workspace.bytes.fill(self._poison)
        return self.repeat(1)

    def repeat(self, calls: int) -> float:
        call = self._call
        with _alarm(self.limit_seconds):
            started = time.perf_counter()
            for _ in range(calls):
                call()
            return time.perf_counter() - started

    def trespass(self) -> str | None:
        """Where it has written that it may not, if anywhere."""
        for name, guarded in self._guarded.items():
            if place := guarded.trespass():
                return f"it wrote {place} of {name}"
        return None


class _GuardedProgram(NativeProgram):
    """Hands the code guarded blocks of exactly the sizes that it asked for, in place of the runtime's."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        no_free_sizes = b""
        self.workspace = GuardedArray(np.dtype(np.uint8), (self.workspace_bytes(no_free_sizes),), Placement.CENTRED)
        self.prepared = GuardedArray(np.dtype(np.uint8), (self.prepared_bytes(no_free_sizes),), Placement.CENTRED)
        blocks = self.prepared.bytes.ctypes.data, self.workspace.bytes.ctypes.data
        self.prepare: Any = _on_blocks(self.prepare, *blocks)
        self.run: Any = _on_blocks(self.run, *blocks)


def _on_blocks(step: Callable[..., int], prepared: int, workspace: int) -> Callable[..., int]:
    return lambda slots, _prepared, _workspace, pool: step(slots, prepared, workspace, pool)


@contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    """End this process if the block takes longer. Nothing gentler can stop machine code."""
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
