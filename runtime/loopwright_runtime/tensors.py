"""PyTorch's tensors, on any device. PyTorch is never imported here: a tensor brings it along."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import ModuleType
from typing import Any, ClassVar, Final

import numpy as np

from loopwright_runtime.dtypes import BF16, DTYPES, I16, DType
from loopwright_runtime.memory import Array

COMPILER: Final = "torch._dynamo"


class Tensors:
    ARRAY: ClassVar[str] = "torch.Tensor"

    def __init__(self, module: ModuleType) -> None:
        self._torch = module
        self.dtypes = {name: getattr(module, long_name(dtype), None) for name, dtype in DTYPES.items()}
        """PyTorch's element types, by our names."""

    def check_gradient(self, name: str, array: Any) -> None:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, and a kernel has no gradient; detach it, or call under torch.no_grad()"
            )

    def overwritten(self, arrays: tuple[Any, ...]) -> None:
        """So that a backward pass which saved the old values fails, and does not use the new ones."""
        for array in arrays:
            self._torch.autograd.graph.increment_version(array)

    def require_ordinary(self, name: str, tensor: Any) -> None:
        if tensor.layout is not self._torch.strided or tensor.is_nested:
            raise TypeError(f"{name} must be an ordinary, dense tensor, not a sparse or a nested one")

    def require_on_host(self, name: str, tensor: Any) -> None:
        """PyTorch itself would crash in copying a tensor whose memory was freed."""
        if not tensor.is_cpu:
            raise TypeError(f"{name} is on {tensor.device}, and must be on the CPU; move it there with .cpu()")
        self.require_ordinary(name, tensor)
        with _reading(name, tensor):
            if tensor.numel() and not address_of(tensor):
                raise BufferError("it has no memory of its own, or less than its shape needs")

    def address_on_host(self, tensor: Any, dtype: DType) -> int:
        """Quickly, if a kernel on the CPU can use the tensor as it is. Otherwise 0."""
        try:
            if (
                tensor.dtype is self.dtypes[dtype.name]
                and tensor.is_cpu
                and tensor.is_contiguous()
                and not (tensor.is_neg() or tensor.is_nested)
                and not (tensor.requires_grad and self._torch.is_grad_enabled())
            ):
                address = address_of(tensor)
                return 0 if address * 8 % dtype.bits else address
        except RuntimeError:  # It is sparse, or has no memory.
            pass
        return 0

    def as_array(self, name: str, tensor: Any) -> Array:
        """NumPy's view of a tensor in the host's memory. Unlike `Tensor.numpy`, DLPack leaves it free to be resized."""
        self.require_on_host(name, tensor)
        # A lazily negated or conjugated tensor's memory does not hold its values.
        resolved = tensor.detach().resolve_neg().resolve_conj()
        is_bf16 = tensor.dtype is self.dtypes[BF16.name]  # NumPy's DLPack lacks it.
        with _reading(name, tensor):
            array = np.from_dlpack(resolved.view(self.dtypes[I16.name]) if is_bf16 else resolved)
        if tensor.is_neg():
            array.flags.writeable = False
        return array.view(BF16.numpy) if is_bf16 else array

    def from_array(self, array: Array) -> Any:
        """A tensor that shares the array's memory, and keeps the array alive.

        This is quicker than `torch.empty`, whose large tensors also cost page faults that recycled memory does not.
        """
        if array.dtype.isbuiltin == 1:  # Only bf16 comes from outside NumPy.
            return self._torch.from_numpy(array)
        return self._torch.from_numpy(array.view(I16.numpy)).view(self.dtypes[BF16.name])


@contextmanager
def _reading(name: str, tensor: Any) -> Iterator[None]:
    try:
        yield
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"a kernel cannot read {name}, a {type(tensor).__name__} of {tensor.dtype}: {error}") from None


def refuse_tracing() -> None:
    """`torch.jit.trace` would record a kernel's result as a constant."""
    if (is_tracing := getattr(sys.modules.get("torch.jit"), "is_tracing", None)) and is_tracing():
        raise TypeError("torch.jit.trace cannot see into a kernel; call loopwright.torch.op(kernel) in its place")


def is_being_compiled() -> bool:
    """Whether `torch.compile` is reading this very code. It would rewrite what NumPy does, so it must be kept out."""
    return COMPILER in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def uncompiled(function: Callable[..., Any], /, *positional: Any, **named: Any) -> Any:
    return sys.modules["torch"].compiler.disable(function)(*positional, **named)


def address_of(tensor: Any) -> int:
    """0 for a tensor with no memory, or too little: its storage may have been shrunk beneath it."""
    address: int = tensor.data_ptr()
    offset = tensor.storage_offset()
    skipped = offset and offset * tensor.element_size()
    if address == skipped:  # A view of a fake or a freed one gives its offset as its `data_ptr`.
        return 0
    extent = tensor.nbytes if tensor.is_contiguous() else _extent(tensor)
    return 0 if extent and skipped + extent > tensor.untyped_storage().nbytes() else address


def _extent(tensor: Any) -> int:
    """The bytes from a strided tensor's first element to the end of its last."""
    last: int = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * int(tensor.element_size())


def long_name(dtype: DType) -> str:
    kind = {"b": "bfloat", "f": "float", "i": "int", "u": "uint"}[dtype.name[0]]
    return "bool" if dtype.kind == "bool" else f"{kind}{dtype.bits}"


def _tensors_of(kind: type) -> Tensors | None:
    """None unless this is a type of tensor."""
    for base in kind.__mro__:
        if f"{base.__module__}.{base.__name__}" == Tensors.ARRAY:
            return Tensors(sys.modules[base.__module__]) if base is kind else tensors_of(base)
    return None


tensors_of: Final[Callable[[type], Tensors | None]] = lru_cache(maxsize=256)(_tensors_of)
