"""Many jobs in one transaction, on each kind of database."""

from dataclasses import replace

import pytest

from loopwright_store import Hardware, JobRequest, Key, Operator, QueueFullError


def requests(store, *sizes, isa="cpu:x86-64-v3", threads=2):
    store.operators.add(Operator("op", "op", "text", "text"))
    return [JobRequest(Key("op", {"N": size}, isa, threads), "text", 30) for size in sizes]


def test_a_batch_past_the_cap_queues_nothing(store):
    store.batches.submit(requests(store, 1, 2), most_queued=3)
    with pytest.raises(QueueFullError):
        store.batches.submit(requests(store, 1, 2, 3, 4), most_queued=3)
    assert len(store.jobs.page().items) == 2
    assert store.batches.submit(requests(store, 1, 2, 3), most_queued=3)[1] == 1


def test_a_live_job_is_shared_whether_or_not_its_hardware_is_known(store):
    [vague], _ = store.batches.submit(requests(store, 1, isa="cpu", threads=None))
    [shared], added = store.batches.submit([replace(requests(store, 1)[0], priority=5)])
    assert (shared.id, shared.priority, added) == (vague.id, 5, 0)
    store.queue.claim(Hardware("cpu:x86-64-v3", "chip", 2))
    assert store.batches.submit(requests(store, 1, isa="cpu", threads=None), again=True)[1] == 0
    assert store.batches.submit([*requests(store, 1, threads=1), *requests(store, 1, isa="cuda", threads=1)])[1] == 2
