"""Workers that take jobs from the queue, as real processes."""

import os
import signal

from loopwright_compiler import COMPILER_VERSION
from loopwright_store import JobRequest
from loopwright_workers.jobs.fleet import local_workers
from tests.workers.support import children, eventually, have_ended

WORKER = """
from loopwright_workers.jobs.worker import run_worker
run_worker(site.store.url, site.target, toolchain=rigged.Script(("slow",), endless=True).toolchain(site.folder))
"""


def reaches(site, job, condition):
    return eventually(lambda: condition(now := site.store.jobs.get(job.id)) and now)


def test_a_worker_survives_bad_and_cancelled_jobs_and_hands_its_last_back(site):
    too_large = site.submit(sizes={"N": 1 << 42})
    malformed = site.store.jobs.submit(JobRequest(site.key(sizes={"N": 3}), "def (", 5))
    bad_inputs = site.submit(inputs=b"not an npz")
    cancelled = site.submit(sizes={"N": 7})
    last = site.submit()
    with site.python(WORKER) as worker:
        reaches(site, cancelled, lambda job: job.best)
        site.store.jobs.cancel(cancelled.id)
        reaches(site, last, lambda job: job.best)
        helpers = children(worker.pid)
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(30) == 0
    assert helpers
    assert have_ended(helpers)

    jobs = {job.id: job for job in site.jobs()}
    for job, reason in ((too_large, "use smaller sizes"), (malformed, "line 1"), (bad_inputs, "sample inputs")):
        assert jobs[job.id].state == "failed"
        assert reason in jobs[job.id].error
    assert (jobs[cancelled.id].state, jobs[cancelled.id].trials) == ("cancelled", 1)
    assert (jobs[last.id].state, jobs[last.id].trials) == ("queued", 1)
    assert 0 < jobs[last.id].remaining_seconds < last.budget_seconds
    assert [worker.alive for worker in site.store.workers.all()] == [False]


def test_local_workers_are_registered_at_once_and_replaced_when_they_die(site):
    before = children(os.getpid())
    with local_workers(site.store.url, site.target, 1):
        assert [worker.alive for worker in site.store.workers.all()] == [True]
        (first,) = eventually(lambda: children(os.getpid()) - before)
        os.kill(first, signal.SIGKILL)
        job = reaches(site, site.submit(budget=0.01), lambda job: not job.is_live)
        assert (job.state, job.error) == ("succeeded", None)
        assert site.store.winners.get(site.key()).artifact == job.best.artifact
    assert children(os.getpid()) == before
    assert [worker.alive for worker in site.store.workers.all()] == [False]


def test_local_workers_end_when_their_parent_is_killed(site):
    code = """
import time
from loopwright_workers.jobs.fleet import local_workers
with local_workers(site.store.url, site.target, 1):
    time.sleep(600)
"""
    with site.python(code) as service:
        (worker,) = eventually(lambda: children(service.pid))
        helpers = eventually(lambda: children(worker))
        service.kill()
    eventually(lambda: have_ended({worker, *helpers}))


def test_a_worker_whose_compiler_is_revoked_leaves_jobs_to_others(site):
    site.store.revocations.revoke_version(COMPILER_VERSION, "a test")
    job = site.submit()
    with site.python(WORKER) as worker:
        eventually(lambda: [each.alive for each in site.store.workers.all()] == [False])
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(30) == 0
    job = site.store.jobs.get(job.id)
    assert (job.state, job.attempt) == ("queued", 0)
