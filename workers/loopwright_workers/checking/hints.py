"""What a job says about its test inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from loopwright_compiler.language.tree import Operator


@dataclass(frozen=True, slots=True)
class Hints:
    """`ranges` gives the lowest and highest value (both included) of inputs and scalars; `samples` gives their values."""

    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    samples: Mapping[str, Any] = field(default_factory=dict)


def load_samples(data: bytes) -> dict[str, np.ndarray[Any, Any]]:
    """The arrays in the bytes of an `.npz` file, read without pickle. Raises TuningError."""
    raise NotImplementedError


def validate_hints(operator: Operator, sizes: Mapping[str, int], hints: Hints) -> None:
    """Raise TuningError unless the hints fit the operator's names, types and shapes. Cheap: evaluates no stage."""
    raise NotImplementedError
