"""One job in the calling process."""

import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from loopwright_runtime.errors import OperatorError, TargetError, TuningError
from loopwright_runtime.host import runnable_instruction_sets
from loopwright_runtime.kernel import Kernel
from loopwright_runtime.target import INSTRUCTION_SETS, Target
from loopwright_tuner.experience import Observation
from loopwright_workers.jobs.attempt import hardware_of
from loopwright_workers.jobs.here import tune_here
from tests.workers import rigged
from tests.workers.support import children, eventually, have_ended

MATMUL = """
def matmul(A: f32[M, K], B: f32[K, N]) -> f32[M, N]:
    C[i, j] = sum(A[i, k] * B[k, j] for k in range(K))
    return C
"""


def tune(site, source, sizes, **options):
    options = {"target": site.target, "budget_seconds": 0.01, "database_url": site.store.url, **options}
    return tune_here(source, sizes=sizes, **options)


def test_a_job_is_recorded_and_the_next_goes_on_from_it(site):
    before = children(os.getpid())
    script = rigged.Script(("slow", "slow_twin", "fast", "middling"))
    progress = []
    result = site.tune(script=script, time_plain_loops=True, on_progress=progress.append)

    assert (result.schedule, result.ending) == (rigged.schedule("fast"), "exhausted")
    assert result.seconds < result.default_seconds < result.plain_seconds
    assert not result.plain_cut_off
    trials = site.trials(result.job)
    assert set(trials) == {"slow", "fast", "middling", "plain"}, "an identical binary is no trial"
    assert result.outcomes == progress[-1].outcomes == {"measured": 4}
    assert "Weighed" not in trials["fast"].schedule, "schedules are stored under canonical names"
    assert script.told["fast"] < script.told["middling"] < script.told["slow"] == script.told["slow_twin"]
    winner = site.store.winners.get(site.key())
    assert winner.artifact == result.artifact.sha256
    assert winner.evidence["race"]["ratio"] < 0.97
    assert site.store.trials.page(result.job).items[winner.trial - 1].result == trials["fast"]
    assert children(os.getpid()) == before

    script = rigged.Script(("slow", "middling"))
    again = site.tune(script=script)
    assert (again.artifact.sha256, again.schedule, again.earlier_trials) == (winner.artifact, result.schedule, 4)
    assert Observation({"name": "fast"}, trials["fast"].relative_time) in script.experience.own
    assert trials["slow"].relative_time == site.trials(again.job)["slow"].relative_time == 1, "the default is the unit"
    assert site.store.winners.get(site.key()) == winner


def test_earlier_trials_are_counted_by_a_job_too_short_to_search(site):
    first = site.tune("slow", "fast")
    assert (first.earlier_trials, site.tune("slow", budget=0.01).earlier_trials) == (0, 2)


def test_an_incumbent_is_raced_and_its_stored_time_ignored(site):
    site.plant("slow")
    site.tune("fast")
    assert site.winners() == ["slow", "fast"]


def test_the_winner_of_another_chip_is_checked_and_adopted(site):
    planted = site.plant("fast", chip="another chip")
    result = site.tune("slow")
    winner = site.store.winners.get(site.key())
    assert (winner.key.chip, winner.artifact, winner.job) == (site.target.chip, planted.artifact, result.job)


def test_a_winner_that_another_job_put_in_place_is_raced_too(site):
    def interfere(progress):
        if site.winners() == ["slow"]:
            site.plant("fast")

    result = site.tune("slow", "middling", on_progress=interfere)
    assert site.winners() == ["slow", "fast"]
    assert result.schedule == rigged.schedule("fast")


def test_the_budget_ends_a_job_whatever_its_candidates_do(site):
    result = site.tune(script=rigged.Script(("fast", "compiler_hangs"), endless=True), budget=2)
    assert (result.ending, result.outcomes) == ("budget", {"measured": 1})


def test_plain_loops_are_cut_off(site, monkeypatch):
    monkeypatch.setattr("loopwright_workers.tuning.job.PLAIN_LOOPS", rigged.schedule("hangs"))
    result = site.tune("fast", time_plain_loops=True)
    assert (result.plain_seconds, result.plain_cut_off, result.outcomes) == (1.0, True, {"measured": 1})


@pytest.mark.parametrize("ending", ["interrupted", "cancelled"])
def test_stopping_keeps_the_best_so_far(site, ending):
    def stop(progress):
        if progress.best_seconds is None:
            return
        if ending == "interrupted":
            signal.raise_signal(signal.SIGINT)
        else:
            site.store.jobs.cancel(site.jobs()[0].id)

    result = site.tune(script=rigged.Script(("slow",), endless=True), on_progress=stop)
    (job,) = site.jobs()
    assert (result.ending, job.state, job.best.artifact) == (ending, "cancelled", result.artifact.sha256)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_before_the_first_kernel_passes_through(site):
    with pytest.raises(KeyboardInterrupt):
        site.tune("hangs", on_progress=lambda _: signal.raise_signal(signal.SIGINT))
    assert [job.state for job in site.jobs()] == ["cancelled"]


