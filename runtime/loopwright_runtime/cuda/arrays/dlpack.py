"""Reading and writing DLPack's capsules."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from typing import Any, Final

import numpy as np

from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.dtypes import DTYPES, DType

CUDA: Final = 2
CUDA_MANAGED: Final = 13

_VERSION: Final = (1, 0)
_READ_ONLY_OR_COPIED: Final = 0b11

_name: Final = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer: Final = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _VersionedTensor(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager", c_void_p),
        ("deleter", c_void_p),
        ("flags", c_uint64),
        ("tensor", _Tensor),
    )


def borrow(name: str, array: Any, stream: int) -> View:
    """The producer makes `stream` wait for its work. The capsule stays unconsumed, so its destructor releases it."""
    try:
        capsule = array.__dlpack__(stream=stream, max_version=_VERSION)
    except TypeError:  # A producer from before version 1.
        capsule = array.__dlpack__(stream=stream)
    tensor, flags = _open(name, capsule)
    kind = (tensor.code, tensor.bits, tensor.lanes)
    found = (dtype.numpy for dtype in DTYPES.values() if (_code(dtype), dtype.bits, 1) == kind)
    return View(
        owner=capsule,
        ordinal=tensor.device_id,
        stream=None,
        address=(tensor.data or 0) + tensor.byte_offset,
        dtype=next(found, f"DLPack's type {kind}"),
        shape=tuple(tensor.shape[: tensor.rank]),
        strides=tuple(step * tensor.bits // 8 for step in tensor.strides[: tensor.rank]) if tensor.strides else None,
        is_writable=not flags & _READ_ONLY_OR_COPIED,
    )


def lend(view: View, dtype: DType, max_version: tuple[int, int] | None) -> object:
    """A capsule for a dense view.

    NumPy makes it, for a stand-in that keeps the owner alive: a deleter must be C, since it may run at any time.
    """
    stand_in = _StandIn(view.shape, f"u{dtype.bytes}", np.zeros(dtype.bytes, np.uint8), 0, (0,) * len(view.shape))
    stand_in.owner = view.owner
    capsule = stand_in.__dlpack__(max_version=max_version)
    tensor, _ = _open("the result", capsule)
    tensor.data, tensor.device_type, tensor.device_id, tensor.code = view.address, CUDA, view.ordinal, _code(dtype)
    step = 1
    for axis in reversed(range(tensor.rank if tensor.strides else 0)):
        tensor.strides[axis] = step
        step *= view.shape[axis]
    return capsule


class _StandIn(np.ndarray[Any, np.dtype[Any]]):
    owner: object


def _open(name: str, capsule: object) -> tuple[_Tensor, int]:
    if _name(capsule) != b"dltensor_versioned":
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    versioned = _VersionedTensor.from_address(_pointer(capsule, b"dltensor_versioned"))
    if versioned.major != _VERSION[0]:
        raise TypeError(f"{name} comes as DLPack {versioned.major}, and Loopwright reads only version {_VERSION[0]}")
    return versioned.tensor, versioned.flags


def _code(dtype: DType) -> int:
    return 4 if dtype.name == "bf16" else {"signed": 0, "unsigned": 1, "float": 2, "bool": 6}[dtype.kind]
