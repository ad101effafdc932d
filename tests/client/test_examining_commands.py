"""`inspect`, `bench` and `doctor`."""

import json
import os
import shlex
import sqlite3
import subprocess
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from typer.testing import CliRunner

import loopwright as lw
from loopwright._cli import app
from loopwright._client import settings
from loopwright_migrations import REVISIONS
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.host import host_target, runnable_instruction_sets
from loopwright_runtime.target import INSTRUCTION_SETS
from loopwright_store import Hardware, Store
from tests.client.serving.support import Service, dead_end
from tests.client.support import LOOPWRIGHT, MATMUL
from tests.postgres import execute
from tests.workers.gpu.conftest import pycuda  # noqa: F401

ELSEWHERE = next(name for name, isa in INSTRUCTION_SETS.items() if isa not in runnable_instruction_sets())


def run(line, code=0):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in line else result.output


def save(path="k.lwk", source=MATMUL, schedule="", sizes=None, **options):
    kernel = lw.build(source, schedule, {"M": (1, 9), "K": 3} if sizes is None else sizes, **options)
    kernel.save(path)
    return kernel


def test_inspect_tells_what_a_kernel_is():
    source = MATMUL.replace("return C", "return C  # \x1b[2J")
    kernel = save(source=source, schedule="C.unroll(k)\n", constant=["B"], threads=1)
    found = run("inspect k.lwk --json")
    assert found["signature"] == "matmul(A: f32[M, 3], B: f32[3, N]) -> f32[M, N]"
    assert (found["sizes"], found["free_sizes"]) == ({"K": 3, "M": {"min": 1, "max": 9}}, ["N"])
    assert (found["artifact"], found["source"], found["schedule"]) == (kernel.artifact, source, "C.unroll(k)\n")
    assert (found["constant"], found["runs_here"], found["obstacle"], found["format_version"]) == (["B"], True, None, 1)
    text = run("inspect k.lwk")
    for words in ("K=3, M=1..9, any N", kernel.artifact, f"{kernel.target}, 1 thread", "C.unroll(k)", r"# \x1b[2J"):
        assert words in text


def test_inspect_tells_why_a_kernel_cannot_run_here(gpu):
    for target, cause in ((ELSEWHERE, f"was built for {ELSEWHERE}"), ("cuda:sm_120", "needs sm_120"), ("cuda", None)):
        save(sizes=dict.fromkeys("MKN", 2), target=target)
        found = run("inspect k.lwk --json")
        assert found["runs_here"] == (cause is None)
        assert cause is None or cause in found["obstacle"]


@pytest.mark.parametrize("command", ["inspect", "bench"])
def test_a_damaged_kernel_is_named_with_the_cause(command):
    save()
    data = Path("k.lwk").read_bytes()
    for damaged, cause in ((data[:-40], "truncated"), (data.replace(b"return", b"Return"), "damaged"), (b"", "not a")):
        Path("k.lwk").write_bytes(damaged)
        message = run(f"{command} k.lwk --json", code=1)["error"]["message"]
        assert message.startswith("k.lwk: ") and cause in message
    assert "cannot read absent.lwk" in run(f"{command} absent.lwk", code=2)


def test_bench_times_kernels_and_schedules_side_by_side_across_a_range():
    kernel = save(sizes={"M": (1, 9), "K": 3, "N": 2}, constant=["B"])
    Path("own.schedule").write_text("C.unroll(k)")
    items = run("bench k.lwk lib:matmul --schedule own.schedule --budget 1ms --json")["items"]
    labels = ["k.lwk", "lib:matmul with own.schedule"]
    assert [(item["label"], item["sizes"]["M"]) for item in items] == [(name, m) for m in (1, 3, 9) for name in labels]
    for first, second in zip(items[::2], items[1::2], strict=True):
        assert (first["artifact"], first["speedup"], first["error"]) == (kernel.artifact, 1, None)
        assert second["speedup"] == pytest.approx(first["seconds"] / second["seconds"])
        assert second["gflop_per_second"] == pytest.approx(12 * second["sizes"]["M"] / second["seconds"] / 1e9)


def test_bench_gives_no_time_to_a_wrong_kernel():
    save("right.lwk", sizes={})
    save("other.lwk", MATMUL.replace("A[i, k] *", "A[i, k] +"), sizes={})
    other, right = Artifact.load("other.lwk"), Artifact.load("right.lwk")
    manifest = replace(other.manifest, operator_id=right.manifest.operator_id)
    replace(other, manifest=manifest, operator=MATMUL).save("wrong.lwk")
    title, wrong, right = run("bench wrong.lwk right.lwk --size M=2 K=3 N=4 --budget 1ms", code=1).splitlines()
    assert title.startswith("matmul M=2 K=3 N=4 on ")
    assert wrong.startswith("  wrong.lwk  wrong: ") and "C[" in wrong
    assert right.startswith("  right.lwk  ") and "B/s" in right


