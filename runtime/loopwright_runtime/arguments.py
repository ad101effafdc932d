"""Checking and converting the values that a kernel is called with."""

import math
import numbers
import struct
import sys
from collections.abc import Callable, Mapping, Sized
from typing import Any, Final

import numpy as np

from loopwright_runtime.capsules import host_array
from loopwright_runtime.header import declaration
from loopwright_runtime.manifest import Manifest, Scalar, Tensor
from loopwright_runtime.memory import Array
from loopwright_runtime.tensors import tensors_of

DENSE: Final = 0x101
"""NumPy's flags for an array that is C-contiguous and aligned to its element."""
WRITABLE_DENSE: Final = DENSE | 0x400

MAX_SIZE: Final = (1 << 63) - 1
_FLOAT_SLOTS: Final = {"f32": struct.Struct("f4x"), "f64": struct.Struct("d")}


def as_input(tensor: Tensor, value: object) -> Array:
    """A dense array, copied only if it must be. Element types are never converted: that would hide a cost or a loss."""
    dtype = tensor.dtype.numpy
    array = as_array(tensor.name, value)
    if array.dtype != dtype:
        if isinstance(value, np.ndarray) or tensors_of(type(value)):
            cure = f".astype('{dtype}')" if isinstance(value, np.ndarray) else f".to(torch.{dtype})"
            raise TypeError(f"{tensor.name} must be {dtype}, not {array.dtype}; convert it with {cure}")
        found = f"one of {array.dtype}" if _has_dlpack(value) else type(value).__name__
        raise TypeError(f"{tensor.name} must be an array of {dtype}, not {found}")
    return array if array.flags.num & DENSE == DENSE else array.copy(order="C")


def as_array(name: str, value: Any) -> Array:
    """NumPy's view of the value, whatever its type and layout."""
    if tensors := tensors_of(type(value)):
        return tensors.as_array(name, value)
    if _has_dlpack(value):  # `__array__` may copy, even from a device.
        return host_array(name, value)
    # Lists are refused unread: their element type would be a guess, and ragged ones have no shape.
    return np.asarray(None if isinstance(value, list | tuple) else value)


def _has_dlpack(value: object) -> bool:
    return hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)


def as_size(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"the size {name} must be an integer, not {type(value).__name__}")
    if not 0 <= int(value) <= MAX_SIZE:
        raise ValueError(f"the size {name} must be from 0 to 2**63 - 1, not {value}")
    return int(value)


def scalar_encoder(scalar: Scalar) -> Callable[[object], bytes]:
    """A function from a caller's value to the scalar's 8-byte slot."""
    layout = _FLOAT_SLOTS.get(scalar.dtype.name)

    def encode(value: object) -> bytes:
        if layout and type(value) is float:
            return layout.pack(value)
        return _encode(scalar, value)

    return encode


def _encode(scalar: Scalar, value: Any) -> bytes:
    dtype = scalar.dtype
    number = value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value
    accepted: type = numbers.Real if dtype.is_float else numbers.Integral
    if not issubclass(type(number), accepted):
        kind = "a number" if dtype.is_float else "an integer" if dtype.is_integer else "True or False"
        raise TypeError(f"{scalar.name} must be {kind} ({dtype.name}), not {type(value).__name__}")
    if dtype.is_float:
        if abs(number) > sys.float_info.max:  # `float` refuses such an integer.
            number = math.inf if number > 0 else -math.inf
        with np.errstate(over="ignore"):
            return np.array(float(number)).astype(dtype.numpy).tobytes().ljust(8, b"\0")
    if not dtype.lowest <= int(number) <= dtype.highest:
        raise ValueError(f"{scalar.name} must be from {dtype.lowest} to {dtype.highest} ({dtype.name}), not {number}")
    return int(number).to_bytes(8, "little", signed=True)


def settle_sizes(manifest: Manifest, shapes: Mapping[str, tuple[int, ...]], given: Mapping[str, int]) -> dict[str, int]:
    """The free sizes that these inputs and named sizes determine. Raises `ValueError` where they contradict."""
    tensors = {tensor.name: tensor for tensor in manifest.inputs}
    for name, shape in shapes.items():
        declared = tensors[name].shape
        if len(shape) != len(declared) or any(
            isinstance(wanted, int) and wanted != actual for wanted, actual in zip(declared, shape, strict=True)
        ):
            raise ValueError(f"{name} has shape {shape}, but this kernel takes {declaration(tensors[name])}")
    for name, value in given.items():
        if manifest.fixed_sizes.get(name, value) != value:
            raise ValueError(f"this kernel was built for {name}={manifest.fixed_sizes[name]}, not {name}={value}")

    sizes: dict[str, int] = {}
    for size in manifest.free_sizes:
        claims = [(given[size.name], "the call")] if size.name in given else []
        for source in size.sources:
            if (found := shapes.get(source.input)) is not None:
                claims.append((found[source.axis] - source.offset, f"{source.input}, of shape {found},"))
        for value, origin in claims:
            if value < 0:
                raise ValueError(f"{origin} gives {size.name}={value}, but a size is at least 0")
            low, high = manifest.size_ranges.get(size.name, (value, value))
            if not low <= value <= high:
                raise ValueError(
                    f"{origin} gives {size.name}={value}, but this kernel serves {size.name} from {low} to {high}"
                )
            if sizes.setdefault(size.name, value) != value:
                raise ValueError(
                    f"{origin} gives {size.name}={value}, but {claims[0][1]} gives {size.name}={claims[0][0]}"
                )
    return sizes


def wrong_out_count(results: Sized, out: Sized) -> TypeError:
    wanted = "one array" if len(results) == 1 else f"a tuple of {len(results)} arrays"
    return TypeError(f"out must be {wanted}, not {len(out)}")


def as_out(tensor: Tensor, shape: tuple[int, ...], array: Any) -> Array:
    """NumPy's view of an array or a tensor. Raises unless a kernel can write this result straight into it."""
    if tensors := tensors_of(type(array)):
        tensors.check_gradient(f"out for {tensor.name}", array)
        array = tensors.as_array(f"out for {tensor.name}", array)
    if not isinstance(array, np.ndarray):
        raise TypeError(f"out for {tensor.name} must be a NumPy array or a tensor, not {type(array).__name__}")
    if array.dtype != tensor.dtype.numpy:
        raise TypeError(f"out for {tensor.name} must be {tensor.dtype.numpy}, not {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"out for {tensor.name} must have shape {shape}, not {array.shape}")
    if not array.flags.writeable:
        raise ValueError(f"out for {tensor.name} is read-only")
    if array.flags.num & DENSE != DENSE:
        raise ValueError(f"out for {tensor.name} must be C-contiguous and aligned; `empty` makes such an array")
    return array


def check_apart(tensor: Tensor, result: Any, other: Tensor, value: Any) -> None:
    if np.shares_memory(as_array(tensor.name, result), as_array(other.name, value)):
        raise ValueError(f"out for {tensor.name} overlaps {other.name}; a kernel cannot work in place")
