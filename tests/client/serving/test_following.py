"""`client.kernel`, and how it follows the service."""

import gc
import itertools
import pickle
import shutil
import threading
import time
import weakref
from unittest import mock

import httpx
import numpy as np
import pytest

import loopwright as lw
from loopwright._client import process, traffic
from loopwright_compiler import COMPILER_VERSION
from tests.client.serving.support import (
    DENSE,
    PLAIN,
    ROWS,
    VECTORS,
    artifact_of,
    assert_right,
    dead_end,
    integers,
    key,
)
from tests.client.support import eventually, run_script


def apart(wanted, number):
    """Another operator with the same results, so that other tests' misses make no storm with this one's."""
    return wanted | {"source": DENSE.replace("W[j, k]", f"W[j, k + {number} * 0]")}


def test_a_miss_builds_locally_asks_for_tuning_and_takes_the_winner(service, client):
    wanted = apart(key(101), 1)
    kernel = client.kernel(**wanted, budget="2m", priority=3, ranges={"X": (0, 1)})
    assert isinstance(kernel, lw.Kernel)
    assert kernel.artifact == lw.build(**wanted).artifact
    assert_right(kernel, 101)
    (job,) = eventually(lambda: service.jobs_of(101))
    assert (job.budget_seconds, job.priority, job.key.constant, dict(job.ranges)) == (120, 3, ("W",), {"X": (0, 1)})
    winner = service.publish(wanted, VECTORS)
    eventually(lambda: kernel.artifact == winner)
    assert_right(kernel, 101)


def test_eight_threads_call_through_swaps_a_rollback_and_a_restart(service):
    wanted, weights = key(64, (1, 32)), [integers(64, 16, seed=seed) for seed in range(2)]
    batches = [integers(rows, 16, seed=rows) for rows in range(1, 33)]
    stop, faults, calls = threading.Event(), [], [0] * 8

    def call(number):
        layer, w = layers[number % 2], weights[number % 2]
        try:
            for x, expected in itertools.cycle([(x, x @ w.T) for x in batches]):
                if stop.wait(0.005):
                    return
                assert np.array_equal(layer(x), expected)
                calls[number] += 1
        except BaseException as fault:
            faults.append(fault)

    def all_call(artifact):
        eventually(lambda: faults or {kernel.artifact, *(layer.artifact for layer in layers)} == {artifact})
        before = list(calls)
        eventually(lambda: faults or all(now > then + 5 for now, then in zip(calls, before, strict=True)))
        assert not faults

    with lw.Client(service.url, poll_seconds=0.05) as client:
        kernel = client.kernel(**wanted)
        layers = [kernel.bind(W=w) for w in weights]
        threads = [threading.Thread(target=call, args=(number,)) for number in range(8)]
        try:
            for thread in threads:
                thread.start()
            all_call(kernel.artifact)
            all_call(first := service.publish(wanted, VECTORS))
            all_call(service.publish(wanted, None))
            assert client.rollback(**wanted).artifact == first
            all_call(first)
            with service.killed():
                eventually(lambda: any("cannot reach the service" in warning for warning in list(process._warned)))
                all_call(first)
            client.release(**wanted)
            all_call(service.publish(wanted, ROWS))
        finally:
            stop.set()
            for thread in threads:
                thread.join()
    assert not faults


def test_the_service_s_winner_comes_first_and_then_from_the_cache(service, client, down):
    winner = service.publish(key(102), VECTORS)
    assert client.kernel(**key(102), wait=30).artifact == winner
    with lw.Client(down, local_builds=False) as offline:
        kernel = offline.kernel(**key(102))
    assert kernel.artifact == winner
    assert_right(kernel, 102)


def test_a_service_that_hangs_delays_only_the_first_kernel(monkeypatch):
    joins = []
    monkeypatch.setattr(threading.Thread, "join", lambda _, seconds: joins.append(seconds))
    with dead_end(hangs=True) as url, lw.Client(url, timeout=3600) as client:
        for n in (1, 2, 3):
            assert_right(client.kernel(**key(n)), n)
        assert_right(client.kernel(**key(4), wait=0.25), 4)
    assert joins == [1, 1.25]


