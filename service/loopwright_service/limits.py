"""The service's limits and defaults. docs/security.md states them."""

import math
from typing import Final

from loopwright_compiler import Problem
from loopwright_compiler.problem import typical_extents
from loopwright_service.problems import Refusal

BODY_BYTES: Final = 64 << 20
BODY_PUNCTUATION: Final = 20_000
"""Commas and opening brackets. Each can become an object and an error, so only sample inputs may fill a large body."""

READER_BODY_BYTES: Final = 1 << 20
"""Sample inputs are of no use to a caller who may not queue a job."""

READING_SECONDS: Final = 0.4
READING_SECONDS_IN_ALL: Final = 20
"""Of processor time, to read a request's operator and prove its bounds: at a stretch, and for all of its stages."""

TENSOR_BYTES: Final = 16 << 30
STAGE_ELEMENTS: Final = 1 << 38
"""Far more than fits in memory, since a schedule need not store a stage whole."""
OPERATIONS: Final = 10**14
QUEUED_JOBS: Final = 2000
"""For each token. A service without tokens has one caller."""
THREADS: Final = 1024
PRIORITY: Final = 1000
BUDGET_SECONDS: Final = 24 * 60 * 60
WAIT_SECONDS: Final = 600
PAGE_ITEMS: Final = 1000

DEFAULT_BUDGET_SECONDS: Final = 30.0
DEFAULT_PAGE_ITEMS: Final = 100

RETRY_SECONDS: Final = 5 * 60
"""For this long after a job fails, a miss reports that job instead of queueing another."""


def check_job(problem: Problem) -> None:
    """Refuse a job that needs too much memory or work, with its ranges at their largest."""
    problem = problem.largest
    operator = problem.operator
    shapes = (*(problem.input_shapes[tensor.name] for tensor in operator.inputs), *problem.result_shapes)
    # NumPy refuses an empty array too, if its other dimensions are vast.
    total = sum(
        tensor.dtype.bytes * math.prod(filter(None, shape))
        for tensor, shape in zip((*operator.inputs, *operator.results), shapes, strict=True)
    )
    if total > TENSOR_BYTES:
        raise _too_large(f"the inputs and results span {-(-total >> 30):,} GiB of memory", f"{TENSOR_BYTES >> 30} GiB")
    for stage in problem.pipeline.stages:
        extents = typical_extents(stage)
        if (elements := math.prod(extents[axis] for axis in stage.axes)) > STAGE_ELEMENTS:
            raise _too_large(f"the stage {stage.name} has {elements:,} elements", f"{STAGE_ELEMENTS:,} in one stage")
    if (operations := problem.operations) > OPERATIONS:
        raise _too_large(f"one call takes {operations:,} operations", f"{OPERATIONS:,}")


def _too_large(cause: str, limit: str) -> Refusal:
    return Refusal(422, f"{cause}, and the limit for a job is {limit}; tune at smaller sizes")
