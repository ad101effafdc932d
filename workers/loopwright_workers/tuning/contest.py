"""Trials, and the one rule by which a kernel becomes the winner."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Final, TypeVar

from loopwright_runtime.artifact import Artifact
from loopwright_workers.outcomes import Crashed, Failure, Measured, Outcome, TimedOut, Wrong
from loopwright_workers.task import Task
from loopwright_workers.trials.bench import Doubted, Passed
from loopwright_workers.trials.runner import Runner
from loopwright_workers.tuning.report import Entry, Recorder, Status, Trial

_CUT_RATIO: Final = 8
_CUT_SLACK_SECONDS: Final = 0.75
"""A call is killed at `_CUT_RATIO` times the winner's time plus this, which is about what a new process costs."""

_FIRST_TIMING_SECONDS: Final = 0.1
_RACE_SECONDS: Final = 0.6
_WINNER_CHECKS: Final = ("reference", "baseline", "guard_bands", "fresh_inputs", "small_integers", "same_bits")

Verdict = TypeVar("Verdict")


def binary_of(artifact: Artifact) -> str:
    return hashlib.sha256(artifact.object_code).hexdigest()


def _was_killed(verdict: object) -> bool:
    return isinstance(verdict, Crashed) and verdict.was_killed


def _once_more_if_killed(run: Callable[[], Verdict]) -> Verdict:
    verdict = run()
    return run() if _was_killed(verdict) else verdict


