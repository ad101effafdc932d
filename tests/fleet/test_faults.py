"""Parts of the service die while it works, and nothing is lost. `LOOPWRIGHT_TEST_SEED` draws other faults and jobs."""

import errno
import os
import resource
import signal
import sqlite3
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from random import Random

import pytest

from loopwright_store import LOST_LEASE_LIMIT, DatabaseUnavailableError, Store
from tests.client.support import children, descendants, is_running
from tests.fleet.daemons import free_port, until
from tests.fleet.ledger import Ledger

SEED = int(os.environ.get("LOOPWRIGHT_TEST_SEED", "1"))


def command_line(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text()
    return ""


def is_stopped(pid):
    threads = Path(f"/proc/{pid}/task").glob("*/stat")
    with suppress(OSError):
        return all(thread.read_text().rpartition(")")[2].split()[0] == "T" for thread in threads)


class Faults:
    """Each fault waits for a job that it can hit, and checks that it did. `process_of` finds a worker by its id."""

    def __init__(self, ledger, random, process_of):
        self.ledger = ledger
        self.random = random
        self._process_of = process_of
        self._hits = Counter()
        self.interrupted = []
        """Jobs as they were when their attempts were cut off. Each must have had another."""

    def freeze_busy_worker(self):
        """Stop a worker in the middle of a job. That settles which job it holds."""

        def caught(jobs):
            if not any(job.is_live for job in jobs):
                self.ledger.submit()
            # A job that is hit too often is meant to fail.
            running = [job for job in jobs if job.state == "running" and self._hits[job.id] < LOST_LEASE_LIMIT - 1]
            job = self.random.choice(running) if running else None
            if job is None or (pid := self._process_of(job.worker)) is None:
                return None
            os.kill(pid, signal.SIGSTOP)
            until(lambda: is_stopped(pid))
            time.sleep(0.3)  # For a commit that it had already sent.
            now = self.ledger.store.jobs.get(job.id)
            if (now.state, now.attempt) == ("running", job.attempt):
                self._hits[job.id] += 1
                return pid, now
            os.kill(pid, signal.SIGCONT)
            return None

        time.sleep(self.random.uniform(0, 1))
        return self.ledger.wait(caught)

    def kill_worker(self):
        pid, job = self.freeze_busy_worker()
        family = [pid, *descendants(pid)]
        os.kill(pid, signal.SIGKILL)
        until(lambda: not any(map(is_running, family)))
        self.interrupted.append(job)

    def kill_trial_processes(self):
        """Both the one that runs kernels and those that compile them."""
        kinds = set()
        while kinds != {"bench", "compiling"}:
            pid, _ = self.freeze_busy_worker()
            for child in children(pid):
                if kind := next((kind for kind in ("bench", "compiling") if f".{kind}\0" in command_line(child)), None):
                    os.kill(child, signal.SIGKILL)
                    kinds.add(kind)
            os.kill(pid, signal.SIGCONT)

    def assert_interrupted_jobs_resumed(self):
        assert self.interrupted
        for job in self.interrupted:
            end = self.ledger.ended[job.id]
            assert end.attempt > job.attempt
            assert end.trials >= job.trials


class PostgresFleet(Faults):
    def __init__(self, daemons, server, store):
        random = Random(SEED)
        self.port = free_port()
        super().__init__(Ledger(store, self.port, Random(SEED)), random, self._pid)
        self.daemons, self.server = daemons, server
        self.workers = [daemons.start("worker") for _ in range(3)]
        self.api = self._start_api()
        self.paused = None
        for worker in self.workers:
            worker.wait_for("takes jobs")

    def kill_worker(self):
        super().kill_worker()
        (dead,) = [worker for worker in self.workers if not is_running(worker.pid)]
        self.workers[self.workers.index(dead)] = self.daemons.start("worker")

    def kill_api(self):
        """In the middle of a submission, whose answer may be lost."""
        self.api.wait_for("listening")
        with ThreadPoolExecutor() as client:
            submission = client.submit(self.ledger.submit)
            time.sleep(self.random.uniform(0, 0.03))
            self.api.kill()
            self.api = self._start_api()
            submission.result()

    def crash_postgres(self):
        pid, _ = self.freeze_busy_worker()
        self.server.kill()
        os.kill(pid, signal.SIGCONT)
        with pytest.raises(DatabaseUnavailableError):
            self.ledger.look()
        worker = next(worker for worker in self.workers if worker.pid == pid)
        before = len(worker.logged("trying again"))
        until(lambda: len(worker.logged("trying again")) > before)
        self.server.start()

    def pause_worker(self):
        pid, job = self.freeze_busy_worker()
        self.paused = next(worker for worker in self.workers if worker.pid == pid), job
        self.interrupted.append(job)

    def wake_worker(self):
        """Once another has ended its job. The ledger would see any change that it still made."""
        (worker, job), self.paused = self.paused, None
        self.ledger.wait(lambda _: job.id in self.ledger.ended)
        worker.process.send_signal(signal.SIGCONT)
        worker.wait_for("a late write was refused", job=job.id, attempt=job.attempt)

    def _pid(self, worker_id):
        awake = (worker for worker in self.workers if self.paused is None or worker is not self.paused[0])
        return next((worker.pid for worker in awake if worker.logged("takes jobs", worker=worker_id)), None)

    def _start_api(self):
        return self.daemons.start("serve", "--port", str(self.port), "--workers", "0")


def test_a_fleet_on_postgresql_loses_nothing(daemons, own_postgres, thorough):
    rounds, jobs_between_faults = (2, 3) if thorough else (1, 1)
    daemons.environment["LOOPWRIGHT_DATABASE_URL"] = own_postgres.url
    assert daemons.start("migrate").process.wait() == 0
    with Store(own_postgres.url) as store:
        fleet = PostgresFleet(daemons, own_postgres, store)
        ledger = fleet.ledger
        faults = [fleet.kill_worker, fleet.kill_trial_processes] * rounds + [
            fleet.kill_api,
            fleet.crash_postgres,
        ] * rounds
        fleet.random.shuffle(faults)
        faults.insert(1, fleet.pause_worker)
        for done, fault in enumerate(faults):
            while len(ledger.requests) < 6 + jobs_between_faults * done:
                ledger.submit()
            ledger.wait(lambda jobs: sum(job.is_live for job in jobs) <= 9)  # This spreads the faults over the run.
            fault()
            if fleet.paused and fleet.paused[1].id in ledger.ended:
                fleet.wake_worker()
        if fleet.paused:
            fleet.wake_worker()

        assert len(ledger.requests) >= (30 if thorough else 10)
        fleet.api.wait_for("listening")
        ledger.assert_nothing_is_lost(daemons)
        fleet.assert_interrupted_jobs_resumed()
        for daemon in (*fleet.workers, fleet.api):
            daemon.stop()
    assert not [event for event in daemons.logged("") if "p@ss" in str(event) or "p%40ss" in str(event)]


class Serve(Faults):
    """`loopwright serve` with two workers, on SQLite."""

    def __init__(self, daemons, store):
        self.daemons, self.port = daemons, free_port()
        super().__init__(Ledger(store, self.port, Random(SEED)), Random(SEED), self._pid)
        self.start()

    def start(self):
        self.serve = self.daemons.start("serve", "--port", str(self.port), "--workers", "2", "--target", "cpu")
        self.serve.wait_for("listening")

    def kill_all(self):
        """As when its container is killed: no worker gets to hand its job back."""
        _, job = self.freeze_busy_worker()
        self.serve.process.send_signal(signal.SIGSTOP)
        for pid in children(self.serve.pid):
            os.kill(pid, signal.SIGKILL)
        self.serve.kill()
        self.interrupted.append(job)
        self.start()

    def kill_serve(self):
        pid, _ = self.freeze_busy_worker()
        os.kill(pid, signal.SIGCONT)
        self.serve.kill()
        self.start()

    def _pid(self, worker_id):
        return next((pid for pid in children(self.serve.pid) if worker_id in command_line(pid)), None)


def test_serve_on_sqlite_loses_nothing(daemons, thorough):
    with Store(daemons.folder / "loopwright.db") as store:
        site = Serve(daemons, store)
        for fault in (site.kill_all, site.kill_trial_processes, site.kill_worker, site.kill_serve):
            for _ in range(2 if thorough else 1):
                site.ledger.submit()
            fault()
        site.ledger.assert_nothing_is_lost(daemons)
        site.assert_interrupted_jobs_resumed()
        assert daemons.logged("the worker was killed by signal 9")
        site.serve.stop()


class SmallDisk:
    """A real file system where mounting is allowed. Elsewhere, a limit on the size of the daemons' files."""

    def __init__(self, folder, daemons):
        self.folder, self._daemons = folder, daemons
        folder.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "small", folder]
        self.is_mounted = subprocess.run(mount, capture_output=True).returncode == 0

    def fill(self):
        if self.is_mounted:
            with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
                (self.folder / "ballast").write_bytes(bytes(16 << 20))
        else:
            self._limit(4096)

    def make_room(self):
        if self.is_mounted:
            (self.folder / "ballast").unlink()
        else:
            self._limit(resource.RLIM_INFINITY)

    def _limit(self, size):
        for daemon in self._daemons.all:
            for pid in (daemon.pid, *children(daemon.pid)):
                with suppress(ProcessLookupError):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.fixture
