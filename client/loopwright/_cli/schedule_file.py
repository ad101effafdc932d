"""The file that carries schedules between installations. Every later release must read every format."""

import json
from pathlib import Path
from typing import Annotated, Any, Final

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, ValidationError, field_validator

from loopwright._cli.failures import UsageError
from loopwright_runtime.cuda.target import ARCHITECTURES
from loopwright_runtime.numerics import DEFAULT_NUMERICS, known_numerics
from loopwright_runtime.target import INSTRUCTION_SETS
from loopwright_service.limits import THREADS

KIND: Final = "loopwright schedules"
FORMAT: Final = 1
MOST_BYTES: Final = 64 << 20


class Entry(BaseModel):
    """One winner. Texts are lists of lines, so that people can read and compare them."""

    model_config = ConfigDict(extra="forbid", strict=True)

    operator: list[str]
    sizes: dict[str, Any]
    target: str
    threads: int = Field(ge=1, le=THREADS)
    constant: list[str] = []
    numerics: str = DEFAULT_NUMERICS
    ranges: dict[str, Annotated[list[int | FiniteFloat], Field(min_length=2, max_length=2)]] = {}
    schedule: list[str]
    # These three only inform the reader.
    chip: str | None = None
    seconds: float | None = None
    compiler_version: str | None = None

    _known_numerics = field_validator("numerics")(known_numerics)

    @field_validator("target")
    @classmethod
    def _known_target(cls, target: str) -> str:
        if target not in (known := (*INSTRUCTION_SETS, *ARCHITECTURES)):
            raise ValueError(f"{target!r} is none of {', '.join(known)}")
        return target


def as_lines(text: str) -> list[str]:
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []


def as_text(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def encode(entries: list[Entry]) -> bytes:
    document = {"kind": KIND, "format": FORMAT, "schedules": [entry.model_dump() for entry in entries]}
    return f"{json.dumps(document, indent=2, ensure_ascii=False)}\n".encode()


def read(path: Path) -> list[Entry]:
    """Raises UsageError."""
    document = _parse(path)
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise UsageError(
            f'{path} is not a file of schedules, which `loopwright schedules export` marks "kind": "{KIND}"'
        )
    if (found := document.get("format")) != FORMAT:
        advice = "upgrade Loopwright" if isinstance(found, int) and found > FORMAT else f'write "format": {FORMAT}'
        raise UsageError(f"{path} has format {found!r:.20}, and this release reads format {FORMAT}; {advice}")
    if not isinstance(items := document.get("schedules"), list):
        raise UsageError(f'{path} has no list under "schedules"')
    entries = []
    for number, item in enumerate(items, 1):
        try:
            entries.append(Entry.model_validate(item))
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"][:2]), first["msg"].removeprefix("Value error, ")])
            raise faulty(path, number, cause) from None
    return entries


def faulty(path: Path, number: int, cause: str) -> UsageError:
    return UsageError(f"{path}, entry {number}: {cause}; nothing was imported")


def _parse(path: Path) -> object:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise UsageError(f"{path} is larger than the limit of {MOST_BYTES >> 20} MiB; split its list of schedules")
        return json.loads(data)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not whole, valid JSON: {error}") from None
