"""Faulty machine code, run in real processes, is recorded as such and never served."""

import numpy as np
import pytest

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import TuningError
from loopwright_runtime.kernel import Kernel
from tests.workers import rigged
from tests.workers.support import Site

ODD_ELEMENT = str(rigged.SIZES["N"] * 5 // 7)

FAULTS = {
    "wrong_everywhere": ("wrong", "Weighed["),
    "wrong_once": ("wrong", ODD_ELEMENT),
    "unwritten": ("wrong", ODD_ELEMENT),
    "trusts_its_workspace": ("wrong", ODD_ELEMENT),
    "wrong_on_integers": ("wrong", "on small integers"),
    "unsteady": ("wrong", f"different bits, first at Weighed[{ODD_ELEMENT}]"),
    "past_the_end": ("wrong", "4 bytes past the end of the result Weighed"),
    "before_the_start": ("wrong", "4 bytes before the start of the result Weighed"),
    "past_the_workspace": ("wrong", "4 bytes past the end of its workspace"),
    "writes_its_input": ("crashed", "signal 11"),
    "reads_past_its_input": ("crashed", "signal 11"),
    "reads_before_its_input": ("crashed", "signal 11"),
    "crashes": ("crashed", "killed by signal"),
    "hangs": ("timed_out", "a call took more than"),
    "illegal": ("refused", "schedule error: line 1, column 1: that step cannot take effect"),
    "compiler_raises": ("refused", "internal compiler error: KeyError in compile_rigged"),
    "compiler_dies": ("refused", "internal compiler error: killed by signal 6"),
    "compiler_hangs": ("timed_out", "compiling took more than"),
}


@pytest.fixture(scope="module")
def gauntlet(tmp_path_factory):
    """One job that meets every fault between two good kernels."""
    site = Site(tmp_path_factory.mktemp("gauntlet"))
    script = rigged.Script(("slow", *FAULTS, "middling"))
    with site.store:
        yield site, script, site.tune(script=script)


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_recorded_as_what_it_is(gauntlet, name):
    site, script, result = gauntlet
    trial = site.trials(result.job)[name]
    outcome, detail = FAULTS[name]
    assert (trial.outcome, trial.seconds, trial.knobs) == (outcome, None, {"name": name})
    assert detail in trial.detail
    assert script.told[name] is None


def test_only_the_good_kernels_were_ever_served(gauntlet):
    site, _, result = gauntlet
    assert site.winners() == ["slow", "middling"]
    job = site.store.jobs.get(result.job)
    assert (job.state, job.trials, job.best.artifact) == ("succeeded", len(FAULTS) + 2, result.artifact.sha256)

    kernel = Kernel(Artifact.from_bytes(site.store.artifacts.get(job.best.artifact)))
    x, w = np.random.default_rng(0).standard_normal((2, rigged.SIZES["N"]), np.float32)
    np.testing.assert_array_equal(kernel(x, w), x * w)


def test_a_faulty_default_is_passed_over(site):
    result = site.tune("wrong_everywhere", "slow")
    assert site.trials(result.job)["wrong_everywhere"].outcome == "wrong"
    assert site.winners() == ["slow"]
    assert result.default_seconds is None


def test_a_fault_that_the_reference_did_not_sample_cannot_hide_in_the_baseline(site):
    result = site.tune("wrong_once", "slow")
    trials = site.trials(result.job)
    assert (trials["wrong_once"].outcome, trials["slow"].outcome) == ("wrong", "measured")
    assert site.store.winners.get(site.key()).artifact == result.artifact.sha256
    assert result.schedule == rigged.schedule("slow")


def test_plain_loops_are_the_last_resort(site):
    assert site.tune("illegal").schedule == ""


def test_a_job_with_no_kernel_counts_its_failures(site, monkeypatch):
    monkeypatch.setattr("loopwright_workers.tuning.job.PLAIN_LOOPS", rigged.schedule("illegal"))
    with pytest.raises(TuningError, match=r"no verified kernel after 3 trials .*2 wrong \(.*1 refused \(") as raised:
        site.tune("wrong_everywhere", "unwritten")
    (job,) = site.jobs()
    assert (job.state, job.error, job.best) == ("failed", str(raised.value), None)
    assert site.winners() == []


def test_a_stored_winner_that_is_wrong_is_withdrawn(site):
    earlier = site.plant("wrong_everywhere")
    served = []
    result = site.tune("illegal", "slow", on_progress=lambda _: served.append(site.store.winners.get(site.key())))
    first = site.store.trials.page(result.job).items[0].result
    assert (rigged.name_of(first.schedule), first.outcome) == ("wrong_everywhere", "wrong")
    assert None in served
    assert site.store.winners.get(site.key()).artifact == result.artifact.sha256
    assert site.store.jobs.get(earlier.job).best is None
