"""What holds for every command."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from loopwright._cli import app
from tests.client.support import ROOT, commands, run_script

SILENT = {"serve", "worker", "completion"}
"""They report nothing."""


def test_help_imports_only_the_declarations():
    script = f"""
        import sys
        import typer.testing

        before = set(sys.modules)
        from loopwright._cli import app

        for name in ["", *{list(commands())}]:
            assert typer.testing.CliRunner().invoke(app, [*name.split(), "--help"]).exit_code == 0
        print(*(name for name in sys.modules.keys() - before if name.split(".")[0] not in sys.stdlib_module_names))
    """
    allowed = ("_sysconfigdata", "typer", "shellingham", "loopwright._cli.commands")
    assert {name for name in run_script(script).split() if not name.startswith(allowed)} <= {
        "loopwright",
        *(f"loopwright._cli{module}" for module in ("", ".completion", ".failures", ".lists")),
        *(f"loopwright_runtime{module}" for module in ("", ".errors", ".numerics")),
    }


@pytest.mark.parametrize("name", commands())
def test_a_command_is_in_the_manual_and_can_answer_in_json(name):
    flags = {flag for parameter in commands()[name].params for flag in parameter.opts if flag.startswith("--")}
    assert ("--json" in flags) == (name not in SILENT)
    assert f"`{name.split()[0]}" in (ROOT / "docs/cli.md").read_text()
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    assert [flag for flag in flags if flag not in manual and f"--no{flag[1:]}" not in manual] == []


def test_bash_completes_commands_flags_operators_and_targets():
    cases = {
        "insp": "inspect",
        "token re": "revoke",
        "tune --bud": "--budget",
        "tune lib:softm": "softmax",
        "library softm": "softmax",
        "build x.op --target cuda:sm_12": "sm_120",
        "tune exam": "",
    }
    script = 'eval "$(loopwright completion bash)"; COMP_WORDBREAKS=" :="\n'
    for line in cases:
        script += f'COMP_LINE="loopwright {line}" COMP_POINT=99 _loopwright loopwright; echo "${{COMPREPLY[*]}}"\n'
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    output = subprocess.check_output(["bash", "-c", script], env=os.environ | {"PATH": path}, text=True)
    assert output.splitlines() == list(cases.values())


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_other_shells_get_a_script_and_answers(shell):
    assert f"_LOOPWRIGHT_COMPLETE=complete_{shell}" in CliRunner().invoke(app, ["completion", shell]).stdout
    asking = {"_TYPER_COMPLETE_ARGS": "loopwright tune lib:softm", "_TYPER_COMPLETE_FISH_ACTION": "get-args"}
    asking["_LOOPWRIGHT_COMPLETE"] = f"complete_{shell}"
    assert "softmax" in CliRunner().invoke(app, env=asking, prog_name="loopwright").stdout
