"""What a worker makes of unusual jobs, and of trouble around it."""

import os
import signal
import sqlite3
from contextlib import closing

import numpy as np

from loopwright_compiler import COMPILER_VERSION, translate_schedule
from loopwright_compiler.language import canonical_source, parse_operator
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.kernel import Kernel
from loopwright_store import LOST_LEASE_LIMIT, Store
from loopwright_workers.jobs.fleet import local_workers
from tests.client.support import children
from tests.fleet.daemons import PATIENCE_SECONDS, until
from tests.workers import rigged


def reaches(site, job, condition):
    return until(lambda: condition(now := site.store.jobs.get(job.id)) and now)


def ends(site, job):
    return reaches(site, job, lambda job: not job.is_live)


def test_a_worker_waits_for_its_database_and_stops_without_it(daemons, own_postgres):
    own_postgres.stop()
    health = daemons.folder / "healthy"
    worker = daemons.start("worker", LOOPWRIGHT_DATABASE_URL=own_postgres.url, LOOPWRIGHT_HEALTH_FILE=str(health))
    stranger = daemons.start("worker", LOOPWRIGHT_DATABASE_URL=own_postgres.url.replace("p%40ss", "guess"))
    worker.wait_for("trying again")
    assert not health.exists()

    own_postgres.start()
    until(health.exists)
    with Store(own_postgres.url) as store:
        assert [each.alive for each in store.workers.all()] == [True]
    assert stranger.process.wait(PATIENCE_SECONDS) != 0
    until(lambda: stranger.logged("password authentication failed"))

    own_postgres.stop("immediate")
    worker.stop()
    until(lambda: worker.logged("stopping without the database"))
    assert not daemons.logged("guess") + daemons.logged("p%40ss") + daemons.logged("p@ss")


def test_a_worker_that_cannot_share_locks_does_not_start(daemons):
    (daemons.folder / "file").touch()
    worker = daemons.start("worker", LOOPWRIGHT_LOCK_FOLDER=str(daemons.folder / "file" / "locks"))
    assert worker.process.wait(PATIENCE_SECONDS) != 0
    until(lambda: worker.logged("LOOPWRIGHT_LOCK_FOLDER"))


