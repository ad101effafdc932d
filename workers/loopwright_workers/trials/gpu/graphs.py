"""CUDA graphs, which PyCUDA does not bind. One launch replays many calls, with no Python between them."""

import ctypes
import gc
import weakref
from collections.abc import Callable
from typing import Final

from loopwright_runtime.cuda.driver import driver

_GLOBAL_CAPTURE: Final = 0
"""The strictest mode, and PyTorch's: a call that would fail in a user's capture fails here."""


class Graph:
    """Holds the work that `enqueue` puts on the stream."""

    def __init__(self, stream: int, enqueue: Callable[[], None]) -> None:
        self._stream = stream
        captured = ctypes.c_void_p()
        driver().call("cuStreamBeginCapture_v2", stream, _GLOBAL_CAPTURE)
        gc.disable()  # A collection could free device memory, which spoils a capture.
        try:
            enqueue()
        finally:
            gc.enable()
            driver().call("cuStreamEndCapture", stream, captured)
        try:
            self._executable = driver().get("cuGraphInstantiateWithFlags", captured, 0)
        finally:
            driver().call("cuGraphDestroy", captured)
        weakref.finalize(self, driver().function("cuGraphExecDestroy"), self._executable)

    def launch(self) -> None:
        driver().call("cuGraphLaunch", self._executable, self._stream)
