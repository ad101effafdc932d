import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import loopwright as lw
from loopwright._cli import app
from loopwright_runtime.artifact import Artifact
from tests.client.support import MATMUL, ROOT, assert_multiplies, run_script

ON_GPU = (ROOT / "examples" / "matmul.cuda.schedule").read_text()
LOOKUP = """
def lookup(T: i8[V], I: i32[N], M: size, gain: i32 = 2) -> i32[M]:
    Y[i] = i32(T[I[i]] * T[I[i]]) * gain
    return Y
"""


@pytest.fixture(autouse=True)
def files(home):
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True)
    Path("lookup.op").write_text(LOOKUP)
    Path("bad.op").write_text(MATMUL.replace("A[i, k]", "Q[i, k]"))
    Path("bad.schedule").write_text("\nC.parallel(k)\n")
    Path("wide.schedule").write_text("C.parallel(i)\n", encoding="utf-16")
    Path("long.schedule").write_text(" " * (2 << 20) + "nonsense")


def invoke(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def document(line):
    result = invoke(f"{line} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize("schedule", [None, "", ON_GPU], ids=["default", "plain", "gpu"])
def test_the_simulator_as_a_target(schedule):
    kernel = lw.build(MATMUL, schedule, target="sim", constant=["B"])
    assert kernel.target == "sim"
    assert_multiplies(kernel, 9, 11, 21)


def test_the_simulator_raises_an_exported_error():
    kernel = lw.build(MATMUL, 'C.bind(i, "threadIdx.x")', target="sim")
    with pytest.raises(lw.SimulationError, match="1,025 threads") as caught:
        kernel(np.ones((1025, 1), np.float32), np.ones((1, 1), np.float32))
    assert isinstance(caught.value, lw.Error)


@pytest.mark.parametrize("target", ["sim", "cuda:sm_90"])
def test_gpu_schedules_are_lowered_without_a_gpu(target):
    assert "blocks of (16, 16, 1) threads" in lw.lower(MATMUL, ON_GPU, target=target)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.build(MATMUL, ON_GPU, target="cuda:sm_90", threads=4), "does not apply"),
        (lambda: lw.lower(MATMUL, ON_GPU, target="cuda:h100"), "unknown target.*cuda:sm_90.*sim"),
        (lambda: lw.tune(MATMUL, {"M": 1, "N": 1, "K": 1}, target="sim"), "cannot be tuned"),
    ],
)
def test_what_a_target_cannot_do(call, message):
    with pytest.raises(lw.TargetError, match=message):
        call()


def test_the_commands_work_on_a_machine_with_no_gpu(tmp_path):
    (tmp_path / "libcuda.so.1").touch()  # It hides any real driver.
    script = """
        from typer.testing import CliRunner
        from loopwright._cli import app

        for line, code, wanted in [
            ("check --target cuda --schedule matmul.cuda.schedule", 0, "Stages"),
            ("lower --target cuda --schedule matmul.cuda.schedule", 0, "blocks of (16, 16, 1) threads"),
            ("lower --target cuda", 2, "no NVIDIA driver is installed"),
            ("build --target cuda --schedule matmul.cuda.schedule", 2, "name it, as in cuda:sm_90"),
            ("lower --target cuda:sm_86 --size M=8 N=8 K=8 --ptx", 0, ".target sm_86"),
            ("lower --target cuda:sm_86 --size M=8 N=8 K=8 --llvm", 0, "ptx_kernel"),
            ("build --target cuda:sm_90 --size M=8 N=8 K=8", 0, "Saved matmul.lwk"),
        ]:
            command, *flags = line.split()
            result = CliRunner().invoke(app, [command, "matmul.op", *flags])
            assert result.exit_code == code and wanted in result.output, (line, result.output)
    """
    run_script(script, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)})
    assert ".target sm_90" in Artifact.load("matmul.lwk").ptx


def test_check_lists_stages_and_loops():
    result = invoke("check softmax.op --size M=4 --schedule softmax.cpu.schedule")
    assert (result.exit_code, result.stderr) == (0, "")
    assert result.stdout.startswith("softmax(X: f32[4, N]) -> f32[4, N]\n")
    assert "  Total: f32  i, k (reduces); in " in result.stdout
    assert result.stdout.endswith("Every read is proved in bounds.\n")


