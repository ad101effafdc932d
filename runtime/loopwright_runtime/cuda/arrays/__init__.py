"""Arrays in a GPU's memory, from any library. None is imported here: an array brings its library with it."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final

from loopwright_runtime.cuda.arrays import protocols
from loopwright_runtime.cuda.arrays.cupy import CuPy
from loopwright_runtime.cuda.arrays.library import Library
from loopwright_runtime.cuda.arrays.pytorch import PyTorch
from loopwright_runtime.cuda.arrays.view import View


def _library_of(kind: type) -> Library | None:
    """The library that makes arrays of this type, if we know how to use its streams and its allocator."""
    for base in kind.__mro__:
        for library in (PyTorch, CuPy):
            if f"{base.__module__}.{base.__name__}" == library.ARRAY:
                return library(sys.modules[base.__module__]) if base is kind else library_of(base)
    return None


library_of: Final[Callable[[type], Library | None]] = lru_cache(maxsize=256)(_library_of)


def view_of(name: str, value: Any, stream: int) -> View | None:
    """None unless the value is in a GPU's memory. `stream` is the one that will use it."""
    if library := library_of(type(value)):
        return library.view(name, value) if library.ordinal(value) >= 0 else None
    return protocols.view_of(name, value, stream)
