"""Sizes as callers give them: a number, or a range of numbers that one kernel serves."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any, Final, TypeAlias

MOST_SEEN_VALUES: Final = 1024

_TEXT: Final = re.compile(r"\s*([0-9]{1,30})\s*(?:\.\.\s*([0-9]{1,30})\s*)?")
_FIELDS: Final = frozenset({"min", "max", "values", "weights"})


@dataclass(frozen=True, slots=True)
class SizeRange:
    """Both ends are included. `weights` maps the values seen most to how often; they guide tuning, and are no key."""

    min: int
    max: int
    weights: Mapping[int, float] = field(default_factory=dict, compare=False)

    def __contains__(self, value: int) -> bool:
        return self.min <= value <= self.max

    def __str__(self) -> str:
        return f"{self.min}..{self.max}"


Size: TypeAlias = int | SizeRange
GivenSize: TypeAlias = Size | str | range | Sequence[int] | Mapping[str, Any]


def read_size(value: object) -> Size:
    """From `128`, `"1..512"`, `(1, 512)`, `range(1, 513)` or `{"min": 1, "max": 512, "values": .., "weights": ..}`.

    A range of one value is that number. Raises ValueError, with a message that can follow "the size M ".
    """
    match value:
        case SizeRange(low, high, weights):
            return _range(low, high, list(weights), list(weights.values()))
        case str() if found := _TEXT.fullmatch(value):
            return _range(int(found[1]), int(found[2] or found[1]))
        case range(step=1):
            return _range(value.start, value.stop - 1)
        case range():
            raise ValueError(f"must be a range with a step of 1, not {value}; an assertion can rule out other values")
        case (low, high):
            return _range(low, high)
        case Mapping() if {"min", "max"} <= value.keys() <= _FIELDS:
            return _range(value["min"], value["max"], value.get("values"), value.get("weights"))
        case Mapping():
            raise ValueError(f"must have the fields min and max, and may have values and weights, not {_shown(value)}")
        case str() | Sequence():
            raise ValueError(f'must be a whole number, or a range such as "1..512" or (1, 512), not {_shown(value)}')
    return _number(value)


def size_to_json(size: Size) -> int | dict[str, Any]:
    if not isinstance(size, SizeRange):
        return size
    seen = {"values": list(size.weights), "weights": list(size.weights.values())} if size.weights else {}
    return {"min": size.min, "max": size.max, **seen}


def ends(size: Size) -> tuple[int, int]:
    """The lowest and the highest value."""
    return (size.min, size.max) if isinstance(size, SizeRange) else (size, size)


def _shown(value: object) -> str:
    return "a number past 64 bits" if isinstance(value, int) and abs(value) >= 2**63 else reprlib.repr(value)


def _number(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < 2**63:
        raise ValueError(f"must be a whole number of at least 0, not {_shown(value)}")
    return int(value)


def _range(low: object, high: object, values: object = None, weights: object = None) -> Size:
    first, last = _number(low), _number(high)
    if first > last:
        raise ValueError(f"has the empty range {first}..{last}; give the lowest value first")
    seen = _seen(SizeRange(first, last), [] if values is None else values, weights)
    return first if first == last else SizeRange(first, last, seen)


def _seen(span: SizeRange, values: object, weights: object) -> dict[int, float]:
    """Without weights, all values count alike. One that is listed twice counts twice."""
    if not isinstance(values, list | tuple) or len(values) > MOST_SEEN_VALUES:
        raise ValueError(f"must have its values in a list of at most {MOST_SEEN_VALUES}, not {_shown(values)}")
    weights = [1.0] * len(values) if weights is None else weights
    if not isinstance(weights, list | tuple) or len(weights) != len(values):
        raise ValueError(f"must have one weight for each of its {len(values)} values, not {_shown(weights)}")
    seen: dict[int, float] = {}
    for value, weight in zip(map(_number, values), weights, strict=True):
        if value not in span:
            raise ValueError(f"lists the value {value}, which is outside its range {span}")
        if isinstance(weight, bool) or not isinstance(weight, Real) or weight < 0 or not weight < 2**63:
            raise ValueError(f"must have weights from 0 to 2**63, not {_shown(weight)}")
        seen[value] = seen.get(value, 0) + float(weight)
    return {value: weight for value, weight in sorted(seen.items()) if weight}
