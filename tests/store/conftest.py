"""The contract: every test that takes `database_url` or `store` runs on each kind of database."""

import pytest

from loopwright_store import Store
from tests.store.support import OPERATOR


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture(params=["sqlite"])
def database_url(request):
    """An empty database. Another kind joins with a `<kind>_url` fixture and its name above."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def store(database_url):
    with Store(database_url) as store:
        store.operators.add(OPERATOR)
        yield store
