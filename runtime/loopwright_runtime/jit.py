"""Linking object code into this process."""

import ctypes
import os
import weakref
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from string import Template
from typing import Any, Final

LIBC: Final = ctypes.CDLL(None)


@cache
def llvm() -> Any:
    """`llvmlite.binding`, ready for use. It is slow to load, and reading or saving an artifact does not need it."""
    import llvmlite.binding as binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    # Every call into LLVM holds this lock. A child forked in the middle of one would inherit it locked for ever.
    lock = binding.ffi.lib._lock._lock
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
    return binding


def assemble(file: str, machine: str, **parts: object) -> bytes:
    """The object code of one of this package's files of LLVM IR, with its `$names` filled in."""
    source = Template(Path(__file__).with_name(file).read_text(encoding="utf-8")).substitute(parts)
    module = llvm().parse_assembly(source, llvm().create_context())
    module.triple = f"{machine}-unknown-linux-gnu"
    module.verify()
    target = llvm().Target.from_triple(module.triple)
    return bytes(target.create_target_machine(opt=1, reloc="pic", codemodel="small").emit_object(module))


class Library:
    """Object code in executable memory, unloaded when this object goes. Raises `RuntimeError` if it does not link.

    Without a list of imports, it may call any global symbol of the process.
    """

    def __init__(self, object_code: bytes, exports: Iterable[str], libc_imports: Iterable[str] | None) -> None:
        # A linker never forgets a library's name or tables, so each library has its own, and they go together.
        linker = llvm().create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        builder = llvm().JITLibraryBuilder().add_object_img(object_code)
        if libc_imports is None:
            builder.add_current_process()
        for name in libc_imports or ():
            builder.import_symbol(name, ctypes.cast(LIBC[name], ctypes.c_void_p).value)
        for name in exports:
            builder.export_symbol(name)
        self._symbols = builder.link(linker, "library")
        # At exit, other threads may still be running the code.
        weakref.finalize(self, _unload, self._symbols, linker).atexit = False

    def address(self, name: str) -> int:
        return int(self._symbols[name])

    def keep_for_good(self) -> None:
        """Not even the interpreter's shutdown will unload it, which other threads may outlast."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


def _unload(symbols: Any, linker: Any) -> None:
    symbols.close()
    linker.close()
