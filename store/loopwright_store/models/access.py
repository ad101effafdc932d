"""The tables of who may do what, and of who vouches for an artifact."""

from sqlalchemy.orm import Mapped, mapped_column

from loopwright_store.models.base import Base


class TokenRow(Base):
    """Never deleted: a database that has had a token demands one for ever."""

    __tablename__ = "tokens"

    id: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str] = mapped_column(unique=True)
    name: Mapped[str]
    scope: Mapped[str]
    created_at: Mapped[float]
    revoked_at: Mapped[float | None]


class SignatureRow(Base):
    """`artifact` is no foreign key, since the signature is stored first: a winner is never seen without it."""

    __tablename__ = "signatures"

    artifact: Mapped[str] = mapped_column(primary_key=True)
    signature: Mapped[str]
