"""Procrastinate's messages and our jobs, which must agree."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest

from loopwright_store import DatabaseError, LeaseLostError, Store
from tests.postgres import execute
from tests.store.support import GRAVITON, KEY, OPERATOR, ZEN, challenger, measured, request, start

HARDWARE = (ZEN, replace(ZEN, threads=2), GRAVITON)
KEYS = (KEY, replace(KEY, threads=2), replace(KEY, isa="cpu", threads=None), replace(KEY, isa=GRAVITON.isa))
STATUSES = {"queued": ["todo"], "running": ["doing"], "succeeded": ["succeeded"], "failed": ["failed"]}


@pytest.fixture
def database_url(postgres_url):
    return postgres_url


def assert_agreement(store):
    messages = execute(store.url, "SELECT args ->> 'job', status::text, queue_name FROM procrastinate_jobs")
    jobs = {job.id: job for job in store.jobs.page().items}
    assert sorted(job for job, *_ in messages) == sorted(jobs)
    for name, status, queue in messages:
        job = jobs[name]
        assert status in STATUSES.get(job.state, ["cancelled", "aborted"])
        assert queue == f"{job.key.isa}/{job.key.threads or 'any'}"


def wander(store, steps):
    """Random use of the queue. Yields, after each step, which job it started, and in which attempt."""
    chance, names, leases = random.Random(7), [], []
    for _ in range(steps):
        hardware, seconds, lease = chance.choice(HARDWARE), chance.choice([0, 60, 60]), None
        wanted = request(chance.randrange(4), key=chance.choice(KEYS), priority=chance.randrange(3))
        held = chance.choice(leases[-4:]) if leases else None
        with suppress(LeaseLostError):
            match chance.choice(["submit"] * 3 + ["claim"] * 3 + ["here", "cancel", "release", "end", "win", "yield"]):
                case "submit":
                    names.append(store.jobs.submit(wanted).id)
                case "here":
                    job, lease = store.queue.submit_and_claim(wanted, hardware, lease_seconds=seconds)
                    names.append(job.id)
                case "claim":
                    lease = store.queue.claim(hardware, lease_seconds=seconds)
                case "cancel" if names:
                    store.jobs.cancel(chance.choice(names))
                case "release" if held:
                    store.queue.release(held)
                case "end" if held:
                    store.queue.finish(held, chance.choice([None, "no kernel"]))
                case "win" if held:
                    store.trials.add(held, measured())
                    store.winners.promote(held, challenger("a"), replaces=None)
                case "yield" if held:
                    lease = store.queue.give_way(held, hardware, to_equals=True, patience_seconds=0)
        leases += [lease] if lease else []
        yield lease and (names.index(lease.job.id), lease.job.attempt)


def test_it_delivers_in_the_same_order_as_sqlite_and_always_agrees_with_the_jobs(store, sqlite_url):
    with Store(sqlite_url) as embedded:
        embedded.operators.add(OPERATOR)
        expected = list(wander(embedded, 150))
    for step, (started, same) in enumerate(zip(wander(store, 150), expected, strict=True)):
        assert started == same, step
        if step % 10 == 9:
            assert_agreement(store)
    assert {job.state for job in store.jobs.page().items} == {*STATUSES, "cancelled"}


def test_procrastinate_chooses_the_job(store):
    _, second = (store.jobs.submit(request(size)) for size in (1, 2))
    execute(store.url, "UPDATE procrastinate_jobs SET priority = priority + 1 WHERE id = 2")
    assert store.queue.claim(ZEN).job.id == second.id


@pytest.mark.parametrize(
    "meddling",
    [
        "DELETE FROM procrastinate_jobs",
        "TRUNCATE procrastinate_jobs RESTART IDENTITY CASCADE",
        "UPDATE procrastinate_jobs SET status = 'todo'",
        "UPDATE procrastinate_jobs SET status = 'doing'",
        "UPDATE procrastinate_jobs SET status = 'cancelled'",
        "UPDATE procrastinate_jobs SET queue_name = 'cpu:x86-64-v3/1'",
        "UPDATE procrastinate_jobs SET scheduled_at = now() + interval '1 year'",
        "INSERT INTO procrastinate_jobs (queue_name, task_name, priority) VALUES ('cpu:x86-64-v3/1', 'stray', 2e9)",
    ],
)
def test_no_change_to_its_table_strands_a_job_or_runs_one_twice(store, meddling):
    running, ended = start(store, size=1), store.queue.finish(start(store, size=2))
    elsewhere = store.jobs.submit(request(key=replace(KEY, isa=GRAVITON.isa)))
    queued = [store.jobs.submit(request(size)).id for size in (3, 4)]
    execute(store.url, meddling)
    assert [store.queue.claim(ZEN).job.id for _ in queued] == queued
    assert (store.queue.claim(ZEN), store.queue.claim(GRAVITON).job.id) == (None, elsewhere.id)
    assert (store.queue.finish(running).state, store.jobs.get(ended.id)) == ("succeeded", ended)


def test_a_job_and_its_message_commit_together_or_not_at_all(store):
    for table in ("procrastinate_jobs", "idempotency_keys"):  # Written after the job, and after the message.
        execute(store.url, f"ALTER TABLE {table} ADD CONSTRAINT broken CHECK (false)")
        with pytest.raises(DatabaseError, match="broken"):
            store.jobs.submit(request(), idempotency_key="k")
        execute(store.url, f"ALTER TABLE {table} DROP CONSTRAINT broken")
        assert (store.jobs.page().items, execute(store.url, "SELECT id FROM procrastinate_jobs")) == ((), [])
