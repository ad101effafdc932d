"""Array libraries in miniature, over the driver, with just the parts of the real interfaces that the runtime uses.

Each has the members that tests use too: `put`, `get`, `assign`, `side_stream` and `graph`.
"""

import sys
import threading
import weakref
from collections import defaultdict
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from loopwright_runtime.cuda.arrays import dlpack, library_of
from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.cuda.device import devices
from loopwright_runtime.cuda.driver import driver
from loopwright_runtime.cuda.memory import Allocation, upload
from loopwright_runtime.dtypes import DTYPES
from tests.runtime.cuda.support import captured, new_stream


class Block:
    """Memory, and an array on the host that is laid out alike."""

    def __init__(self, address, ordinal, shape, dtype):
        self.address, self.ordinal, self.model = address, ordinal, np.empty(shape, dtype)


class Array:
    def __init__(self, library, block, model):
        self.library, self.block, self.model = library, block, model
        self.shape, self.ordinal = model.shape, block.ordinal
        self.address = block.address + model.ctypes.data - block.model.ctypes.data if model.size else 0

    def __getitem__(self, index):
        return type(self)(self.library, self.block, self.model[index])

    @property
    def T(self):
        return type(self)(self.library, self.block, self.model.T)

    def as_view(self):
        return View(self, self.ordinal, None, self.address, self.model.dtype, self.shape, self.model.strides)

    def dense(self):
        return self.library.put(self.library.get(self), self.ordinal)


class Local(threading.local):
    def __init__(self):
        self.streams = defaultdict(int)
        self.device = 0


