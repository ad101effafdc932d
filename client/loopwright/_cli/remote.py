"""What the commands that speak to the service share."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from loopwright._cli import files, options
from loopwright._cli.failures import UsageError, printable
from loopwright._client.client import Client
from loopwright._client.connection import RequestError
from loopwright_runtime.errors import OperatorError


def read_key(
    file: Path, sizes: list[str] | None, constant: list[str] | None, target: str, threads: int | None, numerics: str
) -> dict[str, Any]:
    """The arguments that name a key to a `Client`."""
    return {
        "source": files.read_text(file, OperatorError),
        "sizes": options.sizes(sizes or ()),
        "constant": options.names(constant or ()),
        "target": target,
        "threads": threads,
        "numerics": options.numerics(numerics),
    }


@contextmanager
def connected(url: str | None, public_key: str | None = None) -> Iterator[Client]:
    with blaming_flags(), Client(url, public_key=public_key) as client:
        yield client


@contextmanager
def blaming_flags() -> Iterator[None]:
    """What Python callers would have passed wrongly came from a flag or a setting."""
    try:
        yield
    except ValueError as error:
        raise UsageError(str(error)) from None
    except RequestError as error:
        if error.status == 422:
            raise UsageError(str(error)) from None
        raise


def no_such_jobs(ids: list[str]) -> UsageError:
    return UsageError(f"there is no job {', '.join(map(repr, ids[:5]))}; `loopwright jobs` lists the jobs")


def report(document: object, text: str, *, as_json: bool) -> None:
    print(json.dumps(document, indent=2) if as_json else printable(text))