def test_a_killed_run_leaves_no_process_and_the_next_takes_over_its_job(site, monkeypatch):
    code = "from loopwright_workers.jobs import here\nhere._LEASE_SECONDS = 1\nsite.tune('fast', 'compiler_hangs')"
    with site.python(code) as process:
        eventually(site.winners)
        helpers = children(process.pid)
        process.kill()
    assert len(helpers) >= 2
    eventually(lambda: have_ended(helpers))

    result = site.tune("slow", budget=5)
    (job,) = site.jobs()
    assert (job.id, job.state, job.attempt) == (result.job, "succeeded", 2)
    assert result.schedule == rigged.schedule("fast")


def test_an_equal_job_that_runs_elsewhere_is_followed(site):
    winner = site.plant("fast")
    site.submit()
    lease = site.store.queue.claim(hardware_of(site.target))
    phases = set()

    def keep_it_alive(progress):
        phases.add(progress.phase)
        site.store.queue.heartbeat(lease)

    result = site.tune("slow", budget=0.5, on_progress=keep_it_alive)
    assert (result.job, result.artifact.sha256, result.trials, phases) == (
        lease.job.id,
        winner.artifact,
        0,
        {"waiting"},
    )
    assert site.store.jobs.get(lease.job.id).state == "running"


FOREIGN = next(isa for isa in INSTRUCTION_SETS.values() if isa not in runnable_instruction_sets())


@pytest.mark.parametrize(
    ("sizes", "options", "error", "message"),
    [
        ({"M": 4, "N": 4}, {}, OperatorError, "K"),
        ({"M": 4, "N": 4, "K": 4}, {"ranges": {"Z": (0, 1)}}, TuningError, "Z"),
        ({"M": 4, "N": 4, "K": 4}, {"budget_seconds": float("nan")}, TuningError, "budget"),
        ({"M": 4, "N": 4, "K": 4}, {"target": Target(FOREIGN, 1)}, TargetError, "cannot run"),
        ({"M": 1 << 21, "N": 1 << 21, "K": 1}, {}, TuningError, "GiB.*use smaller sizes"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_queued(site, sizes, options, error, message):
    with pytest.raises(error, match=message):
        tune(site, MATMUL, sizes, **options)
    assert site.jobs() == ()


@pytest.mark.parametrize(("m", "n", "k"), [(1, 37, 1), (5, 3, 0), (0, 3, 4)])
def test_a_tiny_budget_yields_a_kernel_for_odd_sizes(site, m, n, k):
    result = tune(site, MATMUL, {"M": m, "N": n, "K": k}, constant=["B"])
    a, b = np.arange(m * k, dtype=np.float32).reshape(m, k), np.arange(k * n, dtype=np.float32).reshape(k, n)
    np.testing.assert_array_equal(Kernel(result.artifact)(a, b), a @ b, strict=True)


def test_samples_scalars_tuples_and_awkward_names(site):
    source = """
def roots(self: f32[N], file: f32[N], shift: f32) -> (f32[N], i32[()]):
    Y[i] = sqrt(self[i]) + file[i] + shift
    Best = argmax(file[i] for i in range(N))
    return Y, Best
"""
    x = np.arange(9, dtype=np.float32)
    result = tune(site, source, {"N": 9}, ranges={"self": (np.float32(0), 4)}, inputs={"file": x})
    y, best = Kernel(result.artifact)(x * x, x, 1.0)
    assert (y.tolist(), best) == ((2 * x + 1).tolist(), 8)
    assert site.store.jobs.get(result.job).has_inputs


def test_an_unguarded_script_runs_once_in_a_folder_of_shadowing_files(site):
    (site.folder / "resource.py").write_text("raise SystemExit('shadowed')")
    (site.folder / "script.py").write_text(f"""
print("started")
from loopwright_runtime.host import host_target
from loopwright_workers.jobs.here import tune_here
sizes = dict(M=32, N=32, K=32)
result = tune_here({MATMUL!r}, sizes=sizes, target=host_target(), budget_seconds=3, database_url={site.store.url!r})
print(set(result.outcomes))
""")
    run = subprocess.run([sys.executable, "script.py"], cwd=site.folder, capture_output=True, text=True, check=False)
    assert (run.stdout, run.stderr) == ("started\n{'measured'}\n", "")
