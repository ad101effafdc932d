"""Taking turns on the machine's cores, so that two jobs never time kernels at once."""

import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Final

from loopwright_workers.trials.locks import open_lock_file

_POLL_SECONDS: Final = 0.01
_STALLED_SECONDS: Final = 4.0


class Cores:
    """A lock that all jobs on a host share. Whoever waits for it holds the gate, and so has the next turn.

    Jobs that only compile on the cores, and time elsewhere, take their turns `together`.
    """

    def __init__(self, folder: Path, *, together: bool = False) -> None:
        self._gate = _FileLock(folder / "loopwright-gate.lock", fcntl.LOCK_EX)
        self._cores = _FileLock(folder / "loopwright-cores.lock", fcntl.LOCK_SH if together else fcntl.LOCK_EX)

    def take_turn(self, pulse: Callable[[], None], patience_seconds: float = float("inf")) -> None:
        """End this job's turn, and wait for its next. After `patience_seconds` it goes on without one."""
        deadline = time.monotonic() + patience_seconds
        self.end_turn()
        try:
            self._gate.acquire(pulse, deadline)
            self._cores.acquire(pulse, deadline)
        finally:
            self._gate.release()

    def end_turn(self) -> None:
        self._cores.release()

    def show_life(self) -> None:
        """Call this every second or so. A holder that does not, as after Ctrl-Z, is not waited for."""
        self._gate.touch()
        self._cores.touch()

    def close(self) -> None:
        self._gate.close()
        self._cores.close()


class _FileLock:
    def __init__(self, path: Path, mode: int) -> None:
        self._descriptor = open_lock_file(path)
        self._mode = mode
        self._held = False

    def acquire(self, pulse: Callable[[], None], deadline: float) -> None:
        while not self._try() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            if time.time() - os.fstat(self._descriptor).st_mtime > _STALLED_SECONDS:
                return
            pulse()

    def touch(self) -> None:
        if self._held:
            os.utime(self._descriptor)

    def release(self) -> None:
        self._held = False
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        self.release()  # A forked copy of the descriptor would keep the lock.
        os.close(self._descriptor)

    def _try(self) -> bool:
        try:
            fcntl.flock(self._descriptor, self._mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        self._held = True
        self.touch()
        return True
