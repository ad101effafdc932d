import base64
from dataclasses import asdict, replace

import pytest

from loopwright_store import TrialResult
from loopwright_tuner.settings import LARGEST_SEED, SAMPLERS, Settings
from tests.service.support import (
    GRAVITON,
    JOB,
    RENAMED,
    RENAMED_SCHEDULE,
    SCHEDULE,
    SOURCE,
    ZEN,
    problem,
    publish,
)

SHIFT = "def shift(A: f32[M]) -> f32[M]:\n    assert M % 2 == 0\n    B[i] = A[i + 1]\n    return B\n"


def submit(client, **fields):
    response = client.post("/v1/jobs", json=JOB | fields)
    assert response.status_code == 202, response.text
    assert response.headers["location"] == f"/v1/jobs/{response.json()['id']}"
    return response.json()


def fetch(client, job):
    return client.get(f"/v1/jobs/{job['id']}").json()


def test_a_job_goes_from_queued_to_succeeded(client, store):
    worker = store.workers.register(ZEN)
    job = submit(client, target="cpu", budget_seconds=5)
    assert (job["state"], job["trials"], job["best"], job["waiting"]) == ("queued", 0, None, None)
    assert (job["target"], job["threads"], job["sizes"]) == (ZEN.isa, 4, {"M": 8, "N": 16, "S": 2})

    lease = store.queue.claim(ZEN, worker=worker.id)
    winner = publish(store, lease)
    assert fetch(client, job)["state"] == "running"
    (listed,) = client.get("/v1/workers").json()["items"]
    assert (listed["id"], listed["target"], listed["chip"], listed["job"]) == (worker.id, ZEN.isa, "zen3", job["id"])

    store.queue.finish(lease)
    job = fetch(client, job)
    assert (job["state"], job["trials"]) == ("succeeded", 1)
    assert job["best"] == {"artifact": winner.artifact, "seconds": 0.001, "schedule": SCHEDULE, "signature": None}
    assert winner.schedule != SCHEDULE


def test_the_whole_request_reaches_the_worker(client, store):
    inputs = bytes(range(256))
    ranges = {"A": [0.5, 2], "Scale": [0, 2**62 + 1]}
    encoded = base64.encodebytes(inputs).decode()
    submit(client, threads=2, constant=["Scale"], numerics="default", priority=7, ranges=ranges, inputs=encoded)
    job = store.queue.claim(ZEN).job
    assert (job.source, job.key.threads, job.key.constant, job.priority) == (SOURCE, 2, ("Scale",), 7)
    assert job.ranges == {"A": (0.5, 2), "Scale": (0, 2**62 + 1)}
    assert store.jobs.inputs(job.id) == inputs


def test_equal_requests_share_a_job_and_each_reads_its_own_names(client, store):
    store.workers.register(ZEN)
    job = submit(client)
    publish(store, store.queue.claim(ZEN))
    assert submit(client, source=None, operator=job["operator"])["id"] == job["id"]
    shared = submit(client, source=RENAMED, sizes={"S": 2, "N": 16, "M": 8}, target=ZEN.isa, threads=4)
    assert (shared["id"], shared["best"]["schedule"]) == (job["id"], RENAMED_SCHEDULE)


def test_a_job_has_search_settings_and_is_shared_only_under_the_same(client, store):
    store.workers.register(ZEN)
    usual = submit(client)
    assert asdict(Settings()).items() <= usual.items(), "the service and the tuner have the same defaults"
    assert submit(client, **asdict(Settings()))["id"] == usual["id"]
    for sampler in SAMPLERS:
        settings = Settings(sampler, LARGEST_SEED, stop_early=False)
        job = submit(client, **asdict(settings))
        assert asdict(settings).items() <= job.items()
        assert Settings(**store.jobs.get(job["id"]).search) == settings
    lease = store.queue.claim(ZEN, job_id=usual["id"])
    store.queue.report(lease, ending="converged")
    assert (usual["ending"], fetch(client, usual)["ending"]) == (None, "converged")


@pytest.mark.parametrize("bad", [{"sampler": "best"}, {"seed": -1}, {"seed": LARGEST_SEED + 1}, {"stop_early": 0}])
def test_bad_search_settings_are_refused(client, bad):
    answer = client.post("/v1/jobs", json={"source": SOURCE, **bad})
    assert next(iter(bad)) in problem(answer, 422)["detail"]


