import pytest

import loopwright as lw
from loopwright._client import process
from tests.client.serving.support import SETTINGS, Service, dead_end, gate_before


@pytest.fixture(scope="session")
def service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("service")) as started:
        yield started


@pytest.fixture(autouse=True)
def down(monkeypatch):
    """The URL of a service that is down. It is the default, so that no test can reach a developer's own."""
    for name in SETTINGS:
        monkeypatch.delenv(f"LOOPWRIGHT_{name}", raising=False)
    process._warned.clear()
    with dead_end() as url:
        monkeypatch.setenv("LOOPWRIGHT_URL", url)
        yield url


@pytest.fixture
def client(service):
    with lw.Client(service.url, poll_seconds=0.05) as connected:
        yield connected


@pytest.fixture
def gate(service):
    with gate_before(service) as opened:
        yield opened
