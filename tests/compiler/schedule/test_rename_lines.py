"""Text that a machine wrote is translated line by line from a cache. A comment makes it take the whole parser."""

import textwrap
from pathlib import Path

import pytest

from loopwright_compiler import translate_schedule
from loopwright_compiler.language import canonical_source, parse_operator
from loopwright_runtime.errors import ScheduleError

EXAMPLES = Path(__file__).parents[3] / "examples"


def spellings(name):
    source = (EXAMPLES / f"{name}.op").read_text()
    return parse_operator(source), parse_operator(canonical_source(source))


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.schedule")), ids=lambda path: path.name)
def test_both_ways_give_the_same_text(path):
    own, canonical = spellings(path.name.partition(".")[0])
    steps = translate_schedule(f"# A comment.\n{path.read_text()}", own, canonical)
    inner, size = textwrap.indent(steps, "    "), own.sizes[0].size.name
    variants = f"if {size} == 1:\n{inner}elif 2 <= {size} <= 8:\n    pass\nelse:\n{inner.replace('8)', '170)')}"
    for text in (steps, variants):
        assert translate_schedule(text, canonical, own) == translate_schedule(f"{text}# A comment.\n", canonical, own)


def test_an_error_keeps_its_line():
    own, canonical = spellings("matmul")
    with pytest.raises(ScheduleError, match=r"line 2.*no step splat"):
        translate_schedule("C.parallel(i)\nC.splat(i, 8)\n", own, canonical)
