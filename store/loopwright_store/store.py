"""The store as a whole."""

from pathlib import Path
from typing import Self

from loopwright_store import schema
from loopwright_store.artifacts import Artifacts
from loopwright_store.batches import Batches
from loopwright_store.census import Census
from loopwright_store.dialects import connect
from loopwright_store.errors import DatabaseError
from loopwright_store.garbage import Garbage
from loopwright_store.holds import Holds
from loopwright_store.jobs import Jobs
from loopwright_store.misses import Misses
from loopwright_store.operators import Operators
from loopwright_store.peaks import Peaks
from loopwright_store.queue import Queue
from loopwright_store.rebuilds import Rebuilds
from loopwright_store.revocations import Revocations
from loopwright_store.signatures import Signatures
from loopwright_store.starts import Starts
from loopwright_store.tokens import Tokens
from loopwright_store.trials import Trials
from loopwright_store.winners import Winners
from loopwright_store.workers import Workers


class Store:
    """An open, migrated database. Each call is one transaction, is safe from any thread, and may raise `DatabaseError`.

    `database` is a URL, or the `Path` of an SQLite file. Without it, `LOOPWRIGHT_DATABASE_URL` applies, or else the
    file in `LOOPWRIGHT_HOME`. An empty database is given the schema. An older one is upgraded if it is SQLite, and
    refused if it is PostgreSQL, which `migrate` upgrades.
    """

    def __init__(self, database: str | Path | None = None) -> None:
        self._database = connect(database)
        try:
            schema.prepare(self._database, may_upgrade=self._database.upgrades_when_opened)
        except BaseException:
            self.close()
            raise
        self.operators = Operators(self._database)
        self.jobs = Jobs(self._database)
        self.batches = Batches(self._database)
        self.queue = Queue(self._database)
        self.trials = Trials(self._database)
        self.winners = Winners(self._database)
        self.holds = Holds(self._database)
        self.revocations = Revocations(self._database)
        self.misses = Misses(self._database)
        self.rebuilds = Rebuilds(self._database)
        self.artifacts = Artifacts(self._database)
        self.workers = Workers(self._database)
        self.peaks = Peaks(self._database)
        self.tokens = Tokens(self._database)
        self.signatures = Signatures(self._database)
        self.census = Census(self._database)
        self.starts = Starts(self._database)
        self.garbage = Garbage(self._database)

    @property
    def url(self) -> str:
        """What another process needs to open the same database. It may hold a password: to show it, use `name`."""
        return self._database.url.render_as_string(hide_password=False)

    @property
    def name(self) -> str:
        return self._database.name

    def check(self) -> None:
        """Raise `DatabaseError` unless the database answers, and still has this release's schema."""
        if not schema.is_current(self._database):
            raise DatabaseError(f"the database {self.name} was replaced; restart to migrate it")

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
