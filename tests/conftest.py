"""What all tests share. One that takes `store`, `database_url` or `empty_url` runs on each kind of database."""

import gc
import os
import shutil
import signal

import pytest

from loopwright_store import Store, migrate
from tests.postgres import Server

pytest_plugins = ["tests.skips"]

KINDS = ("sqlite", "postgres")


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run every round of the sweeps that are usually sampled")


def pytest_configure():
    gc.set_threshold(50_000)  # At Python's usual 700, collecting takes a tenth of the time of importing and compiling.
    # A shell's background job ignores Ctrl-C, and so would all that the tests start.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture
def thorough(pytestconfig):
    return pytestconfig.getoption("thorough")


@pytest.fixture(scope="session", autouse=True)
def _apart(tmp_path_factory):
    """Keep away from a developer's own installation, and from the other processes of `pytest -n`.

    The jobs of a host take turns on its cores through a file in TMPDIR, and that wait would count against budgets.
    """
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("LOOPWRIGHT_")]:
            patch.delenv(name)
        patch.setenv("LOOPWRIGHT_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
        yield


@pytest.fixture(scope="session")
def postgres():
    """The server that this process's tests share. To stop one, take `own_postgres`."""
    with Server() as server:
        yield server


@pytest.fixture
def own_postgres():
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def postgres_template(postgres):
    name = postgres.create_database()
    migrate(postgres.url_of(name))
    return name


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    path = tmp_path_factory.mktemp("template") / "store.db"
    migrate(path)
    return path


@pytest.fixture
def sqlite_url(empty_sqlite_url, sqlite_template, tmp_path):
    shutil.copy(sqlite_template, tmp_path)
    return empty_sqlite_url


@pytest.fixture
def empty_sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/store.db"


@pytest.fixture
def postgres_url(postgres, postgres_template):
    """A new database that has the schema already, which is quicker than migrating."""
    yield from _new_database(postgres, postgres_template)


@pytest.fixture
def empty_postgres_url(postgres):
    yield from _new_database(postgres, "template0")


@pytest.fixture(params=KINDS)
def database_url(request):
    """A database with nothing stored in it."""
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture(params=KINDS)
def empty_url(request):
    """A database with no schema yet."""
    return request.getfixturevalue(f"empty_{request.param}_url")


@pytest.fixture
def store(database_url):
    with Store(database_url) as store:
        yield store


def _new_database(server, template):
    name = server.create_database(template)
    yield server.url_of(name)
    server.execute(f"DROP DATABASE {name} WITH (FORCE)")
