"""Reading the values of flags."""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from loopwright._budget import budget_seconds
from loopwright._cli.failures import UsageError
from loopwright_runtime.names import as_identifier
from loopwright_runtime.numerics import known_numerics
from loopwright_runtime.sizes import Size, read_size

T = TypeVar("T")


def budget(text: str) -> float:
    try:
        return budget_seconds(text)
    except ValueError as error:
        raise UsageError(str(error)) from None


def names(texts: Iterable[str]) -> list[str]:
    """A flag may be repeated, and each may list several items with commas."""
    return [item.strip() for text in texts for item in text.split(",") if item.strip()]


def sizes(texts: Iterable[str]) -> dict[str, Size]:
    form = "NAME=N with a whole number, such as --size M=128, or NAME=LO..HI with LO first, such as --size M=1..512"
    return _assignments(texts, _size, "size", form)


def numerics(text: str) -> str:
    try:
        return known_numerics(text)
    except ValueError as error:
        raise UsageError(str(error)) from None


def ranges(texts: Iterable[str]) -> dict[str, tuple[float, float]]:
    return _assignments(texts, bounds, "range", "INPUT=LO..HI with LO at most HI, such as --range X=0.1..10")


def _assignments(texts: Iterable[str], convert: Callable[[str], T], kind: str, form: str) -> dict[str, T]:
    values: dict[str, T] = {}
    for item in names(texts):
        name, _, text = (part.strip() for part in item.partition("="))
        try:
            if not name:
                raise ValueError
            value = convert(text)
        except ValueError:
            raise UsageError(f"{item!r} is not a {kind}; write {form}") from None
        if values.setdefault(as_identifier(name), value) != value:
            raise UsageError(f"the {kind} of {name} is given twice, with different values")
    return values


def _size(text: str) -> Size:
    """A number that is no size is left to the compiler, which can point at where the operator declares it."""
    return read_size(text) if ".." in text else int(text)


def bounds(text: str) -> tuple[float, float]:
    low, high = map(number, text.split(".."))
    if "..." in text or not -math.inf < low <= high < math.inf:  # `0...5` could end at .5 or at 5.
        raise ValueError
    return low, high


def number(text: str) -> float:
    """Integers stay integers: a float cannot hold every bound of an `i64`."""
    return int(text) if text.strip().lstrip("+-").isdecimal() else float(text)
