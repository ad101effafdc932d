"""An artifact's machine code, linked into this process and called through ctypes."""

import ctypes
import itertools
import struct
from collections.abc import Sequence
from functools import partial
from typing import Any, Final

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ArtifactError
from loopwright_runtime.host import require_runnable
from loopwright_runtime.jit import Library
from loopwright_runtime.manifest import FAULT_DETAILS
from loopwright_runtime.memory import new_block, size_class, take_block
from loopwright_runtime.pool import shared_pool
from loopwright_runtime.program import Slots, fault_error

_Pointer: Final = ctypes.c_void_p
_Step: Final = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, _Pointer, _Pointer, _Pointer)
_ByteCount: Final = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)
_Shapes: Final = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_char_p, _Pointer, _Pointer)

_FUNCTIONS: Final = ("shapes", "prepared_bytes", "workspace_bytes", "prepare", "run")


class NativeProgram:
    """Implements `Program`. The code stays loaded while this, or anything that it returned, is in use."""

    def __init__(self, artifact: Artifact) -> None:
        self.manifest = manifest = artifact.manifest
        require_runnable(manifest)
        symbols = [f"{manifest.symbol}_{function}" for function in _FUNCTIONS]
        try:
            self._library = Library(artifact.object_code, symbols, ("memcpy", "memmove", "memset"))
        except RuntimeError as error:
            raise ArtifactError(f"the code of the kernel {manifest.name!r} does not link: {error}") from None
        shapes, prepared_bytes, workspace_bytes, prepare, run = map(self._library.address, symbols)
        self.shapes = _Shapes(shapes)
        self.prepared_bytes = _ByteCount(prepared_bytes)
        self.workspace_bytes = _ByteCount(workspace_bytes)
        self.prepare = _Step(prepare)
        self.run = _Step(run)
        self.pool = shared_pool() if manifest.threads > 1 else None

    def with_sizes(self, sizes: Sequence[int]) -> "SizedNativeProgram":
        return SizedNativeProgram(self, sizes)


class SizedNativeProgram:
    """Implements `SizedProgram`. `run` is on the path of every call, so all that can be is worked out beforehand."""

    def __init__(self, program: NativeProgram, sizes: Sequence[int]) -> None:
        manifest = program.manifest
        ranks = [len(tensor.shape) for tensor in (*manifest.inputs, *manifest.results)]
        self._program = program
        packed = struct.pack(f"{len(sizes)}q", *sizes)
        self._pack = partial(struct.Struct(f"{len(packed)}s{'8s' * len(manifest.scalars)}{len(ranks)}Q").pack, packed)

        dimensions = (ctypes.c_int64 * sum(ranks))()
        details = (ctypes.c_int64 * FAULT_DETAILS)()
        if status := program.shapes(packed, dimensions, details):
            raise self._error(status, list(details))
        remaining = iter(dimensions)
        self.shapes = [tuple(itertools.islice(remaining, rank)) for rank in ranks]
        self._prepared_bytes = size_class(program.prepared_bytes(packed))
        self._workspace_bytes = size_class(program.workspace_bytes(packed))

    def prepare(self, slots: Slots) -> object:
        prepared = new_block(self._prepared_bytes)
        _held, _, workspace = take_block(self._workspace_bytes)
        if status := self._program.prepare(self._pack(*slots), prepared[2], workspace, self._program.pool):
            raise self._error(status)
        return prepared

    def run(self, slots: Slots, prepared: Any) -> None:
        program = self._program
        arguments = self._pack(*slots)
        workspace = None
        if self._workspace_bytes:
            _held, _, workspace = take_block(self._workspace_bytes)
        if prepared is None and self._prepared_bytes:
            prepared = take_block(self._prepared_bytes)
            if status := program.prepare(arguments, prepared[2], workspace, program.pool):
                raise self._error(status)
        if status := program.run(arguments, prepared and prepared[2], workspace, program.pool):
            raise self._error(status)

    def _error(self, status: int, details: Sequence[int] = ()) -> Exception:
        manifest = self._program.manifest
        if not 1 <= status <= len(manifest.faults):
            return ArtifactError(f"the kernel {manifest.name!r} returned the unknown status {status}")
        return fault_error(manifest.faults[status - 1], details)
