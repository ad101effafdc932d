import subprocess
import sys

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import NullPool, create_engine, inspect, text

import loopwright_migrations
from loopwright_store import DatabaseError, Store, UnknownSchemaError
from loopwright_store.models import Base


@pytest.fixture
def engine(database_url):
    return create_engine(database_url, poolclass=NullPool)


def test_the_models_match_the_migrations(store, engine):
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"compare_type": True, "compare_server_default": True})
        assert compare_metadata(context, Base.metadata) == []


def test_the_list_of_revisions_matches_their_files():
    scripts = ScriptDirectory.from_config(loopwright_migrations.configuration())
    assert tuple(script.revision for script in scripts.walk_revisions())[::-1] == loopwright_migrations.REVISIONS


def test_a_current_database_opens_without_alembic(store):
    program = "import sys, loopwright_store; loopwright_store.Store(sys.argv[1]); print('alembic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", program, store.url], text=True) == "False\n"


def test_a_newer_schema_is_refused(store, engine):
    store.check()
    with engine.begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(UnknownSchemaError, match=r"newer release.*9999"):
        Store(store.url)
    with pytest.raises(UnknownSchemaError):
        store.check()


def test_a_migration_that_fails_leaves_nothing_behind(database_url, engine, monkeypatch):
    upgrade = loopwright_migrations.upgrade

    def upgrade_then_fail(connection):
        upgrade(connection)
        connection.execute(text("SELECT * FROM missing"))

    with monkeypatch.context() as patch, pytest.raises(DatabaseError, match="missing"):
        patch.setattr(loopwright_migrations, "upgrade", upgrade_then_fail)
        Store(database_url)
    assert inspect(engine).get_table_names() == []
    with Store(database_url) as store:
        store.check()
