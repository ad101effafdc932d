"""One set of test inputs, and the judging of kernels on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, TypeAlias

import numpy as np

from loopwright_compiler.language.tree import Operator
from loopwright_compiler.reference import Array, Reference, slabs
from loopwright_workers.checking.baseline import Baseline, bits, poison_blindly
from loopwright_workers.checking.evidence import Evidence

Arguments: TypeAlias = Mapping[str, Any]
"""Every input (a dense array) and every scalar (a Python number), by name. No sizes."""

Run: TypeAlias = Callable[[Arguments], object]
"""Calls the candidate on these arguments, writing into the outputs that were passed beside it.

It must use the arguments that it is given, constant ones too: `check_winner` passes others than `Checker.arguments`.
It may be called several times in one check. Whatever it raises passes through.
"""

# In the reference's units of work, which are elements computed.
_ARBITRATION_WORK: Final = 4e6
_SCAN_WORK: Final = 3e8
_FIRST_BATCH: Final = 8


@dataclass(frozen=True, slots=True)
class Verdict:
    """`fault` names the first wrong element, and is None for a candidate that passed.

    `baseline_fault` is set for the candidate that showed the baseline to be wrong, and for the one that takes its
    place, if that is another. Every kernel that passed before is then in doubt: check it again before it is served.
    """

    fault: str | None = None
    baseline_fault: str | None = None


class Case:
    """Raises IndexError, here or in `survey`, if the reference meets a bad read."""

    def __init__(self, operator: Operator, sizes: Mapping[str, int], arguments: Arguments, seed: int) -> None:
        self.arguments = arguments
        self._reference = Reference(operator, sizes, arguments)
        self._rng = np.random.default_rng(seed)
        self.evidence = [Evidence(self._reference, result) for result in range(len(operator.results))]
        self._baselines: list[Baseline] = []
        self._baseline_fault: str | None = None

    def survey(self, work: float) -> None:
        for evidence in self.evidence:
            evidence.survey(work / len(self.evidence), self._rng)

    def find_bad_read(self) -> str | None:
        """Look for a bad read among all the points, for as long as is reasonable."""
        limit = self._reference.work + _SCAN_WORK
        try:
            for result, shape in enumerate(self._reference.result_shapes):
                for slab in slabs(shape, 1 << 14):
                    if self._reference.work < limit:
                        self._reference.at(result, slab)
        except IndexError as error:
            return str(error)
        return None

    def check(self, run: Run, outputs: Sequence[Array], sweep_seconds: float = 0) -> Verdict:
        """An output that is to become the baseline is first swept by the reference, for up to `sweep_seconds`."""
        for evidence, output in zip(self.evidence, outputs, strict=True):
            if (output.dtype, output.shape, output.flags.c_contiguous) != (evidence.dtype, evidence.shape, True):
                raise ValueError(f"the output for {evidence.tensor.name} must be dense, of its type and shape")
        if self._baselines:
            for baseline, output in zip(self._baselines, outputs, strict=True):
                baseline.poison(output)
        else:
            for output in outputs:
                poison_blindly(output)
        run(self.arguments)

        for evidence, output in zip(self.evidence, outputs, strict=True):
            if fault := evidence.mismatch(output):
                return Verdict(fault)
        verdict = Verdict()
        for evidence, baseline, output in zip(self.evidence, self._baselines, outputs, strict=False):
            verdict = self._arbitrate(evidence, baseline.suspects(output), output, baseline)
            if verdict != Verdict():
                break
        if verdict.baseline_fault:
            self._baselines, self._baseline_fault = [], verdict.baseline_fault
        if verdict.fault or self._baselines:
            return verdict
        return Verdict(self._adopt(run, outputs, sweep_seconds), self._baseline_fault)

    def _adopt(self, run: Run, outputs: Sequence[Array], sweep_seconds: float) -> str | None:
        """Make these outputs the baseline, unless a closer look finds a fault."""
        baselines = [Baseline(output, evidence) for output, evidence in zip(outputs, self.evidence, strict=True)]
        for baseline, output in zip(baselines, outputs, strict=True):
            np.invert(bits(baseline.values), out=bits(output))
        run(self.arguments)
        for evidence, baseline, output in zip(self.evidence, baselines, outputs, strict=True):
            if (changed := np.flatnonzero(bits(baseline.values) != bits(output))).size:
                place = ", ".join(str(axis[0]) for axis in evidence.coordinates(changed[:1])) or "()"
                return (
                    f"{evidence.tensor.name}[{place}] is not written, or differs from one call to the next"
                    f" (as do {changed.size} of {evidence.size} elements)"
                )
            if fault := self._arbitrate(evidence, baseline.outliers(), output, baseline).fault:
                return fault
            if fault := evidence.sweep(output, sweep_seconds / len(outputs)):
                return fault
        self._baselines = baselines
        return None

    def _arbitrate(self, evidence: Evidence, suspects: Array, output: Array, baseline: Baseline) -> Verdict:
        """Ask the reference about as many suspects as can be afforded, and keep its answers for later kernels."""
        if not suspects.size:
            return Verdict()
        suspects = suspects[~np.isin(suspects, evidence.places, kind="sort")]
        limit, count = self._reference.work + _ARBITRATION_WORK, _FIRST_BATCH
        while suspects.size and self._reference.work < limit:
            # The furthest off, and some at random: a fault must not be able to hide behind large, fair differences.
            chosen = np.zeros(len(suspects), bool)
            chosen[:count] = chosen[self._rng.integers(len(suspects), size=count // 2)] = True
            places, suspects = np.sort(suspects[chosen]), suspects[~chosen]
            expected = evidence.evaluate(places)
            evidence.remember(places, expected)
            verdict = Verdict(*(evidence.mismatch_at(array, places, expected) for array in (output, baseline.values)))
            if verdict != Verdict():
                return verdict
            count *= 3
        return Verdict()
