"""What all tables share."""

from datetime import UTC, datetime
from typing import Final

from sqlalchemy import (
    BigInteger,
    Double,
    Integer,
    MetaData,
    Text,
)
from sqlalchemy.orm import DeclarativeBase

from loopwright_store.records import Ending, JobState, Outcome

# SQLite numbers rows by itself only in a column declared as INTEGER, which has 64 bits there.
SERIAL: Final = BigInteger().with_variant(Integer(), "sqlite")


def moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def storable(message: str | None) -> str | None:
    """A message from a crashed process may hold lone surrogates and NULs, which databases refuse."""
    return message and message.encode(errors="backslashreplace").decode().replace("\0", r"\0")


class Base(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "pk": "pk_%(table_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
        }
    )
    type_annotation_map = {str: Text, float: Double, JobState: Text, Ending: Text, Outcome: Text}  # noqa: RUF012
