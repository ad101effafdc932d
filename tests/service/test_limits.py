"""The limits on sources and jobs."""

import gc
import resource
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import loopwright as lw
from loopwright_compiler import specialize
from loopwright_compiler.language import effort, parse_operator
from loopwright_service import limits, sources
from tests.client.support import MATMUL, serving
from tests.service.blowups import BLOWUPS, TIME, blowup, operator, post_while_listing
from tests.service.support import JOB, problem, tune


def test_a_server_short_of_memory_refuses_every_blowup_and_goes_on_answering(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_DATABASE_URL", f"sqlite:///{tmp_path}/store.db")
    monkeypatch.chdir(tmp_path)
    with serving("--workers", "0") as (server, http):
        # Threads' stacks count as data, and the pool's first threads have yet to start.
        used = int(Path(f"/proc/{server.pid}/statm").read_text().split()[5]) * resource.getpagesize()
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (used + (256 << 20),) * 2)
        for name, (_, words) in BLOWUPS.items():
            refusal, others = post_while_listing(http, name)
            assert words in problem(refusal, 422)["detail"], name
            assert all(each.json()["items"] == [] for each in others)
            assert len(others) > 2 or words != TIME
        assert http.post("/v1/jobs", json=JOB).status_code == 202


@pytest.mark.parametrize("route", ["operators", "jobs", "kernels/resolve", "kernels/history", "kernels/rollback"])
def test_every_route_that_reads_a_source_limits_the_time_for_it(client, monkeypatch, route):
    monkeypatch.setattr(limits, "READING_SECONDS", 0.05)
    bodies = [blowup("reducers"), blowup("dependent loops")] if route != "operators" else []
    for body in bodies or [{"source": BLOWUPS["reducers"][0]}]:
        assert "0.05 s of processor time" in problem(client.post(f"/v1/{route}", json=body), 422)["detail"]


def test_a_long_pipeline_earns_time_with_each_stage_up_to_a_limit_in_all(client, monkeypatch):
    def stencils(count):
        taps = " + ".join(f"T{{n}}[y + {down}, x + {across}]" for down in range(3) for across in range(3))
        stages = "".join(f" T{n + 1}[y, x] = ({taps.format(n=n)}) / 9\n" for n in range(count))
        source = f"def f(T0: f32[H + {2 * count}, W + {2 * count}]) -> f32[H, W]:\n{stages} return T{count}\n"
        return {"source": source, "sizes": {"H": {"min": 1, "max": 2048}, "W": 512}}

    assert client.post("/v1/kernels/resolve", json=stencils(100)).status_code == 202
    monkeypatch.setattr(limits, "READING_SECONDS", 0.1)
    monkeypatch.setattr(limits, "READING_SECONDS_IN_ALL", 0.11)
    assert "processor time" in problem(client.post("/v1/jobs", json=stencils(101)), 422)["detail"]


def test_more_slow_sources_than_the_server_has_threads_hold_up_no_other_request(client, store, monkeypatch):
    tune(client, store)
    reading_slowly, may_end, parse = threading.Semaphore(0), threading.Event(), sources.parse

    def parse_slowly(source):
        if source == "slow":
            effort.check(ahead=0.2)
            reading_slowly.release()
            may_end.wait(60)
        return parse(source)

    monkeypatch.setattr(sources, "parse", parse_slowly)
    with ThreadPoolExecutor(50) as senders:
        slow = [senders.submit(client.post, "/v1/kernels/resolve", json={"source": "slow"}) for _ in range(50)]
        try:
            assert reading_slowly.acquire(timeout=60)
            assert client.post("/v1/kernels/resolve", json=JOB).status_code == 200
            assert client.post("/v1/kernels/resolve", json=JOB | {"sizes": {"M": 9, "N": 9}}).status_code == 202
            assert client.get("/readyz").status_code == 200
            assert not reading_slowly.acquire(blocking=False) and not any(each.done() for each in slow)
        finally:
            may_end.set()
    assert {each.result().status_code for each in slow} == {422}


def test_a_collection_of_garbage_is_not_charged_to_the_text():
    def slow_collection(phase, _):
        ends = time.thread_time() + 0.1
        while phase == "start" and time.thread_time() < ends:
            pass

    with effort.limited(0.05):
        gc.callbacks.append(slow_collection)
        try:
            gc.collect(0)
        finally:
            gc.callbacks.remove(slow_collection)
        effort.check()
        with pytest.raises(lw.OperatorError, match=TIME):
            effort.check(ahead=0.05)


def test_a_limit_that_has_struck_leaves_the_compiler_sound():
    parsed = parse_operator(BLOWUPS["dependent loops"][0])
    with pytest.raises(lw.OperatorError, match=TIME), effort.limited(0.02):
        specialize(parsed, {"N": 1000})
    assert specialize(parse_operator(MATMUL), dict.fromkeys("MKN", 4)).operations == 128


def test_a_range_counts_at_its_largest(client):
    body = JOB | {"sizes": {"M": {"min": 1, "max": 10**9}, "N": 1000}}
    for route in ("/v1/jobs", "/v1/kernels/resolve"):
        assert "16 GiB" in problem(client.post(route, json=body), 422)["detail"]


def test_the_limits_stand_above_large_real_jobs(client):
    jobs = [
        {"source": MATMUL, "sizes": dict.fromkeys("MKN", 16384)},
        {"source": MATMUL, "sizes": {"M": {"min": 1, "max": 4096}, "K": 8192, "N": 128_256}},
        {"source": operator("E = pad(A, 0)", "Y[i] = " + "+".join(f"E[i+{n}]" for n in range(81))), "sizes": {"N": 99}},
    ]
    for job in jobs:
        assert client.post("/v1/jobs", json=job).status_code == 202


@pytest.mark.parametrize(
    "schedule", ["Y.unroll(i)", "a, b = Y.split(i, 1000)\nY.unroll(a)\nY.unroll(b)", "Y.vectorize(i, 1000000)"]
)
def test_a_million_fold_unroll_is_refused(schedule):
    with pytest.raises(lw.ScheduleError, match=r"limit|at most|1 to 256"):
        lw.build(operator("Y[i] = A[i] + 1"), schedule, {"N": 10**6})


def test_a_collection_at_the_end_of_a_limit_leaves_none_behind():
    """In a process of its own, since a limit that outlives its block has been freed."""
    script = """
import contextvars, gc
import loopwright_service.reading
from loopwright_compiler.language import effort

contextvars.ContextVar("other").set(1)
for threshold in range(1, 12):
    gc.set_threshold(threshold, 1000, 1000)
    kept = []
    for _ in range(50):
        with effort.limited(0):
            kept.append([[] for _ in kept])
        effort.check()
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
