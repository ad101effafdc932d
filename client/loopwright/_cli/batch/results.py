"""The summary of a batch, for programs: a record for each order."""

import csv
import io
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from loopwright._cli import files
from loopwright._cli.batch import wording
from loopwright._cli.batch.collecting import Saved
from loopwright._cli.batch.orders import Order
from loopwright._cli.batch.venue import Job
from loopwright._cli.failures import UsageError
from loopwright_runtime.errors import ArtifactError
from loopwright_runtime.files import write_atomically

FORMAT_VERSION: Final = 1

_FORMULA_STARTS: Final = ("=", "+", "-", "@")


def planned(order: Order) -> dict[str, Any]:
    asked = order.to_json()
    return {
        "file": str(order.place.file),
        "line": order.place.line,
        "name": order.name,
        "operator": order.operator.id,
        **{name: asked[name] for name in ("sizes", "target", "threads", "constant", "numerics", "budget_seconds")},
    }


def record(order: Order, job: Job, outcome: Saved | ArtifactError | None) -> dict[str, Any]:
    """What was saved may be another kernel than the job's own: a later winner, or one that is held."""
    best = job["best"] or {}
    if isinstance(outcome, Saved) and outcome.artifact != best.get("artifact"):
        best = {"artifact": outcome.artifact, "seconds": outcome.seconds}
    return planned(order) | {
        "target": job["target"],
        "threads": job["threads"],
        "job": job["id"],
        "state": job["state"],
        "trials": job["trials"],
        "seconds": best.get("seconds"),
        "default_seconds": job["default_seconds"],
        "speedup": wording.speedup(job | {"best": best}),
        "artifact": best.get("artifact"),
        "path": str(outcome.path) if isinstance(outcome, Saved) else None,
        "error": str(outcome) if isinstance(outcome, ArtifactError) else job["error"],
    }


def summary(jobs: list[dict[str, Any]], *, queued: int, lock: str | None) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "jobs": jobs, "queued": queued, "lock": lock}


def check_destination(path: Path, inputs: Sequence[Path]) -> None:
    if path.suffix.lower() not in (".csv", ".json"):
        raise UsageError(f"--summary takes a file that ends in .csv or .json, not {path}")
    with suppress(OSError):  # The next check says what is wrong.
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        files.check_writable(path, list(inputs))
    except UsageError as error:
        raise UsageError(str(error).replace("--out", "--summary")) from None


def save(path: Path, document: dict[str, Any]) -> None:
    text = f"{json.dumps(document, indent=2)}\n" if path.suffix.lower() == ".json" else _sheet(document["jobs"])
    write_atomically(path, text.encode())


def _sheet(records: Sequence[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for each in records:
        flat = each | {"sizes": wording.sizes(each["sizes"]), "constant": " ".join(each["constant"])}
        writer.writerow({name: _inert(value) for name, value in flat.items()})
    return text.getvalue()


def _inert(value: object) -> object:
    """A spreadsheet runs a text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = wording.one_line(value)
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text
