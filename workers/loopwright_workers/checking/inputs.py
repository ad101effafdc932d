"""Seeded test inputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal

import numpy as np

from loopwright_compiler.language.tree import Operator
from loopwright_compiler.reference import Array
from loopwright_runtime.dtypes import F64, DType
from loopwright_workers.checking.hints import Hints, Parameter, limits_of, parameters_of
from loopwright_workers.checking.usage import Analysis, Usage


@dataclass(frozen=True, slots=True)
class Style:
    """How to draw the inputs about which nothing is known."""

    low: float
    high: float
    """The range of a float's magnitude."""
    signed: bool = True
    kind: Literal["uniform", "whole", "sparse", "special"] = "uniform"
    """`whole`: small integers. `sparse`: mostly 0. `special`: with some NaNs, infinities and zeros."""


# No magnitude is near 0, so that no term is too small to be missed.
SIGNED: Final = Style(0.25, 1)
POSITIVE: Final = Style(0.25, 1, signed=False)
WIDE: Final = Style(0, 4)
FALLBACKS: Final = (
    Style(1, 200, signed=False),
    Style(1, 200),
    Style(0.01, 0.1),
    Style(0.0002, 0.001),
    Style(0.97, 1.03),
    Style(0, 3, kind="sparse"),
    Style(0.25, 1, kind="special"),
)
SMALL_INTEGERS: Final = (Style(0, 3, kind="whole"), Style(1, 3, signed=False, kind="whole"))
SPARSE_INTEGERS: Final = Style(0, 1, kind="sparse")

_INTEGER_MAGNITUDE: Final = 1000
_RARE: Final = 1 / 64


class InputMaker:
    """Makes arguments for an operator at fixed sizes, from settled hints."""

    def __init__(self, operator: Operator, sizes: Mapping[str, int], hints: Hints) -> None:
        self.parameters = parameters_of(operator, sizes)
        self._hints = hints
        self._scalars = {
            scalar.name: hints.samples.get(scalar.name, scalar.default)
            for scalar in operator.scalars
            if scalar.name in hints.samples or (scalar.default is not None and scalar.name not in hints.ranges)
        }
        analysis = Analysis(operator, sizes, self._scalars)
        self._usages = analysis.usages
        self.fewest_terms = analysis.fewest_terms

    def steers(self, name: str) -> bool:
        """Whether its values pick elements or bound loops, and so must suit the sizes."""
        return name in self._usages

    @property
    def overshoots(self) -> list[tuple[bool, bool]]:
        """Whether to go below and above the safe range of a guarded index: the choices to try, the boldest first."""
        given = {*self._hints.ranges, *self._hints.samples}
        guarded = any(usage.guarded and name not in given for name, usage in self._usages.items())
        return [(True, True), (True, False), (False, True), (False, False)] if guarded else [(False, False)]

    def make(self, style: Style, overshoot: tuple[bool, bool], rng: np.random.Generator, fresh: bool) -> dict[str, Any]:
        """With `fresh`, samples are used only for the inputs that steer reads and loops, and for scalars."""
        arguments = dict(self._scalars)
        for name, parameter in self.parameters.items():
            if name in self._hints.samples and (name in self._usages or not fresh):
                arguments[name] = self._hints.samples[name]
            elif name not in arguments:
                array = np.asarray(self._draw(parameter, style, overshoot, rng), parameter.dtype.numpy)
                arguments[name] = array.item() if parameter.shape is None else array
        return arguments

    def _draw(self, parameter: Parameter, style: Style, overshoot: tuple[bool, bool], rng: np.random.Generator) -> Any:
        dtype, shape = parameter.dtype, parameter.shape or ()
        usage, given = self._usages.get(parameter.name), self._hints.ranges.get(parameter.name)
        if usage is not None:
            return _indices(dtype, shape, given or _reach(usage, dtype, shape, overshoot), usage.ascending, rng)
        if given is not None:
            return _within(dtype, shape, given, style, rng)
        if dtype.kind == "bool":
            return rng.random(shape, np.float32) < (_RARE if style.kind == "sparse" else 0.5 if style.signed else 0.9)
        if parameter.shape is None:  # A scalar is usually a scale, a count or an epsilon.
            whole = not dtype.is_float or style.kind in ("whole", "sparse")
            return rng.integers(2, 5) if whole else rng.uniform(style.low, style.high)
        if style.kind in ("whole", "sparse"):
            low = -style.high if style.signed else style.low
            numbers = rng.integers(int(max(low, limits_of(dtype)[0])), int(style.high), shape, np.int8, endpoint=True)
            return numbers * (rng.random(shape, np.float32) < _RARE) if style.kind == "sparse" else numbers
        if dtype.is_integer:
            high = dtype.highest if dtype.bits == 8 or style == WIDE else _INTEGER_MAGNITUDE
            return _uniform(dtype, shape, max(-high - 1, dtype.lowest) if style.signed else 1, high, rng)
        return _floats(dtype, shape, style, rng)


