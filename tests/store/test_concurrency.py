import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor

from loopwright_store import Store
from tests.store.support import KEY, OPERATOR, ZEN, challenger, in_processes, measured, request, start, together


def open_and_submit(_, url):
    together()
    with Store(url) as store:
        store.operators.add(OPERATOR)
        together()
        return [store.jobs.submit(request(size)).id for size in range(5)]


def test_processes_that_start_at_once_migrate_once_and_share_equal_jobs(database_url):
    first, *others = in_processes(open_and_submit, database_url)
    assert others == [first] * 3
    with Store(database_url) as store:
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
