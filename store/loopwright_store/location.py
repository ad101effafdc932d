"""Where the database is."""

import os
import re
from pathlib import Path
from typing import Final

import platformdirs
from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from loopwright_store.errors import DatabaseError

_EXAMPLES: Final = "give one like postgresql://USER:PASSWORD@HOST/NAME or sqlite:////var/lib/loopwright/loopwright.db"
_OPTION: Final = re.compile(r"[?&](?:ssl)?password=")


def home() -> Path:
    """The folder for Loopwright's own files. It may not exist yet."""
    return Path(os.environ.get("LOOPWRIGHT_HOME") or platformdirs.user_data_dir("loopwright")).expanduser().absolute()


def locate(database: str | Path | None) -> URL:
    """The URL of a database given by URL, by the path of an SQLite file, or by the environment."""
    database = database or os.environ.get("LOOPWRIGHT_DATABASE_URL", "").strip() or home() / "loopwright.db"
    if isinstance(database, Path):
        return URL.create("sqlite", database=str(database.absolute()))
    # No message repeats the text, since it may hold a password.
    try:
        url = make_url(database.strip())
    except (ArgumentError, ValueError):
        raise DatabaseError(f"the database URL is malformed; {_EXAMPLES}") from None
    if url.drivername in ("postgresql", "postgres", "postgresql+psycopg", "postgresql+psycopg2"):
        # The rest of such a password would be taken for the host, and be shown in errors.
        if url.password is not None and (database.split(":", 2)[2].count("@") > 1 or _OPTION.search(url.password)):
            raise DatabaseError("the database URL has an @ in its password or its options; write it as %40")
        return url.set(drivername="postgresql+psycopg")
    if url.drivername not in ("sqlite", "sqlite+pysqlite"):
        raise DatabaseError(f"{url.drivername} databases are not supported; {_EXAMPLES}")
    if not url.database or url.database == ":memory:":
        raise DatabaseError(f"a database in memory cannot be shared with workers; {_EXAMPLES}")
    if url.host or url.username or url.port or url.query:
        raise DatabaseError(f"an SQLite URL takes a path, with no host and no options; {_EXAMPLES}")
    return url.set(database=str(Path(url.database).expanduser().absolute()))
