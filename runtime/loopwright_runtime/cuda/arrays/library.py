"""What a kernel needs of an array library, to work as one of that library's own functions would."""

from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any, ClassVar

from loopwright_runtime.cuda.arrays.view import View
from loopwright_runtime.dtypes import DType


class Library(ABC):
    """A device is given by its ordinal. The library's allocator must order each block's uses by the current stream."""

    ARRAY: ClassVar[str]
    """The full name of its type of array."""

    @abstractmethod
    def __init__(self, module: ModuleType) -> None: ...

    @abstractmethod
    def ordinal(self, array: Any) -> int:
        """Negative unless the array is on a GPU."""

    @abstractmethod
    def stream(self, ordinal: int) -> int:
        """This thread's current stream."""

    @abstractmethod
    def plain_address(self, value: Any, dtype: DType, ordinal: int) -> int:
        """Quickly, the address of one of its arrays that is dense, of this type and on this device. Otherwise 0."""

    @abstractmethod
    def view(self, name: str, array: Any) -> View:
        """Raises `TypeError` for an array whose elements are not simply in memory."""

    @abstractmethod
    def dense(self, array: Any) -> Any:
        """An equal, row-major array, which is safe to drop as soon as the work that reads it is enqueued."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, ordinal: int) -> tuple[Any, int]:
        """A new array, and its address."""

    @abstractmethod
    def scratch(self, size: int, ordinal: int) -> tuple[object, int]:
        """Aligned bytes and their address, which are safe to drop as soon as the work that uses them is enqueued."""

    def check_gradient(self, name: str, array: Any) -> None:  # noqa: B027
        """Raise if the library expects to differentiate whatever is computed from this array."""

    def overwritten(self, array: Any) -> None:  # noqa: B027
        """Hear that a kernel writes to this array."""
