"""The whole path with the real compiler and search: from Python, from the command line and over HTTP."""

import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from loopwright_workers.trials.cores import GpuTurns
from loopwright_workers.trials.locks import lock_folder
from tests.client.conftest import home  # noqa: F401
from tests.client.support import (
    LOOPWRIGHT,
    MATMUL,
    MATMUL_FILE,
    assert_multiplies,
    eventually,
    matrices,
    serving,
    started,
)

SIZES = {"M": 9, "K": 17, "N": 12}
TUNE = ["tune", str(MATMUL_FILE), "--size", "M=9", "K=17", "N=12", "--target", "cuda"]


def test_a_job_posted_over_http_is_tuned_by_a_gpu_worker(pycuda, pytestconfig):
    request = {"source": MATMUL, "sizes": SIZES, "target": "cuda", "constant": ["B"], "budget_seconds": 600}
    with serving() as (_, http):
        workers = {worker["target"].partition(":")[0]: worker for worker in http.get("/v1/workers").json()["items"]}
        assert workers.keys() == {"cpu", "cuda"}
        place = http.post("/v1/jobs", json=request).headers["location"]
        eventually(lambda: (job := http.get(place).json())["trials"] >= 3 or job["state"] not in ("queued", "running"))
        job = http.get(place).json()
        assert (job["target"], job["chip"], job["error"]) == (workers["cuda"]["target"], workers["cuda"]["chip"], None)
        assert {trial["outcome"] for trial in http.get(f"{place}/trials").json()["items"]} == {"measured"}
        found = http.post("/v1/kernels/resolve", json=request).json()
        kernel = lw.load(http.get(f"/v1/artifacts/{found['artifact']}").content)
    assert (found["match"], kernel.target) == ("exact", job["target"])
    assert_multiplies(kernel, 9, 17, 12)
    assert "Traceback" not in Path("log").read_text()
    if pytestconfig.getoption("real_gpu"):
        import torch

        a, b = matrices(9, 17, 12)
        product = kernel(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda())
        assert product.is_cuda
        np.testing.assert_array_equal(product.cpu().numpy(), a @ b, strict=True)


def test_a_job_stays_queued_until_a_worker_on_the_right_gpu_starts(pycuda, mock_gpu):
    mock_gpu.configure(devices=(90, 80))
    request = {"source": MATMUL, "sizes": SIZES, "target": "cuda:sm_80", "budget_seconds": 0.01}
    with serving("--workers", "0") as (_, http):
        miss = http.post("/v1/kernels/resolve", json=request).json()
        assert (miss["state"], miss["waiting"]) == ("queued", "waiting for a worker for cuda:sm_80; registered: none")
        assert f"job {miss['job']} is {miss['waiting']}" in Path("log").read_text()

        # Other jobs are timing on both GPUs. The worker waits for its own, and not for the other.
        first, second = (GpuTurns(Path(lock_folder()), f"0000:0{number}:00.0") for number in (1, 2))
        with first.turn(), ExitStack() as timing:
            timing.enter_context(second.turn())
            with started("worker", "--target", "cuda", "--device", "1", log="worker.log"):
                eventually(lambda: is_waited_for(second))
                assert http.get(f"/v1/jobs/{miss['job']}").json()["trials"] == 0
                timing.close()
                found = http.post("/v1/kernels/resolve", json=request | {"wait_seconds": 60})
    assert (found.status_code, found.json()["target"]) == (200, "cuda:sm_80")
    assert "takes jobs for cuda:sm_80, on GPU 1" in Path("worker.log").read_text()


def is_waited_for(gpu):
    return any(gpu._turns._rivals())


def test_the_tune_command_saves_a_kernel_and_names_the_chip(pycuda):
    done = subprocess.run([*LOOPWRIGHT, *TUNE, "--budget", "0.01"], capture_output=True, text=True, check=True)
    kernel = lw.load("matmul.lwk")
    assert done.stdout.startswith(f"matmul M=9 K=17 N=12 on {kernel.target}, ")
    assert "plain loops" not in done.stdout
    assert "thread" not in done.stdout
    assert_multiplies(kernel, 9, 17, 12)


def test_python_tunes_indices_from_values_scalars_and_several_results(pycuda):
    source = """
def pick(Table: bf16[V, D], Ids: i32[N], scale: f32) -> (bf16[N, D], f32[()]):
    Rows[i, d] = Table[Ids[i], d]
    Total[()] = scale * sum(f32(Rows[i, d]) for i in range(N) for d in range(D))
    return Rows, Total
"""
    result = lw.tune(source, {"V": 7, "D": 5, "N": 6}, target="cuda", budget=0.01)
    assert result.outcomes == {"measured": 1}
    table, ids = np.arange(35).reshape(7, 5).astype(ml_dtypes.bfloat16), np.array([6, 0, 3, 3, 1, 2], np.int32)
    rows, total = result.kernel(table, ids, 2.0)
    np.testing.assert_array_equal(rows, table[ids], strict=True)
    assert total == 2 * table[ids].astype(np.float32).sum()


def test_inputs_may_be_empty_and_the_caller_gets_no_context(pycuda, mock_gpu):
    result = lw.tune(MATMUL, {"M": 2, "K": 0, "N": 4}, target="cuda", budget=0.01, constant=["B"])
    assert result.outcomes == {"measured": 1}
    assert mock_gpu.calls("cuDevicePrimaryCtxRetain") == mock_gpu.calls("cuCtxPushCurrent_v2") == 0
    assert_multiplies(result.kernel, 2, 0, 4)


@pytest.mark.parametrize(
    ("machine", "flags", "cause"),
    [
        ({"devices": ()}, [], "the NVIDIA driver finds no GPU"),
        ({}, ["--device", "3"], "there is no GPU 3; this machine has GPU 0 ("),
    ],
)
def test_the_message_says_what_is_missing(mock_gpu, home, machine, flags, cause):  # noqa: F811
    mock_gpu.configure(**machine)
    done = subprocess.run([*LOOPWRIGHT, *TUNE, *flags, "--json"], capture_output=True, text=True)
    assert done.returncode == 2
    assert cause in json.loads(done.stdout)["error"]["message"]
    assert not home.exists()


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("ModuleNotFoundError(name='pycuda')", "needs PyCUDA, which is not installed"),
        ("ImportError('undefined symbol')", "PyCUDA is installed but does not load (undefined symbol)"),
    ],
)
def test_a_worker_needs_pycuda(gpu, monkeypatch, failure, cause):
    Path("hidden").mkdir()
    Path("hidden/pycuda.py").write_text(f"raise {failure}")
    monkeypatch.setenv("PYTHONPATH", "hidden", prepend=os.pathsep)
    done = subprocess.run([*LOOPWRIGHT, "worker", "--target", "cuda"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, cause in done.stderr) == (2, True), done.stderr
