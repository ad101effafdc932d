"""The configured database, for a command."""

from collections.abc import Iterator
from contextlib import contextmanager

from loopwright_runtime.errors import ServiceError
from loopwright_store import Store, StoreError


@contextmanager
def opened_store() -> Iterator[Store]:
    try:
        with Store() as store:
            yield store
    except StoreError as error:
        raise ServiceError(str(error)) from None
