import subprocess
import sys

import pytest
from alembic import command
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


def test_jobs_and_trials_of_the_first_revision_are_kept(database_url, engine):
    config = loopwright_migrations.configuration()
    with engine.begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, "0001")
        for statement in (
            "operators (id, name, source, canonical_source, created_at) VALUES ('op', 'copy', '', '', 0)",
            "keys (id, problem, operator_id, sizes, constant, numerics, isa, threads)"
            " VALUES (1, 'p', 'op', '{}', '[]', 'default', 'cpu:x86-64-v3', 2)",
            "jobs (id, request, operator_id, key_id, state, priority, budget_seconds, spent_seconds, attempt,"
            " lost_leases, trials, created_at, ranges, name, source)"
            " VALUES ('old', 'r', 'op', 1, 'succeeded', 0, 5, 5, 1, 0, 1, 0, '{}', 'copy', '')",
            "trials (job_id, number, key_id, chip, outcome, seconds, elapsed_seconds, knobs, schedule)"
            " VALUES ('old', 1, 1, 'zen3', 'measured', 0.5, 1, '{\"stage0.tile\": 3}', '')",
        ):
            connection.exec_driver_sql(f"INSERT INTO {statement}")
    with Store(database_url) as store:
        job, (trial,) = store.jobs.get("old"), store.trials.page("old").items
    assert (job.state, job.search, job.ending) == ("succeeded", {}, None)
    assert (trial.result.seconds, trial.result.knobs, trial.result.relative_time) == (0.5, {"stage0.tile": 3}, None)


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
