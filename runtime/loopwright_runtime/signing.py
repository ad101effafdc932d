"""Ed25519 signatures over an artifact's hash and key. docs/security.md states the format, which may never change.

Keys and signatures are single words of text. `cryptography` is imported only when one is used.
"""

import base64
import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Self

from loopwright_runtime.errors import ArtifactError
from loopwright_runtime.manifest import Manifest

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

_PURPOSE: Final = b"loopwright artifact signature v1\n"
_KEY_FIELDS: Final = ("operator", "sizes", "target", "threads", "constant", "numerics")

_PUBLIC_KEY: Final = re.compile(r"lwpub1:([0-9a-f]{64})")
_PRIVATE_KEY: Final = re.compile(r"lwsecret1:([0-9a-f]{64})")
_SIGNATURE: Final = re.compile(r"lwsig1:(?P<signer>[0-9a-f]{16}):(?P<value>[A-Za-z0-9+/]{85}[AQgw]==)")
_KEY_FILE_BYTES: Final = 4096


@dataclass(frozen=True, slots=True)
class PublicKey:
    raw: bytes

    def __str__(self) -> str:
        return f"lwpub1:{self.raw.hex()}"

    @property
    def id(self) -> str:
        """What a signature calls its signer."""
        return hashlib.sha256(self.raw).hexdigest()[:16]


@dataclass(frozen=True, slots=True)
class PrivateKey:
    seed: bytes = field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(32))

    @classmethod
    def read(cls, path: Path) -> Self:
        """Raises ValueError."""
        if _PRIVATE_KEY.search(str(path)):
            raise ValueError("give the path of the private key's file, not the key itself")
        try:
            with path.open("rb") as file:
                text = file.read(_KEY_FILE_BYTES).decode("utf-8-sig", "replace")
        except OSError as error:
            raise ValueError(f"cannot read the signing key {path}: {error.strerror}") from None
        if (match := _PRIVATE_KEY.fullmatch(text.strip())) is None:
            raise ValueError(f"{path} holds no private signing key; make one with: loopwright signing create FILE")
        return cls(bytes.fromhex(match[1]))

    def reveal(self) -> str:
        return f"lwsecret1:{self.seed.hex()}"

    @property
    def public(self) -> PublicKey:
        return PublicKey(_signer(self).public_key().public_bytes_raw())


def read_public_keys(keys: str | PublicKey | Iterable[str | PublicKey]) -> tuple[PublicKey, ...]:
    """One key or more; a text may hold several, parted by commas or white space. Raises ValueError."""
    text = str(keys) if isinstance(keys, str | PublicKey) else " ".join(map(str, keys))
    matches = [_PUBLIC_KEY.fullmatch(word) for word in re.findall(r"[^\s,\ufeff]+", text.lower())]
    if not matches or not all(matches):
        # The text is not quoted, since it may be a secret given by mistake.
        cause = "this is a private key" if _PRIVATE_KEY.search(text) else "this is not a public key"
        raise ValueError(f"{cause}; give the `lwpub1:` and 64 hex digits that `loopwright signing show` prints")
    return tuple(PublicKey(bytes.fromhex(match[1])) for match in matches if match)


def key_of(manifest: Manifest) -> dict[str, Any]:
    """The key that an artifact was built for, with the names and in the form of a resolve's answer."""
    ranges = {name: {"min": low, "max": high} for name, (low, high) in manifest.size_ranges.items()}
    return {
        "operator": manifest.operator_id,
        "sizes": manifest.fixed_sizes | ranges,
        "target": manifest.isa,
        "threads": manifest.threads,
        "constant": sorted(tensor.name for tensor in manifest.inputs if tensor.constant),
        "numerics": manifest.numerics,
    }


def sign(private_key: PrivateKey, sha256: str, key_fields: Mapping[str, Any]) -> str:
    value = _signer(private_key).sign(_message(sha256, key_fields))
    return f"lwsig1:{private_key.public.id}:{base64.b64encode(value).decode()}"


def verify(
    public_key: str | PublicKey | Iterable[str | PublicKey],
    signature: str | None,
    sha256: str,
    key_fields: Mapping[str, Any],
) -> None:
    """Raise ArtifactError unless one of the keys signed this hash for this key. Other members of it are ignored."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    trusted = {key.id: key for key in read_public_keys(public_key)}
    subject = f"the artifact {sha256[:12]}"
    if not signature:
        raise ArtifactError(
            f"{subject} is not signed; workers sign with --signing-key, and `loopwright signing sign` afterwards"
        )
    parts = _SIGNATURE.fullmatch(str(signature))
    if parts is None:
        raise ArtifactError(f"{subject} has a signature that is damaged, or in the format of a newer release")
    if parts["signer"] not in trusted:
        raise ArtifactError(f"{subject} is signed by the key {parts['signer']}, not by {' or '.join(trusted)}")
    verifier = Ed25519PublicKey.from_public_bytes(trusted[parts["signer"]].raw)
    try:
        verifier.verify(base64.b64decode(parts["value"]), _message(sha256, key_fields))
    except (InvalidSignature, KeyError, TypeError):
        raise ArtifactError(f"{subject} does not match its signature: it was altered, or is another key's") from None


def _message(sha256: str, key_fields: Mapping[str, Any]) -> bytes:
    fields = {name: key_fields[name] for name in _KEY_FIELDS}
    fields |= {"artifact": sha256, "constant": sorted(fields["constant"])}
    return _PURPOSE + json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()


def _signer(key: PrivateKey) -> "Ed25519PrivateKey":
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    return Ed25519PrivateKey.from_private_bytes(key.seed)
