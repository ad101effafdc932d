from dataclasses import replace

from tests.store.support import HASWELL, KEY, ZEN, challenger, start
from tests.store.wins import win


def served(store, hardware=ZEN):
    winner = store.winners.get(replace(KEY, chip=hardware.chip))
    return winner.schedule.removeprefix("schedule of "), winner.held


def test_each_rollback_goes_one_further_back_and_an_artifact_can_be_named(store):
    *_, last = (win(store, name) for name in "abc")
    for name in "ba":
        store.holds.roll_back(KEY)
        assert served(store) == (name, True)
    assert store.holds.roll_back(KEY) is None
    assert store.holds.roll_back(KEY, "0" * 64) is None
    assert served(store) == ("a", True)
    store.holds.roll_back(KEY, last.artifact)
    assert [(each.state, each.held) for each in store.winners.history(KEY)] == [("present", True)] + 2 * [
        ("replaced", False)
    ]


def test_a_winner_that_was_rolled_back_from_returns_neither_on_release_nor_at_the_next_rollback(store):
    win(store, "good"), win(store, "bad")
    store.holds.roll_back(KEY)
    store.holds.release(KEY)
    assert served(store) == ("good", False)
    win(store, "newer")
    store.holds.roll_back(KEY)
    assert served(store) == ("good", True)


def test_a_hold_is_for_every_chip_and_outlasts_a_running_job(store):
    first, _, own = win(store, "a"), win(store, "b"), win(store, "h", HASWELL)
    running = start(store, HASWELL)
    store.holds.roll_back(replace(KEY, chip=ZEN.chip))
    assert store.winners.promote(running, challenger("faster"), replaces=own) is None
    assert store.queue.finish(running).best.artifact == first.artifact
    assert win(store, "on a new chip", replace(ZEN, chip="zen5")) is None
    assert served(store, HASWELL) == served(store) == ("a", True)
    store.holds.release(KEY)
    assert (served(store), served(store, HASWELL)) == (("a", False), ("h", False))


def test_a_chip_with_one_winner_goes_back_to_what_it_had_borrowed(store):
    win(store, "a"), win(store, "h", HASWELL)
    store.holds.roll_back(replace(KEY, chip=HASWELL.chip))
    store.holds.release(KEY)
    assert served(store, HASWELL) == ("a", False)