def test_a_job_that_keeps_killing_workers_fails_with_the_reason_and_the_next_one_runs(site, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_LOCK_FOLDER", str(site.folder))
    killer, before = site.submit(), set(children(os.getpid()))
    with local_workers(site.store.url, site.target, 1):
        for attempt in range(1, LOST_LEASE_LIMIT + 1):
            reaches(site, killer, lambda job, attempt=attempt: job.attempt == attempt)
            (worker,) = set(children(os.getpid())) - before
            os.kill(worker, signal.SIGKILL)
        error = ends(site, killer).error
        assert error.endswith("while they ran this job; the last was killed by signal 9 (Killed)")

        ranged = ends(site, site.submit(sizes={"N": (2, 40)}, constant=(), budget=0.01, weights={"N": {7: 1.0}}))
    assert (ranged.state, ranged.error) == ("succeeded", None)
    kernel = Kernel(Artifact.from_bytes(site.store.artifacts.get(ranged.best.artifact)))
    for size in (2, 7, 40):
        values = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(kernel(values, values), values * values)


def test_trouble_that_follows_a_job_cannot_go_on_for_ever(site, rigged_worker):
    worker = rigged_worker("toolchain = replace(toolchain, default_schedule=lambda *_: open('/'))")
    job = ends(site, site.submit())
    assert (job.state, job.attempt) == ("failed", LOST_LEASE_LIMIT)
    assert "the last could not go on: [Errno 21] Is a directory" in job.error
    until(lambda: [each.alive for each in site.store.workers.all()] == [True])
    worker.stop()


def test_a_dead_workers_job_goes_on_from_its_trials_with_the_budget_that_is_left(site, rigged_worker):
    job = site.submit(budget=600)
    first = rigged_worker(kernels=("slow", "middling"))
    reaches(site, job, lambda job: job.best and rigged.name_of(job.best.schedule) == "middling")
    first.kill()
    left = site.store.jobs.get(job.id)
    site.store.workers.retire(left.worker)  # The fault tests wait for the lease instead.

    spy = """
import logging
script = toolchain.start_search
def start_search(problem, target, settings, experience):
    logging.warning("recalls %s", [trial.values["name"] for trial in experience.own])
    return script(problem, target, settings, experience)
toolchain = replace(toolchain, start_search=start_search)
"""
    second = rigged_worker(spy, ("middling", "fast"), endless=False)
    job = ends(site, job)
    assert (job.state, job.attempt, site.winners()) == ("succeeded", 2, ["slow", "middling", "fast"])
    assert left.remaining_seconds < 600
    second.wait_for(f"with {left.remaining_seconds:.3g} s left and 2 trials saved")
    second.wait_for("recalls ['middling']")


def test_a_job_with_no_kernel_counts_the_failures_of_all_its_attempts(site, rigged_worker):
    job = site.submit()
    first = rigged_worker(kernels=("wrong_once", "illegal"))
    reaches(site, job, lambda job: job.trials == 2)
    first.stop()
    rigged_worker(
        "from loopwright_workers.tuning import job; job.PLAIN_LOOPS = rigged.schedule('illegal')", ("illegal",), False
    )
    job = ends(site, job)
    assert job.state == "failed"
    assert "1 refused (schedule error: " in job.error
    assert job.error.endswith("in earlier attempts, 1 refused, 1 wrong")


def test_imported_schedules_are_tried_and_revoked_kernels_are_replaced(site, rigged_worker):
    rigged_worker()
    operator, canonical = parse_operator(rigged.SOURCE), parse_operator(canonical_source(rigged.SOURCE))
    job = site.submit(starts=(translate_schedule(rigged.schedule("fast"), operator, canonical),))
    fast = reaches(site, job, lambda job: job.best and rigged.name_of(job.best.schedule) == "fast").best

    site.store.revocations.revoke_artifact(fast.artifact, "a test says so")
    reaches(site, job, lambda job: job.failures.get("refused") and job.best)
    assert "a test says so" in site.trials(job.id)["fast"].detail
    assert rigged.name_of(site.store.winners.get(site.key()).schedule) == "slow"

    site.store.revocations.revoke_version(COMPILER_VERSION, "so is this")
    job = reaches(site, job, lambda _: not any(worker.alive for worker in site.store.workers.all()))
    assert site.store.jobs.get(job.id).state == "queued"


def test_an_idle_worker_checks_an_older_compilers_winner_which_outlives_a_killed_trial_process(site, rigged_worker):
    winner = site.plant("fast")
    rigged_worker(
        """
from loopwright_workers.trials.runner import Runner
check, kills = Runner.check, [1]
def killed_once(runner, *arguments):
    runner.wait_until_ready()
    if kills and kills.pop():
        runner._process._process.kill()
    return check(runner, *arguments)
Runner.check = killed_once
""",
        endless=False,
    )
    job = ends(site, until(lambda: next((job for job in site.jobs() if job.starts), None)))
    assert (job.state, job.failures, job.best.artifact) == ("succeeded", {}, winner.artifact)
    assert site.store.revocations.of(winner.artifact) is None


def test_every_imported_schedule_is_tried_however_small_the_budget(site, rigged_worker):
    operator, canonical = parse_operator(rigged.SOURCE), parse_operator(canonical_source(rigged.SOURCE))
    names = ("illegal", "plain", "middling", "fast")
    starts = tuple(translate_schedule(rigged.schedule(name), operator, canonical) for name in names)
    job = site.submit(budget=0.01, starts=starts)
    rigged_worker("from loopwright_workers.tuning import job; job._GRACE_SECONDS, job._MOST_BUILDERS = 0, 1")
    job = ends(site, job)
    assert (job.state, rigged.name_of(job.best.schedule)) == ("succeeded", "fast")
    assert set(site.trials(job.id)) == {"slow", *names}


def test_a_request_that_comes_during_the_final_races_gets_its_budget(site, rigged_worker):
    job = site.submit(budget=0.01)
    rigged_worker(f"""
from loopwright_workers.tuning import job
from tests.workers.support import Site
job._GRACE_SECONDS, finish = 600, job.Job._finish
def finish_with_a_latecomer(self):
    self._status.phase = "confirming"
    Site({str(site.folder)!r}).submit(budget=600)
    while self._budget_seconds < 1:
        self._pulse()
    finish(self)
job.Job._finish = finish_with_a_latecomer
""")
    job = reaches(site, job, lambda job: job.attempt == 2 or not job.is_live)
    assert (job.state, job.budget_seconds) == ("running", 600)


def test_a_busy_worker_that_was_struck_off_is_listed_again(site, rigged_worker):
    job = site.submit(budget=3600)
    rigged_worker()
    job = reaches(site, job, lambda job: job.best)
    with closing(sqlite3.connect(site.store.name, timeout=60, isolation_level=None)) as database:
        database.execute("DELETE FROM workers")
    assert [(worker.id, worker.job) for worker in until(site.store.workers.all)] == [(job.worker, job.id)]


def test_a_job_that_is_too_large_for_one_worker_waits_for_another_and_fails_only_if_there_is_none(site, rigged_worker):
    small = "from loopwright_workers import task, jobs\ntask.usable_memory = jobs.worker.usable_memory = lambda: 100"
    rigged_worker(small)
    assert "of this machine's memory" in ends(site, site.submit()).error

    (present,) = site.store.workers.all()
    site.store.workers.register(present.hardware, memory_bytes=1 << 40)
    job = reaches(site, site.submit(), lambda job: job.memory_bytes and job.state == "queued")
    assert site.store.queue.claim(present.hardware, worker=present.id) is None

    rigged_worker(endless=False)
    assert ends(site, job).state == "succeeded"
