"""What callers pass beside a source, read without the compiler."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from loopwright_runtime.names import as_identifier

T = TypeVar("T")


def by_name(values: Mapping[str, T] | None, rule: str) -> dict[str, T]:
    """A caller's mapping, under the names that the operator knows. `rule` says what it should be."""
    if values is None:
        return {}
    if not isinstance(values, Mapping):
        raise TypeError(f"{rule}, not be of type {type(values).__name__}")
    return {as_identifier(str(name)): value for name, value in values.items()}


def constant_names(constant: Iterable[str] | None) -> list[str]:
    if constant is None:
        return []
    names = list(constant) if isinstance(constant, Iterable) and not isinstance(constant, str) else [constant]
    if not all(isinstance(name, str) for name in names):
        raise TypeError("constant must list the names of inputs, such as ['W']; their values go to Kernel.bind")
    return [as_identifier(name) for name in names]