@dataclass(slots=True)
class Failures:
    """Failed trials, counted by cause, with the first example of each."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)

    def add(self, failure: Failure) -> None:
        self.counts[failure.name] += 1
        self.examples.setdefault(failure.name, " ".join(failure.detail.split()))

    def __str__(self) -> str:
        causes = self.counts.most_common()
        return "; ".join(f"{count} {name.replace('_', ' ')} ({self.examples[name]})" for name, count in causes)


class Contest:
    """The winner, and how every kernel so far compares with it.

    A kernel's *score* is its time as if the machine still ran at the speed that it had for the first kernel: the
    winner's score, times the ratio between the two. Scores guide the search. Only a race decides a winner.
    """

    def __init__(
        self,
        task: Task,
        runner: Runner,
        reporter: Recorder,
        status: Status,
        quiet: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._task = task
        self._runner = runner
        self._reporter = reporter
        self._status = status
        self._quiet = quiet
        self._patience = 1
        self._unit: float | None = None
        self._unit_entry: Entry | None = None
        self._turn_started = time.monotonic()
        self._measured: dict[str, tuple[Entry, float]] = {}
        self._tried: set[str] = set()
        self._crowned: list[Entry] = []
        self.failures = Failures()

    @property
    def winner(self) -> Entry | None:
        return self._status.best

    def is_winner(self, entry: Entry) -> bool:
        return self.winner is not None and entry.artifact.object_code == self.winner.artifact.object_code

    def has_tried(self, entry: Entry) -> bool:
        return binary_of(entry.artifact) in self._tried

    def score(self, entry: Entry) -> float | None:
        """None unless its code has been measured."""
        known = self._measured.get(binary_of(entry.artifact))
        return None if known is None else known[1]

    def take_as_unit(self, entry: Entry) -> None:
        """Once this kernel passes its trial, relative times are multiples of its own, not of the first winner's."""
        self._unit_entry = entry

    def relative_time(self, entry: Entry) -> float | None:
        """Its score in a unit that all jobs for the problem share, so that each can learn from the others' trials."""
        score = self.score(entry)
        return None if score is None else score / (self._unit or score)

    def seconds(self, entry: Entry) -> float | None:
        """Its time on the same footing as the winner's."""
        if self.winner is None or self._status.best_seconds is None or (score := self.score(entry)) is None:
            return None
        return self._status.best_seconds * score / self._winner_score()

    def runners_up(self, within: float) -> list[Entry]:
        """Those whose score is at most this multiple of the winner's, best first. With no winner, all."""
        bound = within * self._winner_score() if self.winner else float("inf")
        ranked = sorted(self._measured.values(), key=lambda known: known[1])
        return [entry for entry, score in ranked if score <= bound and not self.is_winner(entry)]

    def former_winners(self) -> list[Entry]:
        """Latest first. They may be better than they score, since a chain of races adds up the luck of each winner."""
        return [entry for entry in reversed(self._crowned) if self.score(entry) and not self.is_winner(entry)]

    def defend(self, incumbent: Entry) -> None:
        """Take over the winner of an earlier job, if it passes every check again."""
        outcome = self._run(incumbent, self._limit_seconds(), _RACE_SECONDS, always_race=False)
        if isinstance(outcome, Measured):
            self._take_note(incumbent, outcome)
            self._crown(incumbent, outcome)
        else:
            self._disgrace(incumbent, outcome)

    def enter(self, entry: Entry) -> None:
        """Give a new kernel its trial."""
        outcome = self._run(entry, self._limit_seconds(), _RACE_SECONDS, always_race=False)
        if isinstance(outcome, TimedOut) and self.winner is None:
            self._patience *= 2
        self._conclude(entry, outcome)

    def enter_with_limit(self, entry: Entry, limit_seconds: float) -> bool:
        """The same for a kernel that is expected to be slow. Being cut off is no failure, and gives False."""
        outcome = self._run(entry, limit_seconds, _FIRST_TIMING_SECONDS, always_race=False)
        if not isinstance(outcome, TimedOut):
            self._conclude(entry, outcome)
        return not isinstance(outcome, TimedOut)

    def rematch(self, entry: Entry, allowance_seconds: float) -> None:
        """Race a kernel that has had its trial. This is not a trial of its own, unless the kernel now fails."""
        outcome = self._run(entry, self._limit_seconds(), allowance_seconds, always_race=True)
        if isinstance(outcome, Measured):
            self._take_note(entry, outcome)
            if outcome.wins:
                self._publish(entry, outcome)
        else:
            self._conclude(entry, outcome)

    def fill_vacancy(self) -> None:
        """If the winner has been withdrawn, the best of the others that still passes takes its place."""
        while self.winner is None and (others := self.runners_up(within=1)):
            self.rematch(others[0], _FIRST_TIMING_SECONDS)

    def record(self, trial: Trial) -> None:
        self._reporter.record(trial)
        outcome = trial.outcome
        self._status.outcomes[outcome.name] = self._status.outcomes.get(outcome.name, 0) + 1
        if not isinstance(outcome, Measured):
            self.failures.add(outcome)

    def _run(self, entry: Entry, limit_seconds: float, allowance_seconds: float, always_race: bool) -> Outcome:
        return _once_more_if_killed(partial(self._run_once, entry, limit_seconds, allowance_seconds, always_race))

    def _run_once(self, entry: Entry, limit_seconds: float, allowance_seconds: float, always_race: bool) -> Outcome:
        """Check, then time, then for a kernel that would win, check further."""
        if self._seat_winner():
            limit_seconds = max(limit_seconds, self._limit_seconds())
        if self.winner is None:
            allowance_seconds = _FIRST_TIMING_SECONDS
        self._runner.wait_until_ready()
        # The checked call doubles as the only timing of a slow kernel, so it needs the cores to itself as well.
        with self._quiet():
            self._turn_started = time.monotonic()
            verdict = self._runner.check(entry.artifact, limit_seconds)
            outcome = self._runner.time(allowance_seconds, always_race) if isinstance(verdict, Passed) else verdict
        if isinstance(outcome, Doubted):
            self._runner.vacate()
            return self._run(entry, limit_seconds, allowance_seconds, always_race)
        if isinstance(outcome, Measured) and outcome.wins and not isinstance(final := self._runner.confirm(), Passed):
            return final
        return outcome

    def _seat_winner(self) -> bool:
        """Check the winner again if the process does not hold it, as after a crash. True if it has lost its place."""
        winner = self.winner
        if winner is None or self._runner.winner is winner.artifact:
            return False
        limit_seconds = max(self._limit_seconds(), self._task.generous_seconds)
        verdict = _once_more_if_killed(partial(self._runner.check, winner.artifact, limit_seconds))
        assert not isinstance(verdict, Doubted), "the process holds no winner to doubt"
        if isinstance(verdict, Passed):
            self._runner.crown(winner.artifact)
            return self._seat_winner()
        self._status.best = self._status.best_seconds = None
        self._disgrace(winner, verdict)
        return True

    def _disgrace(self, winner: Entry, failure: Failure) -> None:
        self._conclude(winner, failure)
        # A time-out, a kill or a failure to link says more about this machine than about the kernel.
        if isinstance(failure, Wrong | Crashed) and not _was_killed(failure):
            self._reporter.withdraw()

    def _conclude(self, entry: Entry, outcome: Outcome) -> None:
        binary = binary_of(entry.artifact)
        self._tried.add(binary)
        if isinstance(outcome, Measured):
            self._take_note(entry, outcome)
            if entry is self._unit_entry:
                self._unit = self.score(entry)
        else:
            self._measured.pop(binary, None)
        duration = entry.build_seconds + time.monotonic() - self._turn_started
        self.record(Trial(entry.schedule, entry.knobs, outcome, binary, self.relative_time(entry), duration))
        if isinstance(outcome, Measured) and outcome.wins:
            self._publish(entry, outcome)

    def _take_note(self, entry: Entry, measured: Measured) -> None:
        binary = binary_of(entry.artifact)
        self._tried.add(binary)
        if self.winner is None:
            self._measured[binary] = entry, self.score(entry) or measured.seconds
            return
        self._measured[binary] = entry, measured.ratio * self._winner_score()
        if measured.pairs >= 5:
            self._status.best_seconds = measured.seconds / measured.ratio

    def _publish(self, entry: Entry, measured: Measured) -> None:
        evidence: dict[str, Any] = {"format": 1, "checks": list(_WINNER_CHECKS), "samples": measured.samples}
        if self.winner is not None:
            evidence["race"] = {
                "against": self.winner.artifact.sha256,
                "pairs": measured.pairs,
                "ratio": measured.ratio,
            }
        usurper = self._reporter.publish(entry, measured.seconds, evidence)
        if usurper is None:
            self._crown(entry, measured)
            return
        self._status.best = self._status.best_seconds = None
        self._runner.vacate()
        self.defend(usurper)
        if not self.is_winner(entry):
            self.rematch(entry, _RACE_SECONDS)

    def _crown(self, entry: Entry, measured: Measured) -> None:
        self._status.best, self._status.best_seconds = entry, measured.seconds
        self._unit = self._unit or self.score(entry)
        self._crowned.append(entry)
        self._runner.crown(entry.artifact)

    def _winner_score(self) -> float:
        assert self.winner is not None
        return self._measured[binary_of(self.winner.artifact)][1]

    def _limit_seconds(self) -> float:
        if self._status.best_seconds is None:
            return self._patience * self._task.generous_seconds
        return _CUT_RATIO * self._status.best_seconds + _CUT_SLACK_SECONDS