def test_an_environment_that_rules_out_any_connection_costs_only_a_warning(down, monkeypatch, caplog):
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    with lw.Client(down.replace("http", "https")) as client:
        assert_right(client.kernel(**key(1), wait=30), 1)
    assert "certificates that cannot be used" in caplog.text


def test_upgrade_off_keeps_the_kernel_and_leaves_the_winner_for_the_next_start(service, client):
    first = service.publish(key(103), PLAIN)
    kernel = client.kernel(**key(103), wait=30, upgrade=False)
    second = service.publish(key(103), VECTORS)
    client.refresh()
    assert kernel.artifact == first
    assert client.kernel(**key(103), upgrade=False).artifact == second


def test_a_winner_may_come_from_a_text_with_other_names(service, client):
    other = DENSE.replace("dense", "linear").replace("Y", "Out").replace("i,", "row,")
    kernel = client.kernel(**key(104))
    winner = service.publish(key(104) | {"source": other}, "Out.parallel(row)")
    client.refresh()
    assert (kernel.artifact, kernel.name) == (winner, "dense")
    assert_right(kernel, 104)


def test_a_covering_range_serves_only_the_sizes_asked_for_until_those_are_tuned(service, client):
    wide = service.publish(key(105, (1, 64)))
    kernel = client.kernel(**key(105, 7), wait=30)
    assert (kernel.artifact, kernel.sizes["M"]) == (wide, 7)
    assert_right(kernel, 105, 7)
    with pytest.raises(ValueError, match=r"\(8, 16\)"):
        assert_right(kernel, 105, 8)
    for calls, queued in [(0, []), (traffic.LEAST_CALLS, [7])]:
        for _ in range(calls):
            assert_right(kernel, 105, 7)
        client.refresh()
        assert [job.key.sizes["M"] for job in service.jobs_of(105) if job.is_live] == queued
    exact = service.publish(key(105, 7))
    eventually(lambda: kernel.artifact == exact)


def test_a_kernel_for_each_size_met_makes_a_few_range_jobs(service):
    with lw.Client(service.url, local_builds=False) as client:
        for m in range(1, 7):
            with pytest.raises(lw.ServiceError, match="waiting for a worker"):
                client.kernel(**apart(key(123, m), 2), wait=0)
    assert [job.key.sizes["M"] for job in service.jobs_of(123)] == [(1, 16), 3, 2, 1]


def test_a_hot_shape_does_not_bring_back_a_range_that_was_rolled_back(service, down):
    wanted = key(124, (1, 8))
    good, bad = service.publish(wanted, PLAIN), service.publish(wanted, VECTORS)
    with lw.Client(service.url, local_builds=False) as client:
        kernel = client.kernel(**wanted)
        for _ in range(20):
            assert_right(kernel, 124, 7)
        client.refresh()
        assert kernel.artifact_for(M=7) == bad
    with lw.Client(service.url, local_builds=False) as client:  # It updates the cache for the range alone.
        kernel = client.kernel(**wanted, hot_shapes=False)
        client.rollback(**wanted)
        client.refresh()
    with lw.Client(down) as offline:
        kernel = offline.kernel(**wanted)
    assert {kernel.artifact_for(M=m) for m in range(1, 9)} == {good}


@pytest.mark.parametrize(("n", "m"), [(106, None), (107, (1, 64))], ids=["symbolic", "range"])
def test_hot_shapes_are_asked_for_then_served_and_remembered(service, client, down, n, m):
    kernel, w = client.kernel(**key(n, m)), integers(n, 16)
    layer = kernel.bind(W=w)
    for rows in [*range(1, 20), *[7] * 100]:
        layer(integers(rows, 16))
    client.refresh()
    assert [(job.key.sizes["M"], job.priority) for job in service.jobs_of(n) if job.key.sizes["M"] != m] == [(7, -1)]
    general, winner = kernel.artifact, service.publish(key(n, 7), VECTORS)
    eventually(lambda: layer.artifact_for(M=7) == winner)
    assert kernel.artifact == layer.artifact_for(M=8) == general
    for rows in (7, 8):
        np.testing.assert_array_equal(layer(integers(rows, 16)), integers(rows, 16) @ w.T)
    with lw.Client(down) as offline:
        assert offline.kernel(**key(n, m)).artifact_for(M=7) == winner
    client.revoke(winner, reason="a test")
    eventually(lambda: layer.artifact_for(M=7) == general)


