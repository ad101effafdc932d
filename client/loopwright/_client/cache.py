"""The disk cache, which any number of processes share with no lock: each file is written whole, or not at all.

    v1/artifacts/<sha256>.lwk   dropped, least recently used first, when the cache is too large
    v1/notes/<digest>.json      small facts, such as a key's winner; dropped likewise
    v1/pinned/<sha256>.lwk      what lock files need; never dropped

A kernel never fails for the cache's sake. What cannot be read is missing, and what cannot be written is forgotten.
"""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from loopwright._client.process import warn
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.files import write_atomically

MOST_BYTES: Final = 256 << 20

_FORMAT: Final = "v1"
_BLOCK_BYTES: Final = 4096


class Cache:
    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self.folder = (_home() / "cache" if folder is None else Path(folder)).expanduser().absolute()
        self.artifacts, self._notes, self.pinned = (
            self.folder / _FORMAT / name for name in ("artifacts", "notes", "pinned")
        )

    def note(self, subject: object) -> Any:
        """What was last noted about a subject, which is any JSON value; or None."""
        path = self._note_path(subject)
        try:
            note = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError):
            return None
        self.mark_used(path)
        return note

    def keep_note(self, subject: object, note: object) -> None:
        if self.note(subject) != note:
            self._write(self._note_path(subject), json.dumps(note).encode())

    def keep(self, artifact: Artifact) -> None:
        self._write(file_in(self.artifacts, artifact.sha256), artifact.to_bytes())
        self._trim()

    def hold_on_to(self, artifact: Artifact) -> None:
        if os.access(path := file_in(self.artifacts, artifact.sha256), os.F_OK):
            self.mark_used(path)
        else:
            self.keep(artifact)

    def mark_used(self, path: Path) -> None:
        if path.parent in (self.artifacts, self._notes):
            with suppress(OSError):
                os.utime(path)

    def _note_path(self, subject: object) -> Path:
        return self._notes / f"{hashlib.sha256(json.dumps(subject, sort_keys=True).encode()).hexdigest()}.json"

    def _write(self, path: Path, data: bytes) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)
        except OSError as error:
            warn(f"cannot write to the cache in {self.folder}: {error.strerror}; the next start will be slower")

    def _trim(self) -> None:
        """This also sweeps up, in time, the temporary files of writers that were killed."""
        files = []
        for path in (*self.artifacts.glob("*"), *self._notes.glob("*")):
            with suppress(OSError):
                status = path.stat()
                files.append((status.st_mtime_ns, max(status.st_size, _BLOCK_BYTES), path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            if (total := total + size) > MOST_BYTES:
                with suppress(OSError):
                    path.unlink()


def file_in(folder: Path, sha256: str) -> Path:
    return folder / f"{sha256}.lwk"


def _home() -> Path:
    if home := os.environ.get("LOOPWRIGHT_HOME"):
        return Path(home)
    import platformdirs

    return platformdirs.user_data_path("loopwright")
