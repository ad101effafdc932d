import hashlib
from dataclasses import replace

from loopwright_store import Best, Page, Store
from tests.store.support import GRAVITON, HASWELL, KEY, ZEN, challenger, start
from tests.store.wins import win


def test_a_winner_and_its_artifact_outlive_the_process(store, database_url):
    winner = win(store, "a")
    with Store(database_url) as reopened:
        assert reopened.winners.get(KEY) == winner
        assert reopened.artifacts.get(hashlib.sha256(b"code of a").hexdigest()) == b"code of a"
        assert reopened.jobs.get(winner.job).best == Best(winner.artifact, 1.0, "schedule of a")
    assert (winner.evidence, winner.compiler_version, winner.trial) == ({"points": 64}, "1.0", 1)


def test_a_replaced_winner_stays_in_the_history_and_may_win_again(store):
    first, second, third = (win(store, name) for name in "aba")
    assert store.winners.history(KEY) == (third, second, first)
    assert store.winners.matching(KEY) == (third,)
    assert store.artifacts.get(second.artifact) == b"code of b"


def test_a_challenger_that_did_not_beat_the_present_winner_is_dropped(store):
    old, present = win(store, "a"), win(store, "b")
    lease = start(store)
    for beaten in (None, old):
        assert store.winners.promote(lease, challenger("c", seconds=1e-9), replaces=beaten) is None
    assert store.winners.get(KEY) == present
    assert store.artifacts.get(hashlib.sha256(b"code of c").hexdigest()) is None


def test_a_hold_keeps_the_winner_in_place(store):
    seen_free = win(store, "a")
    lease = start(store)
    assert store.holds.roll_back(KEY, seen_free.artifact).held
    seen_held = store.winners.get(KEY)
    assert store.winners.promote(lease, challenger("b"), replaces=seen_free) is None
    assert store.winners.promote(lease, challenger("b"), replaces=seen_held) is None
    assert not store.holds.release(KEY).held
    assert store.winners.promote(lease, challenger("b"), replaces=seen_held) is None
    assert store.winners.promote(lease, challenger("b"), replaces=store.winners.get(KEY)) is not None
    assert store.holds.release(KEY) is None


def test_a_withdrawn_kernel_is_served_on_no_chip_and_is_no_jobs_best(store):
    wrong = win(store, "wrong", ZEN)
    win(store, "wrong", HASWELL)
    right = win(store, "right", replace(ZEN, chip="zen2"))
    store.holds.roll_back(wrong.key, wrong.artifact)
    store.winners.withdraw(start(store), wrong)
    assert store.winners.matching(KEY) == (right,)
    assert [job.id for job in store.jobs.page().items if job.best] == [right.job]


def test_a_new_job_starts_with_the_winner_as_its_best(store):
    winner = win(store, "a")
    lease = start(store)
    assert lease.job.best.artifact == winner.artifact
    store.queue.report(lease, best_seconds=2.0)
    assert store.queue.finish(lease).best == Best(winner.artifact, 2.0, winner.schedule)


def test_a_job_ends_with_the_winner_that_a_rival_job_found(store):
    lease, rival = start(store), start(store, ranges={"A": (1, 2)})
    winner = store.winners.promote(rival, challenger("a"), replaces=None)
    assert store.queue.finish(lease).best.artifact == winner.artifact


def test_each_chip_has_its_winner_and_falls_back_on_the_latest(store):
    zen, haswell = win(store, "a", ZEN), win(store, "b", HASWELL)
    assert [store.winners.get(replace(KEY, chip=chip)) for chip in ("zen3", "haswell", "new")] == [
        zen,
        haswell,
        haswell,
    ]


def test_every_other_part_of_the_key_must_match(store):
    win(store, "a")
    changes = {
        "operator": "x",
        "sizes": {"M": 2},
        "isa": GRAVITON.isa,
        "threads": 2,
        "constant": ("A",),
        "numerics": "x",
    }
    for field, value in changes.items():
        assert store.winners.get(replace(KEY, **{field: value})) is None


def test_an_open_key_matches_all_that_it_could_become(store):
    x86 = win(store, "a")
    arm = win(store, "b", GRAVITON, key=replace(KEY, isa=GRAVITON.isa, threads=8))
    assert store.winners.matching(replace(KEY, isa="cpu", threads=None)) == (arm, x86)
    assert store.winners.matching(replace(KEY, isa="cpu")) == (x86,)
    assert store.winners.matching(replace(KEY, threads=None)) == (x86,)
    assert store.winners.matching(replace(KEY, isa="cuda", threads=None)) == ()


def test_the_digest_of_an_exact_key_never_changes():
    expected = hashlib.sha256(b'["op-1",{"M":1},[],"default"]').hexdigest()
    assert KEY.problem == KEY.outline(()) == replace(KEY, sizes={"M": (1, 1)}).problem == expected


def test_a_held_kernel_covers_best_then_exact_sizes_then_the_narrowest_range(store):
    def covering(*sizes):
        found = store.winners.covering_each([replace(KEY, sizes={"M": size}) for size in sizes])
        return [[winner.key.sizes["M"] for winner in each] for each in found]

    narrow, wide, high = (4, 16), (1, 512), (16, 64)
    winners = {size: win(store, str(size), size=size) for size in (narrow, 8, wide, high)}
    assert covering(8, 16, 512, 513, 0) == [[8, narrow, wide], [narrow, high, wide], [wide], [], []]
    assert covering(narrow, (8, 9), (8, 17), (1, 513)) == [[narrow, wide], [narrow, wide], [wide], []]
    assert store.winners.get(replace(KEY, sizes={"M": 9})) is None
    store.holds.roll_back(winners[wide].key, winners[wide].artifact)
    assert covering(8) == [[wide, 8, narrow]]


def test_the_present_winners_are_paged_and_filtered(store):
    win(store, "old")
    first, second, third = (win(store, str(size), size=size) for size in (1, 2, 3))
    held = store.holds.roll_back(second.key, second.artifact)
    page = store.winners.page(limit=2)
    assert (page.items, store.winners.page(cursor=page.next)) == ((third, held), Page((first,), None))
    assert store.winners.page(operator=KEY.operator, held=True).items == (held,)
    assert store.winners.page(held=False).items == (third, first)
    assert store.winners.page(operator="other").items == ()
