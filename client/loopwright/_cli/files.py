"""The files that commands read and write."""

import os
import tempfile
from pathlib import Path
from typing import Final

from loopwright._cli.failures import UsageError
from loopwright_runtime import library
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ArtifactError, OperatorError, SourceError

# Far more than a text may be, so that the language's own limit is what a user hears of.
_MOST_CHARACTERS_READ: Final = 1 << 20


def read_text(path: Path, fault: type[SourceError]) -> str:
    """A file's text. An operator may also be `lib:NAME`."""
    if fault is OperatorError and (name := library.name_in(str(path))) is not None:
        return library.source(name)
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(_MOST_CHARACTERS_READ)
    except OSError as error:
        is_ready = fault is OperatorError and path.name in library.names()
        hint = f"; for the library's operator, write {library.PREFIX}{path.name}" if is_ready else ""
        raise UsageError(f"cannot read {path}: {error.strerror}{hint}") from None
    except UnicodeDecodeError:
        raise fault("the file is not UTF-8 text; save it as UTF-8") from None


def read_artifact(path: Path) -> Artifact:
    try:
        return Artifact.load(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ArtifactError as error:
        raise ArtifactError(f"{path}: {error}") from None


def stem(operator: Path) -> str:
    """What the files made from this operator are called, unless the user says otherwise."""
    return library.name_in(str(operator)) or operator.stem


def kernel_file(out: str | None, operator: Path) -> Path:
    """`out` is a text because a path drops a last slash, and would make a file of what was meant as a folder."""
    default = f"{stem(operator)}.lwk"
    if out and out.endswith("/"):
        raise UsageError(f"cannot write {out}: it is a folder; name a file, such as {out}{default}")
    return Path(out or default)


def check_writable(out: Path, sources: list[Path]) -> None:
    """Find out now, not when the work is done."""
    try:
        if out.is_dir():
            raise UsageError(f"cannot write {out}: it is a folder; name a file, such as {out / 'kernel.lwk'}")
        if out.exists() and any(source.exists() and out.samefile(source) for source in sources):
            raise UsageError(f"cannot write {out}: this job reads that file; name another with --out")
        if out.is_file() or not out.exists():
            tempfile.TemporaryFile(dir=Path(os.path.realpath(out)).parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {out}: {error.strerror}; name another place with --out") from None
