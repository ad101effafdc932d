"""DLPack's capsules, and arrays in the host's memory that come in them."""

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p, py_object
from types import SimpleNamespace
from typing import Any, Final

import numpy as np

from loopwright_runtime.dtypes import BF16, I16, DType
from loopwright_runtime.memory import Array

_VERSION: Final = (1, 0)

_IN_HOST_MEMORY: Final = (1, 3, 11)
"""The CPU's own memory, and what CUDA and ROCm have pinned of it."""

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


def export(array: Any, **options: Any) -> object:
    try:
        return array.__dlpack__(**options, max_version=_VERSION)
    except TypeError:  # A producer from before version 1.
        return array.__dlpack__(**options)


def host_array(name: str, value: Any) -> Array:
    """NumPy's view of any producer's memory."""
    kind = type(value).__name__
    try:
        capsule = export(value)
        tensor, _ = open_capsule(name, capsule)
        if tensor.device_type not in _IN_HOST_MEMORY:
            raise TypeError(f"{name} is on a device, and must be on the CPU; move this {kind} there")
        if is_bf16 := (tensor.code, tensor.bits) == (type_code(BF16), BF16.bits):  # NumPy's DLPack lacks it.
            tensor.code = type_code(I16)
        array: Array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule))
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"a kernel cannot read {name}, a {kind}: {error}") from None
    return array.view(BF16.numpy) if is_bf16 else array


def open_capsule(name: str, capsule: object) -> tuple[_Tensor, int]:
    if _name(capsule) != b"dltensor_versioned":
        return _Tensor.from_address(_pointer(capsule, b"dltensor")), 0
    versioned = _VersionedTensor.from_address(_pointer(capsule, b"dltensor_versioned"))
    if versioned.major != _VERSION[0]:
        raise TypeError(f"{name} comes as DLPack {versioned.major}, and Loopwright reads only version {_VERSION[0]}")
    return versioned.tensor, versioned.flags


def type_code(dtype: DType) -> int:
    return 4 if dtype.name == "bf16" else {"signed": 0, "unsigned": 1, "float": 2, "bool": 6}[dtype.kind]
