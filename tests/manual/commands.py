"""Holding the commands that a page shows against the real ones, without running them."""

import re
import shlex
import subprocess
import tomllib

from tests.client.support import ROOT, commands

_END = r"(?=\s+#|\s*[|&;)]|\s+\d?[<>]|$)"
_EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def check_script(script):
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    script = script.replace("\\\n", " ")
    for words in _calls(r"(?:^|[|&;(]|\badmin|\w=\S*)\s*loopwright", script):
        check_flags(words)
        command, arguments = _command(words)
        if command and "--help" not in arguments and not any("$" in word for word in arguments):
            command.make_context("loopwright", arguments)
    for words in _calls("^make", script):
        subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
        for module in re.findall(r"\bbench-(?!gpu|tvm)(\w+)", words[0]):
            assert list((ROOT / "benchmarks").glob(f"{module}*")), f"there is no benchmark {module}"
    for extras in re.findall(r"'\.\[(.*?)\]'", script):
        assert set(extras.split(",")) <= _EXTRAS.keys(), f"there is no extra {extras}"


def check_flags(words):
    """They follow `loopwright`, and may be only the start of a command."""
    command, arguments = _command(words)
    if command is None:
        is_group = len(words) == 1 and any(name.split()[0] == words[0] for name in commands())
        assert is_group or not words[0][0].islower(), f"there is no command {words[0]}"
        return
    known = {"--help", *(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))}
    for flag in re.findall(r"(?<![\w-])--[\w-]+", " ".join(arguments)):
        assert flag in known, f"{words[0]} has no flag {flag}"


def _calls(program, script):
    return [shlex.split(line) for line in re.findall(rf"{program} +(\S.*?){_END}", script, re.MULTILINE)]


def _command(words):
    length = 2 if " ".join(words[:2]) in commands() else 1
    return commands().get(" ".join(words[:length])), words[length:]
