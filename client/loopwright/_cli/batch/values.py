"""The values in a manifest, from a cell's text or a document's own types. Each function raises ValueError."""

import math
import re
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Final

from loopwright._budget import budget_seconds
from loopwright._cli import options
from loopwright_runtime.host import MAX_THREADS, TARGET_NAMES
from loopwright_runtime.names import as_identifier
from loopwright_runtime.numerics import known_numerics
from loopwright_runtime.sizes import Size, read_size

_MOST_PRIORITY: Final = 1000

_SEPARATORS: Final = re.compile(r"[\s,;|]+")
_BRACKETS: Final = ("[]", "{}")
_GROUPED: Final = re.compile(r"[1-9][0-9]{0,2}([,.'\u2019\u00a0\u202f][0-9]{3})+([.,]0+)?|[0-9]+,0+")
_LEADING_ZERO: Final = re.compile(r"[0-9][\s,]0[0-9]")
_EXPONENT: Final = re.compile(r"[0-9]+([.,][0-9]+)?e[-+]?[0-9]+", re.IGNORECASE)
_SIZE: Final = re.compile(r"([0-9]+)(?:\.0{1,2})?|([0-9]+\.\.[0-9]+)")


def sizes(name: str, value: object) -> list[Size]:
    """The values or ranges to tune one size at."""
    try:
        items = [each for item in (value if isinstance(value, list) else [value]) for each in _items(item)]
        if not items:
            raise ValueError("has an empty list of values")
        return list(dict.fromkeys(map(read_size, items)))
    except ValueError as error:
        raise ValueError(f"the size {name} {error}") from None


def _items(value: object) -> list[object]:
    if isinstance(value, list):
        raise ValueError('has a list within a list; write a range as "1..512"')
    if not isinstance(value, str):
        return [int(value) if isinstance(value, float) and value.is_integer() else value]
    text = value.strip()
    if _GROUPED.fullmatch(text) or _LEADING_ZERO.search(text):
        raise ValueError(
            f"is {reprlib.repr(text)}, which is ambiguous: the separator may mark thousands, decimals or a list; "
            "write a number with digits only, and a list as 64 128 or [64,128]"
        )
    if _EXPONENT.fullmatch(text):
        raise ValueError(f"is {reprlib.repr(text)}, which a spreadsheet may have rounded; write all its digits")
    words = _words("..".join(part.strip() for part in text.split("..")))
    if not all(found := [_SIZE.fullmatch(word) for word in words]):
        raise ValueError(
            f"must be a whole number, a range such as 1..512, or a list of those, not {reprlib.repr(text)}"
        )
    return [size[1] or size[2] for size in found if size]


def _words(text: str) -> list[str]:
    """Half a pair of brackets stays in its word: it is what is left of a list that was cut at its commas."""
    text = text.strip()
    return [word for word in _SEPARATORS.split(text[1:-1] if text[:1] + text[-1:] in _BRACKETS else text) if word]


def _text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a text, not {reprlib.repr(value)}")
    return value.strip()


def _whole(name: str, value: object, low: int, high: int) -> int:
    number = _number(value)
    if number is None or not low <= number <= high or number % 1:
        raise ValueError(f"{name} must be a whole number from {low} to {high}, not {reprlib.repr(value)}")
    return int(number)


def _number(value: object) -> float | None:
    """It may be in quotes."""
    if isinstance(value, str):
        with suppress(ValueError):
            return options.number(value)
    return value if isinstance(value, int | float) and not isinstance(value, bool) else None


def _target(value: object) -> str:
    if (name := _text("target", value).lower()) not in TARGET_NAMES:
        raise ValueError(f"cannot tune for the target {reprlib.repr(value)}; choose one of {', '.join(TARGET_NAMES)}")
    return name


def _budget(value: Any) -> float:
    try:
        return budget_seconds(value)
    except TypeError as error:
        raise ValueError(str(error)) from None


def _constant(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list) else [value]
    return tuple(
        sorted({as_identifier(word.strip("'\"")) for item in items for word in _words(_text("constant", item))})
    )


def _ranges(value: object) -> dict[str, tuple[float, float]]:
    def bounds(pair: object) -> tuple[float, float]:
        if isinstance(pair, str):
            return options.bounds(pair)
        match [*map(_number, pair)] if isinstance(pair, list | tuple) else None:
            case [int() | float() as low, int() | float() as high] if -math.inf < low <= high < math.inf:
                return low, high
        raise ValueError

    if isinstance(value, dict):
        with suppress(ValueError):
            return {as_identifier(name): bounds(pair) for name, pair in value.items()}
    raise ValueError("ranges must give the lowest and highest test value of inputs, as in {X = [0.1, 10]}")


SETTINGS: Final[Mapping[str, Callable[[object], Any]]] = {
    "operator": lambda value: _text("operator", value),
    "name": lambda value: _text("name", value),
    "target": _target,
    "budget": _budget,
    "constant": _constant,
    "threads": lambda value: None if value is None else _whole("threads", value, 1, MAX_THREADS),
    "numerics": lambda value: known_numerics(_text("numerics", value)),
    "priority": lambda value: _whole("priority", value, -_MOST_PRIORITY, _MOST_PRIORITY),
    "ranges": _ranges,
}
