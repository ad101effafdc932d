"""`loopwright migrate` and `loopwright gc`."""

import json
import re
from dataclasses import asdict
from typing import Final

import loopwright_store
from loopwright._cli.failures import UsageError
from loopwright._cli.stores import opened_store
from loopwright_runtime.errors import ServiceError

_UNIT_SECONDS: Final = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "day": 86_400, "days": 86_400}
_AGE: Final = re.compile(rf"([0-9]{{1,9}}(?:\.[0-9]+)?) *({'|'.join(_UNIT_SECONDS)})")
_LEFTOVERS: Final = {
    "trials": "trials",
    "artifacts": "artifacts that never won",
    "samples": "sample inputs",
    "idempotency_keys": "idempotency keys",
    "deliveries": "finished queue entries",
    "workers": "workers that are gone",
}


def migrate(as_json: bool) -> None:
    try:
        migration = loopwright_store.migrate()
    except loopwright_store.StoreError as error:
        raise ServiceError(str(error)) from None
    if as_json:
        print(json.dumps(asdict(migration)))
    elif migration.before is None:
        print(f"created schema {migration.after} in {migration.database}")
    elif migration.before == migration.after:
        print(f"{migration.database} already has schema {migration.after}")
    else:
        print(f"upgraded {migration.database} from schema {migration.before} to {migration.after}")


def collect(older_than: str, dry_run: bool, as_json: bool) -> None:
    seconds = _age_seconds(older_than)
    with opened_store() as store:
        counts = asdict(store.garbage.collect(seconds, dry_run=dry_run))
    if as_json:
        print(json.dumps({"dry_run": dry_run, **counts}))
        return
    print(f"{'would remove' if dry_run else 'removed'} from {store.name}:")
    for kind, count in counts.items():
        print(f"{count:>11,}  {_LEFTOVERS[kind]}")


def _age_seconds(text: str) -> float:
    """A bare number is refused: whoever means 30 days must not lose all but 30 seconds."""
    age = text.strip().lower()
    if age == "0":
        return 0.0
    if (found := _AGE.fullmatch(age)) is None:
        raise UsageError(f"{text!r} is not an age; give a number and one of the units s, m, h and d, such as 30d")
    return float(found[1]) * _UNIT_SECONDS[found[2]]
