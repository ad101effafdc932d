"""Jobs on one host take turns."""

import os
import signal
import threading
import time
from contextlib import ExitStack, closing

import pytest

from loopwright_workers.trials import locks
from loopwright_workers.trials.cores import Cores, GpuTurns
from loopwright_workers.trials.locks import Turns, lock_folder
from tests.workers.support import eventually


class StillWaitingError(Exception):
    pass


def give_up():
    raise StillWaitingError


def must_wait(turns):
    try:
        turns.take_turn(give_up)
    except StillWaitingError:
        return True
    return False


@pytest.fixture
def seat(tmp_path):
    with ExitStack() as stack:
        yield lambda *parts, **options: stack.enter_context(closing(Turns(tmp_path, "cores", parts or [0], **options)))


@pytest.fixture
def never_stalled(monkeypatch):
    monkeypatch.setattr(locks, "STALLED_SECONDS", 600)


def run_all(*functions):
    threads = [threading.Thread(target=function, daemon=True) for function in functions]
    for thread in threads:
        thread.start()
    return lambda: eventually(lambda: not any(thread.is_alive() for thread in threads))


def test_turns_never_overlap_and_nobody_starves(tmp_path, never_stalled):
    events = []

    def job(name):
        with closing(Cores(tmp_path)) as cores:
            while min(events.count(("start", other)) for other in "abcd") < 8:
                cores.take_turn()
                events.append(("start", name))
                time.sleep(0.002)
                events.append(("end", name))

    run_all(*(lambda name=name: job(name) for name in "abcd"))()
    assert [("end", name) for _, name in events[::2]] == events[1::2]


def test_turns_come_in_the_order_of_asking_but_urgent_ones_first(seat, never_stalled):
    holder, served, joins = seat(), [], []
    holder.take_turn()

    def wait(name, turns, asked):
        turns.take_turn(asked.set, urgent=name == "urgent")
        served.append(name)
        turns.end_turn()

    for name, turns in reversed([(name, seat()) for name in ("urgent", "third", "second", "first")]):
        asked = threading.Event()
        joins.append(run_all(lambda name=name, turns=turns, asked=asked: wait(name, turns, asked)))
        assert asked.wait(60)
    holder.end_turn()
    for join in joins:
        join()
    assert served == ["urgent", "first", "second", "third"]


def test_only_those_with_a_core_in_common_wait_for_each_other(seat, never_stalled):
    assert not must_wait(seat(0, 1))
    assert not must_wait(seat(2, 200))
    assert must_wait(seat(1, 3))
    assert must_wait(seat(200))
    assert not must_wait(seat(3))


def test_jobs_that_time_elsewhere_share_their_turn_but_not_with_one_that_times_here(seat, never_stalled):
    one, other, timer = seat(together=True), seat(together=True), seat()
    assert not must_wait(one)
    assert not must_wait(other)
    one.end_turn()
    assert must_wait(timer)
    other.end_turn()
    assert not must_wait(timer)
    assert must_wait(one)


HOLDER = """
import time
from loopwright_workers.trials.cores import GpuTurns
with GpuTurns(site.folder, "0").turn():
    print("holding", flush=True)
    time.sleep(600)
"""


def test_a_holder_is_waited_for_while_it_lives_and_the_rest_still_take_turns_without_it(site, monkeypatch):
    one, other = Turns(site.folder, "gpu-0"), Turns(site.folder, "gpu-0")
    with closing(one), closing(other), site.python(HOLDER) as holder:
        assert holder.stdout.readline() == "holding\n"
        assert must_wait(one)
        with GpuTurns(site.folder, "1").turn():
            pass

        holder.send_signal(signal.SIGSTOP)
        one.take_turn()
        assert must_wait(other)
        one.end_turn()

        holder.send_signal(signal.SIGCONT)
        eventually(lambda: must_wait(one))

        monkeypatch.setattr(locks, "STALLED_SECONDS", 600)
        holder.kill()
        holder.wait()
        assert not must_wait(one)


def test_the_lock_folder_can_be_named_and_is_open_to_every_user(tmp_path, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_LOCK_FOLDER", str(tmp_path / "shared locks"))
    assert lock_folder() == str(tmp_path / "shared locks")
    mask = os.umask(0o077)
    try:
        Cores(tmp_path / "shared locks").close()
    finally:
        os.umask(mask)
    (file,) = (tmp_path / "shared locks").iterdir()
    assert file.stat().st_mode & 0o777 == 0o666
