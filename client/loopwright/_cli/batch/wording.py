"""Jobs, in words and tables."""

import sys
from collections import Counter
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
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False)
    for heading in ("JOB", "STATE", "TARGET", "TRIALS", "BEST"):
        table.add_column(heading, no_wrap=True, justify="right" if heading == "TRIALS" else "left")
    table.add_column("OPERATOR", overflow="fold")
    for row in rows:
        table.add_row(*(Text(cell, colour(cell) if number == 1 else "") for number, cell in enumerate(row)))
    Console().print(table)
