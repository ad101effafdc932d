"""Operators, by their structural id."""

from dataclasses import asdict, dataclass

from loopwright_store.database import Database, now
from loopwright_store.models.kernels import OperatorRow
from loopwright_store.records import Operator


@dataclass(frozen=True, slots=True)
class Operators:
    _database: Database

    def add(self, operator: Operator) -> None:
        """Remember an operator. If its id is known, the first text stays."""
        if self.get(operator.id):  # Every miss comes by here, and should not wait for the writers' lock.
            return
        with self._database.write() as session:
            if session.get(OperatorRow, operator.id) is None:
                session.add(OperatorRow(**asdict(operator), created_at=now(session)))

    def get(self, operator_id: str) -> Operator | None:
        with self._database.read() as session:
            row = session.get(OperatorRow, operator_id)
            return None if row is None else Operator(row.id, row.name, row.source, row.canonical_source)
