from dataclasses import replace

import pytest

from loopwright_store import Key, Store, StoreError
from tests.store.support import GRAVITON, KEY, OPERATOR, ZEN, request, start

OPEN = replace(KEY, isa="cpu", threads=None)


def test_the_first_text_of_an_operator_stays(store):
    store.operators.add(replace(OPERATOR, source="other spacing"))
    assert store.operators.get(OPERATOR.id) == OPERATOR
    assert store.operators.get("unknown") is None


def test_a_key_ignores_order_and_the_chip():
    one = Key("op", {"M": 1, "N": 2}, ZEN.isa, 2, ("W", "B"), chip="zen3")
    other = Key("op", {"N": 2, "M": 1}, ZEN.isa, 2, ("B", "W"))
    assert (one, hash(one), one.problem) == (other, hash(other), other.problem)


def test_the_stored_digest_of_a_key_never_changes():
    assert KEY.problem == "2c4dbcf6c368c5f7e9b78abec0a3c914af5c4f6e20811073f59482222779788c"


def test_a_job_keeps_all_that_was_asked_across_a_restart(store, database_url):
    ranges = {"A": (0.5, 2.0), "Ids": (0, 2**62 + 1)}
    job = store.jobs.submit(request(2**40, budget=12.5, priority=3, ranges=ranges, inputs=b"\0\xff"))
    with Store(database_url) as reopened:
        assert reopened.jobs.get(job.id) == job
        assert reopened.jobs.inputs(job.id) == b"\0\xff"
    assert (job.state, job.budget_seconds, job.priority, job.ranges) == ("queued", 12.5, 3, ranges)
    assert (job.key.sizes, job.name, job.source, job.has_inputs) == ({"M": 2**40}, "copy", OPERATOR.source, True)
    assert (job.trials, job.best, job.started_at) == (0, None, None)


def test_a_job_needs_its_operator(store):
    with pytest.raises(StoreError, match="add it before"):
        store.jobs.submit(request(key=replace(KEY, operator="unknown")))


def test_equal_requests_share_a_job_at_the_larger_budget_and_priority(store):
    first = store.jobs.submit(request(budget=10, priority=5, ranges={"A": (0, 1)}))
    second = store.jobs.submit(request(budget=60, priority=1, ranges={"A": (0.0, 1.0)}))
    assert (second.id, second.budget_seconds, second.priority) == (first.id, 60, 5)


def test_requests_that_differ_do_not_share_a_job(store):
    requests = [
        request(),
        request(2),
        request(key=replace(KEY, isa=GRAVITON.isa)),
        request(key=replace(KEY, threads=1)),
        request(key=replace(KEY, constant=("A",))),
        request(key=replace(KEY, numerics="fixed")),
        request(ranges={"A": (1, 2)}),
        request(inputs=b"one"),
        request(inputs=b"other"),
    ]
    assert len({store.jobs.submit(each).id for each in requests}) == len(requests)


def test_a_job_that_has_ended_is_not_shared(store):
    first = store.jobs.submit(request())
    store.jobs.cancel(first.id)
    assert store.jobs.submit(request()).id != first.id


def test_cancelling_leaves_an_ended_job_alone(store):
    finished = store.queue.finish(start(store))
    assert store.jobs.cancel(finished.id) == finished
    assert store.jobs.cancel("unknown") is None


def test_pages_hold_every_job_once_while_more_arrive(store):
    ids = [store.jobs.submit(request(size)).id for size in range(6)]
    first = store.jobs.page(limit=3)
    store.jobs.submit(request(99))
    second = store.jobs.page(limit=3, cursor=first.next)
    assert [job.id for job in first.items + second.items] == ids[::-1]
    assert second.next is None


def test_pages_filter_by_state_and_operator(store):
    store.operators.add(replace(OPERATOR, id="op-2"))
    other = store.jobs.submit(request(key=replace(KEY, operator="op-2")))
    cancelled = store.jobs.cancel(store.jobs.submit(request()).id)
    assert store.jobs.page(state="cancelled").items == (cancelled,)
    assert store.jobs.page(operator="op-2").items == (other,)
    assert store.jobs.page(state="cancelled", operator="op-2").items == ()


def test_the_first_worker_settles_an_open_key(store):
    job = store.jobs.submit(request(key=OPEN))
    assert not job.key.is_settled
    store.workers.register(ZEN)
    store.workers.register(GRAVITON)
    assert store.jobs.get(job.id).key == KEY
    assert store.jobs.submit(request()).id == job.id
    assert store.queue.claim(GRAVITON) is None


def test_settling_keeps_what_the_caller_did_say(store):
    few = store.jobs.submit(request(key=replace(OPEN, threads=2)))
    many = store.jobs.submit(request(key=replace(OPEN, threads=8)))
    arm = store.jobs.submit(request(2, key=replace(OPEN, isa=GRAVITON.isa)))
    store.workers.register(ZEN)
    store.workers.register(GRAVITON)
    keys = [store.jobs.get(job.id).key for job in (few, many, arm)]
    assert [(key.isa, key.threads) for key in keys] == [(ZEN.isa, 2), (GRAVITON.isa, 8), (GRAVITON.isa, 8)]


def test_a_job_that_settles_into_another_still_runs(store):
    ids = [store.jobs.submit(request(key=key)).id for key in (OPEN, KEY)]
    assert [store.queue.finish(store.queue.claim(ZEN)).id for _ in ids] == ids
