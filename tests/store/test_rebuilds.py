from tests.store.support import GRAVITON, KEY, ZEN
from tests.store.wins import win


def test_each_winner_of_an_older_compiler_is_rebuilt_once_as_it_was_tuned(store):
    hints = {"ranges": {"A": (1, 2)}, "inputs": b"samples", "weights": {"M": {2: 1.0}}}
    old, held = win(store, "old", version="9", size=(2, 8), **hints), win(store, "held", version="9")
    win(store, "same", version="10", size=20), win(store, "newer", version="11", size=30)
    store.holds.roll_back(KEY, held.artifact)
    assert store.rebuilds.queue_next(GRAVITON, "10") is None

    job = store.rebuilds.queue_next(ZEN, "10")
    assert (job.key, job.starts, job.state, job.priority < 0) == (old.key, (old.schedule,), "queued", True)
    assert {"ranges": job.ranges, "inputs": store.jobs.inputs(job.id), "weights": job.weights} == hints
    store.queue.finish(store.queue.claim(ZEN), "it no longer builds")
    assert store.rebuilds.queue_next(ZEN, "10") is None
    assert store.winners.get(old.key) == old

    store.holds.release(KEY)
    assert store.rebuilds.queue_next(ZEN, "10").key == KEY
