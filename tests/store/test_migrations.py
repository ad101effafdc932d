import hashlib
import subprocess
import sys
from dataclasses import replace

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import NullPool, create_engine, inspect, text

import loopwright_migrations
from loopwright_store import DatabaseError, Store, UnknownSchemaError, migrate
from loopwright_store.key import digest
from loopwright_store.location import locate
from loopwright_store.models import Base
from tests.postgres import execute
from tests.store.support import KEY, ZEN, in_processes, measured, request, together

PRESENT = loopwright_migrations.REVISIONS[-1]


def engine_of(url):
    return create_engine(locate(url), poolclass=NullPool)


def create_at(url, revision, *rows):
    config = loopwright_migrations.configuration()
    with engine_of(url).begin() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, revision)
        for row in rows:
            connection.exec_driver_sql(f"INSERT INTO {row}")


def test_the_models_match_the_migrations(store):
    def is_ours(name, *_):
        return not (name or "").startswith("procrastinate_")

    with engine_of(store.url).connect() as connection:
        options = {"compare_type": True, "include_name": is_ours}
        assert compare_metadata(MigrationContext.configure(connection, opts=options), Base.metadata) == []
        # Alembic can compare neither JSON nor an empty text as a default.
        compiler = connection.dialect.ddl_compiler(connection.dialect, None)
        for table in Base.metadata.sorted_tables:
            found = {column["name"]: column["default"] or "" for column in inspect(connection).get_columns(table.name)}
            for column in set(table.columns) - {table.autoincrement_column}:
                assert found[column.name].partition("::")[0] == (compiler.get_column_default_string(column) or "")


def test_the_conditions_and_orders_of_postgresql_indexes_match_the_models(postgres_url, empty_postgres_url):
    Base.metadata.create_all(engine_of(empty_postgres_url))
    query = "SELECT indexdef FROM pg_indexes WHERE schemaname = 'public' AND tablename !~ '^(procrastinate|alembic)_'"
    assert sorted(execute(postgres_url, query)) == sorted(execute(empty_postgres_url, query))


def test_the_queues_schema_is_the_one_that_revision_0003_was_released_with():
    """If this fails, Procrastinate has changed its schema: docs/database.md says what to do."""
    script = pytest.importorskip("procrastinate.schema").SchemaManager.get_schema()
    assert hashlib.sha256(script.encode()).hexdigest()[:16] == "c70ec4b400a60ad9"


def test_the_list_of_revisions_matches_their_files():
    scripts = ScriptDirectory.from_config(loopwright_migrations.configuration())
    assert tuple(script.revision for script in scripts.walk_revisions())[::-1] == loopwright_migrations.REVISIONS


def test_a_current_sqlite_file_opens_without_alembic_or_the_extra(sqlite_url):
    program = "import sys, loopwright_store; loopwright_store.Store(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, sqlite_url], text=True).split()
    assert {"alembic", "procrastinate", "psycopg"} & set(modules) == set()


def old_job(name, state, request_digest="r"):
    return (
        "jobs (id, request, operator_id, key_id, queue, state, priority, budget_seconds, spent_seconds, attempt,"
        " lost_leases, trials, created_at, ranges, name, source)"
        f" VALUES ('{name}', '{request_digest}', 'op-1', 1, '{ZEN.isa}', '{state}',"
        " 0, 5, 2, 1, 0, 3, 0, '{}', '', '')"
    )


