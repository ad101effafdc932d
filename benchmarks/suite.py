"""The cases of examples/suite.toml, and inputs for them."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Final, TypeAlias

import numpy as np
from numpy.typing import NDArray

from loopwright_compiler import Problem, specialize
from loopwright_compiler.language import parse_operator

Arrays: TypeAlias = Mapping[str, NDArray[Any]]

EXAMPLES: Final = Path(__file__).parent.parent / "examples"
GROUPS: Final = ("suite", "added", "odd")


class BenchmarkError(Exception):
    """A run cannot start, or cannot go on."""


@dataclass(frozen=True)
class Case:
    """`operator` names a file in examples/. A case at sizes from the command line is in the group "other"."""

    name: str
    group: str
    operator: str
    sizes: Mapping[str, int]
    constant: Sequence[str]
    ranges: Mapping[str, tuple[float, float]]
    indices: Mapping[str, str]

    @cached_property
    def source(self) -> str:
        return (EXAMPLES / f"{self.operator}.op").read_text()

    @cached_property
    def problem(self) -> Problem:
        return specialize(parse_operator(self.source), self.sizes, self.constant)

    def inputs(self) -> Arrays:
        """The same in every run. Unless `ranges` says otherwise, floats are normal and integers span their type."""
        random, shapes, arrays = np.random.default_rng(0), self.problem.input_shapes, {}
        ranges = {**self.ranges, **{name: (0, shapes[table][0] - 1) for name, table in self.indices.items()}}
        for tensor in self.problem.operator.inputs:
            dtype, shape, bounds = tensor.dtype, shapes[tensor.name], ranges.get(tensor.name)
            values: NDArray[Any]
            if dtype.is_float:
                values = random.uniform(*bounds, shape) if bounds else random.standard_normal(shape, np.float32)
            else:
                low, high = bounds or (dtype.lowest, dtype.highest)
                values = random.integers(int(low), int(high), shape, endpoint=True)
            arrays[tensor.name] = values.astype(dtype.numpy)
        return arrays

    def traffic(self, inputs: Arrays) -> tuple[int, int]:
        """The bytes that a call must read, and write. Of a table, only the rows that are picked count."""
        read = {name: array.nbytes for name, array in inputs.items()}
        written = self.problem.bytes_moved - sum(read.values())
        for name, table in self.indices.items():
            read[table] = len(np.unique(inputs[name])) * inputs[table][0].nbytes
        return sum(read.values()), written


def all_cases(target: str) -> dict[str, Case]:
    suite = tomllib.loads((EXAMPLES / "suite.toml").read_text())
    groups = {"suite": suite} | {group: suite.pop(group) for group in GROUPS[1:]}
    return {
        name: Case(
            name,
            group,
            entry.get("operator", name),
            entry[target],
            entry.get("constant", []),
            {key: tuple(bounds) for key, bounds in entry.get("ranges", {}).items()},
            entry.get("indices", {}),
        )
        for group, entries in groups.items()
        for name, entry in entries.items()
        if target in entry
    }


def select(requests: Sequence[str], target: str) -> list[Case]:
    """A request is a group, a case, or a case with other sizes, as in `matmul:M=127,K=509`. None means all cases."""
    known, chosen = all_cases(target), []
    for request in requests or GROUPS:
        name, _, changes = request.partition(":")
        if request in GROUPS:
            chosen += [case for case in known.values() if case.group == request]
        elif name not in known:
            raise BenchmarkError(f"{target} has no case {name!r}; choose from {', '.join([*GROUPS, *known])}")
        else:
            chosen.append(_resized(known[name], changes) if changes else known[name])
    return list({case.name: case for case in chosen}.values())


def _resized(case: Case, changes: str) -> Case:
    sizes = dict(case.sizes)
    for change in changes.split(","):
        size, _, value = change.partition("=")
        if size not in sizes or not value.isdecimal() or not int(value):
            raise BenchmarkError(f"{change!r} must be SIZE=N, with a positive N and one of {', '.join(sizes)}")
        sizes[size] = int(value)
    return replace(case, name=f"{case.name}:{changes}", group="other", sizes=sizes)
