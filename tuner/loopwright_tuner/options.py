"""A knob's options as text, which means the same at other sizes, under other names and in other releases.

A plain value reads `64` or `true`. One with parts lists them as *traits*: `vector=axis[-1] lanes=8 rows=6`. Trials are
stored in this form, and the search knows nothing else of what an option is.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import lru_cache
from math import exp, log2

from loopwright_compiler.ir.expr import Buffer, Var
from loopwright_compiler.pipeline.stage import Stage
from loopwright_compiler.schedule.state import Schedule


@dataclass(frozen=True, slots=True)
class Describer:
    """Describes options that are numbers, words, loops, or dataclasses, tuples and mappings of those.

    Names give way to places, `keys` for stages. Loops count from the innermost, which a batch axis does not shift. In a
    dataclass, the fields `stage` and `loop` hold names, and a `float` is an estimate, which is left out.
    """

    schedule: Schedule
    keys: Mapping[str, str]

    def describe(self, stage: str, options: Sequence[object]) -> tuple[str, ...]:
        """A different text for each option."""
        texts, seen = [], Counter[str]()
        for option in options:
            traits = [f"{path}={value}" if path else value for path, value in self._traits(stage, "", option)]
            seen[text := " ".join(traits)] += 1
            texts.append(text if text and seen[text] == 1 else f"{text} variant={seen[text]}".lstrip())
        return tuple(texts)

    def _traits(self, stage: str, path: str, value: object) -> Iterator[tuple[str, str]]:
        parts: Mapping[str, object] = {}
        match value:
            case Enum():
                yield path, value.name.lower()
            case None | int() | float() | str():
                yield path, "_".join(str(value).lower().replace("=", " ").split())
            case Var():
                yield path, self._variable(stage, value)
            case Stage():
                yield path, self.keys[value.name]
            case Buffer():
                pass
            case Mapping():
                parts = {self._variable(stage, key) if isinstance(key, Var) else str(key): value[key] for key in value}
            case tuple() | list():
                parts = {str(place): part for place, part in enumerate(value)}
            case _ if is_dataclass(value):
                exact = [field.name for field in fields(value) if field.type not in (float, "float")]
                parts = self._without_names(stage, {name: getattr(value, name) for name in exact})
        for name, part in parts.items():
            yield from self._traits(stage, f"{path}.{name}" if path else name, part)

    def _without_names(self, stage: str, values: dict[str, object]) -> dict[str, object]:
        if isinstance(named := values.get("stage"), str) and named in self.keys:
            stage, values["stage"] = named, self.keys[named]
        if isinstance(loop := values.get("loop"), str):
            values["loop"] = self._loop(stage, loop)
        return values

    def _variable(self, name: str, variable: Var) -> str:
        stage = self.schedule.plans[name].stage
        for kind, variables in (("axis", stage.axes), ("reduction", stage.reduction_variables)):
            if variable in variables:
                return f"{kind}[{variables.index(variable) - len(variables)}]"
        return "other"

    def _loop(self, stage: str, loop: str) -> str:
        """The rules name a loop after the one that they cut it from, as in `row_block`."""
        own = self.schedule.plans[stage].names
        origin = max((name for name in own if f"{loop}_".startswith(f"{name}_")), key=len, default=None)
        return (loop if origin is None else self._variable(stage, own[origin]) + loop[len(origin) :]).rstrip("_")


@lru_cache(maxsize=1 << 16)
def likeness(first: str, second: str) -> float:
    """From 1 for equal options toward 0. It is positive definite, so it can serve as a covariance."""
    ours, theirs = _parse(first), _parse(second)
    shared = [_trait_likeness(value, theirs[name]) for name, value in ours.items() if name in theirs]
    mean = sum(shared) / max(len(ours) * len(theirs), 1) ** 0.5
    # Options that differ in one trait of several are still different choices.
    return 1.0 if first == second else 0.8 * mean**2


def _parse(option: str) -> dict[str, str]:
    return {name: value for name, _, value in (trait.rpartition("=") for trait in option.split())}


def _trait_likeness(first: str, second: str) -> float:
    if first.isdecimal() and second.isdecimal():
        return exp(-0.35 * abs(log2((int(first) + 0.5) / (int(second) + 0.5))))
    return first == second