def test_bench_times_on_a_gpu(pycuda):  # noqa: F811
    (item,) = run("bench lib:matmul --size M=2 K=3 N=4 --target cuda --budget 1ms --json")["items"]
    assert item["target"].startswith("cuda:sm_") and item["seconds"] > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("k.lwk", "k.lwk: "),
        ("k.lwk --size N=-2", "-2"),
        ("k.lwk --size N=2 M=10", "serves M=1..9, and not M=10"),
        ("k.lwk --size N=2 K=4", "serves K=3, and not K=4"),
        ("k.lwk --size N=2 Q=4", "has the size Q"),
        ("k.lwk --size N=2 --threads 1", "built already"),
        ("k.lwk --size N=2 --range Z=0..1", "Z"),
        ("lib:matmul --size M=1", "lib:matmul:"),
        ("lib:matmul --size M=1 K=1 N=1 --schedule bad.schedule", "bad.schedule:1:"),
        (f"lib:matmul --size M=1 K=1 N=1 --target {ELSEWHERE}", "this machine cannot run"),
    ],
)
def test_bench_names_a_mistake(flags, cause):
    save()
    Path("bad.schedule").write_text("C.unroll(q)")
    assert cause in run(f"bench {flags}", code=2)


@pytest.fixture
def down(monkeypatch):
    """Where the service is by default."""
    with dead_end() as url:
        monkeypatch.setattr(settings, "DEFAULT_URL", url)
        yield url


def statuses(found):
    return {name: finding["status"] for name, finding in found.items() if name != "ok"}


def test_doctor_finds_a_new_installation_well_and_creates_nothing(pycuda, down, home):  # noqa: F811
    found = run("doctor --json")
    assert statuses(found) == {"software": "ok", "cpu": "ok", "gpu": "ok", "database": "absent", "service": "absent"}
    assert found["ok"] and found["cpu"]["details"]["target"] == host_target().isa.name
    assert found["gpu"]["details"]["devices"][0]["target"].startswith("cuda:sm_")
    assert not home.exists()
    assert [line.split()[:2] for line in run("doctor").splitlines()] == [
        [s, name] for name, s in statuses(found).items()
    ]
    assert "loopwright serve" in run(f"doctor --url {down}", code=1)


def test_doctor_tells_a_missing_gpu_from_one_that_cannot_be_used(mock_gpu, down):
    def diagnosed():
        settings = os.environ | {"LOOPWRIGHT_URL": down, "PYTHONPATH": "."}
        return json.loads(subprocess.run([*LOOPWRIGHT, "doctor", "--json"], env=settings, capture_output=True).stdout)

    Path("pycuda.py").write_text("raise ModuleNotFoundError(name='pycuda')")
    found = diagnosed()["gpu"]
    assert found["status"] == "problem" and "extra 'cuda'" in found["message"]
    mock_gpu.configure(devices=())
    assert diagnosed()["gpu"]["status"] == "absent"


@pytest.mark.usefixtures("pycuda", "down")
def test_doctor_looks_at_a_database_without_changing_it(home, monkeypatch):
    Store().close()
    assert run("doctor --json")["database"]["details"]["schema"] == REVISIONS[-1]
    for revision, code, cause in ((REVISIONS[0], 0, "will upgrade it"), ("9999", 1, "upgrade Loopwright")):
        with closing(sqlite3.connect(home / "loopwright.db", isolation_level=None)) as database:
            database.execute("UPDATE alembic_version SET version_num = ?", (revision,))
            assert cause in run("doctor", code)
            assert database.execute("SELECT * FROM alembic_version").fetchall() == [(revision,)]
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(home / "loopwright.db"))
    monkeypatch.setenv("LOOPWRIGHT_THREADS", "many")
    found = run("doctor --json", code=1)
    assert "is no folder" in found["database"]["message"] and "LOOPWRIGHT_THREADS" in found["cpu"]["message"]


@pytest.mark.usefixtures("pycuda", "down")
def test_doctor_shows_no_password(postgres_url, monkeypatch):
    password = urlsplit(postgres_url).password
    execute(postgres_url, f"UPDATE alembic_version SET version_num = '{REVISIONS[-2]}'")
    for secret, cause in ((password, "loopwright migrate"), ("a-guess", "password authentication failed")):
        monkeypatch.setenv("LOOPWRIGHT_DATABASE_URL", postgres_url.replace(password, secret))
        text = run("doctor", code=1)
        assert cause in text and secret not in text and "p@ss" not in text


@pytest.mark.usefixtures("pycuda")
def test_doctor_asks_the_service_for_its_workers(tmp_path):
    with Service(tmp_path) as service:
        assert "has no worker" in run(f"doctor --url {service.url}", code=1)
        service.store.workers.register(Hardware("cpu:aarch64", "neoverse-v1", 8))
        assert run(f"doctor --url {service.url} --json")["service"]["details"]["targets"] == ["cpu:aarch64"]
