import time
from dataclasses import replace

import pytest

from loopwright_store import LOST_LEASE_LIMIT, JobCancelledError, LeaseLostError, TrialResult
from loopwright_store.records import FIRST_TRIALS
from tests.store.support import GRAVITON, HASWELL, KEY, ZEN, challenger, measured, request, start

RESULT_WRITES = {
    "trial": lambda store, lease: store.trials.add(lease, measured()),
    "winner": lambda store, lease: store.winners.promote(lease, challenger("late"), replaces=None),
    "report": lambda store, lease: store.queue.report(lease, default_seconds=1.0),
}
STATE_WRITES = {
    "heartbeat": lambda store, lease: store.queue.heartbeat(lease),
    "finish": lambda store, lease: store.queue.finish(lease),
    "release": lambda store, lease: store.queue.release(lease),
}
WRITES = RESULT_WRITES | STATE_WRITES


def test_jobs_are_claimed_by_priority_then_age(store):
    old, urgent, new = (store.jobs.submit(request(size, priority=size % 2)).id for size in range(3))
    assert [store.queue.claim(ZEN).job.id for _ in range(3)] == [urgent, old, new]
    assert store.queue.claim(ZEN) is None


def test_jobs_go_only_to_hardware_that_fits(store):
    store.jobs.submit(request(key=replace(KEY, chip=ZEN.chip)))
    assert store.queue.claim(GRAVITON) is None
    assert store.queue.claim(replace(ZEN, threads=2)) is None
    job = store.queue.claim(replace(HASWELL, threads=16), worker="w").job
    assert (job.state, job.attempt, job.worker) == ("running", 1, "w")
    assert (job.key, job.key.chip) == (KEY, HASWELL.chip)


def test_one_given_job_can_be_claimed(store):
    store.jobs.submit(request(1, priority=9))
    mine = store.jobs.submit(request(2))
    assert store.queue.claim(GRAVITON, job_id=mine.id) is None
    assert store.queue.claim(ZEN, job_id=mine.id).job.id == mine.id
    assert store.queue.claim(ZEN, job_id=mine.id) is None


def test_a_job_running_elsewhere_is_shared_and_its_worker_hears_of_the_larger_budget(store):
    lease = start(store, budget=5)
    job, second = store.queue.submit_and_claim(request(budget=50), ZEN)
    assert (job.id, second) == (lease.job.id, None)
    assert store.queue.heartbeat(lease).budget_seconds == 50


def test_finishing_records_how_the_job_ended(store):
    lease = start(store)
    store.queue.report(lease, plain_seconds=0.5)
    store.queue.report(lease, default_seconds=0.1)
    job = store.queue.finish(lease)
    assert (job.state, job.error, job.plain_seconds, job.default_seconds) == ("succeeded", None, 0.5, 0.1)
    assert job.created_at <= job.started_at <= job.finished_at


def test_any_error_text_can_be_stored(store):
    job = store.queue.finish(start(store), "é \udcff \0")
    assert (job.state, store.jobs.get(job.id).error) == ("failed", r"é \udcff \0")


def test_an_expired_lease_is_taken_over_with_the_budget_that_is_left(store):
    first = start(store, budget=30, lease_seconds=0.1)
    time.sleep(0.06)
    store.trials.add(first, measured())
    spent = store.jobs.get(first.job.id).spent_seconds
    time.sleep(0.15)
    job = store.queue.claim(ZEN).job
    assert 0.05 < spent <= 0.1
    assert (job.id, job.attempt, job.trials, job.remaining_seconds) == (first.job.id, 2, 1, 30 - spent)


def test_a_heartbeat_extends_the_lease(store):
    expired = start(store, lease_seconds=0)
    store.queue.heartbeat(replace(expired, seconds=60))
    assert store.queue.claim(ZEN) is None


def test_a_pause_costs_no_more_budget_than_one_lease(store):
    lease = start(store, lease_seconds=0.01)
    time.sleep(0.05)
    assert store.queue.heartbeat(lease).spent_seconds == 0.01


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("ending", ["taken over", "released", "finished"])
def test_a_stale_attempt_writes_nothing(store, write, ending):
    stale = start(store, lease_seconds=0)
    match ending:
        case "taken over":
            store.queue.claim(ZEN)
        case "released":
            store.queue.release(stale)
        case "finished":
            store.queue.finish(stale, "gave up")
    before = store.jobs.get(stale.job.id)
    with pytest.raises(LeaseLostError):
        WRITES[write](store, stale)
    assert (store.jobs.get(before.id), store.trials.history(KEY), store.winners.get(KEY)) == (before, (), None)


def test_cancelling_keeps_the_best_and_reaches_the_worker(store):
    lease = start(store)
    winner = store.winners.promote(lease, challenger("a"), replaces=None)
    cancelled = store.jobs.cancel(lease.job.id)
    assert (cancelled.state, cancelled.best.artifact) == ("cancelled", winner.artifact)
    for write in STATE_WRITES.values():
        assert write(store, lease) == cancelled
    for write in RESULT_WRITES.values():
        with pytest.raises(JobCancelledError):
            write(store, lease)
    assert store.queue.claim(ZEN) is None


def test_a_job_that_keeps_losing_workers_fails(store):
    job = store.jobs.submit(request())
    for attempt in range(1, LOST_LEASE_LIMIT + 1):
        assert store.queue.claim(ZEN, lease_seconds=0).job.attempt == attempt
    assert store.queue.claim(ZEN) is None
    job = store.jobs.get(job.id)
    assert job.state == "failed"
    assert f"{LOST_LEASE_LIMIT} workers died" in job.error


