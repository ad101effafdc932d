"""Showing a running job on standard error: one live line on a terminal, plain lines anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Final

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from loopwright._cli.summary import duration, gain, trials

if TYPE_CHECKING:
    from loopwright_workers.jobs.here import Progress

_QUIET_SECONDS: Final = 10


@contextmanager
def progress_display(title: str) -> Iterator[Callable[[Progress], None]]:
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _PlainLines(title)
        return
    heading = Text(f"Tuning {title}", style="bold")

    def show(progress: Progress) -> None:
        row = Table.grid(padding=(0, 2))
        row.add_row(ProgressBar(progress.budget_seconds, progress.elapsed_seconds, width=20), Text(_status(progress)))
        live.update(Group(heading, row), refresh=True)

    # No refreshing thread: it would take a core from the kernel that is being timed.
    with Live(heading, console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        live.refresh()
        yield show


class _PlainLines:
    """Prints when there is a new best or a new phase, and now and then besides."""

    def __init__(self, title: str) -> None:
        self._title = title
        self._shown: Progress | None = None

    def __call__(self, progress: Progress) -> None:
        shown = self._shown
        if shown is None:
            print(f"Tuning {self._title}", file=sys.stderr)
        elif progress.elapsed_seconds - shown.elapsed_seconds < _QUIET_SECONDS and not _is_news(shown, progress):
            return
        self._shown = progress
        print(_status(progress), file=sys.stderr)


def _is_news(shown: Progress, progress: Progress) -> bool:
    if "waiting" in (shown.phase, progress.phase) and shown.phase != progress.phase:
        return True
    best = progress.best_seconds
    return best is not None and (shown.best_seconds is None or best < 0.97 * shown.best_seconds)


def _status(progress: Progress) -> str:
    clock = f"{progress.elapsed_seconds:5.1f} of {progress.budget_seconds:g} s"
    if progress.phase == "waiting":
        return f"{clock}  waiting for another job"
    if progress.best_seconds is None:
        return f"{clock}  checking the first kernel"
    best = f"best {duration(progress.best_seconds)}"
    if progress.default_seconds and progress.best_seconds:
        best += f", {gain(progress.best_seconds, 'the default', progress.default_seconds)}"
    return f"{clock}  {trials(progress.outcomes)}  {best}"
