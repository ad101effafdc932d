"""Workers as child processes of the service."""

from collections.abc import Iterator
from contextlib import contextmanager

from loopwright_runtime.target import Target


@contextmanager
def local_workers(database_url: str, target: Target, count: int) -> Iterator[None]:
    """Keep `count` workers running, and replace any that dies. Their hardware is registered before the block starts.

    On leaving the block they hand their jobs back and exit. They also exit when this process is killed.
    """
    raise NotImplementedError
    yield
