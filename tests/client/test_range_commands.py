"""Ranges and numerics on the command line."""

from pathlib import Path

import pytest

import loopwright as lw
from tests.client.test_compiler_commands import document, invoke

SUBJECT = "lib:softmax --size M=1..40 N=4 --numerics fixed"


def test_a_range_is_checked_lowered_and_built(home):
    Path("rows.schedule").write_text("if M <= 8:\n    pass\nelse:\n    Y.parallel(i)\n")
    checked = document(f"check {SUBJECT} --schedule rows.schedule")
    assert (checked["sizes"], checked["numerics"]) == ({"M": {"min": 1, "max": 40}, "N": 4}, "fixed")
    assert [variant["condition"] for variant in checked["variants"]] == ["1 <= M <= 8", "9 <= M <= 40"]
    assert document(f"lower {SUBJECT} --schedule rows.schedule")["text"].startswith("if 1 <= M <= 8:\n")
    built = document(f"build {SUBJECT}")
    kernel = lw.load("softmax.lwk")
    assert (kernel.size_ranges, kernel.sizes, kernel.numerics) == ({"M": (1, 40)}, {"N": 4}, "fixed")
    assert lw.build("lib:softmax", built["schedule"], built["sizes"], numerics="fixed").artifact == kernel.artifact


def test_a_range_is_tuned(home):
    tuned = document("tune lib:softmax --size M=2..5 N=4 --numerics fixed --budget 0.1")
    kernel = lw.load("softmax.lwk")
    assert (kernel.artifact, kernel.size_ranges, kernel.numerics) == (tuned["artifact"], {"M": (2, 5)}, "fixed")


@pytest.mark.parametrize(
    ("flags", "words"),
    [("--size M=9..2", "LO first"), ("--size M=1...5", "NAME=LO..HI"), ("--numerics exact", "'default' or 'fixed'")],
)
def test_a_bad_range_or_numerics_is_refused(home, flags, words):
    result = invoke(f"check lib:softmax {flags}")
    assert result.exit_code == 2
    assert words in result.stderr
