"""What is particular to a database across a network: connecting to it, losing it, and clients that stall."""

import multiprocessing
import os
import signal
import sys
import time
from contextlib import contextmanager

import pytest
from sqlalchemy import event, text

from loopwright_store import DatabaseError, DatabaseUnavailableError, LeaseLostError, Store, leases
from tests.postgres import Server, execute
from tests.store.support import KEY, OPERATOR, ZEN, challenger, fill_until_refused, measured, request, start

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def database_url(postgres_url):
    return postgres_url


@pytest.fixture(scope="module")
def server():
    with Server() as server:
        yield server


@pytest.fixture
def own_store(server):
    with Store(server.url_of(server.create_database())) as store:
        store.operators.add(OPERATOR)
        yield store


@pytest.mark.parametrize("scheme", ["postgres", " postgresql", "postgresql+psycopg"])
def test_the_usual_spellings_of_a_url_work(store, postgres_url, scheme):
    with Store(f"{postgres_url.replace('postgresql', scheme, 1)}?sslmode=disable&connect_timeout=9\n") as again:
        assert again.operators.get(OPERATOR.id) == OPERATOR


def test_the_password_may_come_from_the_environment_and_is_no_part_of_the_name(store, postgres, monkeypatch):
    assert store.name == f"postgresql://loopwright@127.0.0.1:{postgres.port}/{store.url.rpartition('/')[2]}"
    monkeypatch.setenv("PGPASSWORD", postgres.password)
    with Store(store.name) as again:
        again.check()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("loopwright:secret@{address}/postgres", "password authentication failed"),
        ("loopwright@{address}/postgres?password=secret", "password authentication failed"),
        ("loopwright@{address}/postgres", "no password supplied"),
        ("loopwright:a@secret@{address}/postgres", "write it as %40"),
        ("loopwright@{address}/postgres?password=a@secret", "write it as %40"),
        ("loopwright:secret@{address}/postgres?colour=red", 'invalid connection option "colour"'),
        ("loopwright:secret@{address}x/postgres", "malformed"),
    ],
)
def test_a_mistake_in_the_url_is_explained_without_the_password(postgres, url, cause):
    with pytest.raises(DatabaseError, match=cause) as caught:
        Store("postgresql://" + url.format(address=f"127.0.0.1:{postgres.port}"))
    assert caught.type is DatabaseError
    assert "secret" not in f"{caught.value} {caught.value.__cause__}"


def test_a_missing_database_is_not_worth_waiting_for(postgres):
    with pytest.raises(DatabaseError, match='database "absent" does not exist') as caught:
        Store(postgres.url_of("absent"))
    assert caught.type is DatabaseError


def test_a_server_that_only_reads_for_now_is_worth_waiting_for(store, postgres_url):
    with Store(f"{postgres_url}?options=-cdefault_transaction_read_only%3Don") as standby:
        assert standby.operators.get(OPERATOR.id) == OPERATOR
        with pytest.raises(DatabaseUnavailableError, match="read-only"):
            standby.jobs.submit(request())


def test_a_missing_extra_is_named(postgres_url, monkeypatch):
    monkeypatch.delitem(sys.modules, "loopwright_store.dialects.postgresql")
    monkeypatch.setitem(sys.modules, "psycopg.errors", None)
    with pytest.raises(DatabaseError, match=r"the extra `postgres`.*in a clone.*pip install '\.\[postgres\]'"):
        Store(postgres_url)


def test_a_crash_of_the_server_loses_nothing_and_costs_no_lease(own_store, server):
    store = own_store
    lease = start(store, lease_seconds=3)
    store.trials.add(lease, measured())
    renewed = time.monotonic()
    server.kill()
    for use in (lambda: store.trials.add(lease, measured()), store.check, lambda: Store(store.url)):
        with pytest.raises(DatabaseUnavailableError, match=f"127.0.0.1:{server.port}.*Connection refused") as caught:
            use()
        assert "ss/word" not in str(caught.value) and "%2Fword" not in str(caught.value)
    time.sleep(max(renewed + 3 - time.monotonic(), 0))
    restarted = time.monotonic()
    server.start()
    # Unless the server was so slow to start that the new lease ran out too.
    if store.queue.claim(ZEN) is not None:
        assert time.monotonic() - restarted >= 3
    assert store.jobs.get(lease.job.id).trials == 1


def test_the_time_that_the_server_was_down_is_not_charged_to_the_job(own_store, server):
    lease = start(own_store)
    server.stop()
    time.sleep(0.5)
    restarted = time.time()
    server.start()
    assert own_store.queue.release(lease).spent_seconds <= time.time() - restarted


