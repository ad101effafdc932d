"""What a job gives its search, and when it stops searching."""

from dataclasses import replace

import pytest

from loopwright_compiler import COMPILER_VERSION
from loopwright_store import Challenger, Hardware, JobRequest, Key, Operator, TrialResult
from loopwright_tuner.experience import Experience, Observation
from loopwright_tuner.settings import Settings
from loopwright_workers.jobs.precedents import recall
from loopwright_workers.tuning import patience
from tests.workers import rigged

ZEN = Hardware("cpu:x86-64-v3", "zen3", 2)


def claim(store, operator="ours", size=100, hardware=ZEN):
    store.operators.add(Operator(operator, operator, "", ""))
    key = Key(operator, {"N": size}, hardware.isa, hardware.threads)
    return store.queue.submit_and_claim(JobRequest(key, "", 30), hardware)[1]


def win(store, knobs, version=COMPILER_VERSION, **problem):
    lease = claim(store, **problem)
    store.trials.add(lease, TrialResult("", knobs, "measured", 1e-3, compiler_version=version, relative_time=0.5))
    challenger = Challenger(repr(knobs).encode(), version, "", 1e-3, trial=1)
    store.winners.promote(lease, challenger, replaces=store.winners.get(lease.job.key))
    store.queue.finish(lease)


def test_the_nearest_sizes_come_first_and_other_instruction_sets_not_at_all(site):
    store = site.store
    for size in (0, 130, 90, 400, 5000):
        win(store, {"from": str(size)}, size=size)
    win(store, {"from": "an earlier winner"}, operator="theirs")
    win(store, {"from": "another operator"}, operator="theirs")
    win(store, {"from": "another machine"}, hardware=replace(ZEN, isa="cpu:aarch64"))
    assert recall(store, claim(store).job) == Experience(
        nearby=[Observation({"from": "90"}, 0.5)],
        relatives=[{"from": "90"}, {"from": "130"}, {"from": "400"}],
        strangers=[{"from": "another operator"}],
        own=[],
    )


def test_what_another_compiler_found_is_a_start_and_may_be_tried_again(site):
    win(site.store, {"tile": "8"}, version="0")
    experience = recall(site.store, claim(site.store).job)
    assert (experience.own, experience.relatives) == ([], [{"tile": "8"}])


def test_ranks_from_the_first_revision_are_not_taken_for_values(site):
    win(site.store, {"stage0.unroll": 2})
    assert recall(site.store, claim(site.store).job) == Experience([], [], [], [])


def test_patience_starts_afresh_with_each_winner_and_grows_with_the_search():
    def spent_after(wins):
        waiting, count, winner = patience.Patience(), 0, None
        while not waiting.is_spent:
            count += 1
            waiting.count(winner := object() if count in wins else winner)
        return count

    assert [spent_after(wins) for wins in ([1], [1, 100], [1, 140, 280], [400])] == [151, 250, 560, 800]


@pytest.mark.parametrize(("stop_early", "ending"), [(True, "converged"), (False, "exhausted")])
def test_a_job_stops_when_nothing_improves_unless_told_not_to(site, monkeypatch, stop_early, ending):
    monkeypatch.setattr(patience, "CANDIDATES_WITHOUT_GAIN", 1)
    script, settings = rigged.Script(("fast", "slow", "slow_twin", "middling")), Settings("tpe", 7, stop_early)
    result = site.tune(script=script, settings=settings)
    assert (result.ending, site.store.jobs.get(result.job).ending) == (ending, ending)
    assert (result.trials, result.schedule) == (2 if stop_early else 3, rigged.schedule("fast"))
    assert script.settings == settings