OLD_ROWS = (
    "operators (id, name, source, canonical_source, created_at) VALUES ('op-1', 'copy', '', '', 0)",
    "keys (problem, operator_id, sizes, constant, numerics, isa, threads)"
    f" VALUES ('{KEY.problem}', 'op-1', '{{\"M\": 1}}', '[]', 'default', '{ZEN.isa}', 4)",
    old_job("old", "succeeded"),
    old_job("waiting", "queued", digest(KEY.problem, ZEN.isa, 4, {}, None)),
    "trials (job_id, number, key_id, chip, outcome, seconds, elapsed_seconds, knobs, schedule) VALUES"
    " ('old', 1, 1, 'zen3', 'measured', 0.5, 1, '{\"stage0.tile\": 3}', ''),"
    " ('old', 2, 1, 'zen3', 'crashed', NULL, 1, '{}', ''), ('old', 3, 1, 'zen3', 'crashed', NULL, 1, '{}', '')",
    "artifacts (sha256, compiler_version, created_at, data) VALUES ('abc', '1', 0, 'code')",
    "winners (key_id, chip, artifact_sha256, seconds, job_id, trial, held, created_at, schedule, evidence)"
    " VALUES (1, 'zen3', 'abc', 0.5, 'old', 1, false, 0, 'the schedule', '{}')",
)


@pytest.mark.parametrize("revision", ["0001", "0002"])
def test_an_earlier_database_keeps_its_jobs_trials_and_winners(empty_url, revision):
    create_at(empty_url, revision, *OLD_ROWS)
    if empty_url.startswith("postgresql"):
        with pytest.raises(DatabaseError, match=rf"earlier release \({revision}.*loopwright migrate"):
            Store(empty_url)
        assert migrate(empty_url).before == revision
    with Store(empty_url) as store:
        job, trial = store.jobs.get("old"), store.trials.page("old").items[0].result
        assert (job.state, job.search, job.ending, job.failures) == ("succeeded", {}, None, {"crashed": 2})
        assert (job.weights, job.owner, job.starts) == ({}, None, ())
        assert (trial.seconds, trial.knobs, trial.relative_time) == (0.5, {"stage0.tile": 3}, None)
        assert [winner.schedule for winner in store.winners.covering(KEY)] == ["the schedule"]
        assert store.jobs.submit(replace(request(), budget_seconds=1)).id == "waiting"
        lease = store.queue.claim(ZEN)
        assert (lease.job.id, lease.job.remaining_seconds, lease.job.best.artifact) == ("waiting", 3, "abc")
        assert store.trials.add(lease, measured()).number == 4


def migrate_together(_, url):
    together()
    return migrate(url).before


def test_of_several_migrations_at_once_one_does_the_work(empty_url):
    create_at(empty_url, "0002", *OLD_ROWS)
    assert sorted(in_processes(migrate_together, empty_url, count=3)) == ["0002", PRESENT, PRESENT]


def test_a_newer_schema_is_refused_untouched(store):
    store.check()
    with engine_of(store.url).begin() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    for use in (Store, migrate, lambda _: store.check()):
        with pytest.raises(UnknownSchemaError, match=r"newer release.*9999"):
            use(store.url)
    with engine_of(store.url).connect() as connection:
        assert connection.scalar(text("SELECT version_num FROM alembic_version")) == "9999"


@pytest.mark.parametrize("table", ["customers", "alembic_version"])
def test_another_programs_database_is_refused_untouched(empty_url, table):
    with engine_of(empty_url).begin() as connection:
        connection.execute(text(f"CREATE TABLE {table} AS SELECT 'ae1027a6acf' AS version_num"))
    with pytest.raises(UnknownSchemaError, match="another program"):
        migrate(empty_url)
    assert inspect(engine_of(empty_url)).get_table_names() == [table]


def test_a_migration_that_fails_leaves_nothing_behind(empty_url, monkeypatch):
    upgrade = loopwright_migrations.upgrade

    def upgrade_then_fail(connection):
        upgrade(connection)
        connection.execute(text("SELECT * FROM missing"))

    with monkeypatch.context() as patch, pytest.raises(DatabaseError, match="missing"):
        patch.setattr(loopwright_migrations, "upgrade", upgrade_then_fail)
        Store(empty_url)
    assert inspect(engine_of(empty_url)).get_table_names() == []
    with Store(empty_url) as store:
        store.check()
