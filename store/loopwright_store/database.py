"""Connections, transactions and the clock. `dialects` has what is particular to each kind of database."""

import json
import os
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, ClassVar, Final, Literal, TypeAlias, TypeVar

from sqlalchemy import URL, ColumnElement, Connection, Executable, Row, create_engine, exc, select
from sqlalchemy.orm import Session

from loopwright_store.errors import DatabaseError, DatabaseUnavailableError

if TYPE_CHECKING:
    from loopwright_store.delivery import Delivery

Access: TypeAlias = Literal["read", "write", "write_locked_rows"]
Result = TypeVar("Result")

WAIT_SECONDS: Final = 30
"""The longest that a call waits for a lock or a connection."""

_STRING_OR_NON_FINITE: Final = re.compile(r'"(?:[^"\\]|\\.)*"|Infinity|NaN')
_NON_FINITE: Final = {"Infinity": "1e999", "NaN": "null"}


class Database(ABC):
    """`name` is for messages, and holds no password."""

    clock: ClassVar[ColumnElement[float]]
    started_at: ClassVar[ColumnElement[float]]  # When its server last came up, by that clock.
    delivery: "Delivery"
    upgrades_when_opened: ClassVar[bool]

    def __init__(self, url: URL, name: str, **engine_options: Any) -> None:
        self.url = url
        self.name = name
        self.engine = create_engine(url, json_serializer=_strict_json, hide_parameters=True, **engine_options)
        self._process = os.getpid()
        self._writers = threading.Lock()

    def query(
        self, statement: Executable, parameters: Mapping[str, object] | None = None
    ) -> Sequence[Row[*tuple[Any, ...]]]:
        """The rows of one SELECT, in one round trip: for what is asked at every request."""
        with self._connection(lambda connection: connection.execute(statement, parameters).all()) as (_, rows):
            return rows

    def read(self) -> AbstractContextManager[Session]:
        """A snapshot, which neither waits for a writer nor holds one up."""
        return self._transaction("read")

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Such transactions run one at a time across the fleet, so they may look first and then decide."""
        self._leave_parent()
        # Threads wait here, without a connection, so that they cannot starve the readers of them.
        if not self._writers.acquire(timeout=WAIT_SECONDS):
            raise self._busy()
        try:
            with self._transaction("write") as session:
                yield session
        finally:
            self._writers.release()

    def write_locked_rows(self) -> AbstractContextManager[Session]:
        """For trials and heartbeats, whose number grows with the fleet: on PostgreSQL they run beside any other.

        Such a transaction locks at most one job and then one worker, and changes no job's state. So `write`s that lock
        jobs before workers cannot deadlock with it.
        """
        return self._transaction("write_locked_rows")

    def close(self) -> None:
        self._leave_parent()
        self.engine.dispose()

    @abstractmethod
    def opening(self) -> AbstractContextManager[None]:
        """Held while the schema is examined and migrated."""

    @abstractmethod
    def migration(self) -> AbstractContextManager[Session]:
        """A `write` that may take long."""

    @abstractmethod
    def _begin(self, connection: Connection, access: Access) -> None:
        """Start the transaction: the drivers are set to start none."""

    @abstractmethod
    def _may_pass(self, error: exc.DBAPIError) -> bool:
        """Whether the same call could succeed later, with nobody changing a setting."""

    @contextmanager
    def _transaction(self, access: Access) -> Iterator[Session]:
        with (
            self._connection(lambda connection: self._begin(connection, access)) as (connection, _),
            Session(connection, info={"database": self}, join_transaction_mode="control_fully") as session,
            session.begin(),
        ):
            session.connection()  # From here on, the session ends the transaction.
            yield session

    @contextmanager
    def _connection(self, first_step: Callable[[Connection], Result]) -> Iterator[tuple[Connection, Result]]:
        """A pooled connection may have died with its server. The first step finds that out, and saves a ping."""
        self._leave_parent()
        try:
            with self.engine.connect() as connection:
                try:
                    result = first_step(connection)
                except exc.DBAPIError as error:
                    if not error.connection_invalidated:
                        raise
                    connection.rollback()
                    result = first_step(connection)
                yield connection, result
        except exc.DBAPIError as error:
            kind = DatabaseUnavailableError if self._may_pass(error) else DatabaseError
            raise kind(f"cannot use the database {self.name}: {' '.join(str(error.orig).split())}") from error
        except exc.TimeoutError as error:
            raise self._busy() from error

    def _busy(self) -> DatabaseUnavailableError:
        return DatabaseUnavailableError(f"cannot use the database {self.name}: it has been busy for {WAIT_SECONDS} s")

    def _leave_parent(self) -> None:
        """Neither connections nor locks survive a fork."""
        if self._process != os.getpid():
            self.engine.dispose(close=False)
            self._writers = threading.Lock()
            self._process = os.getpid()


def database_of(session: Session) -> Database:
    database: Database = session.info["database"]
    return database


def now(session: Session) -> float:
    """Seconds since the epoch by the database's clock, the only one that all workers share."""
    return float(session.execute(select(database_of(session).clock)).scalar_one())


def _strict_json(value: object) -> str:
    """PostgreSQL refuses Python's spellings of infinity and NaN."""
    return _STRING_OR_NON_FINITE.sub(lambda match: _NON_FINITE.get(match[0], match[0]), json.dumps(value))
