"""`--range` and `--inputs`: what the test inputs are to be."""

from collections.abc import Mapping
from pathlib import Path

from loopwright._cli.failures import UsageError
from loopwright_compiler import Problem
from loopwright_runtime.errors import TuningError
from loopwright_workers.checking import Hints, load_samples, validate_hints


def read(problem: Problem, ranges: Mapping[str, tuple[float, float]], inputs: Path | None) -> Hints:
    try:
        hints = Hints(ranges, load_samples(inputs.read_bytes()) if inputs else {})
        validate_hints(problem.operator, problem.largest.sizes, hints)
    except OSError as error:
        raise UsageError(f"cannot read {inputs}: {error.strerror}") from None
    except TuningError as error:
        raise UsageError(str(error)) from None
    return hints
