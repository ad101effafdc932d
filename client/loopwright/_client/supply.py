"""Where artifacts come from, and the checks that each passes on its way in, from the disk as from the network."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final, Self

from loopwright._client.cache import Cache, file_in
from loopwright._client.connection import Connection, RequestError
from loopwright._client.key import Key
from loopwright_runtime import signing
from loopwright_runtime.artifact import MAX_BYTES, Artifact
from loopwright_runtime.errors import ArtifactError

_SHA256: Final = re.compile(r"[0-9a-f]{64}")
_FILE_NAME: Final = re.compile(r"[\w.-]{1,200}\.lwk")
_GONE: Final = 410


@dataclass(frozen=True, slots=True)
class Pin:
    """An artifact's hash, and what vouches for it."""

    artifact: str
    signature: str | None = None
    file: str | None = field(default=None, compare=False)
    """What its copy beside a lock file is called, if not by its hash."""

    @classmethod
    def from_json(cls, fields: object) -> Self:
        """Raises ValueError. The hash will name a file, so nothing else may pass for one."""
        match fields:
            case {"artifact": str(text), **rest} if isinstance(signature := rest.get("signature"), str | None):
                file = rest.get("file")
                is_plain = isinstance(file, str) and _FILE_NAME.fullmatch(file)
                return cls(checked_hash(text), signature, str(file) if is_plain else None)
        raise ValueError("it names no artifact")

    def to_json(self) -> dict[str, Any]:
        return {"artifact": self.artifact, "signature": self.signature} | ({"file": self.file} if self.file else {})


def is_hash(text: str) -> bool:
    return bool(_SHA256.fullmatch(text.strip().lower()))


def checked_hash(text: str) -> str:
    if not is_hash(text):
        raise ValueError(f"an artifact is named by the 64 hex digits of its SHA-256, not by {text[:80]!r}")
    return text.strip().lower()


class Supply:
    def __init__(self, connection: Connection, cache: Cache, public_keys: Sequence[signing.PublicKey]) -> None:
        self.connection = connection
        self.cache = cache
        self.public_keys = public_keys

    @property
    def trusted_cache(self) -> Cache | None:
        """For what no signature covers. Whoever can write to the cache must not get past a public key."""
        return None if self.public_keys else self.cache

    def stored(self, pin: Pin, key: Key | None, *folders: Path) -> Artifact | None:
        """The first sound copy in these folders or in the cache. If there are only damaged ones, that is an error."""
        damage = None
        named = [folder / pin.file for folder in folders if pin.file]
        hashed = [file_in(folder, pin.artifact) for folder in (*folders, self.cache.pinned, self.cache.artifacts)]
        for path in (*named, *hashed):
            try:
                with path.open("rb") as file:
                    data = file.read(MAX_BYTES + 1)
            except OSError:
                continue
            if _sha256(data) == pin.artifact:
                self.cache.mark_used(path)
                return self._admit(data, pin, key)
            damage = DamagedCopyError(f"{path} is truncated or altered: it does not match its hash; fetch it again")
        if damage:
            raise damage
        return None

    def download(self, pin: Pin, key: Key | None, *, retry: bool = True) -> Artifact:
        try:
            answer = self.connection.send("GET", f"/v1/artifacts/{pin.artifact}", retry=retry)
        except RequestError as error:
            if error.status == _GONE:
                raise ArtifactError(str(error)) from None
            raise
        if _sha256(answer.content) != pin.artifact:
            raise ArtifactError(
                f"the download of {pin.artifact[:12]} is truncated or altered: it does not match its hash"
            )
        # A key's pin must hold its own signature, or the copy on the disk would be refused at the next start.
        signature = pin.signature if key else answer.headers.get("Loopwright-Signature")
        return self._admit(answer.content, Pin(pin.artifact, signature), key)

    def get(self, pin: Pin, key: Key | None, *folders: Path, retry: bool = True) -> Artifact:
        """From the disk, or else from the service."""
        damage = None
        try:
            if artifact := self.stored(pin, key, *folders):
                return artifact
        except DamagedCopyError as error:
            damage = error
        try:
            artifact = self.download(pin, key, retry=retry)
        except RequestError as error:
            raise damage or error from None
        self.cache.keep(artifact)
        return artifact

    def is_revoked(self, sha256: str) -> bool:
        try:
            self.connection.send("HEAD", f"/v1/artifacts/{sha256}", retry=False)
        except RequestError as error:
            if error.status not in (404, _GONE):
                raise
            return error.status == _GONE
        return False

    def _admit(self, data: bytes, pin: Pin, key: Key | None) -> Artifact:
        artifact = Artifact.from_bytes(data)
        if self.public_keys:
            signing.verify(self.public_keys, pin.signature, pin.artifact, signing.key_of(artifact.manifest))
        own = Key.of(artifact.manifest)
        if key and not own.covers(key):
            is_same = own.operator == key.operator
            cause = f"{own}, not for {key}" if is_same else f"another operator, {artifact.manifest.name}"
            raise ArtifactError(f"the artifact {pin.artifact[:12]} was built for {cause}")
        return artifact


class DamagedCopyError(ArtifactError):
    """Another copy of the artifact may be sound."""


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
