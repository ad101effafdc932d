"""What is to be tuned."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

from loopwright_compiler import Problem, specialize
from loopwright_compiler.language import parse_operator
from loopwright_runtime.cuda.target import AnyTarget, GpuTarget
from loopwright_runtime.errors import TuningError
from loopwright_runtime.numerics import DEFAULT_NUMERICS
from loopwright_runtime.sizes import Size
from loopwright_workers.memory import usable_memory

_TENSOR_COPIES: Final = 8
"""About how often checking holds each tensor: three sets of inputs, their guarded copies, results and a baseline."""

_SLOWEST_WORK_PER_SECOND: Final = 2e8


@dataclass(frozen=True)
class Task:
    """An operator with a value or a range for each size, for one target. It crosses to other processes as text."""

    source: str
    sizes: Mapping[str, Size]
    constant: Iterable[str]
    target: AnyTarget
    numerics: str = DEFAULT_NUMERICS

    def __reduce__(self) -> tuple[Any, ...]:
        return Task, (self.source, self.problem.given_sizes, self.problem.constant, self.target, self.numerics)

    @cached_property
    def problem(self) -> Problem:
        """Raises OperatorError."""
        problem = specialize(parse_operator(self.source), self.sizes, self.constant, self.numerics)
        problem.require_all_sizes()
        return problem

    @property
    def is_for_gpu(self) -> bool:
        return isinstance(self.target, GpuTarget)

    @property
    def has_empty_results(self) -> bool:
        return all(0 in shape for shape in self.problem.result_shapes)

    @cached_property
    def generous_seconds(self) -> float:
        """More than a call of any sensible kernel takes: the limit while there is none to compare with."""
        return 2.0 + (self.problem.operations + self.problem.bytes_moved) / _SLOWEST_WORK_PER_SECOND

    @property
    def memory_bytes(self) -> int:
        return self.problem.bytes_moved * _TENSOR_COPIES

    def require_memory(self) -> None:
        size = self.problem.bytes_moved
        if self.memory_bytes > (usable := usable_memory()):
            raise TuningError(
                f"the inputs and results take {size / 2**30:,.1f} GiB, and checking a kernel needs {_TENSOR_COPIES} "
                f"times that, but a job may use {usable / 2**30:,.1f} GiB of this machine's memory; use smaller sizes"
            )
