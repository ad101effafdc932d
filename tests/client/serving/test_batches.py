"""`submit`, `jobs`, `watch` and `cancel`. The test stands in for the workers, except with `--local`."""

import csv
import json
import os
import pty
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from typer.testing import CliRunner

import loopwright as lw
from loopwright._cli import app
from loopwright._cli.batch import following, wording
from loopwright._cli.batch import service as batch_service
from loopwright._client import connection
from loopwright._client.supply import Pin
from loopwright_runtime.host import host_target
from loopwright_store import Hardware, Store
from tests.client.serving.support import DENSE, VECTORS, assert_right, key
from tests.client.support import LOOPWRIGHT, eventually, started


@pytest.fixture(autouse=True)
def _hurried(down, service, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_URL", service.url)
    monkeypatch.setattr(batch_service, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(connection, "_FIRST_PAUSE_SECONDS", 0.001)


def manifest(*ns, budget=30):
    Path("dense.op").write_text(DENSE)
    rows = "".join(f"dense.op,4,16,{n},W,{budget}\n" for n in ns)
    Path("jobs.csv").write_text(f"operator,M,K,N,constant,budget\n{rows}")
    return "jobs.csv"


def run(*arguments, code=0):
    result = CliRunner().invoke(app, list(arguments), catch_exceptions=False)
    assert result.exit_code == code, result.output
    return json.loads(result.stdout) if "--json" in arguments else result


def submitted(*arguments, code=0):
    document = run("submit", *arguments, "--json", code=code)
    return [job["job"] for job in document["jobs"]], document["queued"]


def finish(service, n):
    """As a worker that takes the queued job, whose key may still be open."""
    here = host_target()
    workers = service.store.workers
    workers.retire(workers.register(Hardware(here.isa.name, here.chip, here.threads)).id)
    return service.publish(key(n))


def test_running_it_again_queues_only_what_is_missing(service):
    (first, second, twin), queued = submitted(manifest(801, 802, 801))
    assert (queued, twin) == (2, first)
    assert submitted(manifest(801, 802)) == ([first, second], 0)
    artifact = finish(service, 801)
    ids, queued = submitted(manifest(803, 801, 802, budget=20))
    assert (ids[1:], queued) == ([first, second], 1)

    assert submitted(manifest(802, budget=60)) == ([second], 0)
    assert service.store.jobs.get(second).budget_seconds == 60
    run("cancel", second)
    assert submitted(manifest(802))[1] == 1

    for arguments in [(manifest(801), "--again"), ("jobs.csv", "--seed", "1")]:
        [extra], queued = submitted(*arguments)
        assert queued == 1
        run("cancel", extra)
    [longer], queued = submitted(manifest(801, budget=31))
    assert queued == 1
    run("cancel", longer)
    assert submitted(manifest(801)) == ([first], 0)
    service.store.revocations.revoke_artifact(artifact, "a test")
    assert submitted(manifest(801))[1] == 1


@pytest.mark.parametrize("is_up", [True, False])
def test_one_bad_row_keeps_all_from_being_submitted(service, down, is_up):
    url = service.url if is_up else down
    result = run("submit", manifest(810, 2**40, 811, 2**41), "--url", url, code=2)
    assert [line.partition(": error")[0] for line in result.stderr.splitlines()] == [
        "jobs.csv:3",
        "jobs.csv:5",
        "loopwright",
    ]
    assert "the limit for a job is 16 GiB" in result.stderr
    assert not service.jobs_of(810)


def test_a_long_manifest_is_checked_whole_and_sent_in_parts(service, monkeypatch):
    monkeypatch.setattr(batch_service, "_MOST_JOBS", 2)
    run("submit", manifest(815, 816, 2**40), code=2)
    assert not service.jobs_of(815)
    assert submitted(manifest(815, 816, 817)) == ([service.jobs_of(n)[0].id for n in (815, 816, 817)], 3)


def test_it_collects_kernels_with_a_lock_that_needs_no_service(service, down, monkeypatch):
    Path("dense.op").write_text(DENSE)
    hashes = [service.publish(key(n)) for n in (820, 821)]
    jobs = [{"operator": "dense.op", "name": "=1+1\x1b[2J", "M": 4, "K": 16, "N": [820, 821], "constant": "W"}]
    Path("jobs.json").write_text(json.dumps(jobs))
    result = run("submit", "jobs.json", "--out", "out", "--summary", "summary.csv")
    assert "\x1b" not in result.output
    rows = list(csv.DictReader(Path("summary.csv").read_text().splitlines()))
    assert [(row["name"], row["state"], row["artifact"]) for row in rows] == [
        ("'=1+1\\x1b[2J", "succeeded", artifact) for artifact in hashes
    ]
    assert_right(lw.load(rows[1]["path"]), 821)

    faster = service.publish(key(821), VECTORS)
    run("submit", "jobs.json", "--out", "out")
    assert sorted(map(str, Path("out").iterdir())) == [*(row["path"] for row in rows), "out/loopwright.lock"]
    monkeypatch.setenv("LOOPWRIGHT_URL", down)
    monkeypatch.setenv("LOOPWRIGHT_HOME", "elsewhere")
    with lw.Client(lock="out/loopwright.lock") as client:
        assert client.kernel(**key(821)).artifact == faster
        assert_right(client.kernel(**key(820)), 820)
    assert len(run("fetch", "--lock", "out/loopwright.lock", "--json")["kernels"]) == 2


def test_it_rides_out_lost_answers_and_an_outage(service, gate):
    def lose_answer(request, send):
        send(request)

    def come_back(request, send):
        finish(service, 830)
        return send(request)

    gate.faults = [lose_answer, None, lambda *_: None, lambda *_: httpx.Response(503), come_back]
    result = run("submit", manifest(830), "--wait", "--url", gate.url)
    assert "trying again" in result.stderr and "[1/1]" in result.stderr
    assert [result.stdout.split("\t")[:2]] == [[job.id, "succeeded"] for job in service.jobs_of(830)]


def test_each_ending_has_its_exit_code(service, gate, down, monkeypatch):
    [job], _ = submitted(manifest(840), "--timeout", "0.05", code=124)
    assert run("watch", job, "--timeout", "0", "--json", code=124)["items"][0]["state"] == "queued"
    run("submit", "jobs.csv", "--url", down, code=3)
    monkeypatch.setattr(following, "OUTAGE_SECONDS", 0.05)
    gate.faults, gate.always = [None], lambda *_: None
    assert submitted("jobs.csv", "--wait", "--url", gate.url, code=3) == ([job], 0)
    assert "no job 'nothing'" in run("cancel", job, "nothing", code=2).stderr
    assert service.store.jobs.get(job).state == "queued"
    assert run("cancel", job, "--json")["items"][0]["state"] == "cancelled"
    run("watch", job, code=1)
    run("submit", "jobs.csv", "--summary", "jobs.csv", code=2)


def test_jobs_are_filtered_and_paged():
    Path("listed.op").write_text(DENSE.replace("dense", "listed"))
    ids = [submitted("listed.op", "--size", "M=1", "K=2", f"N={n}")[0][0] for n in (850, 851, 852)]
    page = run("jobs", "--name", "listed", "--limit", "2", "--json")
    assert [job["id"] for job in page["items"]] == ids[:0:-1]
    [line] = run("jobs", "--name", "listed", "--cursor", page["next"]).stdout.splitlines()
    assert line.split("\t")[:2] == [ids[0], "queued"] and "N=850" in line
    assert run("jobs", "--name", "listed", "--state", "failed").stdout == ""
    for operator in "listed.op", page["items"][0]["operator"]:
        assert ids[0] in run("jobs", "--operator", operator, "--target", "CPU").stdout
    assert "no target 'tpu'" in run("jobs", "--target", "tpu", code=2).stderr
    assert "write lib:matmul" in run("jobs", "--operator", "matmul", code=2).stderr

    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.run([*LOOPWRIGHT, "jobs"], stdout=writer, stderr=subprocess.PIPE).stderr == b""
    os.close(writer)


def test_a_terminal_gets_as_many_bars_as_fit():
    Path("dense.op").write_text(DENSE)
    job = {"operator": "dense.op", "name": "[red]\x1b]0;", "M": [*range(1, 13)], "K": 1, "N": 860}
    Path("jobs.json").write_text(json.dumps(job))
    screen, terminal = pty.openpty()
    settings = os.environ | {"TERM": "xterm", "LINES": "10", "COLUMNS": "120"}
    command, shown = [*LOOPWRIGHT, "submit", "jobs.json", "--timeout", "0"], b""
    with subprocess.Popen(command, stdout=terminal, stderr=terminal, env=settings) as process:
        os.close(terminal)
        with suppress(OSError):
            while data := os.read(screen, 1 << 16):
                shown += data
    os.close(screen)
    assert process.returncode == 124
    assert b"12 queued (6 not shown)" in shown and b"STATE" in shown
    assert b"[red]\\x1b]0;" in shown and b"\x1b]0;" not in shown


def test_a_narrow_terminal_keeps_what_tells_jobs_apart(monkeypatch, capsys):
    titles = {"a": "conv N=1 C=8 K=8", "b": "conv N=1 C=4 K=8", "c": "dense M=1 K=2 N=3", "d": "norm N=1"}
    assert list(wording.distinct(titles, 12).values()) == ["conv C=8", "conv C=4", titles["c"], titles["d"]]
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    job = {"id": "f" * 16, "state": "queued", "target": "cpu", "trials": 0, "best": None, "default_seconds": None}
    wording.print_jobs([job], [long := "conv" + " N=1" * 12])
    first, second = capsys.readouterr().out.splitlines()[-2:]
    assert (first.split(), second) == ([job["id"], "queued", "cpu", "0", "-"], f"  {long}")


def test_a_local_batch_goes_on_after_ctrl_c(down, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_URL", down)
    arguments = "submit", manifest(7, 8, budget=1.5), "--local", "--out", "out", "--no-stop-early"
    with (
        Store() as store,
        started(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process,
    ):

        def states():
            return [job.state for job in reversed(store.jobs.page().items)]

        eventually(lambda: states() == ["succeeded", "running"])
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert states() == ["succeeded", "queued"]
        assert run(*arguments, "--json")["queued"] == 0
        assert states() == ["succeeded", "succeeded"]
        assert [job.attempt for job in store.jobs.page().items] == [2, 1]
    with lw.Client(lock="out/loopwright.lock") as client:
        for n in 7, 8:
            assert_right(client.kernel(**key(n)), n)


def test_a_failed_job_is_reported_at_its_row_and_tried_again():
    Path("never.op").write_text("def never(X: f32[N]) -> f32[N]:\n    Y[i] = log(X[i])\n    return Y\n")
    arguments = "submit", "never.op", "--size", "N=4", "--range", "X=-2..-1", "--local", "--budget", "1"
    result = run(*arguments, code=1)
    assert "\tfailed\t" in result.stdout and "never.op: error: never N=4: " in result.stderr
    assert run(*arguments, "--timeout", "0", "--json", code=124)["queued"] == 1


def test_a_lock_cannot_name_a_file_outside_its_folder():
    pins = [Pin.from_json({"artifact": "0" * 64, "file": name}) for name in ("a-1.lwk", "../a.lwk", "/a.lwk", 1)]
    assert [pin.file for pin in pins] == ["a-1.lwk", None, None, None]
