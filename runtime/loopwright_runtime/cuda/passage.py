"""How the arrays of one call reach a GPU and come back, when they are not all ready for it as they are."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from numpy import ndarray, zeros

from loopwright_runtime import arguments
from loopwright_runtime.cuda.arrays import library_of, view_of
from loopwright_runtime.cuda.arrays.library import Library
from loopwright_runtime.cuda.arrays.protocols import DeviceArray
from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.cuda.device import Device, current_device, devices
from loopwright_runtime.cuda.driver import LEGACY_STREAM, PER_THREAD_STREAM, driver
from loopwright_runtime.cuda.faults import RECORD
from loopwright_runtime.cuda.memory import Allocation, download, spares, upload
from loopwright_runtime.errors import DeviceError
from loopwright_runtime.manifest import Tensor
from loopwright_runtime.memory import Array, size_class, take_block
from loopwright_runtime.tensors import Tensors, tensors_of


class Passage:
    """Subclasses differ in where the caller's arrays are. Memory from the driver is on loan until the call ends."""

    def __init__(self, device: Device, stream: int) -> None:
        self.device = device
        self.stream = stream
        self._layouts: list[tuple[Tensor, Array]] = []
        self._held: list[object] = []
        self._loans: list[Allocation] = []
        self._must_wait = False

    @contextmanager
    def open(self) -> Iterator[None]:
        with self.device.current(), driver().apart_from_captures():
            try:
                yield
            finally:  # A call that fails halfway has enqueued work too.
                self._close()
        spares.give(self._loans)

    def input(self, tensor: Tensor, value: Any) -> tuple[tuple[int, ...], int]:
        """Its shape, and the address of its elements in row-major order."""
        raise NotImplementedError

    def out(self, tensor: Tensor, shape: tuple[int, ...], array: Any) -> tuple[Any, int]:
        raise NotImplementedError

    def new(self, tensor: Tensor, shape: tuple[int, ...]) -> tuple[Any, int]:
        raise NotImplementedError

    def collect(self, results: Sequence[Any]) -> Sequence[Any]:
        """The results as the caller gets them, once the kernel is enqueued."""
        raise NotImplementedError

    def own_record(self) -> int | None:
        """A fault record for this call alone, if it is one that raises at once."""
        return None

    def scratch(self, size: int, ordinal: int) -> tuple[object, int]:
        self._require_no_capture()
        self._loans.append(loan := spares.take(self.device, size))
        self._must_wait = True
        return loan, loan.address

    def _upload(self, dense: Array) -> int:
        _, address = Passage.scratch(self, dense.nbytes, self.device.ordinal)
        self._held.append(dense)
        upload(address, dense, self.stream)
        return address

    def _check_out(self, tensor: Tensor, shape: tuple[int, ...], array: Any) -> Array:
        layout = arguments.as_out(tensor, shape, array)
        for other, earlier in self._layouts:
            arguments.check_apart(tensor, layout, other, earlier)
        self._layouts.append((tensor, layout))
        return layout

    def _require_no_capture(self) -> None:
        if driver().is_capturing(self.stream):
            raise DeviceError(
                "a graph cannot capture this call, which needs memory and has no allocator but the driver's; pass"
                " PyTorch or CuPy arrays"
            )

    def _close(self) -> None:
        if self._must_wait and not driver().is_capturing(self.stream):
            driver().wait(self.stream)


class HostPassage(Passage):
    """Arrays and tensors in the host's memory, copied there and back. Each thread has its own stream."""

    def __init__(self, tensors: Tensors | None = None) -> None:
        super().__init__(current_device(), PER_THREAD_STREAM)
        self._tensors = tensors
        self._downloads: list[tuple[Array, int]] = []

    def input(self, tensor: Tensor, value: Any) -> tuple[tuple[int, ...], int]:
        if tensors := tensors_of(type(value)):
            tensors.check_gradient(tensor.name, value)
            self._tensors = tensors
        dense = arguments.as_input(tensor, value)
        self._layouts.append((tensor, value))
        return dense.shape, self._upload(dense)

    def out(self, tensor: Tensor, shape: tuple[int, ...], array: Any) -> tuple[Any, int]:
        layout = self._check_out(tensor, shape, array)
        if tensors := tensors_of(type(array)):
            tensors.overwritten((array,))
        return array, self._room_for(layout)

    def new(self, tensor: Tensor, shape: tuple[int, ...]) -> tuple[Any, int]:
        owner, offset, _ = take_block(size_class(math.prod(shape) * tensor.dtype.bytes))
        array: Array = ndarray(shape, tensor.dtype.numpy, owner, offset)
        return self._tensors.from_array(array) if self._tensors else array, self._room_for(array)

    def collect(self, results: Sequence[Any]) -> Sequence[Any]:
        for array, address in self._downloads:
            download(array, address, self.stream)
        return results

    def own_record(self) -> int:
        return self._upload(zeros(1, RECORD.numpy))

    def _room_for(self, result: Array) -> int:
        _, address = self.scratch(result.nbytes, self.device.ordinal)
        self._downloads.append((result, address))
        return address


