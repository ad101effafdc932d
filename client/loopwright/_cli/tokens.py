"""`loopwright token`. It works on the database, so whoever can open that can let others in."""

import json
import re
import sys
import time
from collections.abc import Sequence
from typing import Final

from loopwright._cli.failures import UsageError
from loopwright._cli.stores import opened_store
from loopwright_store.tokens import SCOPES, STALE_SECONDS, Scope, Token, without_secret

_NAME_CHARACTERS: Final = 100


def create(name: str, scopes: Sequence[str], as_json: bool) -> None:
    name, scope = name.strip(), _strongest(scopes)
    if not 0 < len(name) <= _NAME_CHARACTERS or not name.isprintable():
        raise UsageError(f"a token's name is 1 to {_NAME_CHARACTERS} printable characters, such as ci or alice")
    with opened_store() as store:
        is_first = not store.tokens.all()
        token, secret = store.tokens.create(name, scope)
    print(json.dumps({"token": secret, **_document(token)}) if as_json else secret, flush=True)
    print(f"made the token {token.id} with the scope {scope}; it cannot be shown again", file=sys.stderr)
    if is_first:
        _wait_for_servers()
        print("from now on, the service demands a token of every caller", file=sys.stderr)


def show(as_json: bool) -> None:
    with opened_store() as store:
        tokens = store.tokens.all()
    if as_json:
        print(json.dumps({"items": [_document(token) for token in tokens]}))
    elif not tokens:
        print("there are no tokens; make one with: loopwright token create NAME", file=sys.stderr)
    else:
        print(f"{'ID':14}{'SCOPE':8}{'CREATED':12}{'REVOKED':12}NAME")
        for token in tokens:
            revoked = token.revoked_at.date() if token.revoked_at else "-"
            print(f"{token.id:14}{token.scope:8}{token.created_at.date()!s:12}{revoked!s:12}{token.name}")


def revoke(which: str, as_json: bool) -> None:
    with opened_store() as store:
        token = store.tokens.revoke(_find(store.tokens.all(), without_secret(which.strip())).id)
        assert token is not None
        was_last = all(each.revoked_at for each in store.tokens.all())
    _wait_for_servers()
    print(json.dumps(_document(token)) if as_json else f"revoked the token {token.id} ({token.name})")
    if was_last:
        print("no token is left, so the service refuses every caller until you make another", file=sys.stderr)


def _strongest(texts: Sequence[str]) -> Scope:
    words = re.split(r"[\s,]+", " ".join(texts).strip().lower())
    if unknown := [word for word in words if word not in SCOPES]:
        raise UsageError(f"there is no scope {unknown[0]!r}; choose from {', '.join(SCOPES)}")
    return [scope for scope in SCOPES if scope in words][-1]


def _find(tokens: Sequence[Token], which: str) -> Token:
    named = [token for token in tokens if token.name == which]
    in_use = [token for token in named if not token.revoked_at]
    found = [token for token in tokens if token.id == which] or in_use or named[-1:]
    if not found:
        raise UsageError(f"no token has the id or name {which!r}; `loopwright token list` shows them")
    if len(found) > 1:
        raise UsageError(f"several tokens are named {which!r}; give an id: {', '.join(token.id for token in found)}")
    return found[0]


def _wait_for_servers() -> None:
    time.sleep(STALE_SECONDS)


def _document(token: Token) -> dict[str, str | None]:
    return {
        "id": token.id,
        "name": token.name,
        "scope": token.scope,
        "created_at": token.created_at.isoformat(),
        "revoked_at": token.revoked_at.isoformat() if token.revoked_at else None,
    }
