"""Running the product as its users do."""

import re
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import httpx
import numpy as np
from typer.main import get_command

from loopwright._cli import app

ROOT = Path(__file__).parents[2]
MATMUL_FILE = ROOT / "examples" / "matmul.op"
MATMUL = MATMUL_FILE.read_text()
LOOPWRIGHT = [sys.executable, "-m", "loopwright"]


def matrices(m, k, n):
    """Small integers, so that every order of summing gives the same bits."""
    random = np.random.default_rng(0)
    return (random.integers(-4, 5, shape).astype(np.float32) for shape in [(m, k), (k, n)])


def assert_multiplies(kernel, m, k, n):
    a, b = matrices(m, k, n)
    np.testing.assert_array_equal(kernel(a, b), a @ b, strict=True)


def run_script(text, **options):
    Path("script.py").write_text(textwrap.dedent(text))
    finished = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, timeout=120, **options)
    assert (finished.returncode, finished.stderr) == (0, ""), finished.stderr
    return finished.stdout


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@cache
def commands():
    """Each by its whole name, such as `token create`."""
    return {
        f"{name} {inner}".strip(): command
        for name, outer in get_command(app).commands.items()
        for inner, command in getattr(outer, "commands", {"": outer}).items()
    }


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


def children(pid):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            if int(path.read_text().rpartition(")")[2].split()[1]) == pid:
                found.append(int(path.parent.name))
    return found


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def is_running(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


@contextmanager
def started(*arguments, log="log", **options):
    with (
        Path(log).open("w") as errors,
        subprocess.Popen([*LOOPWRIGHT, *arguments], stderr=errors, **options) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(30)
            process.kill()


@contextmanager
def serving(*arguments):
    with started("serve", "--port", "0", *arguments) as process:

        def address():
            log = Path("log").read_text()
            assert process.poll() is None, log
            return re.search(r"listening on (\S+),", log)

        with httpx.Client(base_url=eventually(address)[1], timeout=90, trust_env=False) as http:
            yield process, http
