"""How these commands end. docs/batch.md lists the exit codes."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Final, NoReturn

from loopwright._cli.batch.following import Ending
from loopwright._cli.batch.rows import FaultsError
from loopwright._cli.failures import BAD_INPUT, FAILED, INTERRUPTED, printable
from loopwright._cli.remote import blaming_flags
from loopwright._cli.summary import count
from loopwright._client.connection import RequestError

AWAY: Final = 3
TIMED_OUT: Final = 124

_CODES: Final = {"away": AWAY, "timed_out": TIMED_OUT, "interrupted": INTERRUPTED}
_CAUSES: Final = {"away": "The service is away", "timed_out": "The timeout ran out", "interrupted": "Interrupted"}


@contextmanager
def reporting(*, as_json: bool) -> Iterator[None]:
    """The failures that only these commands have. SIGTERM, by which CI ends a step, is taken as Ctrl-C."""

    def fail(code: int, message: str, **details: object) -> NoReturn:
        print(printable(f"loopwright: error: {message}"), file=sys.stderr)
        if as_json:
            print(json.dumps({"error": {"message": message, **details}}))
        sys.exit(code)

    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with blaming_flags():
            yield
    except FaultsError as error:
        for fault in error.faults:
            print(printable(f"{fault.place}: error: {fault.message}".replace("\n", "\\n")), file=sys.stderr)
        faults = [{"file": str(at.place.file), "line": at.place.line, "message": at.message} for at in error.faults]
        fail(BAD_INPUT, f"{count(len(faults), 'fault')}, so nothing was submitted", faults=faults)
    except RequestError as error:
        if not error.may_pass:
            raise
        fail(AWAY, str(error))
    finally:
        signal.signal(signal.SIGTERM, previous)


def end(ending: Ending, *, has_failures: bool, again: bool = False) -> None:
    if ending != "ended":
        how = "without --again" if again else "again"
        print(f"{_CAUSES[ending]}. Run the same command {how} to pick up from here.", file=sys.stderr)
        sys.exit(_CODES[ending])
    if has_failures:
        sys.exit(FAILED)
