"""Checkers for any sizes within a job's ranges."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Final

import numpy as np

from loopwright_compiler import Problem
from loopwright_runtime.errors import TuningError
from loopwright_workers.checking.checker import Checker
from loopwright_workers.checking.hints import Hints, parameters_of, settle_hints

_FIRST_EFFORT: Final = 1 / 8


class RangeCheckers:
    """The `first` must prove something. The others take from it every input whose shape stays the same."""

    def __init__(self, problem: Problem, first: Mapping[str, int], hints: Hints, seed: int) -> None:
        """The samples in `hints` are for the largest sizes. Raises TuningError."""
        self._problem, self._seed = problem, seed
        self._hints = settle_hints(problem.operator, problem.largest.sizes, hints)
        self.first = self._make(first, _FIRST_EFFORT, None)

    def at(self, point: Mapping[str, int], effort: float) -> Checker:
        """Raises TuningError if all inputs lead to a bad read there."""
        return self._make(point, effort, self.first)

    def _make(self, point: Mapping[str, int], effort: float, beside: Checker | None) -> Checker:
        operator, sizes = self._problem.operator, {**self._problem.sizes, **point}
        seed = hash((self._seed, *point.values()))
        try:
            return Checker(operator, sizes, self._hints_at(sizes), seed, effort=effort, beside=beside)
        except TuningError:
            if self._hints.ranges or self._hints.samples:  # Indices that suit the largest sizes may not suit these.
                with suppress(TuningError):
                    return Checker(operator, sizes, Hints(), seed, effort=effort, beside=beside)
            raise

    def _hints_at(self, sizes: Mapping[str, int]) -> Hints:
        """Each sample is cut down to its shape at these sizes."""
        parameters, samples = parameters_of(self._problem.operator, sizes), {}
        for name, sample in self._hints.samples.items():
            shape = parameters[name].shape
            part = sample[tuple(map(slice, shape))] if shape else sample
            if np.shape(part) == (shape or ()):
                samples[name] = part
        return replace(self._hints, samples=samples)
