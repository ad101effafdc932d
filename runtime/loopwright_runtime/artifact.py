"""The `.lwk` file: a kernel's machine code, and everything needed to call it or to build it again."""

import hashlib
import io
import json
import os
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Final

from loopwright_runtime import manifest_json
from loopwright_runtime.errors import ArtifactError
from loopwright_runtime.files import write_atomically
from loopwright_runtime.header import c_header
from loopwright_runtime.manifest import Manifest

FORMAT_VERSION: Final = 1
MAX_BYTES: Final = 64 << 20

_MANIFEST: Final = "manifest.json"
_OBJECT: Final = "kernel.o"
_HEADER: Final = "kernel.h"
_PTX: Final = "kernel.ptx"
_OPERATOR: Final = "operator.op"
_SCHEDULE: Final = "kernel.schedule"


@dataclass(frozen=True, repr=False)
class Artifact:
    manifest: Manifest
    object_code: bytes
    operator: str
    schedule: str
    ptx: str | None = None
    """A GPU kernel's device code, for people and tools. The object code embeds its own copy."""

    def __post_init__(self) -> None:
        manifest_json.check(self.manifest)

    def __repr__(self) -> str:
        return f"<Artifact {self.manifest.name} for {self.manifest.isa}, {self.sha256[:12]}>"

    @cached_property
    def sha256(self) -> str:
        """The artifact's name: the hash of its file."""
        return _sha256(self._file)

    @property
    def header(self) -> str:
        return c_header(self.manifest)

    def to_bytes(self) -> bytes:
        return self._file

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self._file)

    @staticmethod
    def from_bytes(data: bytes) -> "Artifact":
        members = _unzip(data)
        try:
            document = _verified_document(members)
            texts = members[_OPERATOR].decode(), members[_SCHEDULE].decode()
            ptx = members[_PTX].decode() if _PTX in members else None
            artifact = Artifact(manifest_json.from_json(document), members[_OBJECT], *texts, ptx)
        except (ValueError, RecursionError) as error:
            raise ArtifactError(f"the artifact is malformed: {error}") from None
        # Another release may have written these contents differently, and the artifact must keep its name.
        vars(artifact)["_file"] = bytes(data)
        return artifact

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Artifact":
        with Path(path).open("rb") as file:
            return Artifact.from_bytes(file.read(MAX_BYTES + 1))

    @cached_property
    def _file(self) -> bytes:
        members = {
            _OBJECT: self.object_code,
            _HEADER: self.header.encode(),
            _OPERATOR: self.operator.encode(),
            _SCHEDULE: self.schedule.encode(),
        }
        if self.ptx is not None:
            members[_PTX] = self.ptx.encode()
        document = manifest_json.to_json(self.manifest)
        document["format_version"] = FORMAT_VERSION
        document["members"] = {name: _sha256(content) for name, content in members.items()}
        document["checksum"] = _checksum(document)
        data = _zip({_MANIFEST: json.dumps(document, indent=1, sort_keys=True).encode() + b"\n", **members})
        _check_size(len(data))
        return data


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(document: dict[str, Any]) -> str:
    """The manifest vouches for the other members, and this for the manifest."""
    rest = {name: value for name, value in document.items() if name != "checksum"}
    return _sha256(json.dumps(rest, sort_keys=True, separators=(",", ":")).encode())


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ArtifactError(f"the artifact is larger than the limit of {MAX_BYTES >> 20} MiB")


def _zip(members: dict[str, bytes]) -> bytes:
    """No clock, owner or compressor has a say in the bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            entry = zipfile.ZipInfo(name, date_time=(1980, 1, 1, 0, 0, 0))
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content)
    return buffer.getvalue()


def _unzip(data: bytes) -> dict[str, bytes]:
    _check_size(len(data))
    if not data.startswith(b"PK"):
        raise ArtifactError("this is not a Loopwright artifact: a .lwk file is a zip archive")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = archive.infolist()
            _check_size(sum(entry.file_size for entry in entries))
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
                raise ArtifactError("the artifact was altered or repacked: its members must not be compressed")
            return {entry.filename: archive.read(entry) for entry in entries}
    except (zipfile.BadZipFile, EOFError, OverflowError, RuntimeError, ValueError) as error:
        raise ArtifactError(f"the artifact is truncated or damaged ({error}); fetch or build it again") from None


def _verified_document(members: dict[str, bytes]) -> dict[str, Any]:
    if _MANIFEST not in members:
        raise ArtifactError(f"this is not a Loopwright artifact: it has no {_MANIFEST}")
    document = json.loads(members[_MANIFEST])
    if not isinstance(document, dict) or not isinstance(version := document.get("format_version"), int):
        raise ValueError(f"{_MANIFEST} states no format version")
    if version > FORMAT_VERSION:
        raise ArtifactError(
            f"the artifact has format version {version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade Loopwright"
        )
    hashes = document.get("members")
    if document.get("checksum") != _checksum(document) or not isinstance(hashes, dict):
        raise ArtifactError(f"the artifact was altered: {_MANIFEST} does not match its checksum")
    for name in sorted({_OBJECT, _OPERATOR, _SCHEDULE, *hashes, *members} - {_MANIFEST}):
        if name not in members:
            raise ArtifactError(f"the artifact was altered: {name!r} is missing")
        if hashes.get(name) != _sha256(members[name]):
            raise ArtifactError(f"the artifact was altered: {name!r} does not match the manifest")
    return document
