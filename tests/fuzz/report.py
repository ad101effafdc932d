"""The counts of a run."""

from collections import Counter, defaultdict

from tests.fuzz.coverage import all_pairs


class Report:
    def __init__(self):
        self.cases = 0
        self.accepted = Counter()
        """Sums over the accepted cases."""
        self.pairs = Counter()
        self.refusals, self.notes, self.seconds = Counter(), Counter(), Counter()
        self.failures = defaultdict(list)
        """The seeds, by cause."""

    def add(self, seed, outcome):
        self.cases += 1
        self.notes.update(outcome.notes)
        self.seconds.update(outcome.seconds)
        if outcome.failure:
            self.failures[outcome.failure.cause].append(seed)
        if outcome.refusal:
            self.refusals[outcome.refusal] += 1
        if coverage := outcome.coverage:
            case = outcome.case
            self.pairs.update(coverage.pairs)
            self.accepted.update(cases=1, steps=coverage.steps, stages=coverage.stages, irregular=coverage.is_irregular)
            self.accepted.update(symbolic=bool(case.symbolic), gpu=case.gpu, tuner=case.tuner_seed is not None)
            self.accepted.update(ranged=bool(case.spans), fixed=case.numerics == "fixed")

    @property
    def failed(self):
        return sum(map(len, self.failures.values()))

    def mean(self, quantity):
        return self.accepted[quantity] / max(self.accepted["cases"], 1)

    def __str__(self):
        cases, accepted, possible = max(self.cases, 1), self.accepted["cases"], all_pairs()
        unmet = sorted(possible - self.pairs.keys())
        phases = ", ".join(f"{phase} {seconds / cases * 1000:.0f}" for phase, seconds in self.seconds.most_common())
        lines = [
            f"Refused: {self.refusals.total()}",
            *[f"{count:7}  {cause}" for cause, count in self.refusals.most_common()],
            f"Cases: {self.cases}, of which {accepted} accepted ({accepted / cases:.0%})",
            f"  {self.mean('steps'):.1f} steps on {self.mean('stages'):.1f} stages, on average",
            f"  {self.mean('irregular'):.0%} with symbolic sizes or factors that do not divide",
            f"  {self.mean('symbolic'):.0%} with symbolic sizes, {self.mean('ranged'):.0%} with ranges",
            f"  {self.mean('fixed'):.0%} with fixed numerics",
            f"  {self.mean('gpu'):.0%} for GPUs, {self.mean('tuner'):.0%} by the tuner",
            *[f"  {count} {note}" for note, count in self.notes.most_common()],
            f"Pairs of step kinds that met: {len(possible) - len(unmet)} of {len(possible)}",
            *[f"  not met: {', '.join(map('+'.join, unmet))}"] * bool(unmet),
            f"Processor time a case: {self.seconds.total() / cases * 1000:.0f} ms ({phases})",
            f"Failures: {self.failed}",
        ]
        for cause, seeds in sorted(self.failures.items(), key=lambda item: -len(item[1])):
            lines.append(f"{len(seeds):7}  {cause} (seeds {', '.join(map(str, sorted(seeds)[:12]))})")
        return "\n".join(lines)
