"""Lists whose pages take the same time however long the table is."""

from collections.abc import Iterable
from typing import Any, TypeVar

from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute

Query = TypeVar("Query", bound=Select[*tuple[Any, ...]])
Filter = tuple[InstrumentedAttribute[Any], object | None]


def newest_first(query: Query, serial: InstrumentedAttribute[int], filters: Iterable[Filter]) -> Query:
    """Apply the filters that have a value. An index must list their columns in this order, and then `serial`."""
    given = [(column, value) for column, value in filters if value is not None]
    if given:
        # Told `=`, PostgreSQL may walk the primary key in the hope that matches are spread evenly, and read the whole
        # table if they are all old. Written so, only an index that starts with this column gives the order.
        (first, value), *others = given
        query = query.where(first.in_([value, value]), *(column == value for column, value in others))
        query = query.order_by(first.desc())
    return query.order_by(serial.desc())
