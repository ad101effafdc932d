from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import pytest
from sqlalchemy import text

from loopwright_store import artifacts
from tests.store.support import KEY, ZEN, challenger, measured, request, start

DAY = 24 * 60 * 60


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("loopwright_store.garbage._BATCH_ROWS", 2)


def run(store, *winners, **options):
    """A job with four trials. Its winners come from the first."""
    lease = start(store, **options)
    for _ in range(4):
        store.trials.add(lease, measured())
    for name in winners:
        store.winners.promote(lease, challenger(name), replaces=store.winners.get(lease.job.key))
    return store.queue.finish(lease).id


def age(store, days):
    times = ("jobs.finished_at", "artifacts.created_at", "idempotency_keys.created_at", "workers.heartbeat_at")
    with store._database.write() as session:
        for table, column in (name.split(".") for name in times):
            session.execute(text(f"UPDATE {table} SET {column} = {column} - {days * DAY}"))


def numbers(store, job):
    return [trial.number for trial in store.trials.page(job).items]


def test_only_what_is_old_and_of_no_use_goes(store):
    won, lost = run(store, "a", "b", inputs=b"the winner's"), run(store, size=2, inputs=b"the loser's")
    resumed = run(store, size=3, inputs=b"shared")
    queued = store.jobs.submit(request(3, inputs=b"shared"), idempotency_key="old").id
    with store._database.write() as session:
        artifacts.intern(session, "orphan", b"code", "1.0")
    alive, gone = store.workers.register(ZEN), store.workers.register(ZEN)
    store.workers.retire(gone.id)
    age(store, 31)
    recent = run(store, size=4, inputs=b"recent")
    history = store.winners.history(KEY)

    deliveries = 4 if store.url.startswith("postgresql") else 0
    expected = {"trials": 7, "artifacts": 1, "samples": 1, "idempotency_keys": 1, "workers": 1}
    for dry_run in (True, True, False):
        assert asdict(store.garbage.collect(30 * DAY, dry_run=dry_run)) == {**expected, "deliveries": deliveries}
    assert not any(asdict(store.garbage.collect(30 * DAY)).values())

    assert [numbers(store, job) for job in (won, lost, resumed, recent)] == [[1], [], [1, 2, 3, 4], [1, 2, 3, 4]]
    assert [store.jobs.inputs(job) for job in (won, lost, queued, recent)] == [
        b"the winner's",
        None,
        b"shared",
        b"recent",
    ]
    assert store.winners.history(KEY) == history
    assert [store.artifacts.get(each.artifact) for each in history] == [b"code of b", b"code of a"]
    assert store.artifacts.get("orphan") is None
    assert store.winners.precedents(KEY, same_operator=True, limit=1)[0].knobs == measured().knobs
    assert [worker.id for worker in store.workers.all()] == [alive.id]
    assert (store.jobs.get(lost).trials, store.queue.claim(ZEN).job.id) == (4, queued)


def test_a_days_idempotency_keys_are_kept_whatever_the_age(store):
    job = store.jobs.cancel(store.jobs.submit(request(), idempotency_key="k").id)
    store.garbage.collect(0)
    assert store.jobs.submit(request(), idempotency_key="k") == job


def test_it_is_safe_beside_workers(store):
    def work(size):
        for _ in range(5):
            lease = start(store, size=size, inputs=b"samples")
            store.trials.add(lease, measured())
            assert (store.jobs.inputs(lease.job.id), numbers(store, lease.job.id)) == (b"samples", [1])
            store.queue.finish(lease)

    with ThreadPoolExecutor(2) as pool:
        workers, removed = [pool.submit(work, size) for size in (1, 2)], 0
        while not all(worker.done() for worker in workers):
            removed += store.garbage.collect(0).trials
    assert [worker.result() for worker in workers] == [None, None]
    assert removed + store.garbage.collect(0).trials == 10
