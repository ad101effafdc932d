"""Tuned winners, under NVIDIA's own checks. On the mock, the emulator makes such checks at every launch."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import loopwright as lw
from tests.gpu.checking import CASES, shrunk

# Enough to fill a device, and few enough for racecheck and the reference.
POINTS = 1 << 22
BUDGET_SECONDS = 3


@pytest.fixture(scope="module")
def sanitizer(real_gpu):
    found = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    return found or pytest.fail("compute-sanitizer, from the CUDA toolkit, is not on the PATH", pytrace=False)


@pytest.fixture(scope="module")
def winners(real_gpu, tmp_path_factory):
    """A folder with an artifact for each case, tuned at odd sizes, whose edges are where accesses go wrong."""
    folder = tmp_path_factory.mktemp("winners")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LOOPWRIGHT_HOME", str(folder / "home"))
        monkeypatch.delenv("LOOPWRIGHT_DATABASE_URL", raising=False)
        for name, entry in CASES.items():
            case = shrunk(entry, POINTS, odd=True)
            result = lw.tune(case.source, case.sizes, "cuda", BUDGET_SECONDS, case.constant, ranges=case.ranges)
            assert not result.outcomes.get("wrong") and not result.outcomes.get("crashed"), (name, result.outcomes)
            result.kernel.save(folder / f"{name}.lwk")
    return folder


@pytest.mark.parametrize(
    ("tool", "summary"), [("memcheck", "ERROR SUMMARY: 0 errors"), ("racecheck", "RACECHECK SUMMARY: 0 hazards")]
)
def test_the_sanitizer_finds_nothing(sanitizer, winners, tool, summary):
    # The runtime asks the driver questions that may be answered with an error, such as whether a context is current.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command = [sanitizer, *options, sys.executable, "-m", "tests.gpu.checking", winners]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0 and summary in run.stdout, run.stdout + run.stderr
    assert run.stdout.count(": right\n") == len(CASES), run.stdout