def test_a_restart_between_two_calls_goes_unnoticed(own_store, server):
    for use in (lambda: own_store.jobs.submit(request()), lambda: own_store.winners.covering(KEY)):
        server.restart()
        use()
    assert own_store.queue.claim(ZEN).job.attempt == 1


def test_a_full_disk_refuses_new_jobs_and_keeps_the_others(own_store, server):
    server.stop()
    server.start(most_file_bytes=3 << 20)
    accepted = fill_until_refused(own_store)
    server.restart("immediate")
    assert [own_store.queue.claim(ZEN).job.id for _ in accepted] == accepted
    assert own_store.queue.claim(ZEN) is None


def use_and_close(store, size):
    for _ in range(10):
        assert store.jobs.submit(request(size)).key.sizes == {"M": size}
    store.close()


def test_forked_children_leave_their_parents_connections_alone(store):
    def backend():
        return store._database.query(text("SELECT pg_backend_pid()"))

    before = backend()
    children = [FORK.Process(target=use_and_close, args=(store, size)) for size in (1, 2)]
    children.append(FORK.Process(target=store.close))
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert ([child.exitcode for child in children], backend()) == ([0, 0, 0], before)


def pause_between_statements(store, lease):
    with pytest.raises(DatabaseUnavailableError), store._database.write() as session:
        leases.renew(session, lease).error = "a late write"
        os.kill(os.getpid(), signal.SIGSTOP)


def pause_amid_an_answer(store, lease):
    with pytest.raises(DatabaseUnavailableError), store._database.write() as session:
        leases.renew(session, lease).error = "a late write"
        driver = session.connection().connection.driver_connection.pgconn
        driver.send_query(b"SELECT repeat('x', 30000000)")  # More than the sockets hold, so the server waits too.
        os.kill(os.getpid(), signal.SIGSTOP)
        while driver.get_result():
            pass


def pause_in_a_heartbeat(store, lease):
    with pytest.raises(DatabaseUnavailableError), store._database.write_locked_rows() as session:
        leases.renew(session, lease).error = "a late write"
        os.kill(os.getpid(), signal.SIGSTOP)


@contextmanager
def paused(pause, *arguments):
    child = FORK.Process(target=pause, args=arguments)
    child.start()
    try:
        assert os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1])
        yield
    finally:
        os.kill(child.pid, signal.SIGCONT)
        child.join(60)
    assert child.exitcode == 0


@pytest.mark.parametrize("pause", [pause_between_statements, pause_amid_an_answer, pause_in_a_heartbeat])
def test_a_worker_paused_inside_a_transaction_is_cut_off(store, pause, monkeypatch):
    monkeypatch.setattr("loopwright_store.dialects.postgresql.STALL_SECONDS", 1.0)
    stale, other = start(store, size=1), start(store, size=2)
    with paused(pause, store, stale):
        store.trials.add(other, measured())
        store.winners.promote(other, challenger("a"), replaces=None)
        store.queue.release(stale)
        assert store.queue.claim(ZEN).job.attempt == 2
    with pytest.raises(LeaseLostError):
        store.trials.add(stale, measured())
    assert store.jobs.get(stale.job.id).error is None


def test_trials_heartbeats_and_idle_workers_do_not_wait_for_a_writer(store):
    worker, lease = store.workers.register(ZEN), start(store)
    with Store(store.url) as other, other._database.write():
        store.trials.add(lease, measured())
        store.workers.heartbeat(worker)
        assert store.queue.heartbeat(lease).trials == 1
        assert (store.queue.claim(ZEN), store.queue.give_way(lease, ZEN)) == (None, None)


def test_a_page_of_old_jobs_skips_none_of_the_newer_ones(store):
    store.jobs.submit(request())
    columns = "operator_id, key_id, priority, budget_seconds, spent_seconds, attempt, lost_leases, trials, created_at"
    columns += ", request, ranges, name, source"
    copies = f"SELECT n, CASE WHEN n < 2000 THEN 'failed' ELSE 'succeeded' END, {columns}"
    execute(
        store.url, f"INSERT INTO jobs (id, state, {columns}) {copies} FROM jobs, generate_series(1, 5000) n; ANALYZE"
    )
    sent = []
    event.listen(store._database.engine, "before_cursor_execute", lambda *call: sent.append(call[2:4]))
    assert len(store.jobs.page(state="failed").items) == 100
    statement, parameters = sent[-1]
    with store._database.read() as session:
        plan = "\n".join(session.connection().exec_driver_sql(f"EXPLAIN ANALYZE {statement}", parameters).scalars())
    assert "ix_jobs_state_serial" in plan
    assert "Removed by Filter" not in plan
