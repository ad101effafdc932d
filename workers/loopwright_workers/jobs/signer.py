"""Signing what a worker publishes, so that neither the API nor the database has to be trusted with it."""

import os
from functools import cache
from pathlib import Path
from typing import Final

from loopwright_runtime import signing
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import TuningError
from loopwright_store import Store

KEY_VARIABLE: Final = "LOOPWRIGHT_SIGNING_KEY"


def vouch_for(store: Store, artifact: Artifact) -> None:
    """Sign an artifact that this process built and checked, if it has been given a key."""
    if path := os.environ.get(KEY_VARIABLE):
        store.signatures.put(artifact.sha256, signature(_key(path), artifact))


def signature(key: signing.PrivateKey, artifact: Artifact) -> str:
    # The compiler wrote the manifest, whereas the job's key is only the database's word.
    return signing.sign(key, artifact.sha256, signing.key_of(artifact.manifest))


@cache
def _key(path: str) -> signing.PrivateKey:
    try:
        return signing.PrivateKey.read(Path(path))
    except ValueError as error:
        raise TuningError(f"{KEY_VARIABLE}: {error}") from None
