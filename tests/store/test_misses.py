from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from loopwright_store import QueueFullError, Store, misses
from loopwright_store.database import now
from tests.store.support import KEY, ZEN, challenger, in_processes, request, start, together

OPEN = replace(KEY, isa="cpu", threads=None)


def miss(store, size=1, *, widen_to=None, **options):
    def widen(_):
        return request(widen_to or size, **options)

    return store.misses.ensure(request(size, **options), 600, widen=widen)


def fail(store):
    return store.queue.finish(store.queue.claim(ZEN), "every result is NaN")


def test_a_miss_joins_a_live_job_that_covers_it_or_one_that_has_just_won(store):
    lease = start(store, size=(1, 8), budget=5, ranges={"A": (1, 2)})
    assert miss(store, 8).id == miss(store, (2, 4)).id == lease.job.id
    assert miss(store, 9).key.sizes == {"M": 9}
    assert store.misses.ensure(request(8), 60).key.sizes == {"M": 8}
    store.winners.promote(lease, challenger("a"), replaces=None)
    finished = store.queue.finish(lease)
    assert (miss(store, 3), finished.budget_seconds) == (finished, 5)


def test_a_failed_job_rests_and_longer_after_each_failure(store, monkeypatch):
    def after(seconds):
        monkeypatch.setattr(misses, "now", lambda session: now(session) + seconds)
        return miss(store)

    miss(store)
    failed = fail(store)
    assert after(0) == failed
    assert after(601).state == "queued"
    again = fail(store)
    assert after(601) == again
    assert miss(store, ranges={"A": (1, 2)}).state == "queued"


def test_a_failed_range_answers_for_its_sizes_only_if_misses_queued_it(store):
    store.jobs.submit(request((1, 100)))
    fail(store)
    assert miss(store, 5, widen_to=(1, 8)).state == "queued"
    failed = fail(store)
    assert miss(store, 6) == failed


def test_sizes_get_jobs_of_their_own_while_those_succeed_and_their_range_fails(store):
    miss(store, 1)
    store.queue.finish(store.queue.claim(ZEN))
    miss(store, 5, widen_to=(1, 8))
    failed_range = fail(store)
    own = miss(store, 5, widen_to=(1, 8))
    assert (own.state, own.key.sizes) == ("queued", {"M": 5})
    assert miss(store, 5, widen_to=(1, 8)) == own
    fail(store)
    assert miss(store, 6, widen_to=(1, 8)) == failed_range


def test_jobs_that_wait_for_other_hardware_do_not_fill_the_cap(store, monkeypatch):
    monkeypatch.setattr(misses, "MOST_MISS_JOBS", 1)
    miss(store, key=replace(KEY, threads=64))
    miss(store, key=replace(KEY, isa="cpu:aarch64"))
    assert miss(store).key == KEY
    with pytest.raises(QueueFullError):
        miss(store, 2)


def test_a_cancelled_job_is_queued_again_only_for_a_true_miss(store):
    cancelled = store.jobs.cancel(miss(store).id)
    assert store.misses.ensure(request(), 60) == cancelled
    assert miss(store).state == "queued"


def test_a_miss_with_an_open_key_follows_its_job_as_a_worker_settles_it(store):
    job = miss(store, key=OPEN)
    assert miss(store, key=OPEN) == job
    lease = store.queue.claim(ZEN)
    assert miss(store, key=OPEN).id == job.id
    failed = store.queue.finish(lease, "every result is NaN")
    assert miss(store, key=OPEN) == failed


def test_only_live_jobs_of_misses_count_toward_the_cap(store, monkeypatch):
    monkeypatch.setattr(misses, "MOST_MISS_JOBS", 2)
    store.jobs.submit(request(9))
    first, _ = miss(store, 1), miss(store, 2)
    with pytest.raises(QueueFullError, match="misses have queued 2 jobs"):
        miss(store, 3)
    assert miss(store, 1) == first
    store.jobs.cancel(first.id)
    assert miss(store, 3).state == "queued"


def storm(_, url):
    with Store(url) as store, ThreadPoolExecutor(25) as pool:
        together()
        return {job.id for job in pool.map(lambda _: miss(store), range(25))}


def test_a_hundred_misses_in_four_processes_make_one_job(store, database_url):
    answers = in_processes(storm, database_url)
    (job,) = store.jobs.page().items
    assert answers == 4 * [{job.id}]


def test_a_miss_raises_the_priority_of_the_job_that_it_joins(store):
    other, background = (store.jobs.submit(request(size, priority=each)) for size, each in ((9, 0), (1, -500)))
    assert [miss(store, priority=each).priority for each in (0, 7, 3)] == [0, 7, 7]
    assert [store.queue.claim(ZEN).job.id for _ in range(2)] == [background.id, other.id]


def test_only_a_miss_that_asks_for_haste_raises_a_storms_range(store):
    store.misses.ensure(request(), 600, widen=lambda _: request((1, 8), priority=-100))
    assert [miss(store, 2, priority=each).priority for each in (0, 5)] == [-100, 5]