def test_hot_shapes_can_be_turned_off(service, client):
    kernel = client.kernel(**key(108, None), hot_shapes=False)
    for _ in range(50):
        assert_right(kernel, 108)
    client.refresh()
    assert service.jobs_of(108) == []


def test_hot_shapes_are_few_steady_and_follow_the_traffic():
    shapes = [(("M", m),) for m in range(1000)]
    counter = traffic.Traffic(0)
    counter.add(dict.fromkeys(shapes, 100), 1)
    assert counter.hot([]) == []
    counter.add({shapes[m]: 10**6 + m for m in range(6)}, 2)
    assert (hot := counter.hot([])) == shapes[5:1:-1]
    counter.add({shapes[0]: 10**5}, 3)
    assert set(counter.hot(hot)) == set(hot)
    counter.add({shapes[9]: 1000}, 3600)
    assert counter.hot(hot) == [shapes[9], *hot[:3]]


def test_a_revoked_winner_gives_way_to_the_one_before_and_then_to_a_local_build(service, client, down):
    default, better = service.publish(key(109), None), service.publish(key(109), VECTORS)
    kernel = client.kernel(**key(109), wait=30)
    assert kernel.artifact == better
    client.revoke(better, reason="too clever")
    eventually(lambda: kernel.artifact == default)
    client.revoke(default, reason="wrong")
    # The default schedule would give the revoked artifact again.
    eventually(lambda: kernel.artifact != default)
    assert kernel.schedule.strip()  # Plain loops would be an outage.
    assert_right(kernel, 109)
    with lw.Client(down) as restarted:
        assert restarted.kernel(**key(109)).artifact == kernel.artifact
    with pytest.raises(lw.ArtifactError, match="too clever"):
        client.fetch(better)
    with lw.Client(service.url, cache="new") as newcomer:
        built = newcomer.kernel(**key(109), wait=0)
        newcomer.refresh()
    assert built.artifact == kernel.artifact


def test_a_revoked_compiler_builds_no_stand_in(service, gate, caplog):
    def listing_this_compiler(request, pass_on):
        is_list = (request.method, request.url.path) == ("GET", "/v1/revocations")
        listing = {"items": [{"artifact": None, "compiler_version": COMPILER_VERSION}], "next": None}
        return httpx.Response(200, json=listing) if is_list else pass_on(request)

    # Revoking it for real would spoil the service for the other tests.
    winner, gate.always = service.publish(key(125), VECTORS), listing_this_compiler
    with lw.Client(gate.url) as client:
        kernel, frozen = (client.kernel(**key(125), wait=30, upgrade=upgrade) for upgrade in (True, False))
        client.revoke(winner, reason="a test")
        client.refresh()
    assert kernel.artifact == frozen.artifact == winner
    for cause in ("for want of another", "since upgrade=False"):
        assert f"still runs the revoked artifact {winner[:12]}, {cause}" in caplog.text


def test_without_local_builds_a_revoked_kernel_runs_on_but_is_not_loaded_again(service, down, caplog):
    winner = service.publish(key(110))
    with lw.Client(service.url, local_builds=False) as client:
        kernel = client.kernel(**key(110))
        client.revoke(winner, reason="a test")
        client.refresh()
    assert_right(kernel, 110)
    assert f"still runs the revoked artifact {winner[:12]}" in caplog.text
    with lw.Client(down, local_builds=False, retries=0) as restarted, pytest.raises(lw.ServiceError, match="reach"):
        restarted.kernel(**key(110))


def test_a_revoked_kernel_goes_even_if_the_next_winner_is_unusable(service, client):
    service.publish(key(121), artifact=artifact_of(key(1), PLAIN))
    winner = service.publish(key(121), VECTORS)
    kernel = client.kernel(**key(121), wait=30)
    assert kernel.artifact == winner
    client.revoke(winner, reason="a test")
    eventually(lambda: kernel.artifact == artifact_of(key(121), None).sha256)


def test_what_runs_is_put_back_in_a_cache_that_lost_it(service, home):
    winner = service.publish(key(122), VECTORS)
    with lw.Client(service.url, local_builds=False, poll_seconds=3600) as client:
        kernel = client.kernel(**key(122))
        shutil.rmtree(home, ignore_errors=True)
        client.refresh()
    assert lw.Client(local_builds=False).kernel(**key(122)).artifact == kernel.artifact == winner


