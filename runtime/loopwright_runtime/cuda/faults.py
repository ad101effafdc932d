"""Fault records: where a GPU leaves word of a bad index, since the call that met it has long returned."""

import threading
from collections import defaultdict
from typing import Final

import numpy as np

from loopwright_runtime.cuda.device import Device
from loopwright_runtime.cuda.driver import driver
from loopwright_runtime.cuda.memory import Allocation, clear, download, living_context
from loopwright_runtime.dtypes import I32

RECORD: Final = I32
_PAGE_BYTES: Final = 4096


class _Pages:
    """A record is never freed or given out again: a stream or a graph may set it after its kernel has gone."""

    def __init__(self) -> None:
        self._pages: list[Allocation] = []
        self._unused = defaultdict[int, list[int]](list)  # By the context's id.
        self._lock = threading.Lock()

    def new_record(self, device: Device) -> int:
        """It is 0 before any stream sees it, even if the caller's is being captured."""
        with self._lock:
            unused = self._unused[driver().context_id()]
            if not unused:
                page = Allocation(device, _PAGE_BYTES)
                with driver().private_stream() as stream:
                    clear(page.address, page.size, stream)
                self._pages.append(page)
                unused.extend(range(page.address, page.address + page.size, RECORD.bytes))
            return unused.pop()


_pages: Final = _Pages()


class Watch:
    """Where a kernel, and those bound from it, have enqueued work. They share a record in each context."""

    def __init__(self) -> None:
        self.devices: dict[int, Device] = {}
        """By ordinal."""
        self._records: dict[int, int] = {}  # By the context's id.
        self._lock = threading.Lock()

    def record(self, device: Device) -> int:
        """Its address in the current context, which must be on that device."""
        context_id = driver().context_id()
        return self._records.get(context_id) or self._records.setdefault(context_id, _pages.new_record(device))

    def take_fault(self) -> int:
        """Wait, clear every record, and give the status that one held, or 0.

        Nothing says on which streams a graph is replayed, so this waits for whole contexts.
        """
        for device in list(self.devices.values()):
            with device.current():
                driver().call("cuCtxSynchronize")
        with self._lock:
            statuses = [_take(context_id, record) for context_id, record in list(self._records.items())]
        return next(filter(None, statuses), 0)


def _take(context_id: int, record: int) -> int:
    if not (context := living_context(context_id, record)):
        return 0
    with driver().inside(context), driver().private_stream() as stream:
        driver().call("cuCtxSynchronize")
        if status := read_record(record, stream):
            clear(record, RECORD.bytes, stream)
    return status


def read_record(record: int, stream: int) -> int:
    """Waits for the stream."""
    status = np.empty(1, RECORD.numpy)
    download(status, record, stream)
    return int(status[0])
