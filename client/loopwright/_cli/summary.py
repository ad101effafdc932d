"""What `loopwright tune` says when a job ends, to a person or to a program."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Final

from loopwright._cli.failures import printable
from loopwright_runtime.cuda.target import AnyTarget, GpuTarget
from loopwright_runtime.sizes import size_to_json
from loopwright_workers.outcomes import REQUIRED_GAIN

if TYPE_CHECKING:
    from loopwright_compiler import Problem
    from loopwright_workers.jobs.here import TuningResult

# A core does about this many operations in the time that it moves a byte. Below that, memory sets the pace.
_OPERATIONS_PER_BYTE: Final = 4

_ENDINGS: Final = {
    "converged": "Stopped early, since nothing had improved for long; --no-stop-early uses the whole budget.",
    "exhausted": "There was nothing more to try.",
    "cancelled": "The job was cancelled; this is the best so far.",
    "interrupted": "Interrupted; this is the best so far.",
}


def shows_plain_loops(problem: Problem, target: AnyTarget) -> bool:
    """On a GPU they are a single thread, which is nobody's baseline. Across a range they would take too long."""
    return not isinstance(target, GpuTarget) and not problem.ranges


def title(problem: Problem, target: AnyTarget) -> str:
    given = "".join(f" {name}={value}" for name, value in problem.given_sizes.items())
    machine = target.chip if isinstance(target, GpuTarget) else count(target.threads, "thread")
    return printable(f"{problem.operator.name}{given} on {target.isa.name}, {machine}")


def sizes(problem: Problem) -> dict[str, object]:
    return {name: size_to_json(size) for name, size in problem.given_sizes.items()}


def text(problem: Problem, target: AnyTarget, result: TuningResult, out: Path) -> str:
    baselines = [("the default", result.default_seconds, False)]
    if shows_plain_loops(problem, target):
        baselines.insert(0, ("plain loops", result.plain_seconds, result.plain_cut_off))
    lines = [title(problem, target), ""]
    for name, seconds, cut_off in [*baselines, ("tuned", result.seconds, False)]:
        label = name.removeprefix("the ")
        if seconds is None:
            lines.append(f"  {label:<12}{'not timed':>11}")
        elif cut_off:
            lines.append(f"  {label:<12}{'> ' + duration(seconds):>11}  (cut off)")
        else:
            speed = rate(result.operations, result.bytes_moved, seconds)
            lines.append(f"  {label:<12}{duration(seconds):>11}  {speed}")
    gains = [
        f"{'over ' if cut_off else ''}{gain(result.seconds, name, seconds)}"
        for name, seconds, cut_off in baselines
        if seconds and result.seconds and (not cut_off or _beats(result.seconds, seconds))
    ]
    if gains:
        lines[-1] += f"   {', '.join(gains)}"
    earlier = f", after {result.earlier_trials:,} in earlier jobs" if result.earlier_trials else ""
    if problem.ranges:
        lines += ["", "Each time is a geometric mean across the range."]
    lines += ["", f"{trials(result.outcomes)} in {result.elapsed_seconds:.1f} s{earlier}."]
    if result.ending in _ENDINGS:
        lines.append(_ENDINGS[result.ending])
    lines.append(printable(f"Saved {out} (artifact {result.artifact.sha256[:12]})"))
    return "\n".join(lines)


def document(problem: Problem, target: AnyTarget, result: TuningResult, out: Path) -> dict[str, object]:
    return {
        "name": problem.operator.name,
        "operator": problem.operator.id,
        "sizes": sizes(problem),
        "constant": list(problem.constant),
        "numerics": problem.numerics,
        "target": target.isa.name,
        "chip": target.chip,
        "threads": target.threads,
        "job": result.job,
        "ending": result.ending,
        "artifact": result.artifact.sha256,
        "path": str(out.absolute()),
        "schedule": result.schedule,
        "seconds": result.seconds,
        "default_seconds": result.default_seconds,
        "plain_seconds": result.plain_seconds,
        "plain_cut_off": result.plain_cut_off,
        "gflop_per_second": billions_per_second(result.operations, result.seconds),
        "gb_per_second": billions_per_second(result.bytes_moved, result.seconds),
        "trials": result.trials,
        "outcomes": dict(result.outcomes),
        "earlier_trials": result.earlier_trials,
        "elapsed_seconds": result.elapsed_seconds,
    }


def duration(seconds: float) -> str:
    """Three significant digits, in the unit that suits."""
    rounded = float(f"{seconds:.3g}")
    unit, scale = ("s", 1.0) if rounded >= 1 else ("ms", 1e3) if rounded >= 1e-3 else ("us", 1e6)
    value = rounded * scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def gain(seconds: float, baseline: str, baseline_seconds: float) -> str:
    if _beats(seconds, baseline_seconds):
        return f"{baseline_seconds / seconds:,.2f}x {baseline}"
    return f"no faster than {baseline}"


def trials(outcomes: Mapping[str, int]) -> str:
    failures = [f"{n} {outcome.replace('_', ' ')}" for outcome, n in outcomes.items() if n and outcome != "measured"]
    return count(sum(outcomes.values()), "trial") + (f" ({', '.join(failures)})" if failures else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _beats(seconds: float, baseline_seconds: float) -> bool:
    """A difference too small to decide a race is noise."""
    return seconds <= (1 - REQUIRED_GAIN) * baseline_seconds


def rate(operations: int, bytes_moved: int, seconds: float) -> str:
    if operations > _OPERATIONS_PER_BYTE * bytes_moved:
        return f"{billions_per_second(operations, seconds):7.1f} GFLOP/s"
    return f"{billions_per_second(bytes_moved, seconds):7.1f} GB/s"


def billions_per_second(amount: int, seconds: float) -> float:
    return amount / seconds / 1e9 if seconds else 0.0