def test_a_service_that_lost_its_database_takes_no_kernel_away(service, gate):
    winner = service.publish(key(111), VECTORS)
    with lw.Client(gate.url) as client:
        kernel = client.kernel(**key(111), wait=30)
        gate.always = lambda *_: httpx.Response(404, json={"detail": "there is none"})
        client.refresh()
    assert kernel.artifact == winner


@pytest.mark.parametrize(
    ("n", "change", "cause"),
    [
        (112, {"sizes": {"M": 5, "N": 112, "K": 16}}, "was built for K=16 M=5 N=112"),
        (113, {"source": DENSE.replace("] * W", "] + W")}, "was built for another operator"),
        (114, {"constant": []}, "not for K=16 M=4 N=114"),
        (115, {"numerics": "fixed"}, "numerics fixed, not for"),
    ],
)
def test_a_winner_of_another_key_is_refused(service, client, caplog, n, change, cause):
    service.publish(key(n), artifact=artifact_of(key(n) | change, PLAIN))
    kernel = client.kernel(**key(n), wait=30)
    assert kernel.artifact == lw.build(**key(n)).artifact
    assert cause in caplog.text
    with pytest.raises(lw.ArtifactError, match=cause):
        client.refresh()
    assert_right(kernel, n)


def test_one_kernel_s_bad_winner_does_not_keep_a_refresh_from_the_others(service):
    for n in (126, 127):
        service.publish(key(n))
    with lw.Client(service.url, local_builds=False) as client:
        kernels = [client.kernel(**key(n)) for n in (126, 127)]
        service.publish(key(126), artifact=artifact_of(key(1), PLAIN))
        winner = service.publish(key(127), VECTORS)
        with pytest.raises(lw.ArtifactError, match="was built for"):
            client.refresh()
    assert kernels[1].artifact == winner


def test_two_polls_that_overlap_leave_the_later_one_s_winner(service, gate):
    def overtaken(request, pass_on):
        """The poll before ends while this one is under way."""
        release.set()
        earlier.join()
        return pass_on(request)

    def held_up(request, pass_on):
        arrived.set()
        release.wait(60)
        return pass_on(request)

    arrived, release = threading.Event(), threading.Event()
    service.publish(key(129))
    with lw.Client(gate.url, local_builds=False, poll_seconds=3600) as client:
        with mock.patch.object(client._follower, "_run"):
            kernel = client.kernel(**key(129))
        winner, gate.faults = service.publish(key(129), VECTORS), [held_up, overtaken]
        (earlier := threading.Thread(target=client.refresh)).start()
        arrived.wait(60)
        client.refresh()
    assert kernel.artifact == winner


def test_closing_during_a_poll_warns_of_nothing(service, gate, caplog):
    def closing(*_):
        client.close()

    service.publish(key(128))
    before, client = set(threading.enumerate()), lw.Client(gate.url, local_builds=False, poll_seconds=0.05)
    kernel, gate.always = client.kernel(**key(128)), closing
    eventually(lambda: process.THREAD_NAME not in {thread.name for thread in set(threading.enumerate()) - before})
    assert_right(kernel, 128)
    assert "cannot reach" not in caplog.text


def test_polls_only_look_and_a_full_queue_is_left_alone_for_as_long_as_it_says(service, gate, caplog):
    gate.faults = [lambda *_: httpx.Response(429, json={"detail": "the queue is full"}, headers={"Retry-After": "900"})]
    with lw.Client(gate.url, poll_seconds=0.05) as client:
        kernel = client.kernel(**key(116))
        eventually(lambda: len(gate.seen) > 4)
        assert service.jobs_of(116) == []
        assert caplog.text.count("the queue is full") == 1
        winner = service.publish(key(116))
        eventually(lambda: kernel.artifact == winner)


