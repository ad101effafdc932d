"""Bringing a database to this release's schema."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from sqlalchemy import inspect, text
from sqlalchemy.orm import Session

import loopwright_migrations
from loopwright_store.database import Database, database_of
from loopwright_store.dialects import connect
from loopwright_store.errors import DatabaseError, UnknownSchemaError

_PRESENT: Final = loopwright_migrations.REVISIONS[-1]


@dataclass(frozen=True, slots=True)
class Migration:
    """`before` is the revision that was found: None in an empty database, and `after` if there was nothing to do."""

    database: str
    before: str | None
    after: str


def migrate(database: str | Path | None = None) -> Migration:
    """Create or upgrade a database, named as for `Store`. Any number of processes may do so at once."""
    opened = connect(database)
    try:
        return Migration(opened.name, prepare(opened, may_upgrade=True), _PRESENT)
    finally:
        opened.close()


def examine(database: str | Path | None = None) -> Migration:
    """What `migrate` would do. Nothing is created or changed."""
    opened = connect(database)
    try:
        if opened.url.get_backend_name() == "sqlite" and not os.path.exists(opened.name):  # noqa: PTH110 - never raises
            return Migration(opened.name, None, _PRESENT)
        with opened.read() as session:
            return Migration(opened.name, _revision(session), _PRESENT)
    finally:
        opened.close()


def prepare(database: Database, *, may_upgrade: bool) -> str | None:
    """Give the database this release's schema, and say which it had. An empty one always gets it."""
    with database.opening():
        with database.read() as session:
            found = _revision(session)
        if found == _PRESENT:
            return found
        with database.migration() as session:
            found = _revision(session)  # Another process may have been first.
            if found not in (None, _PRESENT) and not may_upgrade:
                raise DatabaseError(
                    f"the database {database.name} has the schema of an earlier release ({found}, and this one needs "
                    f"{_PRESENT}); stop that release's servers and workers, then run `loopwright migrate`"
                )
            if found != _PRESENT:
                loopwright_migrations.upgrade(session.connection())
            return found


def is_current(database: Database) -> bool:
    """Whether the schema is this release's. Raises if no migration of ours could make it so."""
    with database.read() as session:
        return _revision(session) == _PRESENT


def _revision(session: Session) -> str | None:
    name = database_of(session).name
    tables = inspect(session.connection()).get_table_names()
    if not tables:
        return None
    query = text("SELECT version_num FROM alembic_version")
    revision: str | None = session.scalar(query) if "alembic_version" in tables else None
    if revision is None or not (revision.isdigit() or "winners" in tables):
        raise UnknownSchemaError(f"the database {name} belongs to another program; name a new, empty one")
    if revision not in loopwright_migrations.REVISIONS:
        raise UnknownSchemaError(
            f"the database {name} comes from a newer release of Loopwright (its schema is {revision}, and this release "
            f"knows up to {_PRESENT}); upgrade Loopwright, or name another database with LOOPWRIGHT_HOME or "
            "LOOPWRIGHT_DATABASE_URL"
        )
    return revision
