"""Flags that take several words, as in `--size M=1 N=2` or `--constant W Bias`."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, Final

from typer.core import TyperCommand

_ASSIGNMENT: Final = re.compile(r"[^-./=][^./=]*=[^/]*")
_NAMES: Final = re.compile(r"[^-./=:]+")
_ITEMS: Final = {"--size": _ASSIGNMENT, "--range": _ASSIGNMENT, "--constant": _NAMES}
"""What a further item of each list looks like. Any other word, such as the operator's file, ends the list."""


class CommandWithLists(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(_repeat_flags(args)))


def _repeat_flags(words: Iterable[str]) -> Iterator[str]:
    """The parser gives a flag one word, so write it again before each further item."""
    flag = previous = ""
    for word in words:
        if previous in _ITEMS:
            pass  # The flag's own word.
        elif flag in _ITEMS and _ITEMS[flag].fullmatch(word):
            yield flag
        else:
            flag = word.partition("=")[0]
        yield word
        previous = word
