"""Jobs and winners through `lw.Client`, and what it does when requests go wrong."""

import time

import httpx
import numpy as np
import pytest

import loopwright as lw
from loopwright._client import connection
from tests.client.serving.support import DENSE, PLAIN, VECTORS, assert_right, dead_end, integers, key


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between tries, which are skipped."""
    taken, clock = [], type("Clock", (), {"monotonic": time.monotonic, "time": time.time})
    clock.sleep = taken.append
    monkeypatch.setattr(connection, "time", clock)
    return taken


def refusing(status, **headers):
    return lambda *_: httpx.Response(status, json={"detail": f"refused with {status}"}, headers=headers)


def losing_the_answer(request, pass_on):
    pass_on(request)


def test_a_job_carries_the_whole_key_and_can_be_listed_and_cancelled(service, client):
    sizes = {"M": {"min": 1, "max": 9, "values": [3], "weights": [2]}, "N": np.int64(201), "K": "16"}
    job = client.submit(
        DENSE,
        sizes,
        "cpu:aarch64",
        "W",
        threads=3,
        numerics="fixed",
        budget="1m",
        ranges={"X": (np.float32(0.5), 2)},
        inputs={"W": integers(201, 16)},
        seed=5,
    )
    assert (job.state, job.done, job.name, job.artifact, job.budget_seconds) == ("queued", False, "dense", None, 60)
    assert job.sizes == {"M": (1, 9), "N": 201, "K": 16}
    assert (job.target, job.threads, job.constant, job.numerics) == ("cpu:aarch64", 3, ("W",), "fixed")
    (stored,) = service.jobs_of(201)
    assert (stored.weights, stored.has_inputs, stored.search) == ({"M": {3: 2}}, True, {"seed": 5})
    assert job in client.jobs(state="queued", operator=job.operator)
    with pytest.raises(TimeoutError, match="waiting for a worker for cpu:aarch64"):
        client.wait(job, timeout=0.1)
    assert client.cancel(job.id).state == client.wait(job).state == client.job(job.id).state == "cancelled"
    with pytest.raises(lw.TuningError, match="has no kernel: it is cancelled"):
        client.fetch(job)


def test_lists_go_on_past_a_page(service, gate):
    def two_at_a_time(request, pass_on):
        request.url = request.url.copy_add_param("limit", 2)
        return pass_on(request)

    with lw.Client(gate.url) as client:
        ids = [client.submit("lib:softmax", {"M": 1, "N": n}).id for n in range(1, 6)]
        operator, gate.always = client.job(ids[0]).operator, two_at_a_time
        assert [job.id for job in client.jobs(operator=operator)] == ids[::-1]


def test_history_rollback_release_and_fetch(service, client):
    assert (client.resolve(**key(202)), client.history(**key(202)), service.jobs_of(202)) == (None, [], [])
    first, second = service.publish(key(202), PLAIN), service.publish(key(202), VECTORS)
    history = client.history(**key(202))
    assert [(each.artifact, each.state) for each in history] == [(second, "present"), (first, "replaced")]
    assert client.resolve(**key(202)) == history[0]
    held = client.rollback(**key(202), artifact=first.upper())
    assert (held.artifact, held.held, client.resolve(**key(202)).held) == (first, True, True)
    assert not client.release(**key(202)).held
    for name in (history[0], second, history[0].job, client.job(history[0].job)):
        assert client.fetch(name).artifact == second
    assert_right(client.fetch(first), 202)
    with lw.Client(retries=0) as offline:
        assert offline.fetch(first).artifact == first


def test_the_service_s_refusals_keep_their_cause(client):
    with pytest.raises(lw.OperatorError, match=r"^line 2, column \d+: `V` is not defined") as caught:
        client.submit(**key(1) | {"source": DENSE.replace("W[j", "V[j")})
    assert caught.value.line == 2
    with pytest.raises(lw.ServiceError, match="there is no job 'a b"):
        client.job("a b?c#d")
    with pytest.raises(lw.ServiceError, match="there is no artifact"):
        client.fetch("0" * 64)
    with pytest.raises(lw.ServiceError, match="priority"):
        client.submit(**key(1), priority=10**6)


def test_a_submission_whose_answer_is_lost_makes_one_job_even_if_that_has_ended(service, gate, pauses):
    def cancelling_first(request, pass_on):
        service.store.jobs.cancel(pass_on(request).json()["id"])

    gate.faults = [cancelling_first, refusing(502)]
    with lw.Client(gate.url) as client:
        job = client.submit(**key(203))
        assert (job.state, len(service.jobs_of(203)), len(pauses)) == ("cancelled", 1, 2)
        assert client.submit(**key(203)).id != job.id


def test_a_rollback_whose_answer_is_lost_is_not_made_twice(service, gate, pauses):
    winners = [service.publish(key(204), schedule) for schedule in (PLAIN, VECTORS, None)]
    gate.faults = [refusing(503), losing_the_answer]
    with lw.Client(gate.url) as client:
        with pytest.raises(lw.ServiceError, match="cannot reach"):
            client.rollback(**key(204))
        assert (len(gate.seen), client.resolve(**key(204)).artifact) == (2, winners[1])


def test_retries_wait_as_told_and_give_up(gate, pauses):
    with lw.Client(gate.url, retries=2, timeout=60) as client:
        gate.faults = [refusing(429, **{"Retry-After": "7"}), refusing(503, **{"Retry-After": "soon"})]
        assert client.resolve(**key(205)) is None
        assert 7 < pauses[0] < 8 and pauses[1] < 1
        for fault, tries in [(refusing(503), 3), (refusing(429, **{"Retry-After": "61"}), 1), (refusing(500), 1)]:
            gate.always, gate.seen = fault, []
            with pytest.raises(lw.ServiceError, match="refused with"):
                client.resolve(**key(205))
            assert len(gate.seen) == tries


def test_waiting_for_a_job_outlasts_an_outage(gate):
    with lw.Client(gate.url, retries=0) as client:
        job = client.cancel(client.submit(**key(206)))
        gate.faults = [losing_the_answer, refusing(503)]
        assert client.wait(job.id).state == "cancelled"


def test_a_service_that_hangs_or_is_something_else_is_an_error(gate):
    with dead_end(hangs=True) as url, pytest.raises(lw.ServiceError, match="did not answer in time"):
        lw.Client(url, timeout=0.1).job("some")
    for response in (httpx.Response(200, text="<html>"), httpx.Response(200, json={"hello": 1})):
        gate.always = lambda *_, response=response: response
        with pytest.raises(lw.ServiceError, match="is the URL that of a Loopwright service"):
            lw.Client(gate.url).job("some")


def test_settings_are_read_as_people_paste_them_and_secrets_are_never_quoted(gate, down, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_URL", f" {gate.url}/\r\n")
    monkeypatch.setenv("LOOPWRIGHT_TOKEN", "\ufefflw_secret\r\n")
    monkeypatch.setenv("http_proxy", down)
    gate.always = refusing(401)
    with lw.Client() as client, pytest.raises(lw.ServiceError) as caught:
        client.job("some")
    assert gate.seen[0].headers["Authorization"] == "Bearer lw_secret"
    messages = [str(caught.value), repr(client)]
    for arguments in [("localhost:1",), (down.replace("//", "//me:secret@"),), (f"{down}?secret",), (down, "a secret")]:
        with pytest.raises(ValueError) as caught:
            lw.Client(*arguments)
        messages.append(str(caught.value))
    assert not any("secret" in message for message in messages)