def test_bound_kernels_keep_following_without_their_client_and_the_thread_ends_with_them(service):
    before = set(threading.enumerate())
    layer = lw.Client(service.url, poll_seconds=0.05).kernel(**key(117), wait=0).bind(W=integers(117, 16))
    (thread,) = set(threading.enumerate()) - before
    gc.collect()
    winner = service.publish(key(117))
    eventually(lambda: layer.artifact == winner)
    reference, layer = weakref.ref(layer), None
    eventually(lambda: gc.collect() >= 0 and reference() is None and not thread.is_alive())


def test_closing_stops_the_swaps_and_a_pickle_is_a_snapshot(service, client):
    kernel = client.kernel(**key(118))
    copy, built = pickle.loads(pickle.dumps(kernel)), kernel.artifact
    winner = service.publish(key(118))
    eventually(lambda: kernel.artifact == winner)
    client.close()
    service.publish(key(118), VECTORS)
    time.sleep(0.2)
    assert (kernel.artifact, copy.artifact) == (winner, built)
    assert_right(kernel, 118)
    assert_right(copy, 118)


def test_a_warm_start_imports_little_forked_children_follow_and_the_exit_is_clean(service, client):
    first, second = service.publish(key(119), PLAIN), service.publish(key(119), VECTORS)
    client.kernel(**key(119), wait=30)
    client.close()
    client.rollback(**key(119))
    script = f"""
        import os, sys, threading, time, warnings
        import numpy as np
        import loopwright as lw
        from loopwright._client import follower, process

        warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
        follower._FIRST_PAUSE_SECONDS = 3600
        with lw.Client({service.url!r}, poll_seconds=3600) as client:
            x = np.ones((4, 16), np.float32)
            kernel = client.kernel(**{key(119)!r})
            kernel(x, np.ones((119, 16), np.float32))
        print(sorted({{"httpx", "loopwright_compiler", "loopwright_tuner", "cryptography"}} & set(sys.modules)))
        print(kernel.artifact, flush=True)

        class Watcher:
            def find_spec(self, name, *_):
                if threading.current_thread().name == process.THREAD_NAME and not process._busy._is_owned():
                    print("a fork could cut short the import of", name)

        sys.meta_path.insert(0, Watcher())
        layer = lw.Client({service.url!r}, poll_seconds=0.01).kernel(**{key(119)!r})
        layer = layer.bind(W=np.ones((119, 16), np.float32))
        children = []
        for _ in range(3):  # Some forks fall in the parent's import of httpx.
            time.sleep(0.02)
            if not (child := os.fork()):
                deadline = time.monotonic() + 60
                while layer.artifact != {first!r} and time.monotonic() < deadline:
                    time.sleep(0.01)
                sys.exit(0 if layer.artifact == {first!r} and (layer(x) == 16).all() else 1)
            children.append(child)
        print([os.waitpid(child, 0)[1] for child in children])
    """
    assert run_script(script).split("\n") == ["[]", second, "[0, 0, 0]", ""]


def test_a_gpu_kernel_is_swapped_with_its_weights(service, client, gpu):
    wanted, x, w = key(120, target="cuda"), integers(4, 16), integers(120, 16)
    layer = client.kernel(**wanted).bind(W=w)
    np.testing.assert_array_equal(layer(x), x @ w.T)
    winner = service.publish(wanted, 'Y.bind(i, "blockIdx.x")\nY.bind(j, "threadIdx.x")')
    eventually(lambda: layer.artifact == winner)
    np.testing.assert_array_equal(layer(x), x @ w.T)


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"source": "def f("}, lw.OperatorError, "line 1"),
        ({"source": "lib:sofmax"}, lw.OperatorError, "lib:softmax"),
        ({"source": b"text"}, TypeError, "operator's text"),
        ({"sizes": {"Q": 1}}, lw.OperatorError, "no size 'Q'"),
        ({"sizes": {"M": (9, 1)}}, lw.OperatorError, "the size M has the empty range"),
        ({"constant": ["V"]}, lw.OperatorError, "cannot be constant"),
        ({"numerics": "exact"}, ValueError, "numerics"),
        ({"target": "sim"}, lw.TargetError, "lw.build"),
        ({"budget": "soon"}, ValueError, "not a time"),
        ({"wait": -1}, ValueError, "wait"),
    ],
)
def test_a_mistake_is_raised_at_once_with_no_service(change, error, cause):
    with lw.Client() as client, pytest.raises(error, match=cause):
        client.kernel(**key(1) | change)
