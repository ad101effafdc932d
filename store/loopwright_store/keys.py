"""Keys as rows."""

from sqlalchemy import ColumnElement, and_, select
from sqlalchemy.orm import Session

from loopwright_store.key import Key
from loopwright_store.models.kernels import KeyRow


def is_key(key: Key) -> ColumnElement[bool]:
    return and_(KeyRow.problem == key.problem, KeyRow.isa == key.isa, KeyRow.threads == (key.threads or 0))


def could_settle(key: Key) -> ColumnElement[bool]:
    """Selects the key itself if it is settled, and otherwise all that it could become."""
    conditions = [KeyRow.problem == key.problem]
    conditions.append(KeyRow.isa == key.isa if ":" in key.isa else KeyRow.isa.startswith(f"{key.isa}:"))
    if key.threads is not None:
        conditions.append(KeyRow.threads == key.threads)
    return and_(*conditions)


def intern(session: Session, key: Key) -> KeyRow:
    row = session.scalar(select(KeyRow).where(is_key(key)))
    if row is None:
        row = KeyRow(
            problem=key.problem,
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
