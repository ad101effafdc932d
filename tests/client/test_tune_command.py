import hashlib
import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import loopwright as lw
from loopwright._budget import budget_seconds, seconds_in
from loopwright._building import pose
from loopwright._cli import app, options, summary
from loopwright._cli.summary import duration
from loopwright_compiler import compile_kernel
from loopwright_runtime.host import host_target
from loopwright_store import Store
from loopwright_workers.jobs.here import TuningResult
from tests.client.support import LOOPWRIGHT, MATMUL, assert_multiplies, descendants, eventually, is_running, started

SIZES = ["--size", "M=33", "--size", "K=17", "--size", "N=9"]


@pytest.fixture(autouse=True)
def operator_files(home):
    Path("matmul.op").write_text(MATMUL)
    Path("[bold]bad.op").write_text("def f(X: f32[N]) -> f32[N]:\n    Y[i] = Q[i]\n    return Y\n")
    Path("shift.op").write_text("def f(X: f32[N]) -> f32[N]:\n    Y[i] = X[i + 1]\n    return Y\n")
    Path("wide.op").write_text(MATMUL, encoding="utf-16")
    Path("text.npz").write_text("no arrays")
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def invoke(*arguments):
    return CliRunner().invoke(app, list(arguments), catch_exceptions=False)


def test_version():
    assert invoke("--version").stdout == f"loopwright {lw.__version__}\n"


def test_help_imports_nothing_heavy():
    command = [LOOPWRIGHT[0], "-X", "importtime", *LOOPWRIGHT[1:], "tune", "--help"]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--budget" in finished.stdout
    imported = {line.split()[-1] for line in finished.stderr.splitlines()}
    assert "typer" in imported
    assert not {"numpy", "llvmlite", "sqlalchemy", "fastapi"} & imported


def test_a_file_from_windows_is_tuned_and_recorded():
    Path("matmul.op").write_text(MATMUL.replace("    ", "\t"), encoding="utf-8-sig", newline="\r\n")
    first = invoke("tune", "matmul.op", *SIZES, "--budget", "1s", "--constant", "B", "A", "--json")
    assert first.exit_code == 0, first.stderr
    report = json.loads(first.stdout)
    assert report["artifact"] == hashlib.sha256(Path(report["path"]).read_bytes()).hexdigest()
    assert (report["sizes"], report["constant"]) == ({"M": 33, "K": 17, "N": 9}, ["A", "B"])
    assert report["gflop_per_second"] == pytest.approx(2 * 33 * 17 * 9 / report["seconds"] / 1e9, rel=0.1)
    assert "Tuning matmul" in first.stderr
    assert "\x1b" not in first.stderr
    assert_multiplies(lw.load("matmul.lwk"), 33, 17, 9)

    second = invoke(
        "tune",
        "matmul.op",
        "--size",
        "M=33",
        "K=17,N=9",
        "--budget=1",
        "--constant=A,B",
        "--out=[red].lwk",
        "--sampler=tpe",
        "--seed=5",
        "--no-stop-early",
    )
    assert re.search(r"plain loops .*\n  default .*\n  tuned +[0-9.]+ [mu]s +[0-9.]+ GB/s", second.stdout)
    assert "Saved [red].lwk" in second.stdout
    with Store() as store:
        assert store.winners.get(store.jobs.get(report["job"]).key).artifact == lw.load("[red].lwk").artifact
        assert store.jobs.page().items[0].search == {"sampler": "tpe", "seed": 5, "stop_early": False}


def test_lists_may_come_before_the_file():
    lists = ["--size=M=3", "K=2,", "N=1", "--range", "A=1..2", "B=-.5..3", "--constant", "B", "A"]
    result = invoke("tune", *lists, "matmul.op", "--budget", "0.01", "--json")
    report = json.loads(result.stdout)
    assert (report["sizes"], report["constant"]) == ({"M": 3, "K": 2, "N": 1}, ["A", "B"])
    with Store() as store:
        assert {name: tuple(pair) for name, pair in store.jobs.get(report["job"]).ranges.items()} == {
            "A": (1, 2),
            "B": (-0.5, 3),
        }


