"""Many jobs in one transaction, on each kind of database."""

from dataclasses import replace

import pytest

from loopwright_store import Hardware, JobRequest, Key, Operator, QueueFullError

ZEN = Hardware("cpu:x86-64-v3", "zen3", 2)


def requests(store, *sizes, isa="cpu:x86-64-v3", threads=2):
    store.operators.add(Operator("op", "op", "text", "text"))
    return [JobRequest(Key("op", {"N": size}, isa, threads), "text", 30) for size in sizes]


def test_a_batch_past_the_cap_queues_nothing(store):
    store.batches.submit(requests(store, 1, 2), most_queued=3)
    with pytest.raises(QueueFullError):
        store.batches.submit(requests(store, 1, 2, 3, 4), most_queued=3)
    assert len(store.jobs.page().items) == 2
    assert store.batches.submit(requests(store, 1, 2, 3), most_queued=3)[1] == 1


def test_a_live_job_is_shared_only_for_the_hardware_that_was_asked_for(store):
    kinds = [("cpu", None), ("cpu", 1), (ZEN.isa, None), (ZEN.isa, 1), (ZEN.isa, 2), ("cpu:aarch64", None), ("cuda", 1)]
    for size, order in (1, kinds), (2, kinds[::-1]):
        wanted = [requests(store, size, isa=isa, threads=threads)[0] for isa, threads in order]
        jobs, added = store.batches.submit(wanted)
        assert [(job.key.isa, job.key.threads) for job in jobs] == order and added == len(kinds)
        shared, added = store.batches.submit([replace(each, priority=5) for each in wanted])
        assert [(job.id, job.priority) for job in shared] == [(job.id, 5) for job in jobs] and added == 0


def test_an_open_key_finds_the_job_that_a_worker_settled_before_it_left(store):
    vague = requests(store, 1, isa="cpu", threads=None)
    [job], _ = store.batches.submit(vague)
    store.workers.retire(store.workers.register(ZEN).id)
    store.batches.submit(requests(store, 1, threads=1))
    assert [each.id for each in store.batches.submit(vague)[0]] == [job.id]


def test_with_no_worker_known_an_open_key_finds_a_job_that_has_run(store):
    [job], _ = store.batches.submit(requests(store, 1))
    store.queue.claim(ZEN, job_id=job.id)
    assert [each.id for each in store.batches.submit(requests(store, 1, isa="cpu", threads=None))[0]] == [job.id]


def test_whoever_takes_one_job_leaves_the_keys_of_others_open(store):
    (own, other), _ = store.batches.submit([*requests(store, 1), *requests(store, 2, isa="cpu", threads=None)])
    assert store.queue.claim(ZEN, job_id=own.id).job.id == own.id
    assert store.jobs.get(other.id).key.isa == "cpu"
