from tests.store.support import GRAVITON, ZEN, request


def test_a_worker_is_listed_with_its_job(store):
    worker = store.workers.register(ZEN)
    assert store.workers.all() == (worker,)
    job = store.jobs.submit(request())
    lease = store.queue.claim(ZEN, worker=worker.id)
    assert [each.job for each in store.workers.all()] == [job.id]
    store.queue.finish(lease)
    assert [each.job for each in store.workers.all()] == [None]


def test_a_child_may_register_under_the_id_that_its_parent_used(store):
    worker = store.workers.register(ZEN)
    store.workers.register(ZEN, worker.id)
    assert [each.id for each in store.workers.all()] == [worker.id]


def test_a_silent_worker_is_gone_until_its_next_heartbeat(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("loopwright_store.workers.SILENCE_SECONDS", 0.0)
        idle, busy = store.workers.register(GRAVITON), store.workers.register(ZEN)
    assert [each.alive for each in store.workers.all()] == [False, False]
    store.workers.heartbeat(idle)
    store.jobs.submit(request())
    store.queue.heartbeat(store.queue.claim(ZEN, worker=busy.id))
    assert [each.alive for each in store.workers.all()] == [True, True]


def test_a_gone_worker_is_remembered_until_its_like_registers(store):
    old = store.workers.register(ZEN)
    store.workers.retire(old.id)
    other = store.workers.register(GRAVITON)
    assert {(each.id, each.alive) for each in store.workers.all()} == {(old.id, False), (other.id, True)}
    new = store.workers.register(ZEN)
    assert {each.id for each in store.workers.all()} == {other.id, new.id}
    store.workers.heartbeat(old)
    assert {each.id for each in store.workers.all() if each.alive} == {old.id, other.id, new.id}


def test_the_job_of_a_retired_worker_can_be_taken_over_at_once(store):
    worker = store.workers.register(ZEN)
    store.jobs.submit(request())
    store.queue.claim(ZEN, worker=worker.id, lease_seconds=60)
    store.workers.retire(worker.id)
    assert store.queue.claim(ZEN).job.attempt == 2
