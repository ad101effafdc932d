import pytest
from fastapi.testclient import TestClient

from loopwright_service import create_app
from loopwright_store import Store


@pytest.fixture
def store(tmp_path, sqlite_url):
    with Store(tmp_path / "store.db") as store:
        yield store


@pytest.fixture
def client(store):
    with TestClient(create_app(store)) as client:
        yield client
