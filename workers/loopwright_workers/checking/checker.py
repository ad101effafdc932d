"""The checks that a candidate must pass before it is timed, and those that a winner must pass before it is served."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Final

import numpy as np

from loopwright_compiler.language.tree import Operator
from loopwright_compiler.reference import Array
from loopwright_runtime.errors import TuningError
from loopwright_workers.checking import inputs
from loopwright_workers.checking.case import Arguments, Case, Run, Verdict
from loopwright_workers.checking.hints import Hints, all_sizes, settle_hints
from loopwright_workers.checking.inputs import InputMaker, Style

# In the reference's units of work, which are elements computed.
_SURVEY_WORK: Final = 16e6
_SWEEP_SECONDS: Final = 0.7
"""Enough for every element of a 1024³ matmul, and short enough for the first kernel to be ready in time."""
_GOOD_ENOUGH: Final = 0.9
_CLEARLY_BETTER: Final = 1.05
_LOOSE: Final = 2.0**-8
_LONGEST_EXACT_SUM: Final = 1 << 20
"""A sum of more small integers than this may leave the range in which f32 is exact."""
_ADVICE: Final = "pass `ranges` for the inputs that need them, or sample inputs (`--inputs FILE.npz`)"


class Checker:
    """The test inputs of one job, and all that is known about their right results.

    It lives in the trial process. After a crash, make another from the same values: it has the same inputs, and
    takes a new baseline from the first kernel that passes. It can also be pickled.
    """

    arguments: Arguments
    """The inputs to check and time on. They belong to the checker: do not write to them."""

    def __init__(
        self,
        operator: Operator,
        sizes: Mapping[str, int],
        hints: Hints | None = None,
        seed: int = 0,
        sweep_seconds: float = _SWEEP_SECONDS,
        *,
        effort: float = 1.0,
        beside: "Checker | None" = None,
    ) -> None:
        """Make the inputs and evaluate the reference, in a fraction of a second. `sizes` holds every size.

        Raises TuningError for bad hints, and when no inputs are found on which a check could fail. One that stands
        `beside` another, for other sizes, takes that one's inputs where they fit, and makes do with a weak check: at a
        size of 1, a variance is 0 whatever the inputs. `effort` scales the reference's work.
        """
        self._operator, self._sweep_seconds, self._effort = operator, sweep_seconds * effort**2, effort
        self._is_lenient = beside is not None
        self._sizes = all_sizes(operator, sizes)
        self._hints = settle_hints(operator, self._sizes, hints or Hints())
        self._maker = InputMaker(operator, self._sizes, self._hints)
        if beside is not None:
            self._maker = InputMaker(operator, self._sizes, self._sharing(beside.arguments))
        self._overshoots = self._maker.overshoots
        self._rng = np.random.default_rng(seed % 2**64)
        self._winner_cases: dict[str, Case] | None = None
        given = all(name in self._hints.samples for name in self._maker.parameters)
        styles = [inputs.SIGNED] if given else [inputs.SIGNED, inputs.POSITIVE, inputs.WIDE, *inputs.FALLBACKS]
        case = self._choose(styles, fresh=False)
        if isinstance(case, str):
            raise self._refusal(case)
        self._case = case
        self.arguments = case.arguments
        self.result_shapes = [evidence.shape for evidence in case.evidence]

    def check(self, run: Run, outputs: Sequence[Array]) -> Verdict:
        """Poison `outputs` (dense, one per result), call `run(self.arguments)`, and judge what it wrote.

        The first kernel that passes is run twice, and becomes the baseline. Raises TuningError if it turns out that
        the inputs themselves lead to a bad read.
        """
        try:
            return self._case.check(run, outputs, self._sweep_seconds)
        except IndexError:
            if cause := self._case.find_bad_read():
                raise self._refusal(f"a read fails: {cause}") from None
            raise

    def check_winner(self, run: Run, outputs: Sequence[Array]) -> Verdict:
        """The further checks of a kernel that has passed `check`: on fresh inputs, and on small integers.

        The first call evaluates the reference for both, which takes about twice as long as making the checker.
        """
        if self._winner_cases is None:
            self._winner_cases = self._make_winner_cases()
        baseline_fault = None
        for label, case in list(self._winner_cases.items()):
            try:
                verdict = case.check(run, outputs)
            except IndexError:
                if case.find_bad_read() is None:
                    raise
                del self._winner_cases[label]  # These inputs are at fault, not the kernel.
                continue
            if verdict.baseline_fault:
                baseline_fault = f"on {label}, {verdict.baseline_fault}"
            if verdict.fault:
                return Verdict(f"on {label}, {verdict.fault}", baseline_fault)
        return Verdict(None, baseline_fault)

    def _sharing(self, arguments: Arguments) -> Hints:
        fitting = {
            name: arguments[name]
            for name, parameter in self._maker.parameters.items()
            if parameter.shape == np.shape(arguments[name]) and not self._maker.steers(name)
        }
        return Hints(self._hints.ranges, {**self._hints.samples, **fitting})

    def _make_winner_cases(self) -> dict[str, Case]:
        """A kind of input on which nothing could be checked (a logarithm of small integers, say) is left out."""
        largest = max((math.prod(p.shape or ()) for p in self._maker.parameters.values()), default=0)
        smallest = max(min(evidence.size for evidence in self._case.evidence), 1)
        whole = [inputs.SPARSE_INTEGERS] * (largest // smallest > _LONGEST_EXACT_SUM) + list(inputs.SMALL_INTEGERS)
        fresh = [inputs.WIDE, inputs.SIGNED, inputs.POSITIVE, *inputs.FALLBACKS]
        cases = {"fresh inputs": self._choose(fresh, fresh=True), "small integers": self._choose(whole, fresh=True)}
        if any(evidence.looseness > _LOOSE for evidence in self._case.evidence):
            # Sums of sums cancel while their bounds add up. Without signs nothing cancels, and a lost term shows.
            cases["positive inputs"] = self._choose([inputs.POSITIVE], fresh=True)
        return {label: case for label, case in cases.items() if isinstance(case, Case)}

    def _choose(self, styles: Iterable[Style], fresh: bool) -> Case | str:
        """The case in the first style that proves enough, or else in the best; or why none proves anything."""
        best: tuple[float, Case] | None = None
        weak: Case | None = None
        complaints = []
        for style in styles:
            if isinstance(case := self._make_case(style, fresh), str):
                complaints.append(case)
                continue
            score, complaint = self._judge(case)
            if complaint:
                complaints.append(complaint)
                weak = weak or (case if self._is_lenient and not fresh else None)
            elif best is None or score > best[0] * _CLEARLY_BETTER:
                best = score, case
            if score >= _GOOD_ENOUGH:
                break
        return (weak or complaints[0]) if best is None else best[1]

    def _make_case(self, style: Style, fresh: bool) -> Case | str:
        while True:
            arguments = self._maker.make(style, self._overshoots[0], self._rng, fresh)
            try:
                case = Case(self._operator, self._sizes, arguments, int(self._rng.integers(2**63)))
                case.survey(self._effort * _SURVEY_WORK)
            except IndexError as error:
                if len(self._overshoots) == 1:
                    return f"a read fails: {error}"
                del self._overshoots[0]
            else:
                return case

    def _judge(self, case: Case) -> tuple[float, str | None]:
        """The score of the result that the case checks worst, and why, if it does not check it at all."""
        empty = self._maker.fewest_terms == 0 or any(0 in (p.shape or ()) for p in self._maker.parameters.values())
        scores = [1.0]
        for evidence in (evidence for evidence in case.evidence if evidence.size):
            score, complaint = evidence.judge()
            # A sum of no terms is 0, and so is the argmax of one: other inputs would do no better.
            excused = empty or (self._maker.fewest_terms == 1 and not evidence.expected.nominal.any())
            if complaint and not excused:
                return 0, f"the result {evidence.tensor.name} {complaint}, so a wrong kernel could pass"
            scores.append(score)
        return min(scores), None

    def _refusal(self, cause: str) -> TuningError:
        kind = "the sample inputs" if self._hints.samples else "generated inputs"
        return TuningError(f"{self._operator.name} cannot be checked: on {kind}, {cause}; {_ADVICE}")
