"""PyTorch's tensors."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from types import ModuleType
from typing import Any

from loopwright_runtime.cuda.arrays.library import Library
from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.dtypes import DTYPES, U8, DType
from loopwright_runtime.program import Slots
from loopwright_runtime.signature import Inputs, Values


class PyTorch(Library):
    """During a capture its allocator draws on the graph's own pool, so temporaries need no keeping."""

    ARRAY = "torch.Tensor"

    def __init__(self, module: ModuleType) -> None:
        self._torch = module
        self._tensor: Any = module.Tensor
        self._scratch_maker = lru_cache(maxsize=1024)(self.maker)
        self.address = module.Tensor.data_ptr
        self._dtypes = {name: getattr(module, _long_name(dtype), None) for name, dtype in DTYPES.items()}

    @cached_property
    def stream(self) -> Callable[[int], int]:  # type: ignore[override]
        """As Triton's: the public `current_stream` takes microseconds. A PyTorch built without CUDA has none."""
        return self._torch._C._cuda_getCurrentRawStream  # type: ignore[no-any-return]

    def ordinal(self, array: Any) -> int:
        return array.get_device() if array.is_cuda else -1

    def read(self, inputs: Inputs, values: Values, slots: Slots) -> tuple[Any, ...]:
        reading: tuple[Any, ...] = ()
        for place, slot, dtype, tensor in inputs:
            array = values[place]
            try:
                if not (
                    isinstance(array, self._tensor)
                    and array.dtype is self._dtypes[tensor.dtype.name]
                    and array.is_cuda
                    and array.is_contiguous()
                    and not array.is_neg()
                    and not (array.requires_grad and self._torch.is_grad_enabled())
                ):
                    return ()
                ordinal, shape, address = array.get_device(), array.shape, array.data_ptr()
            except RuntimeError:  # It is sparse or nested.
                return ()
            if not address or address % dtype.itemsize or (reading and ordinal != reading[1]):
                return ()
            slots[slot] = address
            reading += (shape,) if reading else (self, ordinal, shape)
        return reading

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

    def maker(self, shape: tuple[int, ...], dtype: DType, ordinal: int) -> Callable[[], Any]:
        if (element := self._dtypes[dtype.name]) is None:
            raise TypeError(f"this release of PyTorch has no {_long_name(dtype)}; upgrade it")
        # By position, the shape is first tried against another overload, which takes half as long again.
        return partial(self._torch.empty, size=shape, dtype=element, device=self._torch.device("cuda", ordinal))

    def scratch(self, size: int, ordinal: int) -> tuple[object, int]:
        array = self._scratch_maker((size,), U8, ordinal)()
        return array, array.data_ptr()

    def check_gradient(self, name: str, array: Any) -> None:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, and a kernel has no gradient; detach it, or call under torch.no_grad()"
            )

    def overwritten(self, arrays: tuple[Any, ...]) -> None:
        """So that a backward pass which saved the old values fails, and does not use the new ones."""
        for array in arrays:
            self._torch.autograd.graph.increment_version(array)


def _long_name(dtype: DType) -> str:
    kind = {"b": "bfloat", "f": "float", "i": "int", "u": "uint"}[dtype.name[0]]
    return "bool" if dtype.kind == "bool" else f"{kind}{dtype.bits}"
