"""`lib:NAME` stands for a text wherever a source is taken."""

import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

import loopwright as lw
from loopwright._cli import app
from loopwright_compiler.language import parse_operator
from loopwright_runtime import library
from tests.client.conftest import home  # noqa: F401
from tests.client.support import MATMUL, ROOT, assert_multiplies, code_blocks, run_script


def invoke(*words):
    return CliRunner().invoke(app, words, catch_exceptions=False)


@pytest.mark.parametrize("name", library.names())
def test_a_text_bears_its_name_and_a_summary_and_gives_no_warning(name):
    operator = parse_operator(library.source(name))
    assert (operator.name, operator.warnings) == (name, ())
    assert library.summary(name) == operator.docstring.splitlines()[0]


@pytest.mark.parametrize("name", ["dense_gelu", "matmul", "softmax"])
def test_the_benchmarks_measure_the_librarys_operator(name):
    assert parse_operator(library.source(name)).id == parse_operator((ROOT / f"examples/{name}.op").read_text()).id


@pytest.mark.parametrize("text", ["lib:matmul", " lib: matmul\r\n", "\ufefflib:matmul", "LIB:matmul"])
def test_a_name_as_people_type_it(text):
    assert library.expand(text) == library.source("matmul")


@pytest.mark.parametrize("text", [MATMUL, f"# lib:softmax\n{MATMUL}", "", "matmul", None, b"lib:matmul"])
def test_anything_else_is_left_for_the_parser(text):
    assert library.expand(text) is text


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("sofmax", "did you mean lib:softmax"),
        ("Softmax", "did you mean lib:softmax"),
        ("softmax.op", "did you mean lib:softmax"),
        ("layernorm", "did you mean lib:layer_norm"),
        ("linear", "did you mean lib:dense or"),
        ("bmm", "did you mean lib:batched_matmul"),
        ("../library/softmax", ""),
        ("", "it has adaptive_avg_pool2d, "),
        ("\0\x1b[2J\ud800", "it has "),
        pytest.param("x" * 1_000_000, "it has ", id="long"),
    ],
)
def test_an_unknown_name_is_refused_with_advice(name, advice):
    with pytest.raises(lw.OperatorError, match=f"the library has no operator .*; {advice}") as caught:
        lw.build(f"lib:{name}")
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) < 1000


def test_the_command_lists_them_all():
    assert [line.split()[0] for line in invoke("library").stdout.splitlines()] == [f"lib:{n}" for n in library.names()]
    items = json.loads(invoke("library", "--json").stdout)["items"]
    assert {item["name"]: item["source"] for item in items} == {name: library.source(name) for name in library.names()}


def test_the_command_prints_one_or_suggests_another():
    assert invoke("library", "softmax").stdout == invoke("library", "lib:softmax").stdout == library.source("softmax")
    assert json.loads(invoke("library", "conv2d", "--json").stdout)["source"] == library.source("conv2d")
    refused = invoke("library", "sofmax", "--json")
    assert refused.exit_code == 2
    assert "did you mean lib:softmax" in json.loads(refused.stdout)["error"]["message"]


@pytest.mark.parametrize("command", [["build"], ["tune", "--budget", "0.5"]], ids=["build", "tune"])
def test_a_command_takes_a_name_and_calls_its_file_after_it(command):
    Path("matmul.lwk").write_text("an earlier kernel")
    result = invoke(*command, "lib:matmul", "--size", "M=5", "K=7", "N=3")
    assert result.exit_code == 0, result.stderr
    assert_multiplies(lw.load("matmul.lwk"), 5, 7, 3)


def test_a_name_may_follow_a_list_of_constants():
    result = invoke("check", "--constant", "W", "Bias", "lib:dense", "--json")
    assert json.loads(result.stdout)["constant"] == ["W", "Bias"]


def test_a_file_with_such_a_name_is_reached_by_its_folder(tmp_path):
    Path("lib:softmax").write_text(MATMUL)
    assert json.loads(invoke("check", str(tmp_path / "lib:softmax"), "--json").stdout)["name"] == "matmul"
    assert json.loads(invoke("check", "lib:softmax", "--json").stdout)["name"] == "softmax"


def test_the_manual_names_them_all_and_its_sample_runs():
    rows = [line for line in (ROOT / "docs/library.md").read_text().splitlines() if line.startswith("| `")]
    assert {name for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[1])} == set(library.names())
    assert run_script(*code_blocks("docs/library.md", "python")) == "(1, 64, 16, 16)\n"
