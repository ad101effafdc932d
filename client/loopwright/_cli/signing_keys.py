"""`loopwright signing`."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from loopwright._cli.failures import UsageError, printable
from loopwright_runtime import signing
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ArtifactError


def create(file: Path, as_json: bool) -> None:
    key = signing.PrivateKey.generate()
    try:
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise UsageError(f"{file} exists, and a key is never overwritten; name a new file") from None
    with os.fdopen(descriptor, "w") as stream:
        print(key.reveal(), file=stream, flush=True)
        os.fsync(descriptor)
    _print_public(key, as_json)
    advice = "give it to workers as --signing-key, and the public key to clients"
    print(printable(f"wrote the private key to {file}; {advice}"), file=sys.stderr)


def show(file: Path, as_json: bool) -> None:
    _print_public(read(file), as_json)


def sign_stored(file: Path, trust: Sequence[str], unsigned: bool, as_json: bool) -> None:
    from loopwright._cli.stores import opened_store
    from loopwright_workers.jobs import signer

    if not trust and not unsigned:
        raise UsageError("say what to vouch for: --trust with the earlier public key, or --unsigned, or both")
    key = read(file)
    try:
        trusted = signing.read_public_keys([key.public, *trust])
    except ValueError as error:
        raise UsageError(f"--trust: {error}") from None
    signed, skipped = 0, {}
    with opened_store() as store:
        for sha256, signature in store.signatures.all().items():
            try:
                artifact = Artifact.from_bytes(store.artifacts.get(sha256) or b"")
                if signature or not unsigned:
                    signing.verify(trusted, signature, artifact.sha256, signing.key_of(artifact.manifest))
                if artifact.sha256 != sha256:
                    raise ArtifactError("its bytes do not match its hash")
            except ArtifactError as error:
                skipped[sha256] = str(error)
                print(printable(f"skipped {sha256}: {error}"), file=sys.stderr)
            else:
                store.signatures.put(sha256, signer.signature(key, artifact))
                signed += 1
    print(json.dumps({"signed": signed, "skipped": skipped}) if as_json else f"signed {signed}, skipped {len(skipped)}")


def read(file: Path) -> signing.PrivateKey:
    try:
        return signing.PrivateKey.read(file)
    except ValueError as error:
        raise UsageError(str(error)) from None


def _print_public(key: signing.PrivateKey, as_json: bool) -> None:
    print(json.dumps({"public_key": str(key.public), "id": key.public.id}) if as_json else key.public)
