"""PyTorch's tensors."""

from functools import cache
from types import ModuleType
from typing import Any

from loopwright_runtime.cuda.arrays.library import Library
from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.dtypes import DTYPES, U8, DType


class PyTorch(Library):
    """During a capture its allocator draws on the graph's own pool, so temporaries need no keeping."""

    ARRAY = "torch.Tensor"

    def __init__(self, module: ModuleType) -> None:
        self._torch = module
        self._device = cache(lambda ordinal: module.device("cuda", ordinal))
        self._dtypes = {name: getattr(module, _long_name(dtype), None) for name, dtype in DTYPES.items()}

    def ordinal(self, array: Any) -> int:
        return array.get_device() if array.is_cuda else -1

    def stream(self, ordinal: int) -> int:
        # As Triton and PyTorch's own compiler do. The public `current_stream` builds an object, in microseconds.
        return self._torch._C._cuda_getCurrentRawStream(ordinal)  # type: ignore[no-any-return]

    def plain_address(self, value: Any, dtype: DType, ordinal: int) -> int:
        torch = self._torch
        if (
            isinstance(value, torch.Tensor)
            and value.dtype is self._dtypes[dtype.name]
            and value.is_cuda
            and value.get_device() == ordinal
            and value.layout is torch.strided
            and value.is_contiguous()
            and not value.is_neg()
            and not (value.requires_grad and torch.is_grad_enabled())
        ):
            return value.data_ptr()  # type: ignore[no-any-return]
        return 0

    def view(self, name: str, array: Any) -> View:
        if array.layout is not self._torch.strided or array.is_nested:
            raise TypeError(f"{name} must be an ordinary, dense tensor, not a sparse or a nested one")
        # A lazily negated tensor's memory holds the opposite of its values.
        resolved = array.detach().resolve_neg()
        found = (DTYPES[name].numpy for name, dtype in self._dtypes.items() if dtype is array.dtype)
        ordinal = array.get_device()
        return View(
            owner=resolved,
            ordinal=ordinal,
            stream=self.stream(ordinal),
            address=resolved.data_ptr(),
            dtype=next(found, str(array.dtype)),
            shape=tuple(array.shape),
            strides=tuple(stride * array.element_size() for stride in resolved.stride()),
            is_writable=not array.is_neg(),
        )

    def dense(self, array: Any) -> Any:
        return array.detach().contiguous()

    def empty(self, shape: tuple[int, ...], dtype: DType, ordinal: int) -> tuple[Any, int]:
        if (element := self._dtypes[dtype.name]) is None:
            raise TypeError(f"this release of PyTorch has no {_long_name(dtype)}; upgrade it")
        array = self._torch.empty(shape, dtype=element, device=self._device(ordinal))
        return array, array.data_ptr()

    def scratch(self, size: int, ordinal: int) -> tuple[object, int]:
        return self.empty((size,), U8, ordinal)

    def check_gradient(self, name: str, array: Any) -> None:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, and a kernel has no gradient; detach it, or call under torch.no_grad()"
            )

    def overwritten(self, array: Any) -> None:
        """So that a backward pass which saved the old values fails, and does not use the new ones."""
        self._torch.autograd.graph.increment_version(array)


def _long_name(dtype: DType) -> str:
    kind = {"b": "bfloat", "f": "float", "i": "int", "u": "uint"}[dtype.name[0]]
    return "bool" if dtype.kind == "bool" else f"{kind}{dtype.bits}"