def test_handing_a_job_back_never_counts_against_it(store):
    store.jobs.submit(request())
    for _ in range(LOST_LEASE_LIMIT + 1):
        job = store.queue.release(store.queue.claim(ZEN, worker="w"))
        assert (job.state, job.worker) == ("queued", None)


def test_the_error_says_how_the_last_worker_ended(store):
    job = store.jobs.submit(request())
    for _ in range(LOST_LEASE_LIMIT):
        store.queue.claim(ZEN, worker="w")
        store.workers.retire("w", "was killed by signal 9")
    store.queue.claim(GRAVITON)
    assert store.jobs.get(job.id).error.endswith("while they ran this job; the last was killed by signal 9")


def under_way(store, **options):
    lease = start(store, **options)
    store.winners.promote(lease, challenger("a"), replaces=None)
    return lease


def test_a_job_with_no_kernel_comes_first_and_one_handed_back_comes_after_its_equals(store):
    first, second = under_way(store, size=1, priority=5), under_way(store, size=2, priority=5)
    hopeless = start(store, size=3)
    for _ in range(FIRST_TRIALS):
        store.trials.add(hopeless, TrialResult("", {}, "crashed"))
    for lease in (hopeless, second, first):
        store.queue.release(lease)
        time.sleep(0.002)  # SQLite's clock counts milliseconds.
    new = store.jobs.submit(request(4, priority=-5))
    assert [store.queue.claim(ZEN).job.id for _ in range(4)] == [new.id, second.job.id, first.job.id, hopeless.job.id]


def test_a_shared_request_moves_a_job_up(store):
    _, second = (store.jobs.submit(request(size)) for size in (1, 2))
    store.jobs.submit(request(2, priority=1))
    assert store.queue.claim(ZEN).job.id == second.id


def test_one_busy_worker_gives_way_to_a_new_job_that_no_idle_one_has_taken(store):
    busy = [under_way(store, size=size, priority=9) for size in (1, 2)]
    new = store.jobs.submit(request(3, key=replace(KEY, isa="cpu", threads=None)))
    assert store.queue.give_way(busy[0], ZEN, patience_seconds=60) is None
    assert store.queue.give_way(busy[0], GRAVITON, patience_seconds=0) is None
    successor = store.queue.give_way(busy[0], ZEN, patience_seconds=0, refund_seconds=60)
    assert (successor.job.id, successor.seconds, successor.job.awaits_first_kernel) == (new.id, 60, True)
    assert store.queue.give_way(busy[1], ZEN, patience_seconds=0) is None
    job = store.jobs.get(busy[0].job.id)
    assert (job.state, job.spent_seconds) == ("queued", 0)
    with pytest.raises(LeaseLostError):
        store.queue.give_way(busy[0], ZEN, to_equals=True, patience_seconds=0)


@pytest.mark.parametrize(("priority", "to_equals", "yields"), [(1, False, True), (0, True, True), (-1, True, False)])
def test_a_job_with_a_kernel_is_given_way_to_by_priority(store, priority, to_equals, yields):
    busy = under_way(store, size=1)
    store.queue.release(under_way(store, size=2, priority=priority))
    assert (store.queue.give_way(busy, ZEN, to_equals=to_equals, patience_seconds=0) is not None) == yields


def test_background_work_on_a_key_that_has_a_kernel_waits_for_its_priority(store):
    store.queue.finish(under_way(store, size=2))
    busy = under_way(store, size=1)
    imported = store.jobs.submit(request(2, priority=-100, starts=("a",)))
    assert store.queue.give_way(busy, ZEN, to_equals=True, patience_seconds=0) is None
    store.queue.release(busy)
    assert [store.queue.claim(ZEN).job.id for _ in range(2)] == [busy.job.id, imported.id]


def test_a_budget_that_is_raised_as_the_job_ends_is_not_lost(store):
    lease = under_way(store, budget=5)
    store.queue.report(lease, ending="budget")
    assert store.jobs.submit(request(budget=3600)).id == lease.job.id
    job = store.queue.finish(lease, used_budget_seconds=5)
    assert (job.state, job.ending, job.finished_at) == ("queued", None, None)
    assert store.queue.finish(store.queue.claim(ZEN), used_budget_seconds=3600).state == "succeeded"


def test_tuning_in_ones_own_process_leaves_open_jobs_to_the_workers(store):
    waiting = store.jobs.submit(request(2, key=replace(KEY, isa="cpu", threads=None)))
    assert start(store, GRAVITON, key=replace(KEY, isa="cpu", threads=None)).job.key.threads == GRAVITON.threads
    assert store.queue.claim(ZEN).job.id == waiting.id


def test_a_job_is_kept_for_a_worker_with_the_memory_that_it_needs(store):
    small, large = (store.workers.register(ZEN, memory_bytes=size) for size in (1 << 30, 1 << 40))
    store.workers.register(GRAVITON, memory_bytes=1 << 50)
    first, second = (store.jobs.submit(request(size)) for size in (1, 2))
    lease = store.queue.claim(ZEN, worker=small.id)
    assert not store.queue.require_memory(lease, 1 << 41)
    assert store.queue.require_memory(lease, 1 << 40)
    store.queue.release(lease)
    assert store.queue.claim(ZEN, worker=small.id).job.id == second.id
    assert store.queue.claim(ZEN, worker=small.id) is None
    assert store.queue.claim(ZEN, worker=large.id).job.id == first.id
