"""Turning a failure into one message and an exit code. docs/cli.md lists the codes."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final, NoReturn

from loopwright_runtime.errors import Error, ScheduleError, SourceError, TargetError

FAILED: Final = 1
BAD_INPUT: Final = 2
INTERRUPTED: Final = 130

DEFAULT_SCHEDULE: Final = "<default schedule>"


class UsageError(Error):
    """A flag or a file that the command cannot use."""


@contextmanager
def reporting_failures(
    operator: Path | None = None, schedule: Path | None = None, *, as_json: bool = False
) -> Iterator[None]:
    """`operator` and `schedule` are the files that a `SourceError` may speak of."""

    def fail(code: int, cause: str, where: str = "loopwright", **details: object) -> NoReturn:
        print(printable(f"{where}: error: {cause}"), file=sys.stderr)
        if as_json:
            print(json.dumps({"error": {"message": cause, **details}}))
        sys.exit(code)

    try:
        yield
    except SourceError as error:
        file = (schedule or DEFAULT_SCHEDULE) if isinstance(error, ScheduleError) else operator
        where = location(file, error.line, error.column)
        fail(BAD_INPUT, error.cause, where, file=str(file), line=error.line, column=error.column)
    except (UsageError, TargetError) as error:
        fail(BAD_INPUT, str(error))
    except Error as error:
        fail(FAILED, str(error))
    except BrokenPipeError:
        raise  # Typer ends quietly, as a pipeline expects.
    except OSError as error:
        fail(FAILED, f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        fail(INTERRUPTED, "interrupted")


def location(file: Path | str | None, line: int | None, column: int | None) -> str:
    return ":".join(str(part) for part in (file, line, column) if part is not None)


def printable(text: str) -> str:
    """Users' text, with whatever a terminal would obey or could not show written as an escape."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
