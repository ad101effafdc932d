"""Plain values for the store's tests, and a way to run one function in many processes at once."""

import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

from loopwright_store import Challenger, DatabaseUnavailableError, Hardware, JobRequest, Key, Operator, TrialResult
from tests.forks import CONTEXT

OPERATOR = Operator("op-1", "copy", "the caller's text", "the canonical text")
ZEN = Hardware("cpu:x86-64-v3", "zen3", 4)
HASWELL = Hardware("cpu:x86-64-v3", "haswell", 4)
GRAVITON = Hardware("cpu:aarch64", "neoverse-v1", 8)
KEY = Key(OPERATOR.id, {"M": 1}, ZEN.isa, ZEN.threads)


def request(size=1, *, key=KEY, budget=30.0, **options):
    return JobRequest(replace(key, sizes={"M": size}), OPERATOR.source, budget, **options)


def start(store, hardware=ZEN, *, lease_seconds=60.0, **options):
    _, lease = store.queue.submit_and_claim(request(**options), hardware, lease_seconds=lease_seconds)
    assert lease is not None
    return lease


def measured(seconds=1.0):
    return TrialResult("S0.parallel(v0)\n", {"tile": 8, "order": "ij"}, "measured", seconds)


def challenger(name, seconds=1.0):
    return Challenger(f"code of {name}".encode(), "1.0", f"schedule of {name}", seconds, {"points": 64}, trial=1)


def fill_until_refused(store):
    """The ids of the jobs that were accepted before the disk was full."""
    accepted = []
    with pytest.raises(DatabaseUnavailableError):
        for size in range(100):
            accepted.append(store.jobs.submit(request(size, inputs=random.Random(size).randbytes(400_000))).id)
    assert accepted
    return accepted


_barrier = None


def _keep(barrier):
    global _barrier
    _barrier = barrier


def together():
    """In a function run by `in_processes`, wait until every process has got this far."""
    _barrier.wait(timeout=60)


def in_processes(function, *arguments, count=4):
    """The results of `function(index, *arguments)`, each from a process of its own. It must call `together`."""
    with ProcessPoolExecutor(count, CONTEXT, _keep, (CONTEXT.Barrier(count),)) as pool:
        futures = [pool.submit(function, index, *arguments) for index in range(count)]
        return [future.result(timeout=120) for future in futures]
