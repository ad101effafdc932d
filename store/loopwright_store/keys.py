"""Keys as rows."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Final, TypeAlias

from sqlalchemy import ColumnElement, Executable, and_, bindparam, select
from sqlalchemy.orm import Session

from loopwright_store.key import Key
from loopwright_store.models.kernels import KeyRow, SpreadRow

Run: TypeAlias = Callable[[Executable, Mapping[str, Any]], Iterable[Any]]
"""`Database.query`, or within a transaction `Session.execute`."""

_SPREADS: Final = select(SpreadRow.names).where(SpreadRow.operator_id == bindparam("operator"))


def is_key(key: Key) -> ColumnElement[bool]:
    return and_(KeyRow.problem == key.problem, KeyRow.isa == key.isa, KeyRow.threads == (key.threads or 0))


def could_settle(key: Key) -> ColumnElement[bool]:
    """Selects the key itself if it is settled, and otherwise all that it could become."""
    conditions = [KeyRow.problem == key.problem]
    conditions.append(KeyRow.isa == key.isa if ":" in key.isa else KeyRow.isa.startswith(f"{key.isa}:"))
    if key.threads is not None:
        conditions.append(KeyRow.threads == key.threads)
    return and_(*conditions)


def outlines(run: Run, key: Key) -> list[str]:
    """Every stored key that covers this one has one of these outlines."""
    spreads: list[list[str]] = [[], *(row.names.split() for row in run(_SPREADS, {"operator": key.operator}))]
    return [key.outline(names) for names in spreads if set(names).issuperset(key.ranged)]


def intern(session: Session, key: Key) -> KeyRow:
    row = session.scalar(select(KeyRow).where(is_key(key)))
    if row is None:
        if key.ranged:
            session.merge(SpreadRow(operator_id=key.operator, names=" ".join(key.ranged)))
        row = KeyRow(
            problem=key.problem,
            outline=key.outline(key.ranged),
            operator_id=key.operator,
            sizes=key.sizes,
            constant=list(key.constant),
            numerics=key.numerics,
            isa=key.isa,
            threads=key.threads or 0,
        )
        session.add(row)
        session.flush()
    return row
