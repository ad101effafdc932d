"""What is particular to the embedded database."""

import resource
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from sqlalchemy import Engine, NullPool, create_engine, event

from loopwright_store import DatabaseError, Store, UnknownSchemaError
from loopwright_store.models import Base
from tests.store.support import KEY, OPERATOR, ZEN, challenger, fill_until_refused, in_processes, measured, request


def execute(path, script):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(script).fetchall()


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.delenv("LOOPWRIGHT_HOME", raising=False)
    monkeypatch.delenv("LOOPWRIGHT_DATABASE_URL", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))


def test_the_url_comes_before_the_home_and_the_home_before_the_data_folder(monkeypatch, tmp_path):
    Store().close()
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(tmp_path / "home"))
    Store().close()
    monkeypatch.setenv("LOOPWRIGHT_DATABASE_URL", f"sqlite:///{tmp_path}/named/other.db")
    Store().close()
    files = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*.db"))
    assert files == ["data/loopwright/loopwright.db", "home/loopwright.db", "named/other.db"]
    assert execute(tmp_path / "named/other.db", "PRAGMA journal_mode") == [("wal",)]


@pytest.mark.parametrize("folder", ["two words", "50%25 é", "what?#@:"])
def test_the_url_of_any_home_opens_the_same_file(monkeypatch, tmp_path, folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LOOPWRIGHT_HOME", folder)
    with Store() as store:
        store.operators.add(OPERATOR)
    monkeypatch.chdir(folder)
    with Store(store.url) as again:
        assert again.operators.get(OPERATOR.id) == OPERATOR


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("secret.db", "malformed"),
        ("mysql://user:secret@/jobs", "mysql databases are not supported"),
        ("sqlite://", "in memory"),
        ("sqlite:///:memory:", "in memory"),
        ("sqlite://folder/file.db", "no host"),
    ],
)
def test_a_url_that_cannot_work_is_explained(url, cause):
    with pytest.raises(DatabaseError, match=cause) as caught:
        Store(url)
    assert "secret" not in str(caught.value)


def test_a_path_that_cannot_work_is_explained(tmp_path):
    file = tmp_path / "notes.txt"
    file.write_text("These are somebody's notes. " * 20)
    (tmp_path / "folder").mkdir()
    for path in (file, file / "below.db", tmp_path / "folder"):
        with pytest.raises(DatabaseError, match=path.name):
            Store(path)
    assert file.read_text() == "These are somebody's notes. " * 20


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("CREATE TABLE alembic_version AS SELECT '9999' AS version_num", "newer release"),
        ("CREATE TABLE customers (name TEXT)", "another program"),
    ],
)
def test_a_database_that_is_not_ours_is_left_untouched(tmp_path, script, cause):
    path = tmp_path / "theirs.db"
    execute(path, script)
    before = path.read_bytes()
    with pytest.raises(UnknownSchemaError, match=cause):
        Store(path)
    assert path.read_bytes() == before


def test_indexes_and_numbering_match_the_models(tmp_path):
    """Alembic's comparison sees neither an index's condition or order, nor AUTOINCREMENT."""
    Store(tmp_path / "migrated.db").close()
    Base.metadata.create_all(create_engine(f"sqlite:///{tmp_path}/declared.db", poolclass=NullPool))
    query = "SELECT name, sql FROM sqlite_master WHERE type = 'index' AND sql NOT NULL"
    query += " UNION SELECT name, '' FROM sqlite_master WHERE sql LIKE '%AUTOINCREMENT%' ORDER BY name"
    assert execute(tmp_path / "migrated.db", query) == execute(tmp_path / "declared.db", query)


def test_readers_do_not_wait_for_a_writer(tmp_path):
    with Store(tmp_path / "store.db") as store, closing(sqlite3.connect(tmp_path / "store.db")) as writer:
        store.operators.add(OPERATOR)
        writer.execute("BEGIN EXCLUSIVE")
        with Store(store.url) as reader:
            assert reader.operators.get(OPERATOR.id) == OPERATOR


def fill(_, url):
    with Store(url) as store:
        store.operators.add(OPERATOR)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, resource.RLIM_INFINITY))
        accepted = fill_until_refused(store)
        assert len(store.jobs.page().items) == len(accepted)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        return [*accepted, store.jobs.submit(request(1000)).id]


def test_a_full_disk_refuses_new_jobs_until_there_is_room_and_keeps_the_others(sqlite_url):
    [accepted] = in_processes(fill, sqlite_url, count=1)
    with Store(sqlite_url) as store:
        assert [job.id for job in store.jobs.page().items] == accepted[::-1]


def test_no_query_reads_a_whole_large_table(tmp_path):
    statements = {}
    small = ("SCAN workers", "SCAN CONSTANT ROW", "SCAN (subquery")

    def record(connection, cursor, statement, parameters, *_):
        if statement.startswith(("SELECT", "UPDATE")):
            statements[statement] = parameters

    with Store(tmp_path / "store.db") as store:
        event.listen(Engine, "before_cursor_execute", record)
        try:
            store.operators.add(OPERATOR)
            job = store.misses.ensure(request(key=replace(KEY, isa="cpu"), inputs=b"x"), retry_seconds=1)
            worker = store.workers.register(ZEN)
            lease = store.queue.claim(ZEN, worker=worker.id)
            store.queue.submit_and_claim(request(2), ZEN)
            store.misses.ensure(request(3), retry_seconds=1)
            store.trials.add(lease, measured())
            store.queue.give_way(lease, ZEN)
            store.jobs.submit(request(4), idempotency_key="k", most_queued=9)
            winner = store.winners.promote(lease, challenger("a"), replaces=store.winners.get(lease.job.key))
            store.artifacts.get(winner.artifact)
            store.winners.history(KEY)
            store.trials.history(lease.job.key)
            store.trials.count(lease.job.key)
            store.trials.page(job.id, outcome="wrong")
            store.jobs.inputs(job.id)
            for filters in (
                {"cursor": 5},
                {"state": "failed"},
                {"operator": OPERATOR.id},
                {"operator": "o", "state": "failed"},
            ):
                store.jobs.page(**filters)
            store.workers.retire(worker.id)
            store.workers.all()
        finally:
            event.remove(Engine, "before_cursor_execute", record)
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        for statement, parameters in statements.items():
            for *_, step in connection.execute(f"EXPLAIN QUERY PLAN {statement}", parameters):
                assert "AUTOMATIC" not in step, statement
                assert not step.startswith("SCAN") or step.startswith(small), statement
                # Only running jobs are few. A page of any state stops at its limit.
                if "jobs.serial DESC\n LIMIT" in statement:
                    assert "TEMP B-TREE" not in step, statement
                elif step.endswith("(state=?)"):
                    assert "running" in parameters, statement
    assert len(statements) > 20
