"""The embedded database: one file, with one writer at a time."""

import errno
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from filelock import FileLock
from sqlalchemy import URL, Connection, Double, event, literal, literal_column
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from loopwright_store.database import WAIT_SECONDS, Access, Database
from loopwright_store.delivery import Delivery
from loopwright_store.errors import DatabaseError, DatabaseUnavailableError


class Sqlite(Database):
    clock = literal_column("(julianday('now') - 2440587.5) * 86400.0", Double)
    started_at = literal(0.0)
    delivery = Delivery()
    upgrades_when_opened = True

    def __init__(self, url: URL) -> None:
        # No cap on connections: readers must not wait in the pool behind writers that wait for the lock.
        super().__init__(url, str(url.database), connect_args={"timeout": WAIT_SECONDS}, pool_size=8, max_overflow=-1)
        event.listen(self.engine, "connect", _configure)

    @contextmanager
    def opening(self) -> Iterator[None]:
        path = Path(self.name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            # Reads wait too: SQLite does not apply its busy timeout to every step of a switch to WAL.
            with FileLock(f"{path.resolve()}.lock"):
                yield
                # Last, since a file that turns out not to be ours must stay as it was.
                with closing(self.engine.raw_connection()) as connection:
                    connection.cursor().execute("PRAGMA journal_mode = WAL")
        except (OSError, sqlite3.Error) as error:
            kind = DatabaseUnavailableError if _is_passing(error) else DatabaseError
            raise kind(f"cannot open the database {path}: {error}") from error

    def migration(self) -> AbstractContextManager[Session]:
        return self.write()

    def _begin(self, connection: Connection, access: Access) -> None:
        # A transaction that reads and then writes fails at once if another wrote meanwhile, so a writer locks first.
        connection.exec_driver_sql("BEGIN" if access == "read" else "BEGIN IMMEDIATE")

    def _may_pass(self, error: DBAPIError) -> bool:
        return _is_passing(error.orig)


def _is_passing(error: BaseException | None) -> bool:
    if isinstance(error, OSError):
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_FULL", "SQLITE_IOERR"))


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # Left to itself, the driver would run SELECT and DDL outside any transaction.
    connection.isolation_level = None
    connection.execute("PRAGMA foreign_keys = ON")
