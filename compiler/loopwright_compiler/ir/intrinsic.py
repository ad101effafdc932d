"""What passes need to know of a hardware instruction, without knowing which it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from loopwright_compiler.ir.expr import Buffer, Expr, Var


@dataclass(frozen=True, slots=True)
class Operands:
    """A record whose fields may hold expressions, further records, and tuples of both."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(_expressions(self))

    def mapped(self, change: Callable[[Expr], Expr]) -> Self:
        return replace(self, **{field.name: _mapped(getattr(self, field.name), change) for field in fields(self)})


@dataclass(frozen=True, slots=True)
class Intrinsic(Operands, ABC):
    """A statement that names every element it touches by a `Load`, which layouts and pipelines move like any other."""

    @property
    def written(self) -> tuple[Buffer, ...]:
        return ()

    @property
    def own_variables(self) -> Mapping[Var, int]:
        """The variables that it ranges over by itself, with their extents."""
        return {}

    @abstractmethod
    def describe(self, text: Callable[[Expr], str]) -> str:
        """Its line in a printed nest."""


def _expressions(part: object) -> Iterator[Expr]:
    if isinstance(part, Expr):
        yield part
    elif isinstance(part, Operands | tuple):
        for inner in part if isinstance(part, tuple) else [getattr(part, field.name) for field in fields(part)]:
            yield from _expressions(inner)


def _mapped(part: Any, change: Callable[[Expr], Expr]) -> Any:
    if isinstance(part, Expr):
        return change(part)
    if isinstance(part, tuple):
        return tuple([_mapped(inner, change) for inner in part])
    return part.mapped(change) if isinstance(part, Operands) else part
