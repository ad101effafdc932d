"""PyTorch's OpenMP team, on which the pool runs its jobs once PyTorch is loaded.

After each of PyTorch's operators its threads spin for milliseconds. Threads of our own would have to fight them for
the cores, while these are awake already, and have the operator's results in their caches.

A team belongs to the thread that leads it, and does not survive `fork`: in the child, that thread would wait for ever
for members that are gone.
"""

import ctypes
import os
import sys
import threading
from functools import cache
from pathlib import Path
from typing import Final

from loopwright_runtime.jit import LIBC

PYTORCH: Final = "torch._C"
"""Once this module is there, so are PyTorch's libraries."""

_FORKED_WITHOUT_EXEC: Final = 0x40
_SOFT_PAUSE: Final = 1


@cache
def team_functions() -> tuple[int, ...]:
    """The addresses for `%Team` in pool.ll. There are none if this PyTorch is too old, or has no OpenMP."""
    try:
        # PyTorch makes its OpenMP library global. If another was preloaded, both it and we get that one.
        functions = [LIBC.GOMP_parallel, LIBC.omp_get_thread_num, LIBC.omp_get_num_threads]
        functions.append(ctypes.CDLL(sys.modules[PYTORCH].__file__).torch_get_num_threads)
        _ = LIBC.omp_pause_resource_all
    except AttributeError:
        return ()
    return tuple(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions)


def _thread_without_team() -> int:
    """The thread that may have lost a team in a fork, before this module was there to dismiss it. Otherwise 0."""
    if PYTORCH not in sys.modules:
        return 0
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    return (threading.main_thread().ident or 0) if flags & _FORKED_WITHOUT_EXEC else 0


THREAD_WITHOUT_TEAM: Final = _thread_without_team()


def _dismiss_team() -> None:
    """Parent and child then each start a new one when they need it."""
    if PYTORCH in sys.modules and team_functions() and threading.get_ident() != THREAD_WITHOUT_TEAM:
        LIBC.omp_pause_resource_all(_SOFT_PAUSE)


os.register_at_fork(before=_dismiss_team)
