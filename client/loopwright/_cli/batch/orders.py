"""From the files that `submit` is given to the jobs that they ask for. No bounds are proved here."""

import difflib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

from loopwright._cli import files
from loopwright._cli.batch import documents, sheets, values
from loopwright._cli.batch.rows import Fault, FaultsError, Place, Row, SharedSize
from loopwright._cli.failures import UsageError, location
from loopwright._cli.remote import blaming_flags
from loopwright_compiler.language import parse_operator
from loopwright_compiler.language.tree import Operator
from loopwright_runtime import library
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.names import as_identifier
from loopwright_runtime.sizes import Size, size_to_json
from loopwright_tuner.settings import Settings

MOST_BYTES: Final = 1 << 20
MOST_JOBS: Final = 2000
"""As many as the service queues for one caller."""

_FLAGS_ONLY: Final = ("threads", "numerics", "priority", "range", "sampler", "seed", "stop-early")
_READERS: Final = {".toml": documents.read_toml, ".json": documents.read_json, ".csv": sheets.read, ".tsv": sheets.read}


@dataclass(frozen=True, slots=True)
class Flags:
    """What the command line gives to every row that does not say otherwise."""

    settings: Mapping[str, object]
    sizes: Mapping[str, Size] = field(default_factory=dict)
    search: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Order:
    """One job that is wanted."""

    place: Place
    file: Path
    """The operator's, or its `lib:NAME`."""
    operator: Operator
    name: str
    sizes: Mapping[str, Size]
    target: str
    threads: int | None
    constant: tuple[str, ...]
    numerics: str
    budget: float
    priority: int
    ranges: Mapping[str, tuple[float, float]]
    search: Mapping[str, object]

    def to_json(self) -> dict[str, Any]:
        """As the service takes it, but for the operator."""
        return {
            "sizes": {name: size_to_json(size) for name, size in self.sizes.items()},
            "target": self.target,
            "threads": self.threads,
            "constant": list(self.constant),
            "numerics": self.numerics,
            "budget_seconds": self.budget,
            "priority": self.priority,
            "ranges": {name: list(bounds) for name, bounds in self.ranges.items()},
            **self.search,
        }

    @property
    def title(self) -> str:
        return " ".join([self.name, *(f"{name}={size}" for name, size in self.sizes.items())])

    def fault(self, cause: str, line: int | None = None, column: int | None = None) -> Fault:
        """`line` and `column` are in the operator's text."""
        where = f" (at {location(self.file, line, column)})" if line else ""
        return Fault(self.place, cause + where, self.title)


def search(sampler: Any, seed: int | None, stop_early: bool) -> dict[str, Any]:
    """The settings that differ from their defaults."""
    with blaming_flags():
        return Settings(sampler, seed, stop_early).changes


def read(paths: Sequence[Path], flags: Flags) -> tuple[list[Order], list[Fault]]:
    """A bad row or file gives faults, and the others are read all the same."""
    try:
        expander = _Expander(flags)
    except ValueError as error:
        raise UsageError(str(error)) from None
    for path in paths:
        try:
            for row in _rows_of(path):
                expander.add(row)
        except FaultsError as error:
            expander.faults += error.faults
    return expander.finish()


def _rows_of(path: Path) -> list[Row | Fault]:
    if (reader := _READERS.get(path.suffix.lower())) is None:
        return [Row(Place(path), {"operator": str(path)})]
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        return [Fault(Place(path), f"cannot read it: {error.strerror}")]
    except UnicodeDecodeError:
        return [Fault(Place(path), "the file is not UTF-8 text; save it as UTF-8")]
    if len(text.encode()) > MOST_BYTES:
        return [Fault(Place(path), f"it is larger than the limit of {MOST_BYTES >> 20} MiB; split it")]
    rows = list(itertools.islice(reader(path, text), MOST_JOBS + 1)) if text.strip() else []
    if len(rows) > MOST_JOBS:
        return [Fault(Place(path), f"it has more rows than the limit of {MOST_JOBS:,} jobs at once; split it")]
    return rows or [Fault(Place(path), "it lists no job; give one a row or a table, with an operator and its sizes")]


