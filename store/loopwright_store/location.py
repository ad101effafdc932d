"""Where the database is."""

import os
from pathlib import Path

import platformdirs
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from loopwright_store.errors import DatabaseError


def home() -> Path:
    """The folder for Loopwright's own files. It may not exist yet."""
    return Path(os.environ.get("LOOPWRIGHT_HOME") or platformdirs.user_data_dir("loopwright")).expanduser().absolute()


def locate(database: str | Path | None) -> URL:
    """The URL of a database given by URL, by the path of an SQLite file, or by the environment."""
    database = database or os.environ.get("LOOPWRIGHT_DATABASE_URL") or home() / "loopwright.db"
    if isinstance(database, Path):
        return URL.create("sqlite", database=str(database.absolute()))
    example = "give the URL of an SQLite file, such as sqlite:////var/lib/loopwright/loopwright.db"
    try:
        url = make_url(database)
    except (ArgumentError, ValueError):
        # The text is not repeated, since it may hold a password.
        raise DatabaseError(f"the database URL is malformed; {example}") from None
    if url.drivername not in ("sqlite", "sqlite+pysqlite"):
        raise DatabaseError(f"{url.drivername} databases are not supported; {example}")
    if not url.database or url.database == ":memory:":
        raise DatabaseError(f"a database in memory cannot be shared with workers; {example}")
    if url.host or url.username or url.port or url.query:
        raise DatabaseError(f"an SQLite URL takes a path, with no host and no options; {example}")
    return url.set(database=str(Path(url.database).expanduser().absolute()))
