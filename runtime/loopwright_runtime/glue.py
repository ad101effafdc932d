"""The steps of a call that cost most in Python and ctypes, as built-in functions. Their code is in `glue.ll`."""

import ctypes
import platform
from collections.abc import Callable
from typing import Any, Final, TypeAlias

import numpy as np

from loopwright_runtime.arguments import DENSE, WRITABLE_DENSE
from loopwright_runtime.jit import Library, assemble

Step: TypeAlias = Callable[[bytes, int | None, int | None, int | None], int]
"""A kernel's `prepare` or `run`: from its arguments, prepared block, workspace, and pool or stream, to its status."""

_IMPORTS: Final = (
    "PyBytes_AsString",
    "PyErr_Occurred",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsVoidPtr",
    "PyLong_FromLong",
    "PyLong_FromVoidPtr",
    "_Py_NoneStruct",
)


def compile_glue(machine: str) -> bytes:
    bytes_before_type = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
    return assemble("glue.ll", machine, bytes_before_type=bytes_before_type, dense=DENSE, writable_dense=WRITABLE_DENSE)


_library: Final = Library(compile_glue(platform.machine()), ("address_to_read", "address_to_write", "step"), _IMPORTS)
_library.keep_for_good()
_NewFunction: Final = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
_new_function: Final = _NewFunction(("PyCFunction_NewEx", ctypes.pythonapi))


def _function(name: str, first_argument: object) -> Any:
    return _new_function(_library.address(name), first_argument, None)


address_to_read: Final[Callable[[object, np.dtype[Any]], int]] = _function("address_to_read", np.ndarray)
"""Where the elements of a plain, dense and aligned array with that very element type are. For anything else, 0."""
address_to_write: Final[Callable[[object, np.dtype[Any]], int]] = _function("address_to_write", np.ndarray)
"""The same, but 0 for a read-only array too."""


def step(address: int) -> Step:
    """Calls the code at this address, with the GIL released."""
    function: Step = _function("step", address)
    return function
