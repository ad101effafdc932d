"""Bringing a database to this release's schema."""

import sqlite3
from contextlib import closing
from pathlib import Path

from filelock import FileLock
from sqlalchemy import inspect, text

import loopwright_migrations
from loopwright_store.database import Database
from loopwright_store.errors import DatabaseError, UnknownSchemaError


def migrate(database: Database) -> None:
    """Create or upgrade the database. Any number of processes may do so at once."""
    path = Path(str(database.url.database))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Reads wait too: SQLite does not apply its busy timeout to every step of a switch to WAL.
        with FileLock(f"{path.resolve()}.lock"):
            current = is_current(database)
            with closing(database.engine.raw_connection()) as connection:
                connection.cursor().execute("PRAGMA journal_mode = WAL")
            if not current:
                with database.write() as session:
                    loopwright_migrations.upgrade(session.connection())
    except (OSError, sqlite3.Error) as error:
        raise DatabaseError(f"cannot open the database {path}: {error}") from error


def is_current(database: Database) -> bool:
    """Whether the schema is this release's. Raises if no migration of ours could make it so."""
    with database.read() as session:
        tables = inspect(session.connection()).get_table_names()
        if not tables:
            return False
        revision = (
            session.scalar(text("SELECT version_num FROM alembic_version")) if "alembic_version" in tables else None
        )
    if revision is None:
        raise UnknownSchemaError(f"the database {database.url.database} belongs to another program; name a new file")
    if revision not in loopwright_migrations.REVISIONS:
        raise UnknownSchemaError(
            f"the database {database.url.database} comes from a newer release of Loopwright (its schema is "
            f"{revision}, and this release knows up to {loopwright_migrations.REVISIONS[-1]}); "
            "upgrade Loopwright, or set LOOPWRIGHT_HOME to another folder"
        )
    return bool(revision == loopwright_migrations.REVISIONS[-1])
