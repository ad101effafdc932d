"""Which service, token, key and cache to use: those given, or else the environment's."""

import os
from collections.abc import Iterable
from typing import Final

from loopwright._client.cache import Cache
from loopwright._client.connection import DEFAULT_URL, Connection
from loopwright._client.supply import Supply
from loopwright_runtime.signing import read_public_keys

TIMEOUT_SECONDS: Final = 30
RETRIES: Final = 5


def named_url(url: str | None) -> str | None:
    return _setting(url, "LOOPWRIGHT_URL")


def open_supply(
    url: str | None,
    token: str | None = None,
    public_key: str | Iterable[str] | None = None,
    cache: str | os.PathLike[str] | None = None,
    timeout: float = TIMEOUT_SECONDS,
    retries: int = RETRIES,
) -> Supply:
    """Raises ValueError. It touches neither the network nor the disk."""
    url = named_url(url)
    connection = Connection(DEFAULT_URL if url is None else url, _setting(token, "LOOPWRIGHT_TOKEN"), timeout, retries)
    keys = _setting(None, "LOOPWRIGHT_PUBLIC_KEY") if public_key is None else public_key
    return Supply(connection, Cache(cache), () if keys is None else read_public_keys(keys))


def _setting(given: str | None, variable: str) -> str | None:
    return (os.environ.get(variable, "").strip() or None) if given is None else given
