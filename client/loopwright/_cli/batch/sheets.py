"""Manifests in CSV, as people and spreadsheets save them."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Final, TypeAlias

from loopwright._cli.batch.rows import Fault, FaultsError, Place, Row, require_known_version

_Record: TypeAlias = tuple[int, list[str]]
"""The line where it starts, and its cells."""

SETTINGS: Final = ("operator", "target", "budget", "constant")
_DELIMITERS: Final = ",;\t|"
_VERSION: Final = re.compile(r"#?\s*format_version\s*[=:]?\s*(.*)", re.IGNORECASE)
_OPERATOR: Final = re.compile(r"lib:\w+|\S+\.op", re.IGNORECASE)


def read(path: Path, text: str) -> Iterator[Row | Fault]:
    delimiter, (header_line, header) = _find_header(path, text)
    columns = [name.casefold() if name.casefold() in SETTINGS else name for name in header]
    if twice := [name for name, count in Counter(columns).items() if name and count > 1]:
        raise FaultsError(Fault(Place(path, header_line), f"two columns are named {name}; keep one") for name in twice)
    for line, cells in _records(path, text, delimiter):
        place = Place(path, line)
        if line < header_line:
            yield from _read_title(place, cells)
        elif cells != header and not cells[0].startswith("#"):
            yield _read_row(place, columns, header, cells)


def _find_header(path: Path, text: str) -> tuple[str, _Record]:
    """It names the column `operator`. So may a title, but with fewer other cells."""
    found = [
        (delimiter, record)
        for delimiter in _DELIMITERS
        for record in _records(path, text, delimiter)
        if "operator" in map(str.casefold, record[1]) and not record[1][0].startswith("#")
    ]
    if not found:
        raise FaultsError([Fault(Place(path, 1), "no header names the column operator; start with: operator,M,N")])
    return max(found, key=lambda each: sum(cell.isidentifier() for cell in each[1][1]))


def _records(path: Path, text: str, delimiter: str) -> Iterator[_Record]:
    """Those that are not blank."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), 1
    try:
        for record in reader:
            if any(cells := [cell.strip() for cell in record]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise FaultsError([Fault(Place(path, line), f"this is not CSV: {error}")]) from None


def _read_title(place: Place, cells: list[str]) -> Iterator[Fault]:
    if version := _VERSION.fullmatch(" ".join(cells).strip()):
        require_known_version(version[1], place)
    elif any(map(_OPERATOR.fullmatch, cells)) and not cells[0].startswith("#"):
        yield Fault(place, "this job is above the header; a sheet has one header, with all jobs below it")


def _read_row(place: Place, columns: list[str], header: list[str], cells: list[str]) -> Row | Fault:
    for number, cell in enumerate(cells):
        if cell[:1] in ("[", "{") and cell[-1] not in "]}":
            return Fault(place, f'the list that starts {cell[:40]!r} is cut at its cell\'s end; write "[1, 2]" or 1 2')
        if cell and not (number < len(columns) and columns[number]):
            advice = "name the column, or put a list in quotes"
            return Fault(place, f"{cell[:40]!r} is in column {number + 1}, which has no name; {advice}")
    given = [each for each in zip(columns, header, cells, strict=False) if each[2]]
    return Row(
        place,
        settings={name: cell for name, _, cell in given if name in SETTINGS},
        sizes=tuple((name, cell) for name, _, cell in given if name not in SETTINGS),
        reserved=tuple(written for name, written, _ in given if name in SETTINGS),
    )