def test_a_second_file_is_not_taken_for_a_size():
    result = invoke("tune", "matmul.op", *SIZES, "shift.op")
    assert result.exit_code == 2
    assert "unexpected extra argument" in result.stderr


def test_names_that_the_locale_lacks_are_escaped():
    micro = "\N{MICRO SIGN}"
    Path("f.op").write_text(f"def f(X: f32[{micro}]) -> f32[{micro}]:\n    Y[i] = X[i]\n    return Y")
    command = [*LOOPWRIGHT, "tune", "f.op", "--size", f"{micro}=3", "--budget", "0.01"]
    finished = subprocess.run(command, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=True)
    assert finished.stdout.startswith(b"f \\u03bc=3 on ")


def test_ranges_and_sample_inputs_reach_the_job():
    Path("logs.op").write_text(
        "def logs(X: f32[N], Ids: i32[N]) -> f32[N]:\n    Y[i] = log(X[Ids[i]] - 50)\n    return Y"
    )
    np.savez("samples", Ids=np.arange(40, dtype=np.int32))
    result = invoke("tune", "logs.op", "--size=N=40", "--budget=1", "--range=X=51..99.5", "--inputs=samples.npz")
    assert result.exit_code == 0, result.stderr
    x = np.linspace(51, 99, 40, dtype=np.float32)
    np.testing.assert_allclose(lw.load("logs.lwk")(x, np.load("samples.npz")["Ids"]), np.log(x - 50), atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["[bold]bad.op"], 2, "[bold]bad.op:2:12: error: "),
        (["shift.op", "--size", "N=4"], 2, "shift.op:2:12: error: "),
        (["matmul.op", "--size", "M=1,N=1"], 2, "K"),
        (["matmul.op", *SIZES, "--size", "Q=1"], 2, "Q"),
        (["matmul.op", *SIZES, "--constant", "Q"], 2, "Q"),
        (["matmul.op", *SIZES, "--size", "M=2"], 2, "M is given twice"),
        (["matmul.op", "--size", "M=1.5"], 2, "'M=1.5' is not a size"),
        (["matmul.op", "--range", "A=5..1"], 2, "'A=5..1' is not a range"),
        (["matmul.op", "--budget", "soon"], 2, "30s, 2m"),
        (["matmul.op", "--budget", "25h"], 2, "at most 24 hours"),
        (["matmul.op", *SIZES, "--sampler", "best"], 2, "choose one of guided, tpe, random"),
        (["matmul.op", *SIZES, "--seed", "-1"], 2, "the seed must be between 0 and"),
        (["missing\x1b[2J.op"], 2, "cannot read missing\\x1b[2J.op: No such file"),
        (["."], 2, "Is a directory"),
        (["wide.op"], 2, "wide.op: error: the file is not UTF-8"),
        (["matmul.op", *SIZES, "--target", "cuda:sm_90", "--threads", "2"], 2, "does not apply to cuda:sm_90"),
        (["matmul.op", *SIZES, "--device", "0"], 2, "device picks a GPU"),
        (["matmul.op", *SIZES, "--threads", "0"], 2, "threads must be"),
        (["matmul.op", *SIZES, "--threads", "1024"], 2, "may use only"),
        (["matmul.op", *SIZES, "--out", "nowhere/k.lwk"], 2, "cannot write nowhere/k.lwk"),
        (["matmul.op", *SIZES, "--out", "."], 2, "it is a folder"),
        (["matmul.op", *SIZES, "--out", "new/"], 2, "such as new/matmul.lwk"),
        (["matmul.op", *SIZES, "--out", "./matmul.op"], 2, "this job reads that file"),
        (["matmul.op", *SIZES, "--inputs", "none.npz"], 2, "cannot read none.npz"),
        (["matmul.op", *SIZES, "--inputs", "text.npz"], 2, "sample inputs cannot be read"),
        (["matmul.op", *SIZES, "--range", "Q=0..1"], 2, "Q"),
    ],
)
def test_a_mistake_gets_one_message_before_any_tuning(arguments, code, message, home):
    result = invoke("tune", *arguments, "--json")
    assert result.exit_code == code
    (line,) = result.stderr.splitlines()
    assert message in line
    assert json.loads(result.stdout)["error"]["message"]
    assert not home.exists()
    assert Path("matmul.op").read_text() == MATMUL


