"""Lock files: one artifact's hash for each key. docs/serving.md states the format."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Final, Self

from loopwright._client.key import Key
from loopwright._client.supply import Pin
from loopwright_runtime.errors import ArtifactError
from loopwright_runtime.files import write_atomically
from loopwright_runtime.numerics import known_numerics

FORMAT_VERSION: Final = 1
MOST_BYTES: Final = 16 << 20


@dataclass(frozen=True, slots=True)
class Entry:
    name: str
    """The operator's, for people."""
    key: Key
    pin: Pin

    @classmethod
    def from_json(cls, fields: Any) -> Self:
        key = Key.from_json(fields)
        known_numerics(key.numerics)
        return cls(str(fields.get("name") or key.operator), key, Pin.from_json(fields))

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, **self.key.to_json(), **self.pin.to_json()}


class Lock:
    def __init__(self, path: str | os.PathLike[str], entries: Iterable[Entry]) -> None:
        """Of entries with one key, the last stands."""
        self.path = Path(path).absolute()
        by_key = {entry.key: entry for entry in entries}
        self.entries = sorted(by_key.values(), key=_order)

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        with Path(path).open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        try:
            return cls(path, _entries(data))
        except (ValueError, RecursionError) as error:
            raise ArtifactError(f"cannot use the lock file {path}: {error}") from None

    def write(self) -> None:
        document = {"format_version": FORMAT_VERSION, "kernels": [entry.to_json() for entry in self.entries]}
        write_atomically(self.path, f"{json.dumps(document, indent=2)}\n".encode())

    def choose(self, key: Key, targets: Iterable[str], *, any_threads: bool) -> list[Entry]:
        """The entries for a key's problem on the hardware that suits best, narrowest first.

        `targets` are those that would do, best first. A kernel for more threads than there are runs on those there are.
        """
        ranks = {target: rank for rank, target in enumerate(targets)}
        usable = [
            entry
            for entry in self.entries
            if entry.key.target in ranks
            and (any_threads or entry.key.threads == key.threads)
            and (entry.key.covers(wanted := on_hardware_of(entry, key)) or wanted.covers(entry.key))
        ]

        def preference(entry: Entry) -> tuple[int, ...]:
            return ranks[entry.key.target], abs(entry.key.threads - key.threads), entry.key.shapes

        return sorted(usable, key=preference)


def on_hardware_of(entry: Entry, key: Key) -> Key:
    return replace(key, target=entry.key.target, threads=entry.key.threads)


def _order(entry: Entry) -> tuple[object, ...]:
    key = entry.key
    return entry.name, key.operator, key.sizes, key.constant, key.numerics, key.target, key.threads


def _entries(data: bytes) -> list[Entry]:
    if len(data) > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 20} MiB")
    try:
        document = json.loads(data)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})") from None
    match document:
        case {"format_version": int(version)} if version > FORMAT_VERSION:
            raise ValueError(
                f"it has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade Loopwright"
            )
        case {"format_version": int(), "kernels": [*items]}:
            pass
        case _:
            raise ValueError(
                "it needs a whole number in format_version and a list in kernels, as `loopwright lock` writes"
            )
    entries: dict[Key, Entry] = {}
    for number, item in enumerate(items, 1):
        try:
            entry = Entry.from_json(item)
        except ValueError as error:
            raise ValueError(f"kernel {number}: {error}") from None
        if entries.setdefault(entry.key, entry).pin.artifact != entry.pin.artifact:
            raise ValueError(f"it pins two artifacts for {entry.name} ({entry.key}); keep one")
    return list(entries.values())
