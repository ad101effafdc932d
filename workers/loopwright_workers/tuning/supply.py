"""Candidates on their way from the search to their trials."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, Protocol, TypeAlias

from loopwright_compiler import Problem
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.target import AnyTarget
from loopwright_tuner.experience import Experience
from loopwright_tuner.settings import Settings
from loopwright_workers.outcomes import Failure
from loopwright_workers.trials.builders import Builders
from loopwright_workers.tuning.report import Knobs

if TYPE_CHECKING:
    from loopwright_tuner.search import Candidate

_FIRST_BUILD_SECONDS: Final = 30.0
_LEAST_BUILD_SECONDS: Final = 5.0
_BUILD_RATIO: Final = 8
"""After the first build, another may take this many times as long."""


class Source(Protocol):
    def propose(self) -> "Candidate | None": ...

    def tell(self, candidate: "Candidate", cost: float | None) -> None: ...


class Search(Source, Protocol):
    def suggest(self, values: Knobs) -> None: ...


StartSearch: TypeAlias = Callable[[Problem, AnyTarget, Settings, Experience], Search]


def start_search(problem: Problem, target: AnyTarget, settings: Settings, experience: Experience) -> Search:
    from loopwright_tuner import search  # Optuna is slow to import, and the first kernel does not need it.

    return search.Search(problem, target, settings, experience)


@dataclass(frozen=True, slots=True)
class Built:
    schedule: str
    knobs: Knobs
    result: Artifact | Failure
    seconds: float


class Supply:
    """Keeps the builders busy, compiles each schedule once, and tells the search how its proposals did."""

    def __init__(self, builders: Builders, width: int) -> None:
        self._builders = builders
        self._width = width
        self._search: Source | None = None
        self._is_drawing = False
        self._limit_seconds: float | None = None
        self._ready: deque[Built] = deque()
        self._waiting: dict[str, list[Candidate]] = {}
        """For each schedule under way, the proposals that wait for its score."""
        self._scores: dict[str, float | None] = {}

    @property
    def is_empty(self) -> bool:
        return not self._is_drawing and not self._waiting

    def order(self, schedule: str) -> None:
        if schedule not in self._waiting and schedule not in self._scores:
            self._waiting[schedule] = []
            self._builders.submit(schedule, self._limit_seconds or _FIRST_BUILD_SECONDS)

    def is_under_way(self, schedule: str) -> bool:
        return schedule in self._waiting

    def was_measured(self, schedule: str) -> bool:
        return self._scores.get(schedule) is not None

    def draw_from(self, search: Source) -> None:
        self._search = search
        self._is_drawing = True

    def stop_drawing(self) -> None:
        self._is_drawing = False

    def next(self, timeout: float) -> Built | None:
        """A compiled candidate, if one is ready within about this time."""
        self._collect(0)
        self._refill()
        if not self._ready and self._builders.pending:
            self._collect(timeout)
        return self._ready.popleft() if self._ready else None

    def settle(self, schedule: str, score: float | None) -> None:
        self._scores[schedule] = score
        for candidate in self._waiting.pop(schedule):
            assert self._search is not None
            self._search.tell(candidate, score)

    def _refill(self) -> None:
        for _ in range(self._width):  # A search that only repeats itself must not keep us here.
            if not self._is_drawing or self._builders.pending >= self._width or len(self._ready) > self._width:
                return
            assert self._search is not None
            candidate = self._search.propose()
            if candidate is None:
                self._is_drawing = False
            elif candidate.schedule in self._scores:
                self._search.tell(candidate, self._scores[candidate.schedule])
            else:
                self.order(candidate.schedule)
                self._waiting[candidate.schedule].append(candidate)

    def _collect(self, timeout: float) -> None:
        for build in self._builders.collect(timeout):
            if self._limit_seconds is None and isinstance(build.result, Artifact):
                self._limit_seconds = max(_LEAST_BUILD_SECONDS, _BUILD_RATIO * build.seconds)
            proposals = self._waiting[build.schedule]
            knobs = proposals[0].knobs if proposals else {}
            self._ready.append(Built(build.schedule, knobs, build.result, build.seconds))
