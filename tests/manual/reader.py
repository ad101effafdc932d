"""Doing what a page's samples say, in order, as a reader would."""

import ast
import json
import os
import re
import signal
import subprocess
import tomllib
from contextlib import suppress
from pathlib import Path

import numpy as np
import yaml

import loopwright as lw
from loopwright_compiler.language import parse_operator
from loopwright_compiler.reference import find_mismatch
from tests.client.support import ROOT, code_blocks
from tests.compiler.support import problem_of
from tests.manual.commands import check_script

_PARSERS = {"python": ast.parse, "sh": check_script, "json": json.loads, "yaml": yaml.safe_load, "toml": tomllib.loads}
_OUTPUTS = ("", "text", "json", "yaml")
_OPERATOR = re.compile(r"def \w+\(\s*\w+: \w+\[")
_STEP = re.compile(r"^ *(?:[\w, ]+ = )?[A-Z]\w*\.\w+\(", re.MULTILINE)
_DEFAULT_ADDRESS = re.compile(r"http://(?:127\.0\.0\.1|localhost):8470")

# `check_script` has seen their arguments. The tests themselves are installed and started by the first two.
_SHELL = """
set -euo pipefail
make() { :; }
pip() { :; }
"""


class Reader:
    """Works in the current folder. `url` is the service's."""

    def __init__(self, url):
        self._url, self._names, self._operators, self._unused = url, {}, [], set()
        self._shell = subprocess.Popen(
            ["bash"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True
        )
        self._shell.stdin.write(_SHELL)

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for value in self._names.values():
            if isinstance(value, lw.Client):
                value.close()
        with suppress(ProcessLookupError):
            os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()
        assert failure or not self._unused, f"no sample uses {self._unused}"

    def follow(self, sample):
        print(f"--- {sample.place}", flush=True)
        _PARSERS.get(sample.language, str)(sample.text)
        text = _DEFAULT_ADDRESS.sub(self._url, sample.text)
        self._unused -= {name for name in self._unused if name in text}
        if sample.excuse:
            return
        if sample.file:
            Path(sample.file).write_text(text)
            self._operators += [text] if _OPERATOR.match(text) else []
            self._unused.add(sample.file)
        elif sample.language == "sh":
            self._run_commands(text)
        elif sample.language != "python":
            assert sample.language in _OUTPUTS, f"nothing runs {sample.place}; mark it with `file:` or `not run:`"
        elif _OPERATOR.match(text):
            _assert_right(text, None)
            self._operators.append(text)
        elif _STEP.search(text) and not re.search(r"\bimport\b|\blw\.", text):
            self._run_schedule(text)
        else:
            exec(compile(text, sample.place, "exec"), self._names)

    def _run_commands(self, text):
        self._shell.stdin.write(f"{{\n{text}}} </dev/null >&2\necho done\n")
        self._shell.stdin.flush()
        assert self._shell.stdout.readline() == "done\n", "a command failed"

    def _run_schedule(self, schedule):
        """It is for the page's last operator, or else for one of the examples or of the language's page."""
        refusals = set()
        examples = map(Path.read_text, sorted((ROOT / "examples").glob("*.op")))
        for source in [*self._operators[-1:], *examples, *code_blocks("docs/language.md", "python")]:
            inputs = [tensor.name for tensor in parse_operator(source).inputs]
            try:
                return _assert_right(source, schedule, inputs[1:] if "precompute" in schedule else ())
            except lw.ScheduleError as error:
                refusals.add(str(error))
        raise AssertionError(f"no operator takes this schedule: {refusals}")


def _assert_right(source, schedule, constant=()):
    kernel = lw.build(source, schedule, target="sim", constant=constant)
    operator = parse_operator(source)
    sizes = {each.size.name: each.default or 5 for each in operator.sizes}
    shapes, random = problem_of(source, sizes).input_shapes, np.random.default_rng(0)
    arrays = {each.name: random.uniform(0, 5, shapes[each.name]).astype(each.dtype.numpy) for each in operator.inputs}
    given = {name: value for name, value in sizes.items() if name in operator.parameters}
    assert find_mismatch(operator, sizes, arrays, kernel(**arrays, **given)) is None
