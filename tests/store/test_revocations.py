from dataclasses import replace
from types import SimpleNamespace

import pytest

from loopwright_store import RevokedError, revocations
from tests.store.support import HASWELL, KEY, challenger, start
from tests.store.wins import win


def test_the_last_winner_that_is_not_revoked_takes_over_until_none_is_left(store):
    first, second, third = (win(store, name) for name in "abc")
    assert store.revocations.revoke_artifact(second.artifact, "slow").unseated == 0
    store.holds.roll_back(KEY, third.artifact)
    revocation = store.revocations.revoke_artifact(third.artifact, "wrong")
    assert (revocation.unseated, store.winners.matching(KEY)) == (1, (first,))
    assert (
        store.revocations.revoke_artifact(third.artifact, "again") == store.revocations.of(third.artifact) == revocation
    )
    assert [winner.state for winner in store.winners.history(KEY)] == ["revoked", "revoked", "present"]
    assert store.jobs.get(third.job).best is None
    assert store.holds.roll_back(KEY, second.artifact) is store.revocations.of(first.artifact) is None
    store.revocations.revoke_artifact(first.artifact, "wrong too")
    assert store.winners.covering(KEY) == ()
    assert store.revocations.revoke_artifact("0" * 64, "a typo") is None
    page = store.revocations.page(limit=2)
    assert [each.reason for each in page.items + store.revocations.page(cursor=page.next).items] == [
        "wrong too",
        "wrong",
        "slow",
    ]


def test_a_version_is_revoked_for_every_key_and_chip_and_for_the_future(store):
    old, _, _ = win(store, "old"), win(store, "bad", version="2"), win(store, "worse", version="2")
    on_haswell, _ = win(store, "h", HASWELL, version="2"), win(store, "alone", size=2, version="2")
    new = win(store, "new", size=3, version="3")
    running = start(store, size=4)
    assert store.revocations.revoke_version("2", "drops a term").unseated == 3
    assert store.winners.page().items == (new, old)
    assert "drops a term" in str(store.revocations.of(on_haswell.artifact))
    with pytest.raises(RevokedError, match="version 2 is revoked: drops a term") as caught:
        store.winners.promote(running, replace(challenger("late"), compiler_version="2"), replaces=None)
    assert caught.value.is_version
    store.revocations.check("3", new.artifact)


def test_others_write_while_a_version_is_revoked_and_nothing_of_it_is_left(store, monkeypatch):
    old = [win(store, f"old {size}", size=size) for size in (1, 2, 3)]
    bad = [win(store, f"bad {size}", size=size, version="2") for size in (1, 2, 3)]

    def roll_back():
        assert store.winners.get(KEY) == old[0]
        store.holds.roll_back(KEY, bad[0].artifact)

    def publish():
        bad.append(win(store, "late", size=4, version="2"))
        win(store, "beats it", size=4)

    between_batches = [publish, roll_back]
    monkeypatch.setattr(revocations, "_BATCH_KEYS", 1)
    monkeypatch.setattr(revocations, "time", SimpleNamespace(sleep=lambda _: between_batches.pop()()))
    store.revocations.revoke_version("2", "drops a term")
    assert not between_batches
    assert store.winners.page().items[1:] == tuple(reversed(old))
    assert [store.jobs.get(winner.job).best for winner in bad] == [None] * 4


@pytest.mark.parametrize("by_a_worker", [False, True])
def test_the_same_bytes_never_win_again(store, by_a_worker):
    winner, lease = win(store, "a"), start(store)
    if by_a_worker:
        store.winners.withdraw(lease, winner)
    else:
        store.revocations.revoke_artifact(winner.artifact, "wrong")
    with pytest.raises(RevokedError, match=winner.artifact) as caught:
        store.winners.promote(lease, challenger("a"), replaces=None)
    assert not caught.value.is_version
    assert store.winners.promote(lease, challenger("b"), replaces=winner) == store.winners.get(KEY) != winner
