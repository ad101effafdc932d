"""The database's tokens, held in memory so that a request costs one hash and no query."""

import math
import time

import anyio

from loopwright_service.access import Caller
from loopwright_store import DatabaseError, Store
from loopwright_store.tokens import STALE_SECONDS, token_digest


class Keyring:
    """When the database cannot be read, its methods raise: nobody is let in on old news."""

    def __init__(self, store: Store, *, required: bool) -> None:
        self._store = store
        self._required = required
        self._callers: dict[str, Caller] = {}
        self._read_at = -math.inf
        self._failure: DatabaseError | None = None
        self._lock = anyio.Lock()
        # A thread of its own, since slow requests may hold all the others.
        self._thread = anyio.CapacityLimiter(1)

    async def is_required(self) -> bool:
        """Once true it stays true, whatever becomes of the tokens."""
        if not self._required:
            await self._read_since(time.monotonic() - STALE_SECONDS)
        return self._required

    async def find(self, secret: str) -> Caller | None:
        digest = token_digest(secret)
        # An unknown token may have just been made.
        await self._read_since(time.monotonic() - (STALE_SECONDS if digest in self._callers else 0))
        return self._callers.get(digest)

    async def _read_since(self, moment: float) -> None:
        """All who wait share one query, or its failure, so a flood of bad tokens holds one connection."""
        if self._read_at >= moment:
            return
        earlier_failure = self._failure
        async with self._lock:
            if self._read_at < moment:
                if self._failure is not earlier_failure:
                    raise DatabaseError(str(self._failure))
                await self._read()

    async def _read(self) -> None:
        started = time.monotonic()
        try:
            tokens = await anyio.to_thread.run_sync(self._store.tokens.all, limiter=self._thread)
        except DatabaseError as error:
            self._failure = error
            raise
        self._callers = {each.digest: Caller(each.id, each.scope) for each in tokens if not each.revoked_at}
        self._required |= bool(tokens)
        self._read_at = started
