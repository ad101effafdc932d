import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest
from fastapi.testclient import TestClient

from loopwright_service import create_app
from loopwright_store import Store
from tests.service.support import (
    GRAVITON,
    HASWELL,
    JOB,
    RENAMED,
    RENAMED_SCHEDULE,
    SCHEDULE,
    ZEN,
    problem,
    publish,
    tune,
)


def resolve(client, status, **fields):
    response = client.post("/v1/kernels/resolve", json=JOB | fields)
    assert response.status_code == status, response.text
    return response.json()


def claim_when_queued(store):
    deadline = time.monotonic() + 30
    while not (lease := store.queue.claim(ZEN)):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return lease


def test_a_hit_is_in_the_callers_names_and_changes_nothing(client, store):
    store.workers.register(ZEN)
    winner = tune(client, store)
    before = store.jobs.page()
    kernel = resolve(client, 200)
    assert (kernel["artifact"], kernel["seconds"], kernel["schedule"]) == (winner.artifact, 0.001, SCHEDULE)
    assert (kernel["match"], kernel["target"], kernel["evidence"]) == ("exact", ZEN.isa, {"points": 64})
    assert resolve(client, 200, source=RENAMED) == kernel | {"schedule": RENAMED_SCHEDULE}
    assert resolve(client, 200, source=None, operator=kernel["operator"]) == kernel
    assert store.jobs.page() == before


def test_after_a_restart_with_no_worker_the_answer_is_the_same(client, store):
    worker = store.workers.register(replace(ZEN, threads=2))
    winner = tune(client, store)
    tune(client, store, code=b"more threads", threads=4)
    tune(client, store, GRAVITON, code=b"arm", target=GRAVITON.isa)
    kernel = resolve(client, 200)
    store.workers.retire(worker.id)
    with Store(store.url) as reopened, TestClient(create_app(reopened)) as restarted:
        assert resolve(restarted, 200) == kernel
    assert (kernel["artifact"], len(store.jobs.page().items)) == (winner.artifact, 3)


def test_a_kernel_tuned_with_no_worker_ever_registered_is_served(client, store):
    winner = tune(client, store)
    assert resolve(client, 200)["artifact"] == winner.artifact
    tune(client, store, GRAVITON, code=b"arm")
    assert problem(client.post("/v1/kernels/resolve", json=JOB), 422)["targets"] == [GRAVITON.isa, ZEN.isa]
    assert resolve(client, 200, target=ZEN.isa)["artifact"] == winner.artifact


def test_the_chip_is_preferred_but_not_required(client, store):
    store.workers.register(ZEN)
    tune(client, store, HASWELL, code=b"haswell")
    assert resolve(client, 200)["match"] == "compatible"
    tune(client, store, ZEN, code=b"zen")
    for chip, served in ((None, ("zen3", "exact")), ("haswell", ("haswell", "exact")), ("new", ("zen3", "compatible"))):
        kernel = resolve(client, 200, chip=chip)
        assert (kernel["chip"], kernel["match"]) == served


@pytest.mark.parametrize(
    "fields",
    [
        {"sizes": {"M": 8, "N": 17}},
        {"sizes": JOB["sizes"] | {"S": 3}},
        {"threads": 2},
        {"constant": ["A"]},
        {"target": GRAVITON.isa},
    ],
)
def test_another_key_is_a_miss(client, store, fields):
    store.workers.register(ZEN)
    winner = tune(client, store)
    assert resolve(client, 202, **fields)["job"] != winner.job


def test_a_kernel_for_other_hardware_than_the_workers_is_a_miss(client, store):
    tune(client, store)
    store.workers.register(GRAVITON)
    assert store.jobs.get(resolve(client, 202)["job"]).key.isa == GRAVITON.isa


def test_a_wait_that_runs_out_answers_with_the_job(client, store):
    started = time.monotonic()
    miss = resolve(client, 202, wait_seconds=0.2, budget_seconds=7)
    assert time.monotonic() - started >= 0.2
    assert (miss["state"], store.jobs.get(miss["job"]).budget_seconds) == ("queued", 7)
    assert "waiting for a worker" in miss["waiting"]


def test_a_hundred_misses_share_one_job_hold_no_thread_and_get_its_first_kernel(store):
    async def storm():
        transport = httpx.ASGITransport(create_app(store))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            body = JOB | {"wait_seconds": 60}
            waiters = [asyncio.create_task(client.post("/v1/kernels/resolve", json=body)) for _ in range(100)]
            await asyncio.sleep(0.5)
            # There are more waiters than threads, and this route needs a thread too.
            (job,) = (await client.get("/v1/jobs")).json()["items"]
            assert not any(waiter.done() for waiter in waiters)
            winner = publish(store, store.queue.claim(ZEN, job_id=job["id"]))
            return winner, await asyncio.gather(*waiters)

    winner, responses = asyncio.run(storm())
    assert {(response.status_code, response.json()["artifact"]) for response in responses} == {(200, winner.artifact)}
    assert [job.state for job in store.jobs.page().items] == ["running"]


def test_a_failure_ends_the_wait_and_is_not_queued_again(client, store):
    store.workers.register(ZEN)
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(resolve, client, 202, wait_seconds=60)
        failed = store.queue.finish(claim_when_queued(store), "every result is NaN")
        miss = waiter.result(timeout=30)
    assert miss == {"job": failed.id, "state": "failed", "waiting": None, "error": "every result is NaN"}
    assert resolve(client, 202, wait_seconds=60) == miss
    assert client.post("/v1/jobs", json=JOB).json()["state"] == "queued"


def test_a_shutdown_ends_the_wait_with_an_answer(store):
    stopping = threading.Event()
    with TestClient(create_app(store, is_stopping=stopping.is_set)) as client, ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(resolve, client, 202, wait_seconds=60)
        job = claim_when_queued(store).job
        stopping.set()
        assert waiter.result(timeout=30)["job"] == job.id


def test_an_artifact_is_immutable_and_revalidates(client, store):
    path = f"/v1/artifacts/{tune(client, store, code=bytes(range(256))).artifact}"
    response = client.get(path)
    etag = response.headers["etag"]
    assert (response.content, etag) == (bytes(range(256)), f'"{path[-64:]}"')
    assert "immutable" in response.headers["cache-control"]
    assert client.head(path).headers["content-length"] == "256"
    for tags in (etag, f'"other", W/{etag}', "*"):
        again = client.get(path, headers={"If-None-Match": tags})
        assert (again.status_code, again.content, again.headers["etag"]) == (304, b"", etag)
    assert client.get(path, headers={"If-None-Match": '"other"'}).status_code == 200
    problem(client.get(f"/v1/artifacts/{'0' * 64}", headers={"If-None-Match": "*"}), 404)
