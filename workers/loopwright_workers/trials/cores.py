"""What the jobs of a host take turns on, so that two never time kernels on the same cores or GPU at once."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from loopwright_workers.trials.locks import STALLED_SECONDS, Turns


class Cores(Turns):
    """The cores that this process may run on. Jobs that only compile there, and time elsewhere, go `together`."""

    def __init__(self, folder: Path, *, together: bool = False) -> None:
        super().__init__(folder, "cores", os.sched_getaffinity(0), together=together)


class GpuTurns:
    """For the rest of a trial process's life. Numbers of GPUs differ between processes, but their addresses do not."""

    def __init__(self, folder: Path, address: str) -> None:
        self._turns = Turns(folder, f"gpu-{address}")
        # The main thread spends its turns inside the driver.
        threading.Thread(target=self._show_life, name="life", daemon=True).start()

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._turns.take_turn()
        try:
            yield
        finally:
            self._turns.end_turn()

    def _show_life(self) -> NoReturn:
        while True:
            time.sleep(STALLED_SECONDS / 4)
            self._turns.show_life()
