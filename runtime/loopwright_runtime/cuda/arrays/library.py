"""What a kernel needs of an array library, to work as one of that library's own functions would."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.dtypes import DType
from loopwright_runtime.program import Slots
from loopwright_runtime.signature import Inputs, Values


class Library(ABC):
    """A device is given by its ordinal. The library's allocator must order each block's uses by the current stream."""

    ARRAY: ClassVar[str]
    """The full name of its type of array."""

    # These are on the path of every call, and may be the library's own functions.
    address: Callable[[Any], int]
    stream: Callable[[int], int]
    """This thread's current stream on a device."""

    @abstractmethod
    def __init__(self, module: ModuleType) -> None: ...

    @abstractmethod
    def ordinal(self, array: Any) -> int:
        """Negative unless the array is on a GPU."""

    @abstractmethod
    def read(self, inputs: Inputs, values: Values, slots: Slots) -> tuple[Any, ...]:
        """Quickly fill these inputs' slots, and give this library, the device and each shape.

        Gives nothing unless all are its own arrays on one GPU, of the right types, dense, aligned and not empty.
        """

    @abstractmethod
    def view(self, name: str, array: Any) -> View:
        """Raises `TypeError` for an array whose elements are not simply in memory."""

    @abstractmethod
    def dense(self, array: Any) -> Any:
        """An equal, row-major array, which is safe to drop as soon as the work that reads it is enqueued."""

    @abstractmethod
    def maker(self, shape: tuple[int, ...], dtype: DType, ordinal: int) -> Callable[[], Any]:
        """A function that makes a new array."""

    @abstractmethod
    def scratch(self, size: int, ordinal: int) -> tuple[object, int]:
        """Aligned bytes and their address, which are safe to drop as soon as the work that uses them is enqueued."""

    def check_gradient(self, name: str, array: Any) -> None:  # noqa: B027
        """Raise if the library expects to differentiate whatever is computed from this array."""

    def overwritten(self, arrays: tuple[Any, ...]) -> None:  # noqa: B027
        """Hear that a kernel writes to these."""
