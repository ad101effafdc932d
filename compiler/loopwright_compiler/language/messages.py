"""What the errors of the operator language have in common."""

import ast
import difflib
from collections.abc import Iterable
from typing import TypeAlias

from loopwright_compiler.language.tree import Position
from loopwright_runtime.errors import OperatorError

Located: TypeAlias = ast.expr | ast.stmt | ast.arg | ast.keyword


def position(node: Located) -> Position:
    return Position(node.lineno, node.col_offset + 1)


def error(at: Located | Position, cause: str) -> OperatorError:
    place = at if isinstance(at, Position) else position(at)
    return OperatorError(cause, place.line, place.column)


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """The end of a message about an unknown name: the nearest known one, or else the given advice."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    nearest = difflib.get_close_matches(name.lower()[:100], by_lower_case, n=1)
    return f"did you mean `{by_lower_case[nearest[0]]}`?" if nearest else otherwise


def count(number: int, singular: str, plural: str | None = None) -> str:
    return f"{number} {singular if number == 1 else plural or singular + 's'}"