def test_an_unusable_home_is_one_message(home):
    home.write_text("a file")
    result = invoke("tune", "matmul.op", *SIZES)
    assert (result.exit_code, len(result.stderr.splitlines())) == (1, 1)
    assert str(home) in result.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_the_best_so_far(stop):
    def as_from_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    arguments = ["tune", "matmul.op", "--size", "M=96,K=96,N=96", "--budget", "10m", "--json"]
    with started(*arguments, stdout=subprocess.PIPE, preexec_fn=as_from_a_terminal) as process:
        eventually(lambda: "best" in Path("log").read_text())
        family = descendants(process.pid)
        process.send_signal(stop)
        report = json.loads(process.communicate(timeout=60)[0])
    assert (process.returncode, report["ending"]) == (130, "interrupted")
    assert_multiplies(lw.load("matmul.lwk"), 96, 96, 96)
    eventually(lambda: not any(map(is_running, family)))


def test_a_terminal_gets_a_live_display():
    ours, theirs = pty.openpty()
    command = [*LOOPWRIGHT, "tune", "matmul.op", *SIZES, "--budget", "1s"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    screen = b""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=environment) as process:
        os.close(theirs)
        with suppress(OSError):  # Reading fails when the other side closes.
            while chunk := os.read(ours, 4096):
                screen += chunk
        os.close(ours)
        assert b"Saved matmul.lwk" in process.stdout.read()
    assert b" of 1 s" in screen
    assert b"\x1b[2K" in screen


@pytest.mark.parametrize(
    ("tuned", "default", "cut_off", "gains"),
    [
        (0.5, 0.495, False, "2.00x plain loops, no faster than the default"),
        (0.5, 0.505, True, "over 2.00x plain loops, no faster than the default"),
        (1.01, 2.02, False, "no faster than plain loops, 2.00x the default"),
        (2.0, 3.0, True, "1.50x the default"),
    ],
)
def test_a_summary_claims_only_the_gains_that_are_known(tuned, default, cut_off, gains):
    problem, target = pose(MATMUL, dict.fromkeys("MKN", 1), ()), host_target()
    artifact = compile_kernel(problem, "", target)
    result = TuningResult("job", artifact, "", tuned, default, 1.0, cut_off, {}, 0, 1.0, "budget", 2, 12)
    assert f"GB/s   {gains}\n" in summary.text(problem, target, result, Path("k.lwk"))


def test_values_as_people_write_them():
    assert [budget_seconds(text) for text in ("30", "30s", " 2M ", "1.5h", "500ms", ".5")] == [
        30,
        30,
        120,
        5400,
        0.5,
        0.5,
    ]
    assert [*map(seconds_in, ("1h30m", "1m 30s", "30 sec", "2 Minutes"))] == [5400, 90, 30, 120]
    assert not any(map(seconds_in, ("", "1h30", "1 2", "1.2.3", "0:30", "1,5", "2 days", "-1", "1" * 50_000 + "?")))
    assert options.sizes(["M=1, N = 2", "K=1_000", "M=1"]) == {"M": 1, "N": 2, "K": 1000}
    assert options.ranges([f"I=-1..{2**63 - 1}", "X=-1.5..1e3"]) == {"I": (-1, 2**63 - 1), "X": (-1.5, 1000)}
    assert [*map(duration, (1.234e-6, 0.0009999, 0.01234, 0.1234, 12))] == [
        "1.23 us",
        "1.00 ms",
        "12.3 ms",
        "123 ms",
        "12.0 s",
    ]
