"""Bearer tokens. Only a hash of each is kept."""

import hashlib
import re
import secrets
from dataclasses import dataclass
from datetime import datetime
from typing import Final, Literal, TypeAlias, cast, get_args

from sqlalchemy import select

from loopwright_store.database import Database, now
from loopwright_store.models.access import TokenRow
from loopwright_store.models.base import moment

Scope: TypeAlias = Literal["read", "submit", "admin"]

SCOPES: Final[tuple[Scope, ...]] = get_args(Scope)
"""Each includes those before it."""

STALE_SECONDS: Final = 0.5
"""The longest that a server may go by the tokens as it last read them."""


@dataclass(frozen=True, slots=True)
class Token:
    id: str
    digest: str
    name: str
    scope: Scope
    created_at: datetime
    revoked_at: datetime | None


def token_digest(secret: str) -> str:
    """A secret holds 192 random bits, so neither salt nor a slow hash would add anything."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def without_secret(text: str) -> str:
    """The id of a whole token. Any other text stays as it is."""
    return re.sub(r"lw_([0-9a-f]{12})_\w*", r"\1", text)


@dataclass(frozen=True, slots=True)
class Tokens:
    _database: Database

    def create(self, name: str, scope: Scope) -> tuple[Token, str]:
        """The token, and its secret, which cannot be had again. The secret shows the id, to revoke a leaked one by."""
        token_id = secrets.token_hex(6)
        secret = f"lw_{token_id}_{secrets.token_hex(24)}"
        with self._database.write() as session:
            row = TokenRow(id=token_id, digest=token_digest(secret), name=name, scope=scope, created_at=now(session))
            session.add(row)
            return _record(row), secret

    def all(self) -> tuple[Token, ...]:
        """Oldest first, the revoked ones too."""
        with self._database.read() as session:
            return tuple(map(_record, session.scalars(select(TokenRow).order_by(TokenRow.created_at, TokenRow.id))))

    def revoke(self, token_id: str) -> Token | None:
        with self._database.write() as session:
            row = session.get(TokenRow, token_id)
            if row is not None and row.revoked_at is None:
                row.revoked_at = now(session)
            return None if row is None else _record(row)


def _record(row: TokenRow) -> Token:
    revoked_at = None if row.revoked_at is None else moment(row.revoked_at)
    return Token(row.id, row.digest, row.name, cast(Scope, row.scope), moment(row.created_at), revoked_at)
