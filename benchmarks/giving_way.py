"""Measures how long a new job waits for its first verified kernel while every worker is busy with a long one."""

import argparse
import itertools
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Final

from loopwright_compiler.language import canonical_source, parse_operator
from loopwright_runtime.host import host_target
from loopwright_store import Job, JobRequest, Key, Operator, Store
from loopwright_workers.jobs.fleet import local_workers

SOURCE: Final = (Path(__file__).parents[1] / "examples" / "matmul.op").read_text()

_POLL_SECONDS: Final = 0.05


class Submitter:
    def __init__(self, store: Store) -> None:
        self._store, self._target, self._rows = store, host_target(), itertools.count(256, 8)
        self._operator = parse_operator(SOURCE)
        store.operators.add(Operator(self._operator.id, self._operator.name, SOURCE, canonical_source(SOURCE)))

    def submit(self, count: int) -> list[Job]:
        """Jobs that would each take an hour."""
        isa, threads = self._target.isa.name, self._target.threads
        keys = [Key(self._operator.id, {"M": next(self._rows), "K": 512, "N": 512}, isa, threads) for _ in range(count)]
        return [self._store.jobs.submit(JobRequest(key, SOURCE, 3600, search={"stop_early": False})) for key in keys]

    def first_kernels(self, jobs: Sequence[Job]) -> Iterator[float]:
        """The seconds from now until each has one."""
        started, waiting = time.monotonic(), {job.id for job in jobs}
        while waiting:
            time.sleep(_POLL_SECONDS)
            for job in self._store.jobs.page().items:
                if job.state == "failed":
                    raise SystemExit(job.error)
                if job.id in waiting and job.best is not None:
                    waiting.remove(job.id)
                    yield time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--singles", type=int, default=8, help="jobs that arrive one at a time")
    parser.add_argument("--batch", type=int, default=10, help="jobs that then arrive together")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Store(Path(folder, "loopwright.db")) as store,
        local_workers(store.url, host_target(), options.workers),
    ):
        submitter, pauses = Submitter(store), random.Random(0)

        def report(label: str, count: int) -> None:
            waits = submitter.first_kernels(submitter.submit(count))
            print(f"{label}: first kernels after", *(f"{seconds:.1f}" for seconds in waits), "s", flush=True)

        report("idle workers", options.workers)
        for _ in range(options.singles):
            time.sleep(pauses.uniform(0, 3))
            report("busy workers, one job", 1)
        report("busy workers, a batch", options.batch)


if __name__ == "__main__":
    main()
