"""Keys as rows."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, TypeAlias

from sqlalchemy import ColumnElement, Executable, and_, bindparam, or_, select
from sqlalchemy.orm import Session

from loopwright_store.key import Key
from loopwright_store.models.kernels import KeyRow, SpreadRow

Run: TypeAlias = Callable[[Executable, Mapping[str, Any]], Iterable[Any]]
"""`Database.query`, or within a transaction `Session.execute`."""

_SPREADS: Final = select(SpreadRow.operator_id, SpreadRow.names).where(
    SpreadRow.operator_id.in_(bindparam("operators", expanding=True))
)


def is_for(target: str) -> ColumnElement[bool]:
    """`target` is an instruction set, or a whole family of them."""
    return or_(KeyRow.isa == target, KeyRow.isa.startswith(f"{target}:", autoescape=True))


def is_key(key: Key) -> ColumnElement[bool]:
    return and_(KeyRow.problem == key.problem, KeyRow.isa == key.isa, KeyRow.threads == (key.threads or 0))


def could_settle(key: Key) -> ColumnElement[bool]:
    """Selects the key itself if it is settled, and otherwise all that it could become."""
    conditions = [KeyRow.problem == key.problem]
    conditions.append(KeyRow.isa == key.isa if ":" in key.isa else KeyRow.isa.startswith(f"{key.isa}:"))
    if key.threads is not None:
        conditions.append(KeyRow.threads == key.threads)
    return and_(*conditions)


def outlines(run: Run, keys: Sequence[Key]) -> list[list[str]]:
    """For each key, the outlines of all stored keys that could cover it."""
    spreads: dict[str, list[set[str]]] = defaultdict(lambda: [set()])
    for operator, names in run(_SPREADS, {"operators": list({key.operator for key in keys})}):
        spreads[operator].append(set(names.split()))
    return [[key.outline(names) for names in spreads[key.operator] if names.issuperset(key.ranged)] for key in keys]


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
