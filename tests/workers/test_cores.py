"""Jobs on one host take turns."""

import os
import threading
import time
from contextlib import closing

import pytest

from loopwright_workers.trials.cores import Cores


class StillWaitingError(Exception):
    pass


def give_up():
    raise StillWaitingError


def test_turns_never_overlap_and_nobody_starves(tmp_path):
    events = []

    def job(name):
        with closing(Cores(tmp_path)) as cores:
            while min(events.count(("start", other)) for other in "ab") < 5:
                cores.take_turn(cores.show_life)
                events.append(("start", name))
                time.sleep(0.02)
                events.append(("end", name))

    threads = [threading.Thread(target=job, args=(name,), daemon=True) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(20)
        assert not thread.is_alive()
    assert [("end", name) for _, name in events[::2]] == events[1::2]


def test_a_holder_is_waited_for_only_while_it_shows_life(tmp_path):
    with closing(Cores(tmp_path)) as holder, closing(Cores(tmp_path)) as other:
        holder.take_turn(give_up)
        with pytest.raises(StillWaitingError):
            other.take_turn(give_up)

        os.utime(tmp_path / "loopwright-cores.lock", (0, 0))
        other.take_turn(give_up)

        holder.show_life()
        with pytest.raises(StillWaitingError):
            other.take_turn(give_up)


def test_jobs_that_time_elsewhere_share_their_turn_but_not_with_one_that_times_here(tmp_path):
    one, other, timer = Cores(tmp_path, together=True), Cores(tmp_path, together=True), Cores(tmp_path)
    with closing(one), closing(other), closing(timer):
        one.take_turn(give_up)
        other.take_turn(give_up)
        one.end_turn()
        with pytest.raises(StillWaitingError):
            timer.take_turn(give_up)
        other.end_turn()
        timer.take_turn(give_up)
        with pytest.raises(StillWaitingError):
            one.take_turn(give_up)
