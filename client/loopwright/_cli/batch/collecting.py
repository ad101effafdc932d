"""Saving a batch's kernels in a folder, with a lock file that pins them."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Final

from loopwright._cli import files
from loopwright._cli.batch.venue import Job, Venue
from loopwright._cli.failures import UsageError
from loopwright._cli.fetching import read_lock
from loopwright._client.key import Key
from loopwright._client.lock import Entry, Lock
from loopwright_runtime.errors import ArtifactError
from loopwright_runtime.names import in_ascii

LOCK_NAME: Final = "loopwright.lock"

_LONGEST_STEM: Final = 120


@dataclass(frozen=True, slots=True)
class Saved:
    path: Path
    artifact: str
    seconds: float


def prepare(folder: Path) -> None:
    """Find out now, not when the night is over."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"cannot make the folder {folder}: {error.strerror}; name another with --out") from None
    files.check_writable(folder / LOCK_NAME, [])
    _pinned(folder)


def collect(venue: Venue, jobs: Iterable[Job], folder: Path) -> dict[str, Saved | ArtifactError]:
    """By job, for those that have a kernel. The lock file keeps what it pins for other keys."""
    outcomes, entries = dict[str, Saved | ArtifactError](), []
    try:
        for job in (job for job in jobs if job["best"] or job["state"] == "succeeded"):
            try:
                artifact, pin, seconds = venue.kernel(job)
            except ArtifactError as error:
                outcomes[job["id"]] = error
                continue
            key = Key.from_json(job)
            path = folder / _file_name(job["name"], key)
            if not (path.is_file() and path.read_bytes() == artifact.to_bytes()):
                artifact.save(path)
            entries.append(Entry(job["name"], key, replace(pin, file=path.name)))
            outcomes[job["id"]] = Saved(path, pin.artifact, seconds)
    finally:  # A file that has been replaced must not stay pinned to its old hash.
        Lock(folder / LOCK_NAME, [*_pinned(folder), *entries]).write()
    return outcomes


def _pinned(folder: Path) -> list[Entry]:
    return read_lock(folder / LOCK_NAME).entries if (folder / LOCK_NAME).exists() else []


def _file_name(name: str, key: Key) -> str:
    """It depends on the key alone, so a faster kernel takes the place of the one before."""
    sizes = (in_ascii(size) + (f"{low}to{high}" if high > low else str(low)) for size, (low, high) in key.sizes)
    digest = hashlib.sha256(json.dumps(key.to_json(), sort_keys=True).encode()).hexdigest()
    return f"{'-'.join([in_ascii(name), *sizes]):.{_LONGEST_STEM}}-{digest[:10]}.lwk"