class DevicePassage(Passage):
    """Arrays on a GPU. The call runs on the stream of one, the `leader`, and the others' streams are kept in order."""

    def __init__(self, device: Device, stream: int, leader: str) -> None:
        super().__init__(device, stream)
        self._leader = leader
        self._other_streams: set[int] = set()

    def input(self, tensor: Tensor, value: Any) -> tuple[tuple[int, ...], int]:
        view = self._view(tensor.name, tensor, value)
        self._layouts.append((tensor, view.outline()))
        if not view.is_dense and (library := library_of(type(value))) and view.address % tensor.dtype.bytes == 0:
            view = library.view(tensor.name, library.dense(value))
        self._join(view)
        if view.is_dense:
            return view.shape, view.address
        self._require_no_capture()
        return view.shape, self._upload(view.to_host(self.stream))

    def out(self, tensor: Tensor, shape: tuple[int, ...], array: Any) -> tuple[Any, int]:
        view = self._view(f"out for {tensor.name}", tensor, array)
        self._check_out(tensor, shape, view.outline())
        self._join(view)
        if library := library_of(type(array)):
            library.overwritten((array,))
        return array, view.address

    def _view(self, name: str, tensor: Tensor, value: Any) -> View:
        view = view_of(name, value, self.stream)
        if view is None:
            raise TypeError(
                f"{name} must be an array on cuda:{self.device.ordinal}, as {self._leader} is, not a"
                f" {type(value).__name__} on the host; move it there, or bind an input that stays the same"
            )
        if view.ordinal not in (None, self.device.ordinal):
            raise ValueError(f"{name} is on cuda:{view.ordinal}, but {self._leader} is on cuda:{self.device.ordinal}")
        view.require_type(name, tensor)
        if library := library_of(type(value)):
            library.check_gradient(name, value)
        return view

    def _join(self, view: View) -> None:
        self._held.append(view)
        if view.stream is None:
            self._must_wait = True  # Nothing else tells its library when it may read or reuse the memory.
        elif (view.stream or LEGACY_STREAM) != (self.stream or LEGACY_STREAM):
            driver().order(view.stream, self.stream)
            self._other_streams.add(view.stream)

    def _close(self) -> None:
        for stream in self._other_streams:
            driver().order(self.stream, stream)
        super()._close()


class LibraryPassage(DevicePassage):
    """Led by PyTorch or CuPy, whose allocator serves."""

    def __init__(self, library: Library, ordinal: int, leader: str) -> None:
        super().__init__(devices()[ordinal], library.stream(ordinal), leader)
        self._library = library

    def new(self, tensor: Tensor, shape: tuple[int, ...]) -> tuple[Any, int]:
        array = self._library.maker(shape, tensor.dtype, self.device.ordinal)()
        return array, self._library.address(array)

    def scratch(self, size: int, ordinal: int) -> tuple[object, int]:
        return self._library.scratch(size, ordinal)

    def collect(self, results: Sequence[Any]) -> Sequence[Any]:
        return results


class ProtocolPassage(DevicePassage):
    """Led by another library. New results go back through its `from_dlpack`, if it follows the array API standard."""

    def __init__(self, array: Any, view: View, leader: str) -> None:
        device = current_device() if view.ordinal is None else devices()[view.ordinal]
        super().__init__(device, view.stream or LEGACY_STREAM, leader)
        self._array = array
        self._has_new_results = False

    def new(self, tensor: Tensor, shape: tuple[int, ...]) -> tuple[Any, int]:
        self._require_no_capture()
        memory = Allocation(self.device, math.prod(shape) * tensor.dtype.bytes)
        self._has_new_results = True
        return DeviceArray(memory, shape, tensor.dtype), memory.address

    def collect(self, results: Sequence[Any]) -> Sequence[Any]:
        if not self._has_new_results:
            return results
        driver().wait(self.stream)
        if not hasattr(self._array, "__array_namespace__"):
            return results
        return [self._array.__array_namespace__().from_dlpack(result) for result in results]


def passage_for(arrays: Mapping[str, Any]) -> Passage:
    """The first PyTorch or CuPy array on a GPU leads; failing that, the first other one."""
    for name, array in arrays.items():
        if (library := library_of(type(array))) and (ordinal := library.ordinal(array)) >= 0:
            return LibraryPassage(library, ordinal, name)
    views = {name: view for name, array in arrays.items() if (view := view_of(name, array, LEGACY_STREAM))}
    if not views:
        return HostPassage()
    leader = min(views, key=lambda name: views[name].ordinal is None)
    return ProtocolPassage(arrays[leader], views[leader], leader)
