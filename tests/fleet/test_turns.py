"""Long jobs make room for others. The jobs here would search for ever."""

from dataclasses import replace

import pytest

from loopwright_store import LOST_LEASE_LIMIT, Best
from loopwright_workers.jobs.slices import BRIEF_SECONDS, SLICE_SECONDS, Slice
from loopwright_workers.tuning.report import Status
from tests.fleet.daemons import until

HOUR = 3600


def submit(site, size, **options):
    return site.submit(sizes={"N": size}, budget=HOUR, **options)


def now(site, *jobs):
    latest = {job.id: job for job in site.jobs()}
    return [latest[job.id] for job in jobs]


def have_kernels(site, *jobs):
    return until(lambda: all(job.best for job in now(site, *jobs)))


def test_one_busy_worker_gives_way_to_a_new_job_and_all_do_to_a_batch(site, rigged_worker):
    workers = [rigged_worker(f"slices.SLICE_SECONDS = {HOUR}") for _ in range(2)]
    long = [submit(site, size, priority=5) for size in (10, 11)]
    have_kernels(site, *long)
    until(lambda: all(job.state == "running" for job in now(site, *long)))
    attempts = sum(job.attempt for job in now(site, *long))

    new = submit(site, 12, priority=-5)
    have_kernels(site, new)
    until(lambda: all(job.state == "running" for job in now(site, *long)))
    assert sum(job.attempt for job in now(site, *long)) == attempts + 1
    assert [(job.state, job.attempt) for job in now(site, new)] == [("queued", 1)]

    batch = [submit(site, size) for size in range(13, 16)]
    have_kernels(site, *batch)
    until(lambda: all(job.state == "running" for job in now(site, *long)))
    assert [(job.state, job.trials) for job in now(site, *batch)] == [("queued", 1)] * 3
    assert sum(len(worker.logged(f"gives way to job {new.id}")) for worker in workers) == 1


def test_equals_take_turns_which_are_no_crashes(site, rigged_worker):
    jobs = [submit(site, 10), submit(site, 11)]
    worker = rigged_worker("slices.SLICE_SECONDS = slices._SLICE_WARM_UPS = slices.BRIEF_SECONDS = 0")
    until(lambda: now(site, *jobs)[0].attempt > LOST_LEASE_LIMIT)
    worker.stop()
    assert [(job.state, job.error, job.best is None) for job in now(site, *jobs)] == [("queued", None, False)] * 2


def test_giving_way_does_not_charge_the_warm_up(site, rigged_worker):
    first, second = submit(site, 10), submit(site, 11, priority=1)
    worker = rigged_worker("""
slow = [4]
default = lambda *_: time.sleep(slow.pop() if slow else 0) or rigged.schedule("slow")
toolchain = replace(toolchain, default_schedule=default)
""")
    until(lambda: now(site, second)[0].spent_seconds > 3)  # Heartbeats go on while it thinks.
    worker.wait_for(f"gives way to job {first.id}")
    assert now(site, second)[0].spent_seconds < 3


@pytest.fixture
def job(site):
    return site.submit()


def test_a_first_kernel_is_not_interrupted_unless_its_trials_keep_failing(job):
    assert not Slice(job).may_give_way(Status(), 100, HOUR)
    assert not Slice(job).may_give_way(Status("searching", {"wrong": 3}), 100, HOUR)
    assert Slice(job).may_give_way(Status("searching", {"wrong": 3, "crashed": 1}), 1, HOUR)
    assert Slice(job).may_give_way(Status(best=object()), 0.1, HOUR)


def test_a_job_that_has_just_resumed_or_is_about_to_end_runs_on(job):
    resumed = Slice(replace(job, best=Best("0" * 64, 1.0, "")))
    assert not resumed.may_give_way(Status("searching"), BRIEF_SECONDS - 0.1, HOUR)
    assert resumed.may_give_way(Status("searching"), BRIEF_SECONDS, HOUR)
    assert not resumed.may_give_way(Status("searching"), HOUR - 1, HOUR)
    assert not resumed.may_give_way(Status("confirming"), 100, HOUR)


def test_imports_that_outlast_their_budget_still_make_room(job):
    importing = Slice(replace(job, starts=("a", "b")))
    assert importing.may_give_way(Status("starting", best=object()), 20, 10)
    assert not importing.may_give_way(Status("searching", best=object()), 9, 10)


@pytest.mark.parametrize(("warm_up", "end"), [(2, 2 + SLICE_SECONDS), (90, 990)])
def test_a_slice_is_mostly_searching_however_slow_the_start(job, warm_up, end):
    piece = Slice(job)
    piece.may_give_way(Status("starting"), warm_up, HOUR)
    assert not piece.is_over(warm_up)
    piece.may_give_way(Status("searching"), warm_up + 1, HOUR)
    assert piece.warm_up_seconds == warm_up
    assert (piece.is_over(end - 1), piece.is_over(end)) == (False, True)
