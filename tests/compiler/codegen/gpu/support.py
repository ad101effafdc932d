"""Compiles for a GPU, to read the PTX or to run it against the reference."""

import re
import shutil
import subprocess
import textwrap

import pytest

from loopwright_compiler import compile_kernel
from loopwright_compiler.reference import find_mismatch
from loopwright_runtime.host import resolve_target
from loopwright_runtime.kernel import Kernel
from tests.compiler.support import parsed, problem_of
from tests.gpu.checking import run_on_device


def artifact_of(source, schedule, sizes=None, constant=(), target="cuda:sm_90"):
    return compile_kernel(problem_of(source, sizes, constant), textwrap.dedent(schedule), resolve_target(target))


class Built:
    """A kernel for the device, with its artifact."""

    def __init__(self, source, schedule, sizes=None, constant=(), target="cuda"):
        self.artifact = artifact_of(source, schedule, sizes, constant, target)
        self._kernel = Kernel(self.artifact)

    def __call__(self, *arguments, **named):
        return self._kernel(*arguments, **named)

    def check(self, cuda, sizes, *, misaligned=False, bound=(), **arguments):
        """Its results, once the reference has agreed with them."""
        operator = parsed(self.artifact.operator)
        results = run_on_device(cuda, self._kernel, operator, sizes, arguments, misaligned=misaligned, bound=bound)
        assert find_mismatch(operator, sizes, arguments, results) is None
        return results


def entries(artifact):
    """The text of each function in the PTX, by the end of its name: `0`, `0_general`, `1`."""
    return dict(re.findall(r"\.entry \w+?_(\d+(?:_general)?)\((.*?)\n}", artifact.ptx, re.DOTALL))


def instructions(entry):
    return set(re.findall(r"^\t(?:@!?%p\d+ )?([a-z][\w.]*)", entry, re.MULTILINE))


def report_of_ptxas(artifact, tmp_path):
    if not shutil.which("ptxas"):
        pytest.skip("ptxas is not installed")
    architecture = re.search(r"^\.target (\w+)", artifact.ptx, re.MULTILINE)[1]
    command = ["ptxas", f"-arch={architecture}", "-v", "-o", tmp_path / "cubin", "-"]
    done = subprocess.run(command, input=artifact.ptx, text=True, capture_output=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stderr
