"""An artifact's machine code, linked into this process."""

import ctypes
import itertools
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Final

from loopwright_runtime import glue
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ArtifactError
from loopwright_runtime.host import require_runnable
from loopwright_runtime.jit import Library
from loopwright_runtime.manifest import FAULT_DETAILS
from loopwright_runtime.memory import new_block, size_class, take_block
from loopwright_runtime.openmp import PYTORCH
from loopwright_runtime.pool import join_pytorch, shared_pool
from loopwright_runtime.program import Slots, fault_error

_Pointer: Final = ctypes.c_void_p
_ByteCount: Final = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
_Shapes: Final = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, _Pointer, _Pointer)

_FUNCTIONS: Final = ("shapes", "prepared_bytes", "workspace_bytes", "prepare", "run")


class LinkedCode:
    """The functions of `kernel.o`. The code stays loaded while this is in use."""

    def __init__(self, artifact: Artifact, imports: Iterable[str] | None, more_functions: Iterable[str] = ()) -> None:
        self.manifest = manifest = artifact.manifest
        require_runnable(manifest)
        symbols = [f"{manifest.symbol}_{function}" for function in (*_FUNCTIONS, *more_functions)]
        try:
            self._library = Library(artifact.object_code, symbols, imports)
        except RuntimeError as error:
            raise ArtifactError(f"the code of the kernel {manifest.name!r} does not link: {error}") from None
        shapes, prepared_bytes, workspace_bytes, prepare, run = map(self.address, _FUNCTIONS)
        self.shapes = _Shapes(shapes)
        self.prepared_bytes = _ByteCount(prepared_bytes)
        self.workspace_bytes = _ByteCount(workspace_bytes)
        self.prepare = glue.step(prepare)
        self.run = glue.step(run)

    def address(self, function: str) -> int:
        return self._library.address(f"{self.manifest.symbol}_{function}")

    def error(self, status: int, details: Sequence[int] = ()) -> Exception:
        manifest = self.manifest
        if not 1 <= status <= len(manifest.faults):
            return ArtifactError(f"the kernel {manifest.name!r} returned the unknown status {status}")
        return fault_error(manifest.faults[status - 1], details)


class SizedCode:
    """What follows from the sizes alone. Raises `OperatorError` if they are not allowed."""

    def __init__(self, code: LinkedCode, sizes: Sequence[int]) -> None:
        manifest = code.manifest
        ranks = [len(tensor.shape) for tensor in (*manifest.inputs, *manifest.results)]
        packed = struct.pack(f"{len(sizes)}q", *sizes)
        addresses = len(ranks) + manifest.has_fault_record
        layout = struct.Struct(f"{f'{len(packed)}s' * bool(packed)}{'8s' * len(manifest.scalars)}{addresses}Q")
        self.pack: Callable[..., bytes] = partial(layout.pack, packed) if packed else layout.pack
        """From the slots to the functions' `arguments`."""

        dimensions = (ctypes.c_int64 * sum(ranks))()
        details = (ctypes.c_int64 * FAULT_DETAILS)()
        if status := code.shapes(packed, dimensions, details):
            raise code.error(status, list(details))
        remaining = iter(dimensions)
        self.shapes = [tuple(itertools.islice(remaining, rank)) for rank in ranks]
        self.prepared_bytes = size_class(code.prepared_bytes(packed))
        self.workspace_bytes = size_class(code.workspace_bytes(packed))


class NativeProgram(LinkedCode):
    """Implements `Program`."""

    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact, ("memcpy", "memmove", "memset"))
        self.pool = shared_pool() if self.manifest.threads > 1 else None
        self.awaits_pytorch = self.pool is not None
        """It may be imported at any time, and asking at each call costs less than watching imports would."""

    def with_sizes(self, sizes: Sequence[int]) -> "SizedNativeProgram":
        return SizedNativeProgram(self, sizes)


class SizedNativeProgram(SizedCode):
    """Implements `SizedProgram`. `run` is on the path of every call, so all that can be is worked out beforehand."""

    def __init__(self, program: NativeProgram, sizes: Sequence[int]) -> None:
        super().__init__(program, sizes)
        self._program = program

    def prepare(self, slots: Slots) -> object:
        prepared = new_block(self.prepared_bytes)
        _held, _, workspace = take_block(self.workspace_bytes)
        if status := self._program.prepare(self.pack(*slots), prepared[2], workspace, self._program.pool):
            raise self._program.error(status)
        return prepared

    def run(self, slots: Slots, prepared: Any) -> None:
        program = self._program
        if program.awaits_pytorch and PYTORCH in sys.modules:
            join_pytorch()
            program.awaits_pytorch = False
        arguments = self.pack(*slots)
        workspace = None
        if self.workspace_bytes:
            _held, _, workspace = take_block(self.workspace_bytes)
        if prepared is None and self.prepared_bytes:
            prepared = take_block(self.prepared_bytes)
            if status := program.prepare(arguments, prepared[2], workspace, program.pool):
                raise program.error(status)
        if status := program.run(arguments, prepared and prepared[2], workspace, program.pool):
            raise program.error(status)
