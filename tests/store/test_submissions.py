"""What a request carries beside its key: an owner, an idempotency key, weights and starts."""

import math
from dataclasses import replace

import pytest

from loopwright_store import IdempotencyError, QueueFullError, TrialResult
from tests.store.support import GRAVITON, KEY, ZEN, challenger, measured, request, start


def test_a_shared_job_keeps_its_owner_and_takes_the_latest_weights(store):
    first = store.jobs.submit(request((1, 64), owner="a", weights={"M": {1: 3.0, 64: 1.0}}))
    assert store.jobs.submit(request((1, 64), owner="b")) == store.jobs.get(first.id) == first
    job = store.jobs.submit(request((1, 64), owner="b", weights={"M": {7: 1.0}}))
    assert (first.weights, job.id, job.owner, job.weights) == ({"M": {1: 3, 64: 1}}, first.id, "a", {"M": {7: 1}})


def test_starts_get_a_job_of_their_own_since_a_running_one_would_miss_them(store):
    running = start(store)
    job = store.jobs.submit(request(starts=("a", "b")))
    assert (job.id != running.job.id, job.starts) == (True, ("a", "b"))
    store.winners.promote(running, challenger("c"), replaces=None)
    again = request(starts=("a", "schedule of c", "d"))
    assert store.starts.untried(again) == ("d",)
    store.jobs.cancel(job.id)
    assert store.starts.untried(again) == ("a", "d")


def test_an_owner_has_a_cap_on_queued_jobs(store):
    def submit(size, owner, **options):
        return store.jobs.submit(request(size, owner=owner), most_queued=1, **options)

    first = submit(1, "a", idempotency_key="k")
    submit(2, "b"), submit(3, None)
    for owner in ("a", None):
        with pytest.raises(QueueFullError, match="limit of 1 queued"):
            submit(4, owner)
    assert submit(1, "a") == submit(1, "a", idempotency_key="k") == first
    store.queue.claim(ZEN)
    assert submit(4, "a").state == "queued"


def test_an_idempotency_key_gives_its_owner_the_same_job_even_after_the_end(store):
    open_request = request(key=replace(KEY, isa="cpu", threads=None), owner="a")
    store.jobs.submit(open_request, idempotency_key="k")
    job = store.queue.finish(store.queue.claim(ZEN))
    for again in (open_request, request(owner="a", budget=30)):
        assert store.jobs.submit(again, idempotency_key="k") == job
    assert store.jobs.submit(request(owner="b"), idempotency_key="k").id != job.id


def test_an_idempotency_key_is_refused_with_any_other_request(store):
    job = store.jobs.submit(request(), idempotency_key="k")
    changes = [{"size": 2}, {"budget": 1}, {"priority": 1}, {"inputs": b"x"}, {"ranges": {"A": (0, 1)}}]
    changes += [{"search": {"seed": 1}}, {"weights": {"M": {1: 2.0}}}, {"key": replace(KEY, threads=1)}]
    for change in [*changes, {"key": replace(KEY, isa=GRAVITON.isa)}, {"key": replace(KEY, isa="cuda")}]:
        with pytest.raises(IdempotencyError, match=job.id):
            store.jobs.submit(request(**change), idempotency_key="k")
    assert store.jobs.page().items == (job,)


def test_failures_are_counted_by_cause(store):
    lease = start(store)
    for result in (TrialResult("", {}, "wrong"), measured(), *[TrialResult("", {}, "timed_out")] * 2):
        store.trials.add(lease, result)
    assert store.jobs.get(lease.job.id).failures == {"wrong": 1, "timed_out": 2}


def test_values_that_one_kind_of_database_would_refuse_work_on_both(store):
    assert (store.jobs.get("a\0\udcff"), store.artifacts.get("\0"), store.operators.get("\0")) == (None, None, None)
    assert (
        store.jobs.page(operator="\0", cursor=2**63 - 1).items == store.trials.page("a", cursor=2**63 - 1).items == ()
    )
    lease = start(store, priority=2**62)
    evidence = {"ratio": [math.inf, -math.inf, math.nan], 'a "NaN': "Infinity\0"}
    store.winners.promote(lease, replace(challenger("a"), evidence=evidence), replaces=None)
    assert store.winners.get(KEY).evidence == {**evidence, "ratio": [math.inf, -math.inf, None]}
