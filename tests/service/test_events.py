"""Streams of events, from a real server in a thread: the test client would wait for their end."""

import json
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest
from fastapi.testclient import TestClient

from loopwright_service import create_app, events, polling
from loopwright_store import Store, TrialResult
from loopwright_store.jobs import Jobs
from tests.client.support import eventually
from tests.service.support import JOB, SCHEDULE, ZEN, problem, publish
from tests.service.threaded import serving


@dataclass
class Event:
    name: str
    id: str
    data: dict


def parse(lines):
    fields = {}
    for line in lines:
        if line:
            name, _, fields[name] = line.partition(": ")
        elif "data" in fields:
            yield Event(fields["event"], fields["id"], json.loads(fields.pop("data")))


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(polling, "_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(events, "_PAGE_TRIALS", 3)


@contextmanager
def listening(http, path, last_id=None):
    with http.stream("GET", path, headers={"Last-Event-ID": last_id} if last_id else {}) as response:
        assert (response.status_code, response.headers["content-type"].split(";")[0]) == (200, "text/event-stream")
        yield parse(response.iter_lines())


def start(http, store):
    job = http.post("/v1/jobs", json=JOB).json()["id"]
    return store.queue.claim(ZEN, job_id=job, lease_seconds=600), f"/v1/jobs/{job}/events"


def add_trials(store, lease, count):
    for _ in range(count):
        store.trials.add(lease, TrialResult("", {}, "crashed", detail="two\nlines"))


def numbers(heard):
    return [event.data["number"] for event in heard if event.name == "trial"]


def test_listeners_get_each_trial_once_whenever_they_join_and_end_with_the_job(database_url):
    with Store(database_url) as store, serving(store) as (_, http), ExitStack() as stack:
        lease, path = start(http, store)
        streams = []
        for count in (1, 8, 0, 2):
            streams.append(stack.enter_context(listening(http, path)))
            add_trials(store, lease, count)
        publish(store, lease)
        store.queue.finish(lease)
        for stream in streams:
            heard = list(stream)
            assert numbers(heard) == list(range(1, 13))
            assert len({event.id for event in heard}) == len(heard)
            assert (heard[-1].name, heard[-1].data) == ("job", http.get(path.removesuffix("/events")).json())
            assert heard[-1].data["best"]["schedule"] == SCHEDULE
            for place, event in enumerate(heard):
                assert event.name == "trial" or event.data["trials"] == len(numbers(heard[:place]))


def test_a_stream_resumes_after_any_event_on_any_server(database_url):
    with Store(database_url) as store, TestClient(create_app(store)) as client:
        lease, path = start(client, store)
        add_trials(store, lease, 7)
        with serving(store) as (_, http), listening(http, path) as stream:
            early = [next(stream) for _ in range(8)]
        assert (early[-1].name, early[-1].data["state"], early[0].data["detail"]) == ("job", "running", "two\nlines")
        add_trials(store, lease, 1)
        store.jobs.cancel(lease.job.id)

        def after(last_id):
            return client.get(path, headers={"Last-Event-ID": last_id})

        whole = list(parse(client.get(path).iter_lines()))
        assert numbers(whole) == list(range(1, 9))
        for place, event in enumerate(whole[:-1], 1):
            assert list(parse(after(event.id).iter_lines())) == whole[place:]
        assert list(parse(after(early[-1].id).iter_lines())) == whole[7:]
        assert (after(whole[-1].id).status_code, after(whole[-1].id).content) == (204, b"")
        for unknown in ("9", "-1", "x", "9" * 30):
            assert "Last-Event-ID" in problem(after(unknown), 422)["detail"]
        problem(client.get("/v1/jobs/nothing/events"), 404)


def test_a_job_whose_trials_were_removed_still_gives_its_end(client, store):
    lease, path = start(client, store)
    add_trials(store, lease, 4)
    publish(store, lease)
    add_trials(store, lease, 1)
    store.queue.finish(lease)
    store.garbage.collect(0)
    heard = list(parse(client.get(path).iter_lines()))
    assert (numbers(heard), heard[-1].data["state"]) == ([5], "succeeded")


def test_an_unchanged_job_is_not_sent_again_but_the_connection_is_kept_alive(store, monkeypatch):
    monkeypatch.setattr("fastapi.routing._PING_INTERVAL", 0.1)
    with serving(store) as (_, http):
        _, path = start(http, store)
        with listening(http, path) as stream:
            last_id = next(stream).id
        with http.stream("GET", path, headers={"Last-Event-ID": last_id}) as response:
            lines = response.iter_lines()
            assert [next(lines) for _ in range(6)] == [": ping", ""] * 3


def test_many_listeners_share_one_poll_which_ends_with_the_last(store, monkeypatch):
    with serving(store) as (server, http):
        _, path = start(http, store)
        polls = server.config.app.state.polls._polls
        with ExitStack() as stack:
            streams = [stack.enter_context(listening(http, path)) for _ in range(50)]  # More than there are threads.
            assert {next(stream).name for stream in streams} == {"job"}
            readers, read = [], Jobs.get
            monkeypatch.setattr(Jobs, "get", lambda *arguments: readers.append(len(polls)) or read(*arguments))
            eventually(lambda: len(readers) > 3)
            assert set(readers) == {1}
            assert http.get("/v1/jobs").status_code == 200
        eventually(lambda: not polls)


@pytest.mark.parametrize("cause", ["shutdown", "revocation", "first token"])
def test_streams_end_once_they_may_not_go_on(store, cause):
    with serving(store) as (server, http), ExitStack() as stack:
        _, path = start(http, store)
        if cause == "revocation":
            token, secret = store.tokens.create("mine", "read")
            http.headers["Authorization"] = f"Bearer {secret}"
        streams = [stack.enter_context(listening(http, each)) for each in (path, "/ui/jobs", "/ui/fleet")]
        assert [next(stream).name for stream in streams] == ["job", "snapshot", "snapshot"]
        if cause == "shutdown":
            server.should_exit = True
        elif cause == "revocation":
            store.tokens.revoke(token.id)
        else:
            store.tokens.create("theirs", "read")
        assert [list(stream) for stream in streams] == [[], [], []]


def test_the_list_of_jobs_comes_again_only_when_it_has_changed(store):
    with serving(store) as (_, http):
        lease, _ = start(http, store)
        with listening(http, "/ui/jobs?name=SUM") as stream:
            first = next(stream)
        with listening(http, "/ui/jobs?name=SUM", first.id) as stream:
            store.jobs.cancel(lease.job.id)
            second = next(stream)
    assert [each.data["items"][0]["state"] for each in (first, second)] == ["running", "cancelled"]
    assert second.data["states"] == {"cancelled": 1}
