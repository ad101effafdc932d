"""The manual's pages, and the samples in them."""

import re
import textwrap
from dataclasses import dataclass

from tests.client.support import ROOT

PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in (ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(
    r"(?:^ *<!-- (?P<mark>file|not run): (?P<value>\S[^\n]*) -->\n\s*?)?"
    r"^ *(?P<fence>```+|~~~+)(?P<language>\w*)[^\n]*\n(?P<text>.*?)^ *(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True)
class Sample:
    """A comment before its fence may give a `file` to save it as, or the `excuse` for not running it."""

    place: str
    language: str
    text: str
    file: str | None = None
    excuse: str | None = None


def read(page):
    return (ROOT / page).read_text()


def samples_in(text, page="page"):
    for found in _BLOCK.finditer(text):
        line, mark = text.count("\n", 0, found.start("text")), {found["mark"]: found["value"]}
        code = textwrap.dedent(found["text"])
        yield Sample(f"{page}:{line}", found["language"], code, mark.get("file"), mark.get("not run"))


def prose(text):
    return _BLOCK.sub("", text)