class _Expander:
    def __init__(self, flags: Flags) -> None:
        self._defaults = {name: values.SETTINGS[name](value) for name, value in flags.settings.items()}
        self._flag_sizes = tuple(SharedSize(name, size, None) for name, size in flags.sizes.items())
        self._search = flags.search
        self._operators: dict[Path, Operator | OperatorError | UsageError] = {}
        self._is_used: dict[SharedSize, bool] = {}
        self._orders: list[Order] = []
        self.faults: list[Fault] = []

    def add(self, row: Row | Fault) -> None:
        if isinstance(row, Fault):
            self.faults.append(row)
            return
        causes, settings = [], dict(self._defaults)
        for name, value in row.settings.items():
            try:
                settings[name] = values.SETTINGS[name](value)
            except ValueError as error:
                causes.append(str(error))
        try:
            if "operator" in settings or "operator" not in row.settings:
                self._orders += self._expand(row, settings, causes)
        except ValueError as error:
            causes.append(str(error))
        self.faults += [Fault(row.place, cause) for cause in causes]

    def finish(self) -> tuple[list[Order], list[Fault]]:
        """A shared size that no operator has is a slip of the pen, unless it was for a row that could not be read."""
        for size in [size for size, is_used in self._is_used.items() if not is_used and not self.faults]:
            if size.place is None:
                raise UsageError(f"--size names {size.name}, and no operator has such a size")
            self.faults.append(Fault(size.place, f"{size.name!r} is no setting, nor a size of any operator here"))
        return self._orders, self.faults

    def _expand(self, row: Row, settings: dict[str, Any], causes: list[str]) -> Iterator[Order]:
        file, operator = self._operator(row.place, settings.pop("operator", ""))
        choices = {}
        for name, value in self._sizes(row, operator, causes).items():
            try:
                choices[name] = values.sizes(name, value)
            except ValueError as error:
                causes.append(str(error))
        if settings["target"].startswith("cuda"):
            if row.settings.get("threads", 1) != 1:
                causes.append(f"threads counts a CPU's threads, and means nothing for {settings['target']}")
            settings["threads"] = None
        if (total := len(self._orders) + math.prod(map(len, choices.values()))) > MOST_JOBS:
            cause = f"this makes {total:,} jobs, and the limit is {MOST_JOBS:,} at once; use a range such as 1..512"
            raise FaultsError([Fault(row.place, f"{cause}, or split the manifest")])
        settings["name"] = settings.get("name") or operator.name
        for sizes in () if causes else itertools.product(*choices.values()):
            given = dict(zip(choices, sizes, strict=True))
            yield Order(row.place, file, operator, sizes=given, search=self._search, **settings)

    def _operator(self, place: Place, written: str) -> tuple[Path, Operator]:
        if not written:
            raise ValueError("it names no operator; give operator a file's path or lib:NAME")
        is_in_manifest = place.line is not None and library.name_in(written) is None
        file = place.file.parent / written if is_in_manifest else Path(written)
        if file not in self._operators:
            try:
                self._operators[file] = parse_operator(files.read_text(file, OperatorError))
            except (OperatorError, UsageError) as error:
                self._operators[file] = error
        if not isinstance(found := self._operators[file], Operator):
            raise ValueError(_why_unread(file, found, is_argument=place.line is None))
        return file, found

    def _sizes(self, row: Row, operator: Operator, causes: list[str]) -> dict[str, object]:
        """Under the operator's names, and in its order."""
        known = [parameter.size.name for parameter in operator.sizes]
        given: dict[str, object] = {}
        for size in (*self._flag_sizes, *row.shared):
            if name := _size_named(size.name, known):
                given[name] = size.value
            self._is_used[size] = self._is_used.get(size, False) or name is not None
        spelled: dict[str, str] = {}
        for written, value in row.sizes:
            if (name := _size_named(written, known)) is None:
                its_sizes = ", ".join(known) or "none"
                causes.append(f"{operator.name} has no size {written!r}; its sizes are {its_sizes}{_hint(written)}")
            elif name in spelled:
                causes.append(f"the size {name} is given twice, as {spelled[name]} and {written}; keep one")
            else:
                spelled[name], given[name] = written, value
        for written in row.reserved:
            if (name := _size_named(written, known)) and name not in given:
                causes.append(
                    f"{written} is ambiguous, since {operator.name} has a size {name} too; "
                    "give that size with --size, or in the table sizes of a TOML or JSON manifest"
                )
        return {name: given[name] for name in known if name in given}


def _why_unread(file: Path, error: OperatorError | UsageError, *, is_argument: bool) -> str:
    if isinstance(error, UsageError):
        return str(error)
    where = location(file, error.line, error.column)
    if not is_argument:
        return f"{where}: {error.cause}"
    cause = error.cause + (f" (at {where})" if error.line else "")
    if file.suffix.lower() in ("", ".op", ".py"):
        return cause
    return f"a manifest's name ends in {', '.join(_READERS)}, so this was read as an operator: {cause}"


def _hint(no_size: str) -> str:
    """The setting that may have been meant."""
    word = no_size.lower().replace("_", "-")
    if word in _FLAGS_ONLY:
        return f"; for the setting, use --{word}"
    near = difflib.get_close_matches(word.removesuffix("-seconds"), sheets.SETTINGS, n=1, cutoff=0.8)
    return f"; did you mean {near[0]}?" if near else ""


def _size_named(written: str, known: Collection[str]) -> str | None:
    """The size with this very name, or else the only one that differs in case."""
    if (name := as_identifier(written)) in known:
        return name
    alike = [other for other in known if other.casefold() == name.casefold()]
    if len(alike) > 1:
        raise ValueError(f"{written} is ambiguous: it could be the size {' or '.join(alike)}; write it in its own case")
    return alike[0] if alike else None
