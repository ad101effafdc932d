"""Sizes as callers give them: a number, or a range of numbers that one kernel serves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias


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
