"""A trial process, as its parent sees it."""

import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, Final

from loopwright_runtime.errors import TuningError
from loopwright_workers.processes import describe_exit, spawn

_ENVIRONMENT: Final = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_LAST_WORDS_BYTES: Final = 1500


class ProcessDiedError(Exception):
    """Its text says how, with the end of what the process printed."""

    def __init__(self, status: int, last_words: str) -> None:
        super().__init__(f"{describe_exit(status)}\n{last_words}".strip())
        self.timed_out = status == -signal.SIGALRM
        self.was_killed = status == -signal.SIGKILL
        """From outside, as when the machine runs out of memory. That says little about what it was doing."""


class TrialProcess:
    """It starts at once and imports `module`. What it prints goes to a file in memory, apart from its answers."""

    def __init__(self, module: str, memory_bytes: int) -> None:
        ours, theirs = socket.socketpair()
        self._confinement, unconfined = socket.socketpair()
        with ours, theirs, unconfined:
            self._output = os.fdopen(os.memfd_create("output"), "rb")
            self._process = spawn(
                "loopwright_workers.trials.child",
                [str(theirs.fileno()), str(unconfined.fileno()), module, str(memory_bytes)],
                environment=_ENVIRONMENT,
                descriptors=[theirs.fileno(), unconfined.fileno()],
                output=self._output,
            )
            ours.setblocking(True)  # The application may have set a default time-out.
            theirs.setblocking(True)
            self._confinement.setblocking(True)
            self.connection = Connection(ours.detach())

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, function: Callable[..., object], *arguments: object) -> None:
        """First a class and what to make it from; after that, its methods and their arguments."""
        with suppress(ConnectionError):  # `receive` will say why.
            self.connection.send((function, arguments))

    def receive(self) -> Any:
        """The answer, once `connection` is ready. Raises ProcessDiedError, or a TuningError of the process."""
        try:
            answer = self.connection.recv()
        except (EOFError, OSError):
            self._process.kill()  # It is dying already, and keeps the status that it has.
            status = self._process.wait()
            size = os.fstat(self._output.fileno()).st_size
            last_words = os.pread(self._output.fileno(), _LAST_WORDS_BYTES, max(size - _LAST_WORDS_BYTES, 0))
            raise ProcessDiedError(status, last_words.decode(errors="replace")) from None
        if isinstance(answer, TuningError):
            raise answer
        return answer

    def pause(self) -> None:
        # The child closes its end once it is sure to die with us. Stopped before that, it could stay behind for ever.
        self._confinement.recv(1)
        self._process.send_signal(signal.SIGSTOP)

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self.connection.close()
        self._confinement.close()
        self._output.close()
