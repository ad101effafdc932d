"""Borrowing and lending a GPU's memory through DLPack."""

from typing import Any, Final

import numpy as np

from loopwright_runtime.capsules import export, open_capsule, type_code
from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.dtypes import DTYPES, DType

CUDA: Final = 2
CUDA_MANAGED: Final = 13

_READ_ONLY_OR_COPIED: Final = 0b11


def borrow(name: str, array: Any, stream: int) -> View:
    """The producer makes `stream` wait for its work. The capsule stays unconsumed, so its destructor releases it."""
    capsule = export(array, stream=stream)
    tensor, flags = open_capsule(name, capsule)
    kind = (tensor.code, tensor.bits, tensor.lanes)
    found = (dtype.numpy for dtype in DTYPES.values() if (type_code(dtype), dtype.bits, 1) == kind)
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
    tensor, _ = open_capsule("the result", capsule)
    tensor.data, tensor.device_type, tensor.device_id, tensor.code = view.address, CUDA, view.ordinal, type_code(dtype)
    step = 1
    for axis in reversed(range(tensor.rank if tensor.strides else 0)):
        tensor.strides[axis] = step
        step *= view.shape[axis]
    return capsule


class _StandIn(np.ndarray[Any, np.dtype[Any]]):
    owner: object
