"""Runs a range of seeds in several child processes."""

import threading
from concurrent.futures import ThreadPoolExecutor

from tests.fuzz.isolation import Child
from tests.fuzz.shrink import shrink

_SEEDS_BETWEEN_NEWS = 1000


def run(seeds, report, *, jobs, show=3, shrinks=True):
    """Fills in the report, and prints the first `show` failures of each cause as they come."""
    waiting, lock, stopping = iter(seeds), threading.Lock(), threading.Event()

    def work():
        with Child() as child:
            while not stopping.is_set():
                with lock:
                    seed = next(waiting, None)
                if seed is None:
                    return
                outcome = child.check(seed)
                with lock:
                    if stopping.is_set():
                        return
                    report.add(seed, outcome)
                    is_shown = outcome.failure and len(report.failures[outcome.failure.cause]) <= show
                    if report.cases % _SEEDS_BETWEEN_NEWS == 0:
                        print(f"# {report.cases} cases, {report.failed} failures", flush=True)
                if is_shown:
                    if shrinks and outcome.case and not outcome.failure.cause.endswith("hang"):
                        outcome = shrink(outcome, child.check)
                    failure = outcome.failure
                    print(f"# Seed {seed}: {failure.cause}\n{outcome.case}\n{failure.detail}\n", flush=True)

    with ThreadPoolExecutor(jobs) as pool:
        try:
            for worker in [pool.submit(work) for _ in range(jobs)]:
                worker.result()
        finally:
            stopping.set()
