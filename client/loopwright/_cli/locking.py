"""`loopwright lock`."""

import sys
from pathlib import Path
from typing import Any

from loopwright._cli import files, options
from loopwright._cli.failures import UsageError, printable
from loopwright._cli.fetching import read_lock
from loopwright._cli.remote import blaming_flags, connected, report
from loopwright._client.key import Key
from loopwright._client.lock import Entry, Lock
from loopwright._client.settings import open_supply
from loopwright._client.supply import Pin
from loopwright_runtime.errors import TuningError


def add(
    path: Path, key: dict[str, Any], budget: str, url: str | None, public_key: str | None, *, as_json: bool
) -> None:
    seconds = options.budget(budget)
    _entries_in(path)
    files.check_writable(path, [])
    with connected(url, public_key) as client:
        if (winner := client.resolve(**key)) is None:
            job = client.submit(**key, budget=seconds)
            print(printable(f"Tuning {job.name} first, as the job {job.id}. {job.waiting or ''}"), file=sys.stderr)
            job = client.wait(job)
            if (winner := client.resolve(**key)) is None:
                raise TuningError(f"the job {job.id} found no kernel: {job.error or f'it is {job.state}'}")
        name = client.fetch(winner).name
    # The winner may serve a wider range. The entry is for the sizes asked for, so that the next lock replaces it.
    sizes = Key(
        winner.operator, (), winner.target, winner.threads or 1, tuple(sorted(winner.constant)), winner.numerics
    )
    entry = Entry(name, sizes.at({**winner.sizes, **key["sizes"]}), Pin(winner.artifact, winner.signature))
    _write(path, _entries_in(path), [entry], as_json)


def update(path: Path, url: str | None, public_key: str | None, *, has_key_flags: bool, as_json: bool) -> None:
    if has_key_flags:
        raise UsageError("name the operator that these flags are for, or leave them out to update every key")
    before, after = read_lock(path).entries, []
    with blaming_flags():
        supply = open_supply(url, public_key=public_key)
        for entry in before:
            answer = supply.connection.send("POST", "/v1/kernels/resolve", entry.key.to_json() | {"queue": False})
            pin = Pin.from_json(answer.json())
            supply.get(pin, entry.key)
            after.append(Entry(entry.name, entry.key, pin))
    _write(path, before, after, as_json)


def _entries_in(path: Path) -> list[Entry]:
    return read_lock(path).entries if path.exists() else []


def _write(path: Path, before: list[Entry], pinned: list[Entry], as_json: bool) -> None:
    Lock(path, [*before, *pinned]).write()
    earlier = {entry.key: entry.pin.artifact for entry in before}
    lines = []
    for entry in pinned:
        was = earlier.get(entry.key)
        change = "new" if was is None else "unchanged" if was == entry.pin.artifact else f"was {was[:12]}"
        lines.append(f"{entry.pin.artifact[:12]}  {entry.name} ({entry.key}): {change}")
    kernels = [{**entry.to_json(), "previous": earlier.get(entry.key)} for entry in pinned]
    report({"path": str(path), "kernels": kernels}, "\n".join([*lines, f"Wrote {path}"]), as_json=as_json)
