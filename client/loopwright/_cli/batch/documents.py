"""Manifests in TOML and JSON. A table that holds no other jobs is a job; one that does gives them defaults."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

from loopwright._cli.batch.rows import Fault, FaultsError, Place, Row, SharedSize, require_known_version

_SETTINGS: Final = ("operator", "name", "target", "budget", "constant", "threads", "numerics", "priority", "ranges")
_ALIASES: Final = {"budget_seconds": "budget", "constants": "constant"}
_VERSIONS: Final = ("version", "format_version")

# Neither parser tells where a value stood. So a sound text is read again, with this key written into every table.
_LINE: Final = "\0line"
_TOKEN: Final = re.compile(
    r'''"""(?:\\.|[^\\])*?"{3,5}|\'\'\'.*?'{3,5}|"(?:\\.|[^"\\])*"|'[^']*'|\#[^\n]*|\{\s*\}|[][{}=\n]''', re.DOTALL
)


def read_toml(path: Path, text: str) -> Iterator[Row | Fault]:
    return _read(path, text, tomllib.loads, "=")


def read_json(path: Path, text: str) -> Iterator[Row | Fault]:
    return _read(path, text, lambda text: json.loads(text, object_pairs_hook=_Object), ":")


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]


def _read(path: Path, text: str, parse: Callable[[str], Any], assign: str) -> Iterator[Row | Fault]:
    try:
        parse(text)
        document = parse(_with_lines(text, assign))
        if isinstance(document, dict):
            for name in [name for name in document if name.strip().casefold() in _VERSIONS]:
                require_known_version(document.pop(name), Place(path))
        yield from _rows(document, Row(Place(path, 1), {}))
    except RecursionError:
        raise FaultsError([Fault(Place(path), "its lists and tables are nested too deeply")]) from None
    except ValueError as error:
        line = re.search(r"line (\d+)", str(error))
        place, kind = Place(path, int(line[1]) if line else None), path.suffix[1:].upper()
        raise FaultsError([Fault(place, f"this is not {kind}: {error}")]) from None


def _with_lines(text: str, assign: str) -> str:
    line, depth, is_value, header = 1, 0, assign == ":", False

    def marked(match: re.Match[str]) -> str:
        nonlocal line, depth, is_value, header
        token, mark = match[0], f"{json.dumps(_LINE)}{assign}{line}"
        line += token.count("\n")
        if token[0] == "{":
            depth += token == "{"
            return f"{{{mark}," if token == "{" else f"{{{mark}}}"
        if token == "\n" and not depth and assign == "=":
            token, is_value, header = f"\n{mark}\n" if header else token, False, False
        is_value |= token == "="
        header |= token == "[" and not is_value
        depth += (token == "[") - (token in ("]", "}"))
        return token

    return _TOKEN.sub(marked, text + "\n")


def _rows(node: object, outer: Row) -> Iterator[Row | Fault]:
    if isinstance(node, list):
        for item in node:
            yield from _rows(item, outer)
    elif not isinstance(node, dict):
        yield Fault(
            outer.place, f"a job is a table with an operator and sizes, not {json.dumps(node, default=str):.40}"
        )
    else:
        place = replace(outer.place, line=node.get(_LINE, outer.place.line))
        try:
            rows, inner = _read_table(node, replace(outer, place=place))
        except ValueError as error:
            yield Fault(place, str(error))
            return
        for row in rows:
            if not inner:
                yield row
            shared = (*row.shared, *(SharedSize(name, value, place) for name, value in row.sizes))
            for child in inner:
                yield from _rows(child, replace(row, sizes=(), shared=shared))


def _read_table(table: dict[str, Any], outer: Row) -> tuple[list[Row], list[object]]:
    """A row for each of its tables of sizes, and the jobs that it holds."""
    members, settings, plain, reserved, inner = _members(table), {}, [], [], []
    defaults = next((name for name in members if name.casefold() == "defaults"), None)
    if defaults and isinstance(members[defaults], dict):
        members = _members(members.pop(defaults)) | members
    choices: Any = [{}]
    for name, value in members.items():
        word = _ALIASES.get(name.casefold(), name.casefold())
        if word == "sizes":
            choices = value if isinstance(value, list) and value else [value]
        elif word != "ranges" and _holds_jobs(word, value):
            inner.append(value)
        elif word in settings:
            raise ValueError(f"{word} is given twice; keep one")
        elif word in _SETTINGS:
            settings[word] = _bare(value)
            reserved.append(name)
        else:
            plain.append((name, _bare(value)))
    if not all(isinstance(choice, dict) for choice in choices):
        raise ValueError("sizes must be a table of names and values, or a list of such tables")
    row = replace(outer, settings={**outer.settings, **settings}, reserved=(*outer.reserved, *reserved))
    return [replace(row, sizes=(*plain, *_bare(choice).items())) for choice in choices], inner


def _holds_jobs(name: str, value: object) -> bool:
    """A range of sizes may be a table too."""
    items = value if isinstance(value, list) else [value]
    return name in ("job", "jobs") or any(isinstance(item, dict) and not {"min", "max"} & item.keys() for item in items)


def _members(table: dict[str, Any]) -> dict[str, Any]:
    """Null and an empty text mean "not given", as an empty cell does."""
    if repeated := getattr(table, "repeated", None):
        raise ValueError(f"{repeated[0]} is given twice; keep one")
    return {
        name.strip(): value
        for name, value in table.items()
        if name not in (_LINE, "$schema") and value not in (None, "")
    }


def _bare(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _bare(item) for name, item in _members(value).items()}
    return [_bare(item) for item in value] if isinstance(value, list) else value