class StandIn:
    """Like the real ones, its allocator hands a dropped block straight to the next request on the same stream."""

    knows_graphs = False

    def __init__(self):
        self.local = Local()
        self._free = defaultdict(list)
        self._arenas = {}
        self._lock = threading.Lock()

    def allocate(self, shape, dtype, ordinal):
        size = -(-(int(np.prod(shape)) * np.dtype(dtype).itemsize + 1) // 512) * 512
        stream = self.local.streams[ordinal]
        free = self._free[ordinal, stream, size]
        with self._lock:
            block = Block(free.pop() if free else self._carve(size, ordinal), ordinal, shape, dtype)
        if not (self.knows_graphs and driver().is_capturing(stream)):
            weakref.finalize(block, free.append, block.address)
        return self.array(self, block, block.model)

    def _carve(self, size, ordinal):
        if ordinal not in self._arenas:
            with devices()[ordinal].current():
                self._arenas[ordinal] = [Allocation(devices()[ordinal], 1 << 20), 0]
        arena, used = self._arenas[ordinal]
        assert used + size <= arena.size
        self._arenas[ordinal][1] += size
        return arena.address + used

    def put(self, values, ordinal=0):
        array = self.allocate(values.shape, values.dtype, ordinal)
        self.assign(array, values)
        return array

    def assign(self, array, values):
        with devices()[array.ordinal].current():
            upload(array.address, np.require(values, requirements="C"), self.local.streams[array.ordinal])

    def get(self, array):
        assert type(array) is self.array
        with devices()[array.ordinal].current():
            return array.as_view().to_host(self.local.streams[array.ordinal])

    @contextmanager
    def side_stream(self, ordinal=0):
        with patch.dict(self.local.streams, {ordinal: new_stream(ordinal)}):
            yield

    def graph(self):
        return captured(self.local.streams[0])


class Tensor(Array):
    __module__ = "torch"
    is_cuda, is_nested, layout, requires_grad, _version = True, False, "strided", False, 0
    dtype = property(lambda self: getattr(self.library, self.model.dtype.name))
    contiguous = Array.dense

    def get_device(self):
        return self.ordinal

    def data_ptr(self):
        return self.address

    nbytes = property(lambda self: self.model.nbytes)

    def untyped_storage(self):
        return SimpleNamespace(nbytes=lambda: self.block.model.nbytes)

    def storage_offset(self):
        return (self.model.ctypes.data - self.block.model.ctypes.data) // self.model.itemsize

    def is_contiguous(self):
        return self.model.flags.c_contiguous

    def element_size(self):
        return self.model.itemsize

    def stride(self):
        return tuple(stride // self.model.itemsize for stride in self.model.strides)

    def is_neg(self):
        return False

    def detach(self):
        return self[...]

    resolve_neg = detach


class Torch(StandIn):
    Tensor = array = Tensor
    knows_graphs, strided, grad = True, "strided", True

    def __init__(self):
        super().__init__()
        vars(self).update({dtype.numpy.name: dtype.numpy for dtype in DTYPES.values()})
        self._C = SimpleNamespace(_cuda_getCurrentRawStream=lambda ordinal: self.local.streams[ordinal])
        graph = SimpleNamespace(increment_version=lambda tensor: setattr(tensor, "_version", tensor._version + 1))
        self.autograd = SimpleNamespace(graph=graph)

    def device(self, kind, ordinal):
        return SimpleNamespace(type=kind, index=ordinal)

    def empty(self, *, size, dtype, device):
        return self.allocate(size, dtype, device.index)

    def is_grad_enabled(self):
        return self.grad

    def no_grad(self):
        return patch.object(self, "grad", False)


class ndarray(Array):
    __module__ = "cupy"
    data = property(lambda self: SimpleNamespace(ptr=self.address, device_id=self.ordinal))
    dtype = property(lambda self: self.model.dtype)
    flags = property(lambda self: self.model.flags)
    strides = property(lambda self: self.model.strides)

    def copy(self, order):
        assert (order, self.library.local.device) == ("C", self.ordinal)
        return self.dense()


class Cupy(StandIn):
    ndarray = array = ndarray

    def __init__(self):
        super().__init__()
        self.cuda = SimpleNamespace(
            Device=lambda ordinal: patch.object(self.local, "device", ordinal),
            get_current_stream=lambda ordinal: SimpleNamespace(ptr=self.local.streams[ordinal]),
            runtime=SimpleNamespace(getDevice=lambda: self.local.device),
        )

    def empty(self, shape, dtype):
        return self.allocate(shape, dtype, self.local.device)


@cache
def installed(kind):
    """The runtime looks for a type's module once, so the real one's name is borrowed only for that moment."""
    library = kind()
    with patch.dict(sys.modules, {kind.array.__module__: library}):
        assert library_of(kind.array)
    return library


class WithInterface(Array):
    @property
    def __cuda_array_interface__(self):
        stream = self.library.local.streams[self.ordinal] or 1
        layout = {"shape": self.shape, "typestr": self.model.dtype.str, "strides": self.model.strides}
        return {"version": 3, "data": (self.address, False), "stream": stream, **layout, **self.library.overrides}


class Interfaced(StandIn):
    array = WithInterface

    def __init__(self, **overrides):
        super().__init__()
        self.overrides = overrides


class WithCapsules(Array):
    """NumPy writes its capsules, which are then pointed at the device."""

    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream, **versions):
        if versions and self.library.is_old:
            raise TypeError("unexpected keyword argument")
        assert stream != 0
        with devices()[self.ordinal].current():
            driver().order(self.library.local.streams[self.ordinal], stream)
        capsule = self.model.__dlpack__(**versions)
        tensor, _ = dlpack.open_capsule("it", capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.data, tensor.byte_offset = self.block.address, self.address - self.block.address
        return capsule

    def __array_namespace__(self):
        return self.library


class Capsuled(StandIn):
    array = WithCapsules

    def __init__(self, is_old=False):
        super().__init__()
        self.is_old = is_old

    def from_dlpack(self, other):
        view = dlpack.borrow("it", other, 1)
        block = Block(view.address, view.ordinal, view.shape, view.dtype)
        block.owner = view.owner
        assert view.is_dense
        return WithCapsules(self, block, block.model)


def read_interface(array):
    interface = array.__cuda_array_interface__
    assert (interface["version"], interface["strides"], interface["stream"]) == (3, None, None)
    view = View(array, 0, None, interface["data"][0], np.dtype(interface["typestr"]), interface["shape"], None)
    with devices()[0].current():
        return view.to_host(new_stream())
