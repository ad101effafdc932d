import hashlib
import os
import re
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from typer.testing import CliRunner

import loopwright as lw
from loopwright._cli import app
from tests.client.support import (
    MATMUL,
    ROOT,
    assert_multiplies,
    children,
    code_blocks,
    descendants,
    eventually,
    is_running,
    serving,
    started,
)

KEY = {"source": MATMUL, "sizes": {"M": 33, "K": 17, "N": 9}, "target": "cpu"}


def finished(http, job):
    eventually(lambda: http.get(f"/v1/jobs/{job['id']}").json()["state"] not in ("queued", "running"))
    return http.get(f"/v1/jobs/{job['id']}").json()


def assert_nothing_outlives(process, http, stop, code):
    request = KEY | {"sizes": dict.fromkeys("MKN", 96), "budget_seconds": 600, "wait_seconds": 60}
    assert http.post("/v1/kernels/resolve", json=request).status_code == 200
    family = descendants(process.pid)
    assert len(family) >= 2
    process.send_signal(stop)
    assert process.wait(60) == code
    eventually(lambda: not any(map(is_running, family)))
    assert "Traceback" not in Path("log").read_text()


def test_a_posted_operator_becomes_a_kernel_that_survives_its_workers_death_and_a_restart():
    with serving("--target", "cpu") as (process, http):
        assert len(http.get("/v1/workers").json()["items"]) == 1
        (worker,) = eventually(lambda: children(process.pid))
        os.kill(worker, signal.SIGKILL)
        job = finished(http, http.post("/v1/jobs", json=KEY | {"budget_seconds": 1}).json())
        assert job["state"] == "succeeded", job
        data = http.get(f"/v1/artifacts/{job['best']['artifact']}").content
        assert_nothing_outlives(process, http, signal.SIGTERM, 0)
    assert hashlib.sha256(data).hexdigest() == job["best"]["artifact"]
    assert_multiplies(lw.load(data), 33, 17, 9)

    with serving("--workers", "0") as (process, http):
        answer = http.post("/v1/kernels/resolve", json=KEY)
        assert (answer.status_code, answer.json()["artifact"]) == (200, job["best"]["artifact"])
        handed_back, done = http.get("/v1/jobs").json()["items"]
        assert (done["id"], done["trials"], handed_back["state"]) == (job["id"], job["trials"], "queued")
        assert not children(process.pid)

        http.post(f"/v1/jobs/{handed_back['id']}/cancel").raise_for_status()
        job = http.post("/v1/jobs", json=KEY | {"constant": ["B"], "budget_seconds": 0.01}).json()
        with started("worker", log="worker.log") as worker:
            assert finished(http, job)["state"] == "succeeded"
        assert worker.returncode == 0


@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 0), (signal.SIGKILL, -9)])
def test_no_process_outlives_the_service(stop, code):
    with serving() as (process, http):
        assert_nothing_outlives(process, http, stop, code)


def test_a_taken_port_is_one_message(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with started("serve", "--port", str(port)) as process:
            assert process.wait(60) == 1
    (line,) = Path("log").read_text().splitlines()
    assert f"port {port}: Address already in use; choose another with --port" in line
    assert not home.exists()


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "service.invalid"])
def test_only_loopback_is_allowed(host):
    result = CliRunner().invoke(app, ["serve", "--host", host], catch_exceptions=False)
    assert result.exit_code == 2
    assert "only on a loopback address" in result.stderr


@pytest.mark.skipif(not (shutil.which("curl") and shutil.which("jq")), reason="needs curl and jq")
def test_the_manuals_requests_work():
    Path("examples").symlink_to(ROOT / "examples")
    with serving() as (_, http):
        script = "".join(code_blocks("docs/http.md", "sh")).replace("http://127.0.0.1:8470", str(http.base_url))
        environment = os.environ | {"no_proxy": "*"}
        subprocess.run(["bash", "-eo", "pipefail", "-c", re.sub(r"sleep \d+", "", script)], env=environment, check=True)
        job = http.get("/v1/jobs").json()["items"][0]
    assert (job["sizes"]["N"], job["state"]) == (4000, "cancelled")
    assert lw.load("softmax.lwk").sizes == {"M": 512, "N": 1000}
