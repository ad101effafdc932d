import pytest

from loopwright_store import TrialResult
from tests.store.support import HASWELL, KEY, ZEN, measured, start


def test_trials_come_back_as_saved_and_are_numbered_across_attempts(store):
    results = [measured(0.25)] + [
        TrialResult("", {"tile": 3}, outcome, None, "why", "ab12", "1.0")
        for outcome in ("wrong", "crashed", "timed_out", "refused")
    ]
    lease = start(store)
    for result in results:
        store.trials.add(lease, result)
        store.queue.release(lease)
        lease = store.queue.claim(ZEN)
    trials = store.trials.page(lease.job.id).items
    assert [(trial.number, trial.result) for trial in trials] == list(enumerate(results, 1))
    assert 0 < trials[0].elapsed_seconds < trials[-1].elapsed_seconds
    assert lease.job.trials == 5
    assert store.trials.page(lease.job.id, outcome="crashed").items == (trials[2],)


@pytest.mark.parametrize(("outcome", "seconds"), [("measured", None), ("wrong", 1.0)])
def test_only_a_measured_trial_has_a_time(outcome, seconds):
    with pytest.raises(ValueError, match="measured"):
        TrialResult("", {}, outcome, seconds)


def test_trials_are_paged(store):
    lease = start(store)
    trials = tuple(store.trials.add(lease, measured(seconds)) for seconds in range(1, 5))
    first = store.trials.page(lease.job.id, limit=2)
    second = store.trials.page(lease.job.id, limit=2, cursor=first.next)
    assert (first.items + second.items, second.next) == (trials, None)


def test_a_key_has_the_trials_of_all_its_jobs(store):
    for hardware, size, seconds in ((ZEN, 1, 1.0), (HASWELL, 1, 2.0), (ZEN, 2, 3.0), (ZEN, 1, 4.0)):
        lease = start(store, hardware, size=size)
        store.trials.add(lease, measured(seconds))
        store.queue.finish(lease)

    def times(key, **options):
        return [trial.result.seconds for trial in store.trials.history(key, **options)]

    assert times(KEY) == [1.0, 2.0, 4.0]
    assert times(KEY, limit=2) == [2.0, 4.0]
    assert times(lease.job.key) == [1.0, 4.0]
    assert (store.trials.count(KEY), store.trials.count(lease.job.key)) == (3, 2)
