"""Taking turns with the other processes of a host, whatever their user or container.

A plain file lock would do, but for three things: its waiters are not served in order, it cannot cover only some of the
cores, and it cannot be taken from a holder that is suspended. So the file is a table, with a seat for each process.
"""

import fcntl
import itertools
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator
from enum import IntEnum
from pathlib import Path
from typing import Final, NamedTuple

STALLED_SECONDS: Final = 4.0
"""Whoever shows no life for this long, as after Ctrl-Z, is not waited for."""

_POLL_SECONDS: Final = 0.01
_FORMAT: Final = 1
_PARTS: Final = 1024
_LIFE: Final = struct.Struct("d")
_SEAT: Final = struct.Struct(f"dd??B{_PARTS // 8}s")
_FLOCK: Final = struct.Struct("hhqqi4x")


def lock_folder() -> str:
    """Not `tempfile.gettempdir`, which moves on from a full folder, and would leave the others behind."""
    return os.environ.get("LOOPWRIGHT_LOCK_FOLDER") or os.environ.get("TMPDIR") or "/tmp"


class _State(IntEnum):
    IDLE = 0
    WAITING = 1
    HOLDING = 2


class _Seat(NamedTuple):
    """Times are readings of `time.monotonic`, which all processes of a host share."""

    alive_at: float
    asked_at: float
    is_urgent: bool
    together: bool
    state: int
    parts: bytes

    @property
    def rank(self) -> tuple[bool, float]:
        return not self.is_urgent, self.asked_at

    def excludes(self, other: "_Seat") -> bool:
        overlap = int.from_bytes(self.parts) & int.from_bytes(other.parts)
        return bool(overlap) and not (self.together and other.together)


class Turns:
    """Turns on some numbered `parts` of a device, in the order of asking. Those who are `together` may share one."""

    def __init__(self, folder: Path, device: str, parts: Iterable[int] = (0,), *, together: bool = False) -> None:
        mask = sum({1 << part % _PARTS for part in parts})
        self._seat = _Seat(0.0, 0.0, False, together, _State.IDLE, mask.to_bytes(_PARTS // 8))
        self._descriptor = _open_shared(folder / f"loopwright-{device}.{_FORMAT}.lock")
        try:
            self._offset = next(filter(self._occupy, itertools.count(0, _SEAT.size)))
            self.end_turn()
        except OSError:
            os.close(self._descriptor)
            raise

    def take_turn(self, pulse: Callable[[], None] = lambda: None, *, urgent: bool = False) -> None:
        """End this turn, and wait for the next. An `urgent` one comes before all that are not."""
        self._seat = self._seat._replace(asked_at=time.monotonic(), is_urgent=urgent)
        try:
            while not self._try():
                time.sleep(_POLL_SECONDS)
                pulse()
        except BaseException:
            self.end_turn()
            raise

    def end_turn(self) -> None:
        self._announce(_State.IDLE)

    def show_life(self) -> None:
        """Call this every second or so during a turn, from any thread."""
        os.pwrite(self._descriptor, _LIFE.pack(time.monotonic()), self._offset)

    def close(self) -> None:
        self.end_turn()  # A forked copy of the descriptor would keep the seat.
        os.close(self._descriptor)

    def _try(self) -> bool:
        self._announce(_State.WAITING)
        place = self._seat.rank, self._offset
        if any(rival.state == _State.HOLDING or (rival.rank, offset) < place for offset, rival in self._rivals()):
            return False
        # Each writes before it looks again, so of two that got this far at once, at least one sees the other.
        self._announce(_State.HOLDING)
        if any(rival.state == _State.HOLDING for _, rival in self._rivals()):
            self._announce(_State.WAITING)
            return False
        return True

    def _announce(self, state: _State) -> None:
        self._seat = self._seat._replace(alive_at=time.monotonic(), state=state)
        os.pwrite(self._descriptor, _SEAT.pack(*self._seat), self._offset)

    def _rivals(self) -> Iterator[tuple[int, _Seat]]:
        now = time.monotonic()
        table = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        for offset in range(0, len(table) - _SEAT.size + 1, _SEAT.size):
            seat = _Seat(*_SEAT.unpack_from(table, offset))
            is_active = seat.state != _State.IDLE and now - seat.alive_at < STALLED_SECONDS
            if is_active and seat.excludes(self._seat) and self._is_anothers(offset):
                yield offset, seat

    def _occupy(self, offset: int) -> bool:
        """A seat belongs to whoever has locked its first byte, so Linux vacates it when that process dies."""
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, _byte_lock(offset))
        except BlockingIOError:
            return False
        return True

    def _is_anothers(self, offset: int) -> bool:
        kind, *_ = _FLOCK.unpack(fcntl.fcntl(self._descriptor, fcntl.F_OFD_GETLK, _byte_lock(offset)))
        return bool(kind != fcntl.F_UNLCK)


def _byte_lock(offset: int) -> bytes:
    return _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)


def _open_shared(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Linux refuses O_CREAT on another user's file in /tmp.
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)
    except FileExistsError:
        return os.open(path, os.O_RDWR | os.O_NOFOLLOW)
    os.fchmod(descriptor, 0o666)
    return descriptor
