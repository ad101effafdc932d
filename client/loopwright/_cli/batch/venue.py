"""Where a batch's jobs run."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from loopwright._client.supply import Pin
from loopwright_runtime.artifact import Artifact

if TYPE_CHECKING:
    from loopwright._cli.batch.orders import Order

Job: TypeAlias = dict[str, Any]
"""As the service shows one."""


def is_live(job: Job) -> bool:
    return job["state"] in ("queued", "running")


class Venue(Protocol):
    def submit(self, orders: Sequence["Order"], *, again: bool) -> tuple[list[Job], int]:
        """A job for each order, and how many are new. Raises `FaultsError` before it queues any."""

    def look(self, ids: Sequence[str]) -> list[Job]:
        """These jobs as they are now."""

    def advance(self, live: Sequence[Job], deadline: float, show: Callable[[list[Job]], None]) -> None:
        """Let some time pass, in which these jobs may get on. `show` hears of any news meanwhile."""

    def kernel(self, job: Job) -> tuple[Artifact, Pin, float]:
        """What is served for a job's key, and the time of a call. Raises ArtifactError."""
