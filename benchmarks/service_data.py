"""Fills a database in bulk, as if a fleet had tuned for months: a key for each job, and a schedule for each winner."""

import hashlib
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Final

from sqlalchemy import Connection, insert, text, update
from sqlalchemy.orm import Session

import loopwright as lw
from loopwright_compiler import COMPILER_VERSION, translate_schedule
from loopwright_runtime import library
from loopwright_service import sources
from loopwright_store import Hardware, Key, Store
from loopwright_store.database import Database
from loopwright_store.dialects import connect
from loopwright_store.models import Base

HARDWARE: Final = Hardware("cpu:x86-64-v3", "zen3", 8)
OPERATORS: Final = ("dense", "dense_gelu", "dense_relu", "batched_matmul", "softmax", "layer_norm", "attention")
LONG_JOB_TRIALS: Final = 1000

_STATES: Final = ("succeeded",) * 17 + ("failed", "cancelled", "queued")
_TABLES: Final = ("keys", "artifacts", "signatures", "jobs", "winners", "revocations")
_BATCH_JOBS: Final = 5000
_RANGE: Final = (1, 512)

_TRIALS: Final = """
    WITH RECURSIVE numbers(number) AS (SELECT 1 UNION ALL SELECT number + 1 FROM numbers WHERE number < {most})
    INSERT INTO trials (job_id, number, key_id, chip, outcome, seconds, elapsed_seconds, knobs, schedule)
    SELECT id, number, key_id, chip, CASE WHEN number % 10 = 0 THEN 'crashed' ELSE 'measured' END,
        CASE WHEN number % 10 = 0 THEN NULL ELSE 0.001 END, number, '{{"tile": "8x32"}}', coalesce(best_schedule, '')
    FROM jobs JOIN numbers ON number <= trials WHERE {which} ORDER BY serial, number
"""

_Rows = dict[str, list[dict[str, Any]]]


@dataclass
class Filled:
    """`served` holds the body of a resolve for each key that has a winner. For a range, it asks for a size inside."""

    token: str
    jobs: int
    winners: int = 0
    revocations: int = 0
    served: list[dict[str, Any]] = field(default_factory=list)
    operator: str = ""
    long_job: str = ""
    long_history: dict[str, Any] = field(default_factory=dict)


def fill(url: str, jobs: int, trials_per_job: int) -> Filled:
    with Store(url) as store:
        for name in OPERATORS:
            store.operators.add(sources.stored(library.source(name)))
        for _ in range(8):
            store.workers.register(HARDWARE)
        filled = Filled(store.tokens.create("benchmark", "submit")[1], jobs)
    draws = random.Random(0)
    database = connect(url)
    tables = Base.metadata.tables
    for first in range(1, jobs + 1, _BATCH_JOBS):
        rows: _Rows = defaultdict(list)
        for serial in range(first, min(first + _BATCH_JOBS, jobs + 1)):
            _add_job(rows, filled, serial, trials_per_job, draws)
        with _bulk(database) as session:
            for name in filter(rows.get, _TABLES):
                session.execute(insert(tables[name]), rows[name])
    with _bulk(database) as session:
        spreads = [
            {"operator_id": _operator(name).id, "names": _operator(name).sizes[0].size.name} for name in OPERATORS
        ]
        session.execute(insert(tables["spreads"]), spreads)
        session.execute(update(tables["workers"]).values(expires_at=time.time() + 24 * 60 * 60))
        session.execute(text(_TRIALS.format(most=LONG_JOB_TRIALS, which="serial = 1")))
        session.execute(text(_TRIALS.format(most=trials_per_job, which="serial > 1")))
    if database.engine.name == "postgresql":
        with database.engine.connect() as connection:
            _catch_up(connection)
    database.close()
    return filled


@contextmanager
def _bulk(database: Database) -> Iterator[Session]:
    with database.migration() as session:
        if database.engine.name == "postgresql":  # Checking foreign keys would take longer than all the rest.
            session.execute(text("SET LOCAL session_replication_role = replica"))
        yield session


