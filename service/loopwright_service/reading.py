"""Time for reading callers' sources, shared out so that slow ones hold up only one another.

A request is first tried with little time. If its source needs more, it starts again in a slower lane, where what it has
read is still cached. It waits for a lane with no thread, and each slow lane has just one.
"""

import gc
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from functools import partial, wraps
from typing import Final, ParamSpec, TypeVar

from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar

from loopwright_compiler.language import effort
from loopwright_service import limits

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_LANES: Final = ((0.025, 8), (0.1, 1), (None, 1))
"""The seconds of each one's glance, and its threads. The last has the full limit."""

_glance_seconds: Final[ContextVar[float | None]] = ContextVar("glance_seconds", default=None)
_limiters: Final[RunVar[list[CapacityLimiter]]] = RunVar("limiters")

gc.callbacks.append(effort.excuse_collection)


def limited() -> AbstractContextManager[None]:
    """For all work on a caller's text. Not for a stored one: what was accepted once must always be shown."""
    if (seconds := _glance_seconds.get()) is not None:
        return effort.glance(seconds)
    return effort.limited(limits.READING_SECONDS, in_all=limits.READING_SECONDS_IN_ALL)


def in_lanes(work: Callable[Arguments, Result]) -> Callable[Arguments, Awaitable[Result]]:
    """All that `work` does before the end of its last `limited` block must be safe to repeat."""

    @wraps(work)
    async def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        if not _limiters.get([]):
            _limiters.set([CapacityLimiter(threads) for _, threads in _LANES])
        for (seconds, _), limiter in zip(_LANES, _limiters.get(), strict=True):
            with suppress(effort.UnfinishedError):
                return await to_thread.run_sync(_try, seconds, partial(work, *arguments, **keywords), limiter=limiter)
        raise AssertionError("the last lane takes no glance")

    return run


def _try(seconds: float | None, work: Callable[[], Result]) -> Result:
    _glance_seconds.set(seconds)  # In a copy of the context, which ends with this call.
    return work()
