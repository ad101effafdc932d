"""Jobs, in words and tables."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final

from loopwright._cli.batch.venue import Job
from loopwright._cli.failures import printable
from loopwright._cli.summary import count, duration
from loopwright_runtime.sizes import read_size

_COLOURS: Final = {"running": "cyan", "succeeded": "green", "failed": "red", "cancelled": "yellow"}


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def colour(state: str) -> str:
    return _COLOURS.get(state, "")


def sizes(given: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={read_size(size)}" for name, size in given.items())


def title(job: Job) -> str:
    return f"{job['name']} {sizes(job['sizes'])}".strip()


def distinct(titles: Mapping[str, str], width: int) -> dict[str, str]:
    """Titles that are too long, without the sizes that all of their name share."""
    kin = defaultdict(list)
    for words in map(str.split, dict.fromkeys(titles.values())):
        kin[words[0]].append({word for word in words[1:] if "=" in word})
    shared = {name: set.intersection(*sets) if len(sets) > 1 else set() for name, sets in kin.items()}

    def shortened(name: str, *words: str) -> str:
        return " ".join([name, *(word for word in words if word not in shared[name])])

    return {job: text if len(text) <= width else shortened(*text.split()) for job, text in titles.items()}


def speedup(job: Job) -> float | None:
    """Over the default schedule."""
    best, default = job["best"], job["default_seconds"]
    return default / best["seconds"] if best and best["seconds"] and default else None


def best(job: Job) -> str:
    gain = speedup(job)
    return duration(job["best"]["seconds"]) + (f" ({gain:.2f}x)" if gain else "") if job["best"] else "-"


def status(job: Job) -> str:
    if job["state"] == "queued" and not job["trials"]:
        return "queued"
    clock = f"{job['spent_seconds']:.0f} of {job['budget_seconds']:g} s"
    return ", ".join([job["state"], clock, count(job["trials"], "trial"), *([best(job)] if job["best"] else [])])


def tally(jobs: Iterable[Job]) -> str:
    return ", ".join(f"{number:,} {state}" for state, number in Counter(job["state"] for job in jobs).most_common())


def print_jobs(jobs: Sequence[Job], titles: Sequence[str]) -> None:
    """A table on a terminal. Anywhere else, one line a job with tabs between its fields, and no heading."""
    rows = [
        [one_line(cell) for cell in (job["id"], job["state"], job["target"], str(job["trials"]), best(job), name)]
        for job, name in zip(jobs, titles, strict=True)
    ]
    if not sys.stdout.isatty():
        for row in rows:
            print(*row, sep="\t")
        return
    from rich.console import Console
    from rich.text import Text

    console, rows = Console(), [["JOB", "STATE", "TARGET", "TRIALS", "BEST", "OPERATOR"], *rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    # Nothing is cut short, since ids are for copying. Operators that do not fit beside their jobs go below them.
    gap = "  " if sum(widths) + 2 * (len(widths) - 1) <= console.width else "\n  "
    for job, state, target, trials, time, name in rows:
        rest = f"  {target:{widths[2]}}  {trials:>{widths[3]}}  {time:{widths[4]}}{gap}{name}"
        console.print(
            Text.assemble(f"{job:{widths[0]}}  ", (f"{state:{widths[1]}}", colour(state)), rest), soft_wrap=True
        )
