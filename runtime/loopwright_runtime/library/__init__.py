"""Ready operators, which `lib:NAME` stands for wherever a source is taken.

They are plain texts. They live down here so that the service, and a client that never compiles, can both read them.
"""

import difflib
import re
from functools import cache
from pathlib import Path
from typing import Final

from loopwright_runtime.errors import OperatorError

PREFIX: Final = "lib:"

_FOLDER: Final = Path(__file__).parent
_LONGEST_NAME_SHOWN: Final = 60
_MOST_SUGGESTIONS: Final = 3


@cache
def names() -> tuple[str, ...]:
    return tuple(sorted(path.stem for path in _FOLDER.glob("*.op")))


@cache
def source(name: str) -> str:
    """The text of the operator with this name, or an `OperatorError` that suggests the near ones."""
    if name not in names():
        shown = name[:_LONGEST_NAME_SHOWN]
        near = " or ".join(PREFIX + other for other in _near(shown))
        advice = f"did you mean {near}?" if near else f"it has {', '.join(names())}"
        raise OperatorError(f"the library has no operator {shown!r}; {advice}")
    return (_FOLDER / f"{name}.op").read_text(encoding="utf-8")


def name_in(text: str) -> str | None:
    """The NAME of a text that is `lib:NAME`, whether or not the library has it. No operator's text starts so."""
    bare = text.removeprefix("\ufeff").strip()
    return bare[len(PREFIX) :].strip() if bare[: len(PREFIX)].lower() == PREFIX else None


def expand(text: str) -> str:
    """The text that `lib:NAME` stands for. Anything else comes back as it is, for the parser to judge."""
    name = name_in(text) if isinstance(text, str) else None
    return text if name is None else source(name)


def summary(name: str) -> str:
    """The first line of an operator's docstring."""
    return source(name).split('"""')[1].splitlines()[0]


def _near(name: str) -> list[str]:
    """Those spelled alike, after those whose summary gives this as PyTorch's name for them."""
    wanted = name.lower().removesuffix(".op")
    known_as = [other for other in names() if wanted in re.findall(r"`(\w+)`", summary(other))]
    alike = difflib.get_close_matches(wanted, names(), n=_MOST_SUGGESTIONS)
    return list(dict.fromkeys(known_as + alike))[:_MOST_SUGGESTIONS]
