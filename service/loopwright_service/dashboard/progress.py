"""How a job's best kernel improved.

That is not the running minimum of its trials: a trial may have been lucky, and only a race makes a winner.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from loopwright_store import Winner


@dataclass(frozen=True, slots=True)
class Step:
    trial: int | None
    """None for a kernel that the job took over from another."""
    factor: float
    """Its time, as a multiple of that of the job's best kernel."""


def steps(history: Sequence[Winner], job: str, best: str) -> list[Step]:
    """Earliest first. They follow the races back from the artifact `best`, through a history that is latest first."""
    found, artifact, factor = [], best, 1.0
    for winner in history:
        if winner.job == job and winner.artifact == artifact:
            found.append(Step(winner.trial, factor))
            if (race := winner.evidence.get("race")) is None:
                return found[::-1]
            artifact, factor = race["against"], factor / race["ratio"]
    return [Step(None, factor), *found[::-1]]
