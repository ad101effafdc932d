"""The kinds of database."""

from pathlib import Path

from loopwright_store.database import Database
from loopwright_store.dialects.sqlite import Sqlite
from loopwright_store.errors import DatabaseError
from loopwright_store.location import locate


def connect(database: str | Path | None) -> Database:
    """Nothing is read or created yet."""
    url = locate(database)
    if url.get_backend_name() == "sqlite":
        return Sqlite(url)
    try:
        from loopwright_store.dialects.postgresql import Postgresql
    except ImportError as error:
        advice = "in a clone of Loopwright, run: pip install '.[postgres]'"
        raise DatabaseError(f"PostgreSQL needs the extra `postgres` ({error}); {advice}") from error
    return Postgresql(url)
