"""A database of a test's own, and ways to run jobs on it and watch their processes."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from loopwright_compiler import translate_schedule
from loopwright_compiler.language import canonical_source, parse_operator
from loopwright_runtime.host import host_target
from loopwright_store import Challenger, Hardware, JobRequest, Key, Operator, Store
from loopwright_workers.jobs.here import tune_here
from loopwright_workers.task import Task
from tests.workers import rigged

ROOT = Path(__file__).parents[2]


class Site:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.store = Store(self.folder / "loopwright.db")
        self.target = host_target()
        self.sizes = rigged.SIZES

    def key(self, source=rigged.SOURCE, sizes=rigged.SIZES, constant=("W",)):
        target = self.target
        return Key(parse_operator(source).id, sizes, target.isa.name, target.threads, constant, chip=target.chip)

    def tune(self, *names, script=None, budget=120, **options):
        """Run a job that tries these rigged kernels."""
        return tune_here(
            rigged.SOURCE,
            sizes=self.sizes,
            constant=["W"],
            target=self.target,
            budget_seconds=budget,
            database_url=self.store.url,
            toolchain=(script or rigged.Script(names)).toolchain(self.folder),
            **options,
        )

    def submit(self, source=rigged.SOURCE, sizes=rigged.SIZES, constant=("W",), budget=120, **options):
        operator = parse_operator(source)
        self.store.operators.add(Operator(operator.id, operator.name, source, canonical_source(source)))
        return self.store.jobs.submit(JobRequest(self.key(source, sizes, constant), source, budget, **options))

    def plant(self, name, chip=None):
        """Make a rigged kernel the winner, unchecked and with a time that none could beat, as another job might."""
        problem = Task(rigged.SOURCE, rigged.SIZES, ["W"], self.target).problem
        job = self.submit(ranges={"X": (-1, 1)})
        hardware = Hardware(self.target.isa.name, chip or self.target.chip, self.target.threads)
        lease = self.store.queue.claim(hardware, job_id=job.id)
        canonical = parse_operator(canonical_source(rigged.SOURCE))
        schedule = translate_schedule(rigged.schedule(name), problem.operator, canonical)
        challenger = Challenger(rigged.build(problem, name, self.target).to_bytes(), "0", schedule, 1e-9)
        winner = self.store.winners.promote(lease, challenger, replaces=self.store.winners.get(self.key()))
        self.store.queue.finish(lease)
        return winner

    def trials(self, job_id):
        return {rigged.name_of(trial.result.schedule): trial.result for trial in self.store.trials.page(job_id).items}

    def winners(self):
        """Every kernel that has been served, in order."""
        return [rigged.name_of(winner.schedule) for winner in reversed(self.store.winners.history(self.key()))]

    def jobs(self):
        return self.store.jobs.page().items

    @contextmanager
    def python(self, code):
        """Another process, in which `site` is this site."""
        header = "from tests.workers.support import Site\nfrom tests.workers import rigged\n"
        header += f"site = Site({str(self.folder)!r})\n"
        environment = {**os.environ, "TMPDIR": str(self.folder)}
        command = [sys.executable, "-c", header + code]
        with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True) as process:
            try:
                yield process
            finally:
                process.kill()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.03)
    return value


def _living():
    """Each process that has not ended, with its parent."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
            if state != "Z":
                parents[int(path.parent.name)] = int(parent)
    return parents


def children(pid):
    return {child for child, parent in _living().items() if parent == pid}


def have_ended(pids):
    return not pids & _living().keys()
