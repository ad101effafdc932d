"""Tuned winners, under NVIDIA's own checks. On the mock, the emulator makes such checks at every launch."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import loopwright as lw
from loopwright_compiler import compile_kernel
from loopwright_runtime.host import resolve_target
from loopwright_runtime.kernel import Kernel
from tests.gpu.checking import CASES, shrunk
from tests.tuner.test_tensor_cores import FORMS, write_sample

# Enough to fill a device, and few enough for racecheck and the reference.
POINTS = 1 << 22
BUDGET_SECONDS = 3
SUMMARIES = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "RACECHECK SUMMARY: 0 hazards"}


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


def assert_sanitized(sanitizer, tool, folder):
    # The runtime asks the driver questions that may be answered with an error, such as whether a context is current.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command = [sanitizer, *options, sys.executable, "-m", "tests.gpu.checking", folder]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert run.returncode == 0 and SUMMARIES[tool] in run.stdout, run.stdout + run.stderr
    assert run.stdout.count(": right\n") == len(list(folder.glob("*.lwk"))) > 0, run.stdout


@pytest.mark.parametrize("tool", SUMMARIES)
def test_the_sanitizer_finds_nothing(sanitizer, winners, tool):
    assert_sanitized(sanitizer, tool, winners)


@pytest.mark.parametrize("form", FORMS)
def test_the_sanitizer_finds_nothing_in_any_form(sanitizer, tmp_path, form):
    """Winners at odd sizes seldom have bulk copies, whose rows must be multiples of 16 bytes."""
    target, sizes = resolve_target("cuda"), {"M": 520, "N": 392, "K": 328, "B": 3, "L": 328, "D": 64}
    for name in ("matmul_f16", "dense_gelu_f16", "attention_f16", "causal_attention_f16"):
        case = replace(CASES[name], sizes={size: sizes[size] for size in CASES[name].sizes})
        schedule = write_sample(CASES[name].problem, form, 0, target)
        Kernel(compile_kernel(case.problem, schedule, target)).save(tmp_path / f"{name}.lwk")
    for tool in SUMMARIES:
        assert_sanitized(sanitizer, tool, tmp_path)
