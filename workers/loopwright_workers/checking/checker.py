"""The checks that a candidate must pass before it is timed, and those that a winner must pass before it is served."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from loopwright_compiler.language.tree import Operator
from loopwright_workers.checking.hints import Hints

Arguments: TypeAlias = Mapping[str, Any]
"""Every input (a dense array) and every scalar (a Python number), by name. No sizes."""

Run: TypeAlias = Callable[[Arguments], object]
"""Calls the candidate on these arguments, writing into the outputs that were passed beside it.

It must use the arguments that it is given, constant ones too: `check_winner` passes others than `Checker.arguments`.
It may be called several times in one check. Whatever it raises passes through.
"""


@dataclass(frozen=True, slots=True)
class Verdict:
    """`fault` names the first wrong element, and is None for a candidate that passed.

    `baseline_fault` is set when this candidate showed that the baseline was wrong, and has taken its place. Every
    kernel that passed before is then in doubt: check it again before it is served.
    """

    fault: str | None = None
    baseline_fault: str | None = None


class Checker:
    """The test inputs of one job, and all that is known about their right results.

    It lives in the trial process. After a crash, make another from the same values: it has the same inputs, and
    takes a new baseline from the first kernel that passes. It can also be pickled.
    """

    arguments: Arguments
    """The inputs to check and time on. They belong to the checker: do not write to them."""

    def __init__(self, operator: Operator, sizes: Mapping[str, int], hints: Hints | None = None, seed: int = 0) -> None:
        """Make the inputs and evaluate the reference, in a fraction of a second. `sizes` holds every size.

        Raises TuningError for bad hints, and when no inputs are found on which a check could fail.
        """
        raise NotImplementedError

    def check(self, run: Run, outputs: Sequence[np.ndarray[Any, Any]]) -> Verdict:
        """Poison `outputs` (dense, one per result), call `run(self.arguments)`, and judge what it wrote.

        The first kernel that passes is run twice, and becomes the baseline.
        """
        raise NotImplementedError

    def check_winner(self, run: Run, outputs: Sequence[np.ndarray[Any, Any]]) -> Verdict:
        """The further checks of a kernel that has passed `check`: on fresh inputs, and on small integers.

        The first call evaluates the reference for both, which takes about twice as long as making the checker.
        """
        raise NotImplementedError
