"""The database that the environment names."""

from collections.abc import Iterator
from contextlib import contextmanager

from loopwright_runtime.errors import ServiceError
from loopwright_store import Store, StoreError


@contextmanager
def open_store() -> Iterator[Store]:
    """Within the block, the store's own errors become the public `ServiceError`."""
    try:
        with Store() as store:
            yield store
    except StoreError as error:
        raise ServiceError(str(error)) from None
