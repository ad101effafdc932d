"""From a request to a job, refusing whatever can be seen to be wrong without compiling."""

import logging
import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Final

from loopwright_compiler import Problem
from loopwright_service import limits, sources
from loopwright_service.fleet import Fleet
from loopwright_service.problems import Refusal
from loopwright_service.requests import NewJob, SearchSettings
from loopwright_store import Job, JobRequest, Key, Store

_log: Final = logging.getLogger("loopwright.service")


@dataclass(frozen=True, slots=True)
class Order:
    """A request whose operator and sizes are sound."""

    problem: Problem
    request: JobRequest


def read(store: Store, fleet: Fleet, body: NewJob) -> Order:
    source = body.source if body.operator is None else posted_source(store, body.operator, missing_status=422)
    assert source is not None
    problem = sources.specialized(source, tuple(body.sizes.items()), frozenset(body.constant))
    _check_ranges(problem, body)
    key = Key(problem.operator.id, problem.sizes, body.target, body.threads, problem.constant, body.numerics, body.chip)
    ranges = {name: (low, high) for name, (low, high) in body.ranges.items()}
    search = body.model_dump(include=set(SearchSettings.model_fields), exclude_defaults=True)
    request = JobRequest(
        fleet.place(key), source, body.budget_seconds, body.priority, ranges, body.inputs, problem.operator.name, search
    )
    return Order(problem, request)


def admit(store: Store, order: Order) -> JobRequest:
    """The request, ready to be queued. Only tuning is limited: a kernel of any size that is stored is served."""
    _check_memory(order.problem)
    store.operators.add(sources.stored(order.request.source))
    return order.request


def warn_if_stranded(job: Job, fleet: Fleet) -> None:
    """Tell whoever runs the service, since only they can start the worker that it needs."""
    if obstacle := fleet.obstacle(job):
        _warn_once(f"job {job.id} is {obstacle}; start one with: loopwright worker --target {job.key.isa}")


@lru_cache(maxsize=1024)
def _warn_once(message: str) -> None:
    """A client may ask for the same kernel many times a second."""
    _log.warning("%s", message)


def posted_source(store: Store, operator_id: str, missing_status: int) -> str:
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


def _check_memory(problem: Problem) -> None:
    tensors = (*problem.operator.inputs, *problem.operator.results)
    shapes = (*(problem.input_shapes[tensor.name] for tensor in problem.operator.inputs), *problem.result_shapes)
    # NumPy refuses an empty array too, if its other dimensions are vast.
    total = sum(
        tensor.dtype.bytes * math.prod(filter(None, shape)) for tensor, shape in zip(tensors, shapes, strict=True)
    )
    if total > limits.TENSOR_BYTES:
        raise Refusal(
            422,
            f"the inputs and results span {-(-total >> 30):,} GiB of memory, and the limit for a job is "
            f"{limits.TENSOR_BYTES >> 30} GiB; tune at smaller sizes",
        )