def test_check_tells_what_is_left_to_the_call_and_warns():
    found = document("check lookup.op")
    assert found["signature"] == "lookup(T: i8[V], I: i32[N], M: size, gain: i32 = 2) -> i32[M]"
    assert [stage["loops"] for stage in found["stages"]] == [["i"]]
    assert {(check["when"], check["line"]) for check in found["bounds_checks"]} == {("call", 3), ("run", 3)}
    assert [(warning["file"], warning["line"]) for warning in found["warnings"]] == [("lookup.op", 3)]
    assert {check["when"] for check in document("check lookup.op --size M=3 N=3")["bounds_checks"]} == {"run"}


@pytest.mark.parametrize("command", ["check", "lower", "build"])
def test_recomputation_is_a_warning_at_the_schedules_line(command):
    result = invoke(f"{command} resample.op --schedule resample.cpu.schedule")
    assert result.exit_code == 0
    assert "resample.cpu.schedule:6:1: warning: F0 is computed about" in result.stderr
    assert "warning" not in result.stdout


def test_lower_prints_each_form():
    line = "lower matmul.op --size M=12 N=32 K=8 --schedule matmul.cpu.schedule --target cpu:x86-64-v3"
    sizes = {"M": 12, "N": 32, "K": 8}
    nest = lw.lower(MATMUL, Path("matmul.cpu.schedule").read_text(), sizes, "cpu:x86-64-v3")
    assert invoke(line).stdout == document(line)["text"] == nest
    assert "C.acc[5, " not in nest
    assert "C.acc[5, " in invoke(f"{line} --final").stdout
    assert "<8 x float>" in invoke(f"{line} --llvm").stdout
    assert "vfmadd" in invoke(f"{line} --asm").stdout


def test_build_saves_a_kernel():
    Path("mine.schedule").write_bytes(b"\xef\xbb\xbfC.reorder(k, j)\r\nC.vectorize(j)\r\n")
    built = document("build matmul.op --size K=5 --constant B --schedule mine.schedule --out mine.lwk")
    kernel = lw.load("mine.lwk")
    assert (kernel.artifact, kernel.schedule) == (built["artifact"], "C.reorder(k, j)\nC.vectorize(j)\n")
    assert_multiplies(kernel, 3, 5, 19)
    assert "Saved matmul.lwk" in invoke("build matmul.op").stdout
    assert_multiplies(lw.load("matmul.lwk"), 3, 7, 19)


@pytest.mark.parametrize(
    ("line", "start", "cause"),
    [
        ("check bad.op --schedule bad.schedule", "bad.op:2:", "Q"),
        ("check matmul.op --schedule bad.schedule", "bad.schedule:2:", "rfactor"),
        ("check matmul.op --schedule matmul.cuda.schedule", "matmul.cuda.schedule:", "for GPUs"),
        ("check lookup.op --size M=4 N=3", "lookup.op:3:", "I[i]"),
        ("lower matmul.op --schedule wide.schedule", "wide.schedule:", "UTF-8"),
        ("lower matmul.op --schedule long.schedule", "long.schedule:", "limit"),
        ("lower matmul.op --schedule absent", "loopwright:", "cannot read absent"),
        ("lower matmul.op --llvm --asm", "loopwright:", "choose one"),
        ("lower matmul.op --ptx", "loopwright:", "--ptx is for GPUs"),
        ("lower matmul.op --asm --target sim", "loopwright:", "no machine code"),
        ("build matmul.op --schedule bad.schedule", "bad.schedule:2:", "rfactor"),
        ("build matmul.op --target sim", "loopwright:", "no machine code"),
        ("build matmul.op --schedule matmul.cpu.schedule --out matmul.cpu.schedule", "loopwright:", "reads that file"),
    ],
)
def test_failures_name_the_right_file(line, start, cause):
    result = invoke(f"{line} --json")
    assert result.exit_code == 2
    assert result.stderr.startswith(start)
    assert cause in json.loads(result.stdout)["error"]["message"]
    assert not list(Path().glob("*.lwk"))


def test_check_refuses_a_read_that_no_sizes_could_keep_in_bounds():
    Path("shifted.op").write_text("def shifted(X: f32[N]) -> f32[N]:\n    Y[i] = X[i + 1]\n    return Y\n")
    result = invoke("check shifted.op")
    assert result.exit_code == 2 and result.stderr.startswith("shifted.op:2:12: error: ")
    assert "reads outside X" in result.stderr
