"""What every kind of manifest is read into. docs/batch.md states the formats."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Final

from loopwright._cli.failures import UsageError, location

FORMAT_VERSION: Final = 1


@dataclass(frozen=True, slots=True)
class Place:
    file: Path
    line: int | None = None

    def __str__(self) -> str:
        return location(self.file, self.line, None)


@dataclass(frozen=True, slots=True)
class Fault:
    place: Place
    cause: str
    job: str | None = field(default=None, compare=False)
    """Which of its row's jobs has it. One stands for all that have the same."""

    @property
    def message(self) -> str:
        return f"{self.job}: {self.cause}" if self.job else self.cause


class FaultsError(UsageError):
    """All that is wrong with a batch, in the order of its lines."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = sorted(dict.fromkeys(faults), key=lambda fault: (fault.place.file, fault.place.line or 0))
        super().__init__("\n".join(f"{fault.place}: {fault.message}" for fault in self.faults))


@dataclass(frozen=True, slots=True)
class SharedSize:
    """A size that is given once for many rows. It applies to the operators that have it."""

    name: str
    value: object = field(compare=False)
    place: Place | None
    """None for a flag."""


@dataclass(frozen=True, slots=True)
class Row:
    """One row or table, with its values as they were written."""

    place: Place
    settings: Mapping[str, object]
    """`operator`, `budget` and so on."""
    sizes: tuple[tuple[str, object], ...] = ()
    shared: tuple[SharedSize, ...] = ()
    """A later one overrides an earlier one."""
    reserved: tuple[str, ...] = ()
    """The names that were taken for settings, where a size could have stood."""


def require_known_version(version: object, place: Place) -> None:
    if isinstance(version, str) and version.strip().isdecimal():
        version = int(version[:18])
    if not isinstance(version, int | float) or not version >= 1:
        raise FaultsError([Fault(place, f"the format's version must be a number, such as {FORMAT_VERSION}")])
    if version > FORMAT_VERSION:
        cause = f"it has format version {version}, and this release reads up to {FORMAT_VERSION}; upgrade Loopwright"
        raise FaultsError([Fault(place, cause)])