def test_a_job_uses_its_own_names_not_those_first_posted(client, store):
    client.post("/v1/operators", json={"source": SOURCE})
    job = submit(client, source=RENAMED)
    publish(store, store.queue.claim(ZEN))
    job = fetch(client, job)
    assert (job["name"], job["best"]["schedule"]) == ("totals", RENAMED_SCHEDULE)
    assert client.get(f"/v1/jobs/{job['id']}/trials").json()["items"][0]["schedule"] == RENAMED_SCHEDULE


def test_with_no_worker_a_job_waits_for_the_first_and_says_so(client, store):
    job = submit(client)
    assert (job["target"], job["threads"]) == ("cpu", None)
    assert job["waiting"] == "waiting for a worker for cpu; registered: none"
    store.workers.register(GRAVITON)
    job = fetch(client, job)
    assert (job["target"], job["threads"], job["waiting"]) == (GRAVITON.isa, 8, None)


def test_a_job_that_no_worker_fits_says_so(client, store):
    store.workers.register(ZEN)
    assert "16 or more threads" in submit(client, threads=16)["waiting"]
    assert GRAVITON.isa in submit(client, target=GRAVITON.isa)["waiting"]


def test_several_kinds_of_worker_call_for_a_choice(client, store):
    store.workers.register(ZEN)
    arm = store.workers.register(GRAVITON)
    assert problem(client.post("/v1/jobs", json=JOB), 422)["targets"] == [GRAVITON.isa, ZEN.isa]
    assert submit(client, target=GRAVITON.isa)["threads"] == 8
    store.workers.retire(arm.id)
    assert submit(client)["target"] == ZEN.isa
    assert len(client.get("/v1/workers").json()["items"]) == 1


def test_threads_default_to_what_every_worker_has(client, store):
    store.workers.register(ZEN)
    store.workers.register(replace(ZEN, threads=2))
    assert submit(client)["threads"] == 2


@pytest.mark.parametrize("sizes", [{"M": 0, "N": 5}, {"M": 1, "N": 0}])
def test_a_size_may_be_zero(client, sizes):
    assert submit(client, sizes=sizes)["sizes"] == sizes | {"S": 2}


@pytest.mark.parametrize("route", ["/v1/jobs", "/v1/kernels/resolve"])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"sizes": {"M": 8}}, "N"),
        ({"sizes": {"M": 8, "N": 8, "Q": 1}}, "Q"),
        ({"sizes": {"M": -1, "N": 8}}, "sizes.M"),
        ({"sizes": {"M": 1.5, "N": 8}}, "sizes.M"),
        ({"sizes": {"M": True, "N": 8}}, "sizes.M"),
        ({"sizes": {"M": 10**30, "N": 8}}, "sizes.M"),
        ({"sizes": {"M": 10**6, "N": 10**6}}, "limit for a job is 16 GiB"),
        ({"sizes": {"M": 0, "N": 2**40}}, "limit for a job is 16 GiB"),
        ({"source": None}, "exactly one"),
        ({"operator": "both"}, "exactly one"),
        ({"source": None, "operator": "unknown"}, "no operator 'unknown'"),
        ({"target": "sim"}, "choose one of cpu, cpu:x86-64-v3"),
        ({"target": "cuda:sm_35"}, "cuda, cuda:sm_75"),
        ({"target": "cuda", "threads": 4}, "means nothing for cuda"),
        ({"threads": 0}, "threads"),
        ({"constant": ["Nope"]}, "Nope"),
        ({"numerics": "fast"}, "'fast' is not supported"),
        ({"budget_seconds": 0}, "greater than 0"),
        ({"budget_seconds": 10**6}, "86400"),
        ({"budget_seconds": 10**400}, "budget_seconds"),
        ({"budget": 30}, "budget: no such field"),
        ({"priority": 2**70}, "priority"),
        ({"ranges": {"T": [0, 1]}}, "no input 'T'; it has A, Scale"),
        ({"ranges": {"A": [2, 1]}}, "2 is above 1"),
        ({"ranges": {"A": [1]}}, "ranges.A"),
        ({"ranges": {"A": [0, "1"]}}, "ranges.A.1: "),
        ({"ranges": {"A": [0, 10**400]}}, "ranges.A.1: "),
        ({"inputs": "not base64!"}, "base64"),
        ({"inputs": {"A": [1]}}, "base64"),
    ],
)
def test_a_bad_request_is_explained_and_queues_nothing(client, store, route, fields, cause):
    assert cause in problem(client.post(route, json=JOB | fields), 422)["detail"]
    assert store.jobs.page().items == ()