def _floats(dtype: DType, shape: tuple[int, ...], style: Style, rng: np.random.Generator) -> Array:
    width = style.high - style.low
    numbers = _uniform(dtype, shape, -width if style.signed else 0, width, rng)
    numbers += np.copysign(numbers.dtype.type(style.low), numbers)
    if style.kind == "special":
        rare = rng.random(shape, np.float32) < _RARE
        numbers[rare] = rng.choice([np.nan, np.inf, -np.inf, 0], int(rare.sum()))
    return numbers


def _uniform(dtype: DType, shape: tuple[int, ...], low: float, high: float, rng: np.random.Generator) -> Array:
    if not dtype.is_float:
        return np.asarray(rng.integers(int(low), int(high), shape, dtype.numpy, endpoint=True))
    numbers: Array = np.asarray(rng.random(shape, np.float64 if dtype == F64 else np.float32))
    # In steps that cannot overflow, even over the type's whole range.
    numbers -= 0.5
    numbers *= high / 2 - low / 2
    numbers += low / 4 + high / 4
    numbers *= 2
    return np.clip(numbers, low, high, out=numbers)


def _within(
    dtype: DType, shape: tuple[int, ...], bounds: tuple[float, float], style: Style, rng: np.random.Generator
) -> Array:
    """Values in a job's range; if the style asks, and the range has some, its smallest integers."""
    low, high = bounds
    nearest = min(max(0, math.ceil(low)), math.floor(high))
    first, last = max(math.ceil(low), nearest - int(style.high)), min(math.floor(high), nearest + int(style.high))
    if style.kind in ("whole", "sparse") and first < last and abs(nearest) < 2**24:
        return np.asarray(rng.integers(first, last, shape, endpoint=True))
    return _uniform(dtype, shape, low, high, rng)


def _reach(usage: Usage, dtype: DType, shape: tuple[int, ...], overshoot: tuple[bool, bool]) -> tuple[float, float]:
    low, high = usage.low, usage.high
    if math.prod(shape) <= 2 and not usage.ascending:
        low = math.floor((low + high) / 2 + 0.5) if high - low >= 2 else low  # A lone length must not be trivial.
    elif usage.guarded and not usage.ascending:
        margin = max(3, (high - low) // 8)
        low, high = low - margin * overshoot[0], high + margin * overshoot[1]
    if not dtype.is_float:
        low, high = math.ceil(low), max(math.floor(high), math.ceil(low))
    lowest, highest = limits_of(dtype)
    return min(max(low, lowest), highest), min(max(high, lowest), highest)


def _indices(
    dtype: DType, shape: tuple[int, ...], bounds: tuple[float, float], ascending: bool, rng: np.random.Generator
) -> Array:
    """Values in these bounds, with both ends among them."""
    numbers = _uniform(dtype, shape, *bounds, rng)
    if numbers.size > 2 or (ascending and numbers.size == 2):
        numbers.flat[rng.choice(numbers.size, 2, replace=False)] = bounds
    return np.sort(numbers) if ascending and shape else numbers
