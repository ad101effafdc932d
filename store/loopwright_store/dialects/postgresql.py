"""The fleet's database. One advisory lock stands in for SQLite's single writer."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Final

from psycopg.errors import LockNotAvailable, OperationalError, ReadOnlySqlTransaction
from sqlalchemy import URL, Connection, Double, literal_column, text
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session

from loopwright_store.database import WAIT_SECONDS, Access, Database
from loopwright_store.dialects.procrastinate import Procrastinate

STALL_SECONDS = 4.0
"""A writer that is silent for this long in the middle of a transaction is cut off. Well under a lease."""

WRITERS_LOCK: Final = int.from_bytes(b"loopwrig")

_CONNECTION_DEFAULTS: Final = {
    "application_name": "loopwright",
    "client_encoding": "utf8",
    "connect_timeout": "5",
    # With these, a server that vanishes without a word is noticed in about 20 s instead of hours.
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "2",
    "tcp_user_timeout": "20000",
}

# A failure to connect comes with no error code.
_REFUSAL: Final = re.compile(r'FATAL: +(?:(?:role|database) "|permission denied|no pg_hba)|authentication|no password')

_TAKE_TURN: Final = f"SELECT pg_advisory_xact_lock({WRITERS_LOCK})"

# The server's own time-out runs only between statements, so it misses a client that stopped halfway through one.
_CUT_OFF_STALLED: Final = text(
    """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN pg_locks USING (pid)
    WHERE datname = current_database() AND usename = current_user AND locktype = 'advisory' AND granted
      AND (classid::bigint << 32) + objid::bigint = :lock AND objsubid = 1
      AND wait_event_type = 'Client' AND state_change < clock_timestamp() - make_interval(secs => :seconds)
    """
)


class Postgresql(Database):
    clock = literal_column("extract(epoch FROM clock_timestamp())::float8", Double)
    started_at = literal_column("extract(epoch FROM pg_postmaster_start_time())::float8", Double)
    delivery = Procrastinate()
    upgrades_when_opened = False  # Other hosts may still run the release before.

    def __init__(self, url: URL) -> None:
        name = URL.create("postgresql", url.username, None, url.host, url.port, url.database).render_as_string()
        defaults = {option: value for option, value in _CONNECTION_DEFAULTS.items() if option not in url.query}
        super().__init__(
            url,
            name,
            connect_args=defaults,
            isolation_level="AUTOCOMMIT",
            pool_size=8,
            max_overflow=8,
            pool_timeout=WAIT_SECONDS,
        )

    def opening(self) -> AbstractContextManager[None]:
        return nullcontext()

    @contextmanager
    def migration(self) -> Iterator[Session]:
        with self.write_locked_rows() as session:
            # Whoever comes second waits for the first, however long that takes.
            limits = f"SET LOCAL lock_timeout = 0; SET LOCAL idle_in_transaction_session_timeout = '{WAIT_SECONDS}s'"
            session.connection().exec_driver_sql(f"{limits}; {_TAKE_TURN}")
            yield session

    def _begin(self, connection: Connection, access: Access) -> None:
        match access:
            case "read":
                connection.exec_driver_sql(_start("REPEATABLE READ READ ONLY", WAIT_SECONDS, WAIT_SECONDS))
            case "write_locked_rows":
                connection.exec_driver_sql(_start("READ COMMITTED", STALL_SECONDS, WAIT_SECONDS))
            case "write":
                _take_turn(connection)

    def _may_pass(self, error: DBAPIError) -> bool:
        if isinstance(error.orig, OperationalError):
            return not _REFUSAL.search(str(error.orig))
        if isinstance(error.orig, ReadOnlySqlTransaction):  # A standby that is yet to be promoted.
            return True
        # A quota that is used up has no code of its own, only this hint.
        return error.connection_invalidated or "free disk space" in str(error.orig)


def _start(isolation: str, idle_seconds: float, lock_seconds: float) -> str:
    """The limits are set for each transaction, in the same round trip, so that they hold behind a pooler too."""
    return (
        f"BEGIN ISOLATION LEVEL {isolation}; "
        f"SET LOCAL idle_in_transaction_session_timeout = {round(idle_seconds * 1000)}; "
        f"SET LOCAL lock_timeout = {round(lock_seconds * 1000)}"
    )


def _take_turn(connection: Connection) -> None:
    # READ COMMITTED, since a snapshot would be taken before the wait, and miss what the last writer did.
    start = _start("READ COMMITTED", STALL_SECONDS, STALL_SECONDS)
    for tries_left in reversed(range(round(WAIT_SECONDS / STALL_SECONDS))):
        try:
            connection.exec_driver_sql(f"{start}; {_TAKE_TURN}; SET LOCAL lock_timeout = '{WAIT_SECONDS}s'")
            return
        except DBAPIError as error:
            if not (tries_left and isinstance(error.orig, LockNotAvailable)):
                raise
        connection.exec_driver_sql("ROLLBACK")
        connection.execute(_CUT_OFF_STALLED, {"lock": WRITERS_LOCK, "seconds": STALL_SECONDS})
