"""From a caller's arguments to the bodies that the service takes, and to the key of a kernel for this machine."""

import base64
import io
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np

from loopwright._arguments import by_name, constant_names
from loopwright._budget import budget_seconds
from loopwright._client.cache import Cache
from loopwright._client.key import Key
from loopwright_runtime import library
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.numerics import known_numerics
from loopwright_runtime.sizes import GivenSize, read_size, size_to_json

if TYPE_CHECKING:
    from loopwright_compiler import Problem
    from loopwright_compiler.language.tree import Operator

Sizes: TypeAlias = Mapping[str, GivenSize] | None
Bounds: TypeAlias = Mapping[str, tuple[float, float]] | None
Samples: TypeAlias = Mapping[str, Any] | str | os.PathLike[str] | None
Body: TypeAlias = dict[str, Any]


def problem_fields(source: str, sizes: Sizes, constant: Iterable[str], numerics: str) -> Body:
    """All of a key but the hardware."""
    if not isinstance(source, str):
        raise TypeError(f"source must be an operator's text or 'lib:NAME', not {type(source).__name__}")
    written = {}
    for name, value in by_name(sizes, "sizes must map names to numbers or ranges, such as {'M': (1, 512)}").items():
        try:
            written[name] = size_to_json(read_size(value))
        except ValueError as error:
            raise OperatorError(f"the size {name} {error}") from None
    return {
        "source": library.expand(source),
        "sizes": written,
        "constant": sorted(set(constant_names(constant))),
        "numerics": known_numerics(numerics),
    }


def key_fields(
    source: str, sizes: Sizes, target: str, constant: Iterable[str], threads: int | None, numerics: str
) -> Body:
    """The service fills in the hardware that this leaves open, from its workers."""
    return problem_fields(source, sizes, constant, numerics) | {"target": target, "threads": threads}


def job_fields(budget: float | str, priority: int, ranges: Bounds = None, inputs: Samples = None) -> Body:
    if isinstance(priority, bool) or not isinstance(priority, int):
        raise TypeError(f"priority must be a whole number, not {type(priority).__name__}")
    bounds = by_name(ranges, "ranges must map names to bounds, such as {'X': (0.1, 10)}")
    return {
        "budget_seconds": budget_seconds(budget),
        "priority": priority,
        "ranges": {name: np.asarray(ends).tolist() for name, ends in bounds.items()},
        "inputs": None if inputs is None else base64.b64encode(_npz(inputs)).decode(),
    }


@dataclass(frozen=True, slots=True)
class Request:
    """A kernel that this process wants to run."""

    name: str
    key: Key
    symbolic: tuple[str, ...]
    target: AnyTarget
    fields: Body
    """From `problem_fields`. Its ranges have their weights."""

    @classmethod
    def read(cls, fields: Body, target: AnyTarget, memory: Cache | None) -> Self:
        """Only the parser knows an operator's id and its sizes' defaults, so what it says is kept in `memory`."""
        subject = "problem", fields
        if memory and (facts := memory.note(subject)):
            with suppress(KeyError, TypeError, ValueError):
                return cls._from_facts(facts, fields, target)
        operator = _operator_of(fields)
        defaults = {parameter.size.name: parameter.default for parameter in operator.sizes}
        if fields["sizes"].keys() - defaults.keys():
            _problem_of(fields)  # It words the error.
        sizes = {name: default for name, default in defaults.items() if default is not None} | fields["sizes"]
        symbolic = [name for name in defaults if name not in sizes]
        facts = {"name": operator.name, "operator": operator.id, "sizes": sizes, "symbolic": symbolic}
        if memory:
            memory.keep_note(subject, facts)
        return cls._from_facts(facts, fields, target)

    @classmethod
    def _from_facts(cls, facts: Body, fields: Body, target: AnyTarget) -> Self:
        key = Key.from_json({**fields, **facts, "target": target.isa.name, "threads": target.threads})
        return cls(facts["name"], key, tuple(facts["symbolic"]), target, fields)

    @property
    def has_one_shape(self) -> bool:
        return not self.symbolic and self.key.shapes == 1

    def problem(self) -> "Problem":
        """Raises `OperatorError` for sizes that the operator forbids. That is slow, and needless if a kernel exists."""
        return _problem_of(self.fields)

    def at(self, shape: Mapping[str, int]) -> Self:
        """The same for one value of every size."""
        return replace(self, key=self.key.at(shape), symbolic=(), fields=self.fields | {"sizes": dict(shape)})

    def body(self) -> Body:
        chip = None if self.target.chip == "generic" else self.target.chip
        return self.fields | {"target": self.key.target, "threads": self.key.threads, "chip": chip}

    def __str__(self) -> str:
        return f"{self.name} ({self.key})"


def _operator_of(fields: Body) -> "Operator":
    from loopwright_compiler.language import parse_operator

    return parse_operator(fields["source"])


def _problem_of(fields: Body) -> "Problem":
    from loopwright_compiler import specialize

    return specialize(_operator_of(fields), fields["sizes"], fields["constant"], fields["numerics"])


def _npz(inputs: Mapping[str, Any] | str | os.PathLike[str]) -> bytes:
    if isinstance(inputs, str | os.PathLike):
        return Path(inputs).read_bytes()
    buffer, arrays = io.BytesIO(), by_name(inputs, "inputs must be the path of an .npz file, or map names to arrays")
    np.savez(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()
