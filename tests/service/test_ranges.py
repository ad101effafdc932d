import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from loopwright_service import limits, storms
from loopwright_store import misses
from tests.service.support import JOB, SOURCE, ZEN, problem, tune

DENSE = """\
def dense(X: f32[M, K], W: f32[N, K]) -> f32[M, N]:
    Y[i, j] = sum(X[i, k] * W[j, k] for k in range(K))
    return Y
"""


def asserting(condition):
    return SOURCE.replace("    T[i]", f"    assert {condition}\n    T[i]", 1)


def span(low, high, **seen):
    return {"min": low, "max": high, **seen}


def ask(client, M, N=16, **fields):
    return client.post("/v1/kernels/resolve", json=JOB | {"sizes": {"M": M, "N": N}} | fields)


def jobs_after(client, store, points, **fields):
    """The sizes of each job, oldest first. Every miss must have been given one that covers it."""
    for sizes in points:
        response = client.post("/v1/kernels/resolve", json=JOB | {"sizes": sizes} | fields)
        assert response.status_code == 202, response.text
        job = store.jobs.get(response.json()["job"])
        for name, size in sizes.items():
            given = job.key.sizes[name]
            assert size == given or given[0] <= size <= given[1]
        assert job.priority == (storms.PRIORITY if job.key.ranged else 0)
    return [job.key.sizes for job in reversed(store.jobs.page().items)]


def test_a_job_takes_ranges_with_weights_fixed_numerics_and_a_library_name(client):
    sizes = {"M": span(1, 512, values=[64, 1], weights=[1, 3]), "N": span(7, 7)}
    job = client.post("/v1/jobs", json={"source": "lib:softmax", "sizes": sizes, "numerics": "fixed"}).json()
    assert (job["sizes"], job["numerics"], job["name"]) == ({"M": span(1, 512), "N": 7}, "fixed", "softmax")
    assert (job["weights"], job["failures"]) == ({"M": {"values": [1, 64], "weights": [3, 1]}}, {})
    assert (
        client.post("/v1/operators", json={"source": "lib:softmax"}).json()["source"] == job["source"] != "lib:softmax"
    )
    assert "softmax" in problem(client.post("/v1/operators", json={"source": "lib:sofmax"}), 422)["detail"]


@pytest.mark.parametrize(
    ("size", "cause"),
    [
        (span(9, 2), "sizes.M: has the empty range 9..2"),
        ({"min": 1}, "min and max"),
        (span(1, 8, values=[9]), "outside its range"),
        (span(1, 8.5), "whole number"),
        ([1, 8], '{"min": 1, "max": 512}'),
        (span(1, 2**40), "the limit for a job"),
    ],
)
def test_a_bad_range_is_explained(client, size, cause):
    assert cause in problem(ask(client, size), 422)["detail"]


def test_the_answer_names_the_key_that_serves(client, store):
    for size in (span(1, 512), span(1, 16), 8):
        tune(client, store, code=str(size).encode(), sizes={"M": size, "N": 16})
    tune(client, store, code=b"both", sizes={"M": span(1, 1024), "N": span(1, 64)})
    wanted = [(8, 16), (9, 16), (17, 16), (span(2, 17), 16), (513, 16), (8, 17)]
    served = [8, span(1, 16), span(1, 512), span(1, 512), span(1, 1024), span(1, 1024)]
    assert [ask(client, *sizes).json()["sizes"]["M"] for sizes in wanted] == served
    for fields in ({"N": 65}, {"numerics": "fixed"}, {"constant": ["Scale"]}):
        problem(ask(client, 8, queue=False, **fields), 404)
    assert len(store.jobs.page().items) == 4


def test_a_size_that_an_assertion_rules_out_is_not_served_by_a_range(client, store):
    source = asserting("M % 4 == 0")
    tune(client, store, source=source, sizes={"M": span(1, 64), "N": 16})
    assert [ask(client, size, source=source).status_code for size in (8, 12)] == [200, 200]
    assert "M % 4 == 0" in problem(ask(client, 7, source=source), 422)["detail"]


