"""Jobs and resolves for GPUs, beside those for CPUs."""

import pytest

from loopwright_store import Hardware
from tests.service.support import JOB, ZEN, problem, tune

H100 = Hardware("cuda:sm_90", "NVIDIA H100", 1)
H200 = Hardware("cuda:sm_90", "NVIDIA H200", 1)
A100 = Hardware("cuda:sm_80", "NVIDIA A100", 1)


def submit(client, **fields):
    return client.post("/v1/jobs", json=JOB | fields).json()


def resolve(client, **fields):
    return client.post("/v1/kernels/resolve", json=JOB | fields)


@pytest.mark.parametrize("target", ["cuda", "cuda:sm_90"])
def test_a_job_waits_for_a_gpu_and_says_so(client, store, caplog, target):
    caplog.set_level("WARNING")
    store.workers.register(ZEN)
    job = submit(client, target=target)
    waiting = f"waiting for a worker for {target}; registered: cpu:x86-64-v3 with 4 threads"
    assert (job["state"], job["target"], job["threads"], job["waiting"]) == ("queued", target, 1, waiting)
    miss = resolve(client, target=target)
    assert (miss.status_code, miss.json()["job"], miss.json()["waiting"]) == (202, job["id"], waiting)
    assert caplog.messages == [f"job {job['id']} is {waiting}; start one with: loopwright worker --target {target}"]
    assert store.queue.claim(ZEN) is None

    store.workers.register(H100)
    job = client.get(f"/v1/jobs/{job['id']}").json()
    assert (job["target"], job["waiting"]) == ("cuda:sm_90", None)
    assert store.queue.claim(H100).job.id == job["id"]


def test_another_architecture_does_not_take_the_job(client, store):
    store.workers.register(A100)
    assert submit(client, target=H100.isa)["waiting"] == "waiting for a worker for cuda:sm_90; registered: cuda:sm_80"
    assert store.queue.claim(A100) is None


def test_each_family_is_settled_by_its_own_workers(client, store):
    for hardware in (ZEN, H100, H200):
        store.workers.register(hardware)
    job = submit(client, target="cuda")
    assert (job["target"], submit(client)["target"]) == (H100.isa, ZEN.isa)
    assert submit(client, target=job["target"], threads=job["threads"])["id"] == job["id"]
    store.workers.register(A100)
    assert problem(resolve(client, target="cuda"), 422)["targets"] == [A100.isa, H100.isa]


def test_a_resolve_prefers_the_chip_and_needs_no_worker(client, store):
    on_cpu, on_gpu = tune(client, store), tune(client, store, H100, b"gpu code", target="cuda")
    assert resolve(client).json()["artifact"] == on_cpu.artifact
    for chip, match in ((H100.chip, "exact"), (H200.chip, "compatible")):
        kernel = resolve(client, target="cuda", chip=chip).json()
        assert (kernel["artifact"], kernel["target"], kernel["match"]) == (on_gpu.artifact, H100.isa, match)
    assert resolve(client, target=A100.isa).status_code == 202
