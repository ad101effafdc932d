import textwrap
import warnings

import pytest

from loopwright_compiler.language import parse_operator
from loopwright_compiler.language.syntax import MAX_TEXT_BYTES, parse_text
from loopwright_runtime.errors import ScheduleError
from tests.compiler.language.support import EVERY_FORM, refusal


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("    ", "\t"),
        lambda text: text.rstrip(),
        lambda text: "# coding: latin-1\n" + text,
        lambda text: "\n# A note at the margin.\n" + textwrap.indent(text, "        ") + "    ",
        lambda text: "\ufeff" + textwrap.indent(text, "\t").replace("\n", "\r\n"),
    ],
)
def test_text_as_people_save_it_is_the_same_operator(save):
    assert parse_operator(save(EVERY_FORM)).id == parse_operator(EVERY_FORM).id


def test_columns_count_characters_of_the_text_as_given():
    error = refusal("\ufeff\r\n    def f(Größe: f32[N]) -> f32[N]:\r\n        Y[i] = Größe[i] + Z\r\n        return Y")
    assert (error.line, error.column) == (3, 27)


@pytest.mark.parametrize(
    ("text", "line", "column", "words"),
    [
        ("a = 1\nb = (2\n", 2, 5, "never closed"),
        ("  a = 1\n  ßß = $\n", 2, 8, "invalid syntax"),
        ("  a = 1\n  if a:\n  b\n", 3, 3, "on line 2"),
        ("  a = 1\nb = 2\n", 2, 1, "indented less"),
        ("  a = 1\nelse: b\n", 2, 1, "indented less"),
        ("a = 1\r\nb\0", 2, 2, "U+0000"),
        ("a = '\ud800'", 1, 6, "U+D800"),
        ("a = 0x1" + "0" * 5000, 1, 5, "64 bits"),
        ("a = 1" + "0" * 5000, 1, 1, "64 bits"),
        ("#" * (MAX_TEXT_BYTES + 1), 1, 1, "64 KiB"),
        ("#" + "ß" * (MAX_TEXT_BYTES // 2), 1, 1, "64 KiB"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_faults_raise_the_given_error_with_their_place(text, line, column, words):
    with pytest.raises(ScheduleError) as caught:
        parse_text(text, ScheduleError)
    assert (caught.value.line, caught.value.column) == (line, column)
    assert words in caught.value.cause


@pytest.mark.parametrize("deep", ["-" * 60_000 + "1", "1" + "+1" * 1500, "1" + "+1" * 30_000, "(" * 9000], ids=len)
def test_deep_text_is_refused(deep):
    with pytest.raises(ScheduleError, match="nested") as caught:
        parse_text(f"a = 1\nb = {deep}", ScheduleError)
    assert caught.value.line == 2


def test_python_warns_of_nothing():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        module = parse_text('"\\d"\na = 1if b else 2', ScheduleError)
    assert len(module.body) == 2
    assert not seen


def test_bytes_are_not_text():
    assert "not bytes" in refusal(EVERY_FORM.encode()).cause
