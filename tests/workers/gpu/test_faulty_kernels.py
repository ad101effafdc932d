"""Faulty PTX, run in real processes, costs one trial and is never served."""

from pathlib import Path

import numpy as np
import pytest

from loopwright_runtime.errors import TuningError
from loopwright_runtime.kernel import Kernel
from loopwright_workers.trials.builders import Builders
from loopwright_workers.trials.runner import Runner
from tests.workers.gpu.rigged import ODD, SIZE, Site, schedule

FAULTS = {
    "wrong_once": ("wrong", f"Weighed[{ODD}]"),
    "unwritten": ("wrong", f"Weighed[{ODD}]"),
    "trusts_its_workspace": ("wrong", f"Weighed[{ODD}]"),
    "counts_on_what_follows_its_input": ("wrong", f"Weighed[{ODD}]"),
    "unsteady": ("wrong", f"different bits, first at Weighed[{ODD}]"),
    "past_the_end": ("wrong", "4 bytes past the end of the result Weighed"),
    "past_the_workspace": ("wrong", "4 bytes past the end of its workspace"),
    "before_its_constants": ("wrong", "4 bytes before the start of its prepared constants"),
    "writes_its_input": ("wrong", "of the input X"),
    "reports_a_bad_index": ("wrong", "an IndexError on valid inputs: line 2, column 5: X[item] reads outside X"),
    "assumes_alignment": ("crashed", "misaligned address"),
    "faults": ("crashed", "illegal memory access"),
    "hangs": ("timed_out", "a call took more than"),
    "bad_ptx": ("refused", "internal compiler error: the driver refuses its PTX"),
    "wants_too_much_memory": ("refused", "out of memory"),
    "wants_too_much_shared_memory": ("refused", "invalid argument"),
}


@pytest.fixture(scope="module")
def gauntlet(pycuda, tmp_path_factory):
    """One job that meets every fault between two good kernels."""
    site = Site(tmp_path_factory.mktemp("gauntlet"))
    with site.store, pytest.MonkeyPatch.context() as monkeypatch:
        site.builders_states = watch_builders_during_timing(monkeypatch)
        yield site, site.tune("slow", *FAULTS, "fast")


def watch_builders_during_timing(monkeypatch):
    states, pids = [], set()
    submit, time = Builders.submit, Runner.time

    def noting_submit(builders, *arguments):
        submit(builders, *arguments)
        pids.update(process._process.pid for process in builders._busy)

    def noting_time(runner, *arguments):
        outcome = time(runner, *arguments)
        states.extend(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] for pid in pids)
        return outcome

    monkeypatch.setattr(Builders, "submit", noting_submit)
    monkeypatch.setattr(Runner, "time", noting_time)
    return states


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_recorded_as_what_it_is(gauntlet, name):
    site, result = gauntlet
    trial = site.trials(result.job)[name]
    outcome, detail = FAULTS[name]
    assert (trial.outcome, trial.seconds) == (outcome, None), trial.detail
    assert detail in trial.detail


def test_each_cost_one_trial_and_only_the_good_kernels_were_served(gauntlet):
    site, result = gauntlet
    job = site.store.jobs.get(result.job)
    assert (job.state, job.trials, job.key.threads) == ("succeeded", len(FAULTS) + 2, 1)
    assert len(site.store.winners.history(job.key)) == 2
    assert result.schedule == schedule("fast")

    x, w = np.random.default_rng(0).standard_normal((2, SIZE), np.float32)
    np.testing.assert_array_equal(Kernel(result.artifact)(x, w), x * w)


def test_builders_are_not_suspended_while_the_gpu_times(gauntlet):
    site, _ = gauntlet
    assert site.builders_states
    assert "T" not in site.builders_states


def test_endless_plain_loops_do_not_hold_up_a_job_with_no_kernel(pycuda, tmp_path, monkeypatch):
    monkeypatch.setattr("loopwright_workers.task.Task.generous_seconds", 3600)
    site = Site(tmp_path)
    with site.store, pytest.raises(TuningError, match=r"no verified kernel after 1 trials and \d\d? s: 1 refused"):
        site.tune("illegal")
