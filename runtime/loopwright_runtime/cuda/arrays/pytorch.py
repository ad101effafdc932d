"""PyTorch's tensors on a GPU."""

from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from types import ModuleType
from typing import Any

from loopwright_runtime.cuda.arrays.library import Library
from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.dtypes import DTYPES, U8, DType
from loopwright_runtime.program import Slots
from loopwright_runtime.signature import Inputs, Values
from loopwright_runtime.tensors import Tensors, address_of, long_name


class PyTorch(Tensors, Library):
    """During a capture its allocator draws on the graph's own pool, so temporaries need no keeping."""

    def __init__(self, module: ModuleType) -> None:
        super().__init__(module)
        self._tensor: Any = module.Tensor
        self._scratch_maker = lru_cache(maxsize=1024)(self.maker)
        self.address = module.Tensor.data_ptr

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
                    and array.dtype is self.dtypes[tensor.dtype.name]
                    and array.is_cuda
                    and array.is_contiguous()
                    and not array.is_neg()
                    and not (array.requires_grad and self._torch.is_grad_enabled())
                ):
                    return ()
                ordinal, shape, address = array.get_device(), array.shape, address_of(array)
            except RuntimeError:  # It is sparse or nested.
                return ()
            if not address or address % dtype.itemsize or (reading and ordinal != reading[1]):
                return ()
            slots[slot] = address
            reading += (shape,) if reading else (self, ordinal, shape)
        return reading

    def view(self, name: str, array: Any) -> View:
        self.require_ordinary(name, array)
        # A lazily negated tensor's memory holds the opposite of its values.
        resolved = array.detach().resolve_neg()
        found = (DTYPES[name].numpy for name, dtype in self.dtypes.items() if dtype is array.dtype)
        ordinal = array.get_device()
        return View(
            owner=resolved,
            ordinal=ordinal,
            stream=self.stream(ordinal),
            address=address_of(resolved),
            dtype=next(found, str(array.dtype)),
            shape=tuple(array.shape),
            strides=tuple(stride * array.element_size() for stride in resolved.stride()),
            is_writable=not array.is_neg(),
        )

    def dense(self, array: Any) -> Any:
        return array.detach().contiguous()

    def maker(self, shape: tuple[int, ...], dtype: DType, ordinal: int) -> Callable[[], Any]:
        if (element := self.dtypes[dtype.name]) is None:
            raise TypeError(f"this release of PyTorch has no {long_name(dtype)}; upgrade it")
        # By position, the shape is first tried against another overload, which takes half as long again.
        return partial(self._torch.empty, size=shape, dtype=element, device=self._torch.device("cuda", ordinal))

    def scratch(self, size: int, ordinal: int) -> tuple[object, int]:
        array = self._scratch_maker((size,), U8, ordinal)()
        return array, array.data_ptr()
