"""Connections, transactions and the clock: all that is particular to SQLite, apart from migrating."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Final

from sqlalchemy import URL, Connection, create_engine, event, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from loopwright_store.errors import DatabaseError

_BUSY_SECONDS: Final = 30
_NOW: Final = text("SELECT (julianday('now') - 2440587.5) * 86400.0")


def now(session: Session) -> float:
    """Seconds since the epoch by the database's clock, the only one that all workers share."""
    return float(session.execute(_NOW).scalar_one())


def _configure(connection: sqlite3.Connection, _: object) -> None:
    # Left to itself, the driver would run SELECT and DDL outside any transaction.
    connection.isolation_level = None
    connection.execute("PRAGMA foreign_keys = ON")


def _begin(connection: Connection) -> None:
    # A transaction that reads and then writes fails at once if another wrote meanwhile, so a writer locks first.
    connection.exec_driver_sql("BEGIN IMMEDIATE" if connection.get_execution_options().get("writes") else "BEGIN")


class Database:
    def __init__(self, url: URL) -> None:
        self.url = url
        # No cap on connections: readers must not wait in the pool behind writers that wait for the lock.
        self.engine = create_engine(url, connect_args={"timeout": _BUSY_SECONDS}, pool_size=8, max_overflow=-1)
        event.listen(self.engine, "connect", _configure)
        event.listen(self.engine, "begin", _begin)
        self._writer = self.engine.execution_options(writes=True)
        self._process = os.getpid()

    def read(self) -> AbstractContextManager[Session]:
        """A snapshot, which neither waits for a writer nor holds one up."""
        return self._transaction(writes=False)

    def write(self) -> AbstractContextManager[Session]:
        return self._transaction(writes=True)

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def _transaction(self, writes: bool) -> Iterator[Session]:
        if self._process != os.getpid():  # Connections do not survive a fork.
            self.engine.dispose(close=False)
            self._process = os.getpid()
        try:
            with Session(self._writer if writes else self.engine) as session, session.begin():
                yield session
        except DBAPIError as error:
            raise DatabaseError(f"cannot use the database {self.url.database}: {error.orig}") from error
