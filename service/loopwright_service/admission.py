"""From a request to a job, refusing whatever can be seen to be wrong without compiling."""

import logging
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Final

from loopwright_compiler import Problem
from loopwright_runtime.sizes import SizeRange, ends
from loopwright_service import limits, reading, sources
from loopwright_service.fleet import Fleet
from loopwright_service.problems import Refusal
from loopwright_service.requests import KernelKey, NewJob, SearchSettings
from loopwright_store import Job, JobRequest, Key, Store

_log: Final = logging.getLogger("loopwright.service")


@dataclass(frozen=True, slots=True)
class Order:
    """A request whose operator and sizes are sound."""

    problem: Problem
    request: JobRequest


def identify(store: Store, body: KernelKey) -> tuple[str, Key]:
    """The operator's text and the key, with its hardware as it was given. Its sizes have not been checked."""
    source = body.source if body.operator is None else posted_source(store, body.operator, 422)
    assert source is not None
    with reading.limited():
        operator = sources.parse(source)
    defaults = {each.size.name: each.default for each in operator.sizes if each.default is not None}
    sizes = defaults | {name: ends(size) for name, size in body.sizes.items()}
    return source, Key(operator.id, sizes, body.target, body.threads, tuple(body.constant), body.numerics, body.chip)


def identify_soundly(store: Store, body: KernelKey) -> tuple[str, Key]:
    with reading.limited():
        source, key = identify(store, body)
        sources.specialized(source, key)
    return source, key


def read(store: Store, fleet: Fleet, body: NewJob) -> Order:
    with reading.limited():
        source, key = identify(store, body)
        problem = sources.specialized(source, key)
    _check_ranges(problem, body)
    ranges = {name: (low, high) for name, (low, high) in body.ranges.items()}
    search = body.model_dump(include=set(SearchSettings.model_fields), exclude_defaults=True)
    request = JobRequest(
        fleet.place(key), source, body.budget_seconds, body.priority, ranges, body.inputs, problem.operator.name, search
    )
    weights = {name: size.weights for name, size in body.sizes.items() if isinstance(size, SizeRange) and size.weights}
    return Order(problem, replace(request, weights=weights))


def admit(store: Store, order: Order) -> JobRequest:
    """The request, ready to be queued. Only tuning is limited: a kernel of any size that is stored is served."""
    with reading.limited():
        limits.check_job(order.problem)
    store.operators.add(sources.stored(order.request.source))
    return order.request


def warn_if_stranded(job: Job, fleet: Fleet) -> None:
    """Tell whoever runs the service, since only they can start the worker that it needs."""
    if obstacle := fleet.obstacle(job):
        _warn_once(job.id, f"job {job.id} is {obstacle}; start one with: loopwright worker --target {job.key.isa}")


@lru_cache(maxsize=1024)
def _warn_once(job_id: str, message: str) -> None:
    """A client may ask for the same kernel many times a second."""
    _log.warning("%s", message, extra={"job": job_id})


@lru_cache(maxsize=1024)
def posted_source(store: Store, operator_id: str, missing_status: int) -> str:
    """The first text of an id never changes."""
    operator = store.operators.get(operator_id)
    if operator is None:
        raise Refusal(missing_status, f"there is no operator {operator_id!r}; POST its source to /v1/operators first")
    return operator.source


def _check_ranges(problem: Problem, body: NewJob) -> None:
    operator = problem.operator
    names = [tensor.name for tensor in operator.inputs] + [scalar.name for scalar in operator.scalars]
    for name in body.ranges:
        if name not in names:
            raise Refusal(422, f"ranges: {operator.name} has no input {name!r}; it has {', '.join(names) or 'none'}")
