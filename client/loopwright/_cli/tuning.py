"""`loopwright tune`."""

import json
import os
import signal
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from loopwright._building import pose
from loopwright._cli import summary
from loopwright._cli.failures import INTERRUPTED, UsageError
from loopwright._cli.progress import progress_display
from loopwright._tuning import run_job
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.host import resolve_target

# Far more than an operator may be, so that the language's own limit is what a user hears of.
_MOST_CHARACTERS_READ: Final = 1 << 20


@dataclass(frozen=True, slots=True)
class Request:
    file: Path
    sizes: dict[str, int]
    target: str
    threads: int | None
    budget_seconds: float
    constant: list[str]
    ranges: dict[str, tuple[float, float]]
    inputs: Path | None
    out: Path


def run(request: Request, *, as_json: bool) -> None:
    source = _read_operator(request.file)
    problem = pose(source, request.sizes, request.constant)
    problem.require_all_sizes()
    target = resolve_target(request.target, request.threads)
    if request.inputs and not request.inputs.exists():
        raise UsageError(f"cannot read {request.inputs}: No such file or directory")
    _check_writable(request.out, sources=[path for path in (request.file, request.inputs) if path])

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with progress_display(summary.title(problem, target)) as show:
        result = run_job(
            source,
            problem,
            target,
            request.budget_seconds,
            request.ranges,
            request.inputs,
            time_plain_loops=True,
            on_progress=show,
        )
    result.artifact.save(request.out)
    if as_json:
        print(json.dumps(summary.document(problem, target, result, request.out), indent=2))
    else:
        print(summary.text(problem, target, result, request.out))
    if result.ending == "interrupted":
        sys.exit(INTERRUPTED)


def _read_operator(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(_MOST_CHARACTERS_READ)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise OperatorError("the file is not UTF-8 text; save it as UTF-8") from None


def _check_writable(out: Path, sources: list[Path]) -> None:
    """Find out now, not when the budget is spent."""
    try:
        if out.is_dir():
            raise UsageError(f"cannot write {out}: it is a folder; name a file, such as {out / 'kernel.lwk'}")
        if out.exists() and any(out.samefile(source) for source in sources):
            raise UsageError(f"cannot write {out}: this job reads that file; name another with --out")
        if out.is_file() or not out.exists():
            tempfile.TemporaryFile(dir=Path(os.path.realpath(out)).parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}; name another place with --out") from None
