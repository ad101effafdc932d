"""What all tables share."""

from datetime import UTC, datetime
from typing import Final

from sqlalchemy import (
    BigInteger,
    Dialect,
    Double,
    Integer,
    MetaData,
    Text,
    TypeDecorator,
)
from sqlalchemy.orm import DeclarativeBase

from loopwright_store.records import Basis, Ending, JobState, Outcome

# SQLite numbers rows by itself only in a column declared as INTEGER, which has 64 bits there.
SERIAL: Final = BigInteger().with_variant(Integer(), "sqlite")


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def storable(message: str | None) -> str | None:
    """A crashed process's message, or an id from a URL, may hold lone surrogates and NULs, which databases refuse."""
    return message and message.encode(errors="backslashreplace").decode().replace("\0", r"\0")


class AnyText(TypeDecorator[str]):
    """A column that any string can be stored in, or looked for."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return storable(value)


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map = {str: AnyText, float: Double} | dict.fromkeys((JobState, Ending, Outcome, Basis), Text)