def test_exact_sizes_are_tuned_once_while_a_range_serves(client, store, monkeypatch):
    winner = tune(client, store, sizes={"M": span(1, 64), "N": 16})
    assert ask(client, 8, exact_sizes=True, queue=False).json()["tuning"] is None
    kernel = ask(client, 8, exact_sizes=True).json()
    assert (kernel["artifact"], store.jobs.get(kernel["tuning"]).key.sizes["M"]) == (winner.artifact, 8)
    assert ask(client, 8, exact_sizes=True).json() == kernel
    store.queue.finish(store.queue.claim(ZEN), "no kernel")
    assert ask(client, 8, exact_sizes=True).json()["tuning"] is None
    monkeypatch.setattr(limits, "QUEUED_JOBS", 0)
    assert ask(client, 9, exact_sizes=True).json()["tuning"] is None
    assert len(store.jobs.page().items) == 2


SIZES = [*range(1, 12), *range(12, 2000, 97)]


@pytest.mark.parametrize("sizes", [SIZES, SIZES[::-1], random.Random(0).sample(SIZES, len(SIZES))])
def test_a_storm_in_any_order_becomes_a_few_jobs(client, store, sizes):
    jobs = jobs_after(client, store, [{"M": size, "N": 16} for size in sizes])
    assert [job["M"] for job in jobs[:3]] == sizes[:3]
    assert len(jobs) <= 7
    assert {job["N"] for job in jobs} == {16}


def test_a_storm_in_two_sizes_becomes_a_few_jobs(client, store):
    points = [{"M": m, "N": n} for m, n in itertools.product((1, 2, 3, 5, 9, 16), (8, 9, 10, 11, 40, 128))]
    assert len(jobs_after(client, store, points)) <= 9


def test_the_shapes_of_constants_stay_fixed(client, store):
    points = [{"M": m, "N": n, "K": 8} for m in range(1, 9) for n in (16, 32, 64)]
    jobs = jobs_after(client, store, points, source=DENSE, constant=["W"])
    assert [(job["M"], job["N"]) for job in jobs[9:]] == [((1, 16), n) for n in (16, 32, 64)]


def test_even_the_shape_of_a_constant_gets_a_range_in_the_end(client, store):
    points = [{"M": 4, "N": n, "K": 8} for n in range(100, 120)]
    assert jobs_after(client, store, points, source=DENSE, constant=["W"])[16:] == [{"M": 4, "N": (8, 512), "K": 8}]


@pytest.mark.parametrize("condition", ["M % 24 == 0", "48 <= M <= 400"])
def test_a_storm_within_an_assertion(client, store, condition):
    points = [{"M": size, "N": 16} for size in range(48, 400, 24)]
    assert len(jobs_after(client, store, points, source=asserting(condition))) == 4


def test_a_range_stops_short_of_the_limits(client, store):
    most = limits.TENSOR_BYTES // (4 * (16 + 2))
    jobs = jobs_after(client, store, [{"M": most // 2 + step * (most // 21), "N": 16} for step in range(10)])
    assert len(jobs) == 4
    assert jobs[-1]["M"][1] <= most


def test_room_in_several_sizes_does_not_multiply_into_a_vast_job(client, store):
    *_, job = jobs_after(client, store, [{"M": 4100 + step, "N": 4100 + step} for step in range(6)])
    assert 4105**2 * 4 < job["M"][1] * job["N"][1] <= 4105**2 * 16.1


def test_a_storm_from_many_threads_at_once_is_as_small(client, store):
    with ThreadPoolExecutor(16) as pool:
        statuses = set(pool.map(lambda size: ask(client, size).status_code, range(33, 65)))
    assert (statuses, len(store.jobs.page().items)) == ({202}, 4)


def test_misses_that_insist_on_their_sizes_meet_the_cap(client, store, monkeypatch):
    monkeypatch.setattr(misses, "MOST_MISS_JOBS", 5)
    assert len(jobs_after(client, store, [{"M": size, "N": 16} for size in range(1, 6)], exact_sizes=True)) == 5
    refused = ask(client, 6, exact_sizes=True)
    assert "the limit" in problem(refused, 429)["detail"]
    assert int(refused.headers["retry-after"]) > 0
    assert ask(client, 5).status_code == 202