@pytest.mark.parametrize(("size", "line", "cause"), [(3, 2, "M % 2 == 0"), (4, 3, "A[i + 1]")])
def test_a_failed_assertion_or_bounds_proof_is_refused_at_its_line(client, size, line, cause):
    document = problem(client.post("/v1/jobs", json={"source": SHIFT, "sizes": {"M": size}}), 422)
    assert (document["line"], document["column"] > 0) == (line, True)
    assert cause in document["detail"]


def test_cancelling_keeps_the_best_and_may_be_repeated(client, store):
    job = submit(client)
    lease = store.queue.claim(ZEN)
    winner = publish(store, lease)
    first, second = (client.post(f"/v1/jobs/{job['id']}/cancel").json() for _ in range(2))
    assert (first["state"], first["best"]["artifact"], second) == ("cancelled", winner.artifact, first)
    assert store.queue.heartbeat(lease).state == "cancelled"


def walk(client, path, **query):
    page = client.get(path, params=query).json()
    return page["items"] + (walk(client, path, **query | {"cursor": page["next"]}) if page["next"] else [])


def test_jobs_are_paged_and_filtered(client):
    jobs = [submit(client, sizes={"M": size, "N": 1}) for size in range(5)]
    assert walk(client, "/v1/jobs", limit=2, operator=jobs[0]["operator"]) == jobs[::-1]
    cancelled = client.post(f"/v1/jobs/{jobs[1]['id']}/cancel").json()
    assert walk(client, "/v1/jobs", state="cancelled") == [cancelled]
    assert walk(client, "/v1/jobs", operator="unknown") == []


def test_a_refused_trial_is_listed_even_if_its_schedule_cannot_be_read(client, store):
    job = submit(client)
    store.trials.add(store.queue.claim(ZEN), TrialResult("Nothing.parallel(\n", {}, "refused"))
    assert walk(client, f"/v1/jobs/{job['id']}/trials")[0]["schedule"] == "Nothing.parallel(\n"


def test_trials_are_paged_and_filtered(client, store):
    path = f"/v1/jobs/{submit(client)['id']}/trials"
    lease = store.queue.claim(ZEN)
    publish(store, lease)
    for outcome in ("wrong", "crashed"):
        store.trials.add(lease, TrialResult("", {}, outcome, detail=f"it was {outcome}"))
    trials = walk(client, path, limit=2)
    assert [(trial["number"], trial["outcome"], trial["seconds"]) for trial in trials] == [
        (1, "measured", 0.001),
        (2, "wrong", None),
        (3, "crashed", None),
    ]
    assert [trial["detail"] for trial in walk(client, path, outcome="wrong")] == ["it was wrong"]


@pytest.mark.parametrize(
    "query", ["limit=0", "limit=1001", "cursor=x", f"cursor={2**64}", "state=done", "status=failed"]
)
def test_a_bad_query_names_its_parameter(client, query):
    assert problem(client.get(f"/v1/jobs?{query}"), 422)["detail"].startswith(query.partition("=")[0])


@pytest.mark.parametrize("job", ["unknown", "9" * 40, "%00", "%ED%A0%80"])
def test_an_unknown_job_is_not_found(client, job):
    for method, ending in (("GET", ""), ("GET", "/trials"), ("POST", "/cancel")):
        assert "no job" in problem(client.request(method, f"/v1/jobs/{job}{ending}"), 404)["detail"]


def test_names_are_read_as_the_text_reads_them(client):
    micro, mu = "\N{MICRO SIGN}", "\N{GREEK SMALL LETTER MU}"
    source = f"def f({micro}: f32[{micro}s]) -> f32[{micro}s]:\n    Y[i] = {micro}[i]\n    return Y"
    body = {"source": source, "sizes": {f"{micro}s": 3}, "constant": [micro], "ranges": {micro: [1, 2]}}
    job = client.post("/v1/jobs", json=body).json()
    assert (job["sizes"], job["constant"], job["ranges"]) == ({f"{mu}s": 3}, [mu], {mu: [1, 2]})
