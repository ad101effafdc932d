"""Given kernels, timed against each other."""

from loopwright_runtime.host import host_target
from loopwright_workers.checking import Hints
from loopwright_workers.outcomes import Crashed, Wrong
from loopwright_workers.task import Task
from loopwright_workers.trials.comparing import compare
from tests.workers import rigged


def test_only_right_kernels_get_a_time_even_if_the_first_hid_its_fault():
    task = Task(rigged.SOURCE, rigged.SIZES, ["W"], host_target())
    names = ("wrong_once", "slow", "fast", "crashes")
    hiding, slow, fast, crashing = compare(
        task, [rigged.build(task.problem, n, task.target) for n in names], Hints(), 0
    )
    assert (type(hiding), type(crashing)) == (Wrong, Crashed)
    assert 0 < fast < slow
