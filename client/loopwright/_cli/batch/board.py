"""Showing many jobs on standard error: a bar for each on a terminal, plain lines anywhere else."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Final

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from loopwright._cli.batch import wording
from loopwright._cli.batch.venue import Job, is_live

_QUIET_SECONDS: Final = 30
_SPARE_LINES: Final = 4


class Board:
    """Prints a line when a job changes its state, and now and then while it runs."""

    def __init__(self, jobs: Mapping[str, Job], titles: Mapping[str, str]) -> None:
        self._jobs = jobs
        self._titles = titles
        self._obstacles: set[str | None] = {None}
        self._shown = {name: (job["state"], time.monotonic()) for name, job in jobs.items()}

    def say(self, text: str) -> None:
        print(wording.one_line(text), file=sys.stderr)

    def show(self) -> None:
        for job in self._jobs.values():
            if job["waiting"] not in self._obstacles:
                self._obstacles.add(job["waiting"])
                self.say(f"Job {job['id']} is {job['waiting']}")
        self._draw()

    def _draw(self) -> None:
        now, ended = time.monotonic(), sum(not is_live(job) for job in self._jobs.values())
        for name, job in self._jobs.items():
            state, shown_at = self._shown[name]
            if job["state"] != state or (state == "running" and now - shown_at >= _QUIET_SECONDS):
                self._shown[name] = job["state"], now
                self.say(f"[{ended}/{len(self._jobs)}] {name} {self._titles[name]}: {wording.status(job)}")


class _Bars(Board):
    def __init__(self, jobs: Mapping[str, Job], titles: Mapping[str, str], live: Live) -> None:
        self._title_width = max(live.console.width - 60, live.console.width // 3)
        super().__init__(jobs, wording.distinct(titles, self._title_width))
        self._live = live

    def say(self, text: str) -> None:
        self._live.console.print(Text(wording.one_line(text)))

    def _draw(self) -> None:
        """Where the screen cannot hold them all, running jobs come first, and then those that are yet to start."""
        console, jobs = self._live.console, list(self._jobs.values())
        by_interest = sorted(jobs, key=lambda job: (job["state"] != "running", not is_live(job)))
        chosen = {job["id"] for job in by_interest[: max(console.height - _SPARE_LINES, 1)]}
        table = Table.grid(padding=(0, 2))
        table.add_column(no_wrap=True, overflow="ellipsis", max_width=self._title_width)
        table.add_column(no_wrap=True)
        table.add_column(no_wrap=True, overflow="ellipsis", max_width=max(console.width - self._title_width - 16, 1))
        for job in (job for job in jobs if job["id"] in chosen):
            budget = job["budget_seconds"]
            bar = ProgressBar(budget, budget if job["state"] == "succeeded" else job["spent_seconds"], width=12)
            status = Text(wording.status(job), wording.colour(job["state"]))
            table.add_row(Text(wording.one_line(self._titles[job["id"]])), bar, status)
        hidden = f" ({len(jobs) - len(chosen):,} not shown)" if len(jobs) > len(chosen) else ""
        self._live.update(Group(table, Text(wording.tally(jobs) + hidden, "bold")), refresh=True)


@contextmanager
def opened_board(jobs: Mapping[str, Job], titles: Mapping[str, str]) -> Iterator[Board]:
    console = Console(stderr=True)
    if not console.is_interactive:
        yield Board(jobs, titles)
        return
    # No refreshing thread: it would take a core from the kernel that is being timed.
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        bars = _Bars(jobs, titles, live)
        bars.show()
        yield bars