def _add_job(rows: _Rows, filled: Filled, serial: int, trials: int, draws: random.Random) -> None:
    """The first job is long, with many winners. One key in ten has a range, and one in twenty is held."""
    name = OPERATORS[serial % len(OPERATORS)]
    operator, source, job_id = _operator(name), library.source(name), f"{serial:016x}"
    first, second, *others = [each.size.name for each in operator.sizes if each.default is None]
    asked = {first: draws.randint(*_RANGE), second: 16 + serial} | dict.fromkeys(others, 64)
    defaults = {each.size.name: each.default for each in operator.sizes if each.default is not None}
    is_range = serial > 1 and draws.random() < 0.1
    key = Key(operator.id, defaults | asked | ({first: _RANGE} if is_range else {}), HARDWARE.isa, HARDWARE.threads)
    state = "succeeded" if serial == 1 else draws.choice(_STATES)
    common = {"operator_id": operator.id, "chip": HARDWARE.chip, "key_id": serial, "created_at": 1.7e9 + serial}
    identity = {"problem": key.problem, "outline": key.outline(key.ranged), "sizes": key.sizes, "constant": []}
    hardware = {"isa": key.isa, "threads": key.threads, "numerics": key.numerics}
    rows["keys"].append({"id": serial, "operator_id": operator.id, **identity, **hardware})

    best: dict[str, Any] = dict.fromkeys(("best_artifact", "best_seconds", "best_schedule"))
    wins = 0 if state != "succeeded" else 100 if serial == 1 else draws.choice((1, 1, 2))
    for turns_left in reversed(range(wins)):
        filled.winners += 1
        data = f"kernel {filled.winners}".encode()
        sha256, schedule = hashlib.sha256(data).hexdigest(), _schedule(name, draws, variants=4 if is_range else 1)
        rows["artifacts"].append(
            {"sha256": sha256, "compiler_version": COMPILER_VERSION, "created_at": 0, "data": data}
        )
        rows["signatures"].append({"artifact": sha256, "signature": f"lwsig1:{sha256[:16]}:{'A' * 86}=="})
        evidence = {"format": 1, "checks": ["reference", "baseline", "guard_bands", "fresh_inputs"], "samples": 21}
        kernel = {"artifact_sha256": sha256, "seconds": 0.001, "schedule": schedule, "evidence": evidence}
        standing = {"replaced_at": 1.8e9 if turns_left else None, "held": not turns_left and draws.random() < 0.05}
        rows["winners"].append({**common, **kernel, **standing, "job_id": job_id, "checked_by": COMPILER_VERSION})
        best = {"best_artifact": sha256, "best_seconds": 0.001, "best_schedule": schedule}
        if turns_left and draws.random() < 0.05:
            filled.revocations += 1
            rows["revocations"].append({"artifact_sha256": sha256, "reason": "slow", "unseated": 0, "created_at": 0})
    if wins:
        filled.served.append({"source": source, "sizes": asked})
    if serial == 1:
        filled.operator, filled.long_job, filled.long_history = operator.id, job_id, filled.served[0]
    request = {"request": key.problem, "queue": key.isa, "priority": 0, "budget_seconds": 30, "ranges": {}}
    progress = {"state": state, "trials": LONG_JOB_TRIALS if serial == 1 else trials, **best}
    rows["jobs"].append(
        {**common, **request, **progress, "serial": serial, "id": job_id, "name": name, "source": source}
    )


def _operator(name: str) -> Any:
    return sources.parse(library.source(name))


def _schedule(name: str, draws: random.Random, variants: int) -> str:
    """The operator's default schedule with other factors, so that no cache of whole schedules can help."""
    steps = re.sub(r"(?<=, )[0-9]+(?=\))", lambda _: str(draws.randint(1, 64)), _default_schedule(name))
    return steps if variants == 1 else "".join(_variants(name, draws, variants))


def _variants(name: str, draws: random.Random, count: int) -> Iterator[str]:
    size = _operator(name).sizes[0].size.name
    for number in range(count):
        yield (
            "else:\n" if number == count - 1 else f"{'elif' if number else 'if'} 1 <= {size} <= {4 ** (number + 1)}:\n"
        )
        yield from (f"    {line}\n" for line in _schedule(name, draws, 1).splitlines())


@cache
def _default_schedule(name: str) -> str:
    source, operator = library.source(name), _operator(name)
    kernel = lw.build(source, sizes={each.size.name: each.default or 64 for each in operator.sizes})
    return translate_schedule(kernel.schedule, operator, sources.parse(sources.stored(source).canonical_source))


def _catch_up(connection: Connection) -> None:
    """What PostgreSQL would have done by itself, had the rows come one by one."""
    for table, column in (("keys", "id"), ("jobs", "serial")):
        connection.execute(
            text(f"SELECT setval(pg_get_serial_sequence('{table}', '{column}'), max({column})) FROM {table}")
        )
    connection.execute(text("VACUUM ANALYZE"))
    connection.execute(text("CHECKPOINT"))
