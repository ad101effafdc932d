import multiprocessing
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

from loopwright_store import LeaseLostError, QueueFullError, Store
from tests.store.support import KEY, OPERATOR, ZEN, challenger, in_processes, measured, request, start, together


def open_and_submit(_, url):
    together()
    with Store(url) as store:
        store.operators.add(OPERATOR)
        together()
        return [store.jobs.submit(request(size)).id for size in range(5)]


def test_processes_that_start_at_once_migrate_once_and_share_equal_jobs(empty_url):
    first, *others = in_processes(open_and_submit, empty_url)
    assert others == [first] * 3
    with Store(empty_url) as store:
        assert len(store.jobs.page().items) == 5


def drain(_, url):
    with Store(url) as store:
        together()
        done = []
        while lease := store.queue.claim(ZEN, lease_seconds=60):
            store.trials.add(lease, measured())
            done.append(store.queue.finish(lease).id)
        return done


def test_each_job_is_run_by_exactly_one_process(store):
    ids = [store.jobs.submit(request(size)).id for size in range(40)]
    assert sorted(job for done in in_processes(drain, store.url) for job in done) == sorted(ids)
    assert {(job.state, job.attempt, job.trials) for job in store.jobs.page().items} == {("succeeded", 1, 1)}


def challenge(index, url):
    with Store(url) as store:
        lease = start(store, ranges={"A": (0, index)})
        won = []
        for turn in range(5):
            winner = store.winners.get(lease.job.key)
            together()
            won.append(store.winners.promote(lease, challenger(f"{index} {turn}"), replaces=winner) is not None)
            together()
        return won


def test_of_the_challengers_to_one_winner_exactly_one_wins(store):
    assert [sum(turn) for turn in zip(*in_processes(challenge, store.url), strict=True)] == [1] * 5
    assert len(store.winners.history(KEY)) == 5


def submit_at_the_cap(index, url):
    with Store(url) as store:
        together()
        replayed = store.jobs.submit(request(100, owner="a", inputs=b"x"), idempotency_key="k").id
        for size in range(3):
            with suppress(QueueFullError):
                store.jobs.submit(request(10 * index + size, owner="b", inputs=b"y"), most_queued=5)
        return replayed


def test_caps_and_idempotency_keys_hold_between_processes(store):
    assert len(set(in_processes(submit_at_the_cap, store.url))) == 1
    assert sorted(job.owner for job in store.jobs.page().items) == ["a", *"bbbbb"]


def jostle(index, url):
    """Every kind of write, on the same few jobs and workers. A deadlock or a broken constraint would raise."""
    chance, saved = random.Random(index), []
    with Store(url) as store:
        together()
        for turn in range(10):
            worker = store.workers.register(ZEN, chance.choice("vw"))
            key = chance.choice([KEY, replace(KEY, isa="cpu", threads=None)])
            job = store.jobs.submit(request(chance.randrange(2), key=key, priority=turn))
            if lease := store.queue.claim(ZEN, worker=worker.id, lease_seconds=chance.choice([0, 60])):
                with suppress(LeaseLostError):
                    store.queue.heartbeat(lease)
                    trial = store.trials.add(lease, measured())
                    saved.append((trial.job, trial.number))
                    store.winners.promote(lease, challenger(turn), replaces=store.winners.get(lease.job.key))
                    lease = store.queue.give_way(lease, ZEN, to_equals=True, patience_seconds=0) or lease
                    chance.choice([store.queue.finish, store.queue.release])(lease)
            store.workers.retire(worker.id) if turn % 3 else store.jobs.cancel(job.id)
    return saved


def test_writers_of_every_kind_neither_deadlock_nor_lose_a_trial_or_a_job(store):
    saved = sorted(trial for each in in_processes(jostle, store.url) for trial in each)
    for worker in "vw":
        store.workers.retire(worker)
    while lease := store.queue.claim(ZEN):
        store.queue.finish(lease)
    jobs = store.jobs.page().items
    assert not any(job.is_live for job in jobs)
    assert saved == sorted((job.id, number + 1) for job in jobs for number in range(job.trials)) != []


def test_threads_share_a_store(store):
    lease = start(store)
    with ThreadPoolExecutor(8) as pool:
        numbers = pool.map(lambda _: store.trials.add(lease, measured()).number, range(40))
        assert sorted(numbers) == list(range(1, 41))


def work_until_killed(store):
    lease = start(store, lease_seconds=0)
    for _ in range(3):
        store.trials.add(lease, measured())
    store.winners.promote(lease, challenger("a"), replaces=None)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_forked_worker_that_is_killed_loses_nothing(store):
    process = multiprocessing.get_context("fork").Process(target=work_until_killed, args=(store,))
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL
    job = store.queue.claim(ZEN).job
    assert (job.attempt, job.trials, store.artifacts.get(job.best.artifact)) == (2, 3, b"code of a")
