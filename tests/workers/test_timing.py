"""The rules of a race, on a simulated machine whose speed drifts."""

import math
import random

import pytest

from loopwright_workers.trials.timing import Stopwatch, challenge, measure, race


class Machine:
    """Its speed wanders by 30%, each timing is a little off, and one in ten is interrupted."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = self.random.uniform(0, 10)
        self.load = 1.0
        self.calls = []

    def watch(self, seconds):
        def repeat(calls):
            slowness = self.load * (1.15 + 0.15 * math.sin(3 * self.now)) * self.random.lognormvariate(0, 0.03)
            taken = calls * seconds * slowness * (2 if self.random.random() < 0.1 else 1)
            self.now += taken
            self.calls.append((seconds, calls))
            return taken

        return Stopwatch(repeat, repeat(1), lambda: self.now)


def share_of_wins(ratio, seconds):
    wins = 0
    for seed in range(300):
        machine = Machine(seed)
        winner = machine.watch(seconds)
        wins += challenge(machine.watch(ratio * seconds), winner, 0.6).wins
    return wins / 300


@pytest.mark.parametrize("seconds", [2e-6, 1e-3, 0.02])
def test_only_a_real_gain_wins(seconds):
    assert share_of_wins(1.05, seconds) == 0
    assert share_of_wins(1.0, seconds) < 0.03
    assert share_of_wins(0.9, seconds) > 0.85
    assert share_of_wins(0.5, seconds) > 0.95


@pytest.mark.parametrize(("ratio", "wins"), [(0.98, False), (0.96, True)])
def test_the_gain_must_be_three_percent(ratio, wins):
    watches = [Stopwatch(lambda calls, each=each: calls * each, each) for each in (ratio * 1e-3, 1e-3)]
    assert race(*watches, allowance_seconds=60).wins is wins


def test_a_short_disturbance_does_not_lose_a_race():
    machine = Machine(0)
    winner, faster = machine.watch(5e-4), machine.watch(4.4e-4)
    calm_from = machine.now + 0.01
    disturbed = Stopwatch(
        lambda calls: faster._repeat(calls) * (1.3 if machine.now < calm_from else 1), 4.4e-4, faster.clock
    )
    assert race(disturbed, winner, 0.6).wins


@pytest.mark.parametrize("lasting", [0.05, 0.09])
def test_a_kernel_that_leads_only_while_a_core_is_away_does_not_win(lasting):
    now = [0.0]

    def watch(calm, disturbed):
        def repeat(calls):
            now[0] += (taken := calls * (disturbed if now[0] < lasting else calm))
            return taken

        return Stopwatch(repeat, calm, lambda: now[0])

    measured = race(watch(1.05e-4, 2e-4), watch(1e-4, 2.6e-4), 0.6)
    assert not measured.wins
    assert measured.ratio == pytest.approx(1.05)


def test_a_lucky_early_time_does_not_shut_out_a_later_challenger():
    machine = Machine(0)
    winner = machine.watch(0.01)
    measure(winner, 1)
    machine.now += 5
    machine.load = 6
    assert challenge(machine.watch(0.007), winner, 2).wins


def test_a_hopeless_kernel_is_not_called_again():
    machine = Machine(0)
    measured = challenge(machine.watch(0.3), machine.watch(0.01), 0.6)
    assert machine.calls.count((0.3, 1)) == 1
    assert (measured.wins, measured.pairs) == (False, 0)
    assert measured.ratio > 10


def test_tiny_kernels_are_timed_in_batches():
    machine = Machine(0)
    assert measure(machine.watch(2e-6), 1).seconds == pytest.approx(2.3e-6, rel=0.2)
    assert max(calls for _, calls in machine.calls) > 100
