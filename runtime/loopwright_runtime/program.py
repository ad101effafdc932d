"""What a `Kernel` needs of the code behind it. Native code is one implementation; an interpreter can be another."""

from collections.abc import Sequence
from string import Template
from typing import Any, Protocol, TypeAlias

from loopwright_runtime.errors import OperatorError
from loopwright_runtime.manifest import Fault

Slots: TypeAlias = list[Any]
"""The 8 bytes of each scalar, then the address of each input, of each result, and of a GPU's fault record if any."""


class SizedProgram(Protocol):
    """A program with all its sizes settled and checked. Its methods may be called from many threads at once.

    The caller vouches that tensors are dense, aligned, and of the right types and shapes, and keeps them alive.
    """

    @property
    def shapes(self) -> Sequence[tuple[int, ...]]:
        """Those of the inputs, then of the results."""

    def prepare(self, slots: Slots) -> object:
        """Repack the constant inputs; other slots may be empty. What comes back is never None."""

    def run(self, slots: Slots, prepared: object | None) -> None:
        """Compute the results. Without `prepared`, prepare first, for this call alone."""


class Program(Protocol):
    def with_sizes(self, sizes: Sequence[int]) -> SizedProgram:
        """Settle the free sizes, in the manifest's order. Raises `OperatorError` if they are not allowed."""


def fault_error(fault: Fault, details: Sequence[int] = ()) -> Exception:
    message = _Message(fault.message).safe_substitute({str(index): value for index, value in enumerate(details)})
    if fault.kind == "sizes":
        return OperatorError(message, fault.line, fault.column)
    return IndexError(f"line {fault.line}, column {fault.column}: {message}")


class _Message(Template):
    idpattern = "[0-9]"
