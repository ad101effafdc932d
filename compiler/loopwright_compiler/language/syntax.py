"""Text to Python's syntax tree, within limits. Operators and schedules both start here, and are never executed."""

import ast
import os
import re
import threading
import warnings
from typing import Final

from loopwright_compiler.language import effort
from loopwright_runtime.errors import SourceError

MAX_TEXT_BYTES: Final = 64 * 1024
MAX_SYNTAX_DEPTH: Final = 1100
"""A written-out sum is one level deeper for each term, so this is more than Python's own stack allows a walk."""

MAX_BRACES: Final = 1000
"""They are of use only in comments, and Python 3.11 takes quadratic time over those of an f-string."""

_SECONDS_PER_CHARACTER: Final = 4e-6
"""About what it takes to parse a text and check its syntax."""

_FILENAME: Final = "<loopwright text>"
_FORBIDDEN: Final = re.compile("[\0\ud800-\udfff]")
_FIRST_CODE: Final = re.compile(r"^([ \t]*)[^#\s]", re.MULTILINE)
_TOO_DEEP: Final = "this is nested too deeply; break it into shorter statements"

# Python 3.11 keeps one depth counter for all threads, and `ast.parse` raises SystemError when two of them meet in it.
_PARSING: Final = threading.Lock()
os.register_at_fork(before=_PARSING.acquire, after_in_parent=_PARSING.release, after_in_child=_PARSING.release)


def split_lines(text: str) -> list[str]:
    """The lines that positions refer to: without a byte order mark, and broken only where Python breaks them."""
    return re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))


def parse_text(text: str, error_class: type[SourceError]) -> ast.Module:
    """Parses `text`, which may be indented as a whole, or raises `error_class`.

    In the result `col_offset` counts characters from 0, where Python counts bytes: a node starts at line `lineno`,
    column `col_offset + 1` of the text as given.
    """
    _check_characters(text, error_class)
    effort.check(ahead=len(text) * _SECONDS_PER_CHARACTER)
    lines = split_lines(text)
    code = "\n".join(lines) + "\n"
    first = _FIRST_CODE.search(code)
    # As the body of a block, indented text parses with every column left in place.
    added_lines = 1 if first and first[1] else 0
    try:
        module = _parse("if 1:\n" * added_lines + code)
    except SyntaxError as error:
        cause = re.sub(r"(?<=line )\d+", lambda number: str(int(number[0]) - added_lines), error.msg)
        line = min(max((error.lineno or 1) - added_lines, 1), len(lines))
        column = min(max(error.offset or 1, 1), len(lines[line - 1]) + 1)
        if "integer string conversion" in cause:
            raise error_class("this integer does not fit in 64 bits; write a smaller one", line, column) from None
        raise error_class(f"{cause} (the text must follow Python's syntax)", line, column) from None
    except (RecursionError, MemoryError):
        # Python does not say where. The longest line is the likeliest place.
        raise error_class(_TOO_DEEP, lines.index(max(lines, key=len)) + 1, 1) from None
    if added_lines:
        block, *rest = module.body
        assert isinstance(block, ast.If)
        if outside := block.orelse + rest:
            raise error_class("this line is indented less than the first; line them up", outside[0].lineno - 1, 1)
        module = ast.Module(block.body, [])
    _place_and_check(module, lines, added_lines, error_class)
    return module


def _check_characters(text: object, error_class: type[SourceError]) -> None:
    if not isinstance(text, str):
        raise error_class(f"expected text, not {type(text).__name__}; for a file, pass what it contains")
    if len(text) > MAX_TEXT_BYTES or len(text.encode(errors="replace")) > MAX_TEXT_BYTES:
        raise error_class(f"the text is longer than the limit of {MAX_TEXT_BYTES // 1024} KiB; shorten it", 1, 1)
    if text.count("{") > MAX_BRACES:
        raise error_class(f"the text has more braces than the limit of {MAX_BRACES:,}; the language uses none", 1, 1)
    if found := _FORBIDDEN.search(text):
        before = split_lines(text[: found.start()])
        cause = f"the character U+{ord(found[0]):04X} is not allowed; save the text as UTF-8"
        raise error_class(cause, len(before), len(before[-1]) + 1)


def _parse(code: str) -> ast.Module:
    with _PARSING:
        # A filter on our own file name, because `catch_warnings` would hide the warnings of other threads.
        warnings.filterwarnings("ignore", module=_FILENAME)
        return ast.parse(code, _FILENAME)


def _place_and_check(module: ast.Module, lines: list[str], added_lines: int, error_class: type[SourceError]) -> None:
    """Turns Python's positions into the text's own, and checks depth and constants, without recursion."""
    columns = {
        number: [column for column, character in enumerate(line + "\n") for _ in character.encode()]
        for number, line in enumerate(lines, 1)
        if not line.isascii()
    }

    def in_characters(line: int, offset: int) -> int:
        # Positions inside f-strings are only approximate, and may lie past the end of the line.
        return columns[line][min(offset, len(columns[line]) - 1)] if line in columns else offset

    pending: list[tuple[ast.AST, int]] = [(module, 0)]
    while pending:
        effort.check()
        node, depth = pending.pop()
        if isinstance(node, ast.Assign):
            effort.finish_stage()
        if isinstance(node, ast.expr | ast.stmt | ast.arg | ast.keyword):
            node.lineno -= added_lines
            node.end_lineno = (node.end_lineno or 0) - added_lines
            node.col_offset = in_characters(node.lineno, node.col_offset)
            node.end_col_offset = in_characters(node.end_lineno, node.end_col_offset or 0)
            if depth > MAX_SYNTAX_DEPTH:
                raise error_class(_TOO_DEEP, node.lineno, node.col_offset + 1)
            if isinstance(node, ast.Constant) and isinstance(node.value, int) and node.value > 1 << 63:
                cause = "this integer does not fit in 64 bits; write a smaller one"
                raise error_class(cause, node.lineno, node.col_offset + 1)
        pending.extend((child, depth + 1) for child in reversed(list(ast.iter_child_nodes(node))))