def disk(daemons):
    disk = SmallDisk(daemons.folder / "disk", daemons)
    daemons.environment |= {"LOOPWRIGHT_HOME": str(disk.folder), "TMPDIR": str(disk.folder)}
    daemons.environment["PYTHONDONTWRITEBYTECODE"] = "1"  # The limit would cut those files short too.
    yield disk
    if disk.is_mounted:
        subprocess.run(["umount", "--lazy", disk.folder], check=True)


def test_a_full_disk_loses_nothing(daemons, disk):
    with Store(disk.folder / "loopwright.db") as store, closing(sqlite3.connect(store.name, timeout=60)) as database:
        site = Serve(daemons, store)
        ledger = site.ledger
        first, *_ = (ledger.submit() for _ in range(2))
        ledger.wait(lambda _: first in ledger.ended)
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # Or the log might have room to spare.
        pid, _ = site.freeze_busy_worker()
        latecomer = daemons.start("worker")
        disk.fill()
        os.kill(pid, signal.SIGCONT)

        refused = ledger.next_request()
        assert ledger.post(refused).status_code == 503
        site.serve.wait_for("trying again")
        latecomer.wait_for("trying again")
        ledger.assert_is_right(ledger.ended[first].best.artifact, first)

        disk.make_room()
        ledger.submit(refused)
        latecomer.wait_for("takes jobs")
        ledger.assert_nothing_is_lost(daemons)
        assert not daemons.logged("the worker "), "a worker died"
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        site.serve.stop()
        latecomer.stop()
