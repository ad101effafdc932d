"""Who is let in. The routes come from the application's own table, so a new one is covered as it is added."""

import asyncio
import re
import time

import pytest
from fastapi.routing import iter_route_contexts
from fastapi.testclient import TestClient

from loopwright_service import create_app, limits
from loopwright_service.keyring import Keyring
from loopwright_store import DatabaseError, Store
from loopwright_store.tokens import SCOPES, STALE_SECONDS, Tokens
from tests.service.support import JOB, problem, tune

# Load balancers and container engines send no token, and these tell only whether the service is up.
PROBES = {("GET", "/healthz"), ("GET", "/readyz")}
# A browser sends none for a page, and these files are the same for everyone.
OPEN = {*PROBES, ("GET", "/"), ("HEAD", "/"), ("GET", "/static/{path:path}")}

# Any other route needs `read` to GET, and `admin` to do more.
SCOPE_OF = {
    ("POST", "/v1/operators"): "submit",
    ("POST", "/v1/jobs"): "submit",
    ("POST", "/v1/batches"): "submit",
    ("POST", "/v1/jobs/{job_id}/cancel"): "submit",
    ("POST", "/v1/kernels/resolve"): "read",
    ("POST", "/v1/kernels/history"): "read",
    ("POST", "/ui/check"): "submit",
    ("POST", "/ui/jobs/{job_id}/longer"): "submit",
}


@pytest.fixture
def client(store):
    """Its streams end after one event."""
    with TestClient(create_app(store, is_stopping=lambda: True)) as client:
        yield client


def routes(app):
    table = [(method, route.path) for route in iter_route_contexts(app.routes) for method in route.methods or ["GET"]]
    assert {*OPEN, *SCOPE_OF, ("GET", "/openapi.json"), ("HEAD", "/v1/artifacts/{sha256}")} <= set(table)
    return table


def call(client, route, headers=None):
    method, template = route
    path = re.sub(r"\{\w+\}", "0" * 64, template).replace("{path:path}", "main.js")
    return client.request(method, path, headers=headers, json={})


def bearer(store, scope):
    return {"Authorization": f"Bearer {store.tokens.create(scope, scope)[1]}"}


def test_every_route_refuses_a_missing_wrong_or_revoked_token(client, store):
    token, secret = store.tokens.create("gone", "admin")
    live = store.tokens.create("live", "admin")[1]
    store.tokens.revoke(token.id)
    digest = store.tokens.all()[1].digest
    values = ["", "Bearer", f"Basic {live}", live, f"Bearer {live[:-1]}", f"Bearer {digest}", f"Bearer {secret}"]
    for route in routes(client.app):
        for headers in [{}, *({"Authorization": value} for value in values)]:
            response = call(client, route, headers)
            assert response.status_code == (200 if route in OPEN else 401), (route, headers)
            assert route in OPEN or response.headers["www-authenticate"].startswith("Bearer")
            assert secret not in response.text and live[:-1] not in response.text


@pytest.mark.parametrize("scope", SCOPES)
def test_every_route_refuses_a_weaker_token_and_takes_a_stronger(client, store, scope):
    headers = bearer(store, scope)
    for route in routes(client.app):
        needed = SCOPE_OF.get(route, "read" if route[0] in ("GET", "HEAD") else "admin")
        response = call(client, route, headers)
        if SCOPES.index(scope) < SCOPES.index(needed):
            assert f"the scope {needed}" in problem(response, 403)["detail"], route
        else:
            assert response.status_code in (200, 404, 422), route


def test_the_schema_says_which_routes_need_a_token(client):
    paths = client.get("/openapi.json").json()["paths"]
    assert {
        (verb.upper(), path) for path in paths for verb in paths[path] if "security" not in paths[path][verb]
    } == PROBES


def test_a_reader_gets_kernels_but_queues_nothing(client, store):
    winner = tune(client, store)
    reader = bearer(store, "read")
    time.sleep(STALE_SECONDS)
    assert client.post("/v1/kernels/resolve", json=JOB, headers=reader).json()["artifact"] == winner.artifact
    problem(client.post("/v1/kernels/resolve", json=JOB | {"sizes": {"M": 3, "N": 3}}, headers=reader), 403)
    assert len(store.jobs.page().items) == 1


def test_a_running_server_follows_the_tokens_and_never_opens_again(database_url):
    with Store(database_url) as store, TestClient(create_app(store)) as client:
        assert client.get("/v1/jobs").status_code == 200
        first, secret = store.tokens.create("first", "read")
        time.sleep(STALE_SECONDS)
        problem(client.get("/v1/jobs"), 401)
        assert client.get("/v1/jobs", headers={"Authorization": f"bearer  {secret} "}).status_code == 200
        assert client.get("/v1/jobs", headers=bearer(store, "read")).status_code == 200

        for token in store.tokens.all():
            store.tokens.revoke(token.id)
        time.sleep(STALE_SECONDS)
        for server in (client, TestClient(create_app(store))):
            problem(server.get("/v1/jobs", headers={"Authorization": f"Bearer {secret}"}), 401)
            problem(server.get("/v1/jobs"), 401)
        assert store.tokens.revoke(first.id) == store.tokens.all()[0]


def test_a_public_server_is_closed_even_on_a_database_that_has_lost_its_tokens(store):
    problem(TestClient(create_app(store, require_tokens=True)).get("/v1/jobs"), 401)


def test_nobody_is_let_in_while_the_tokens_cannot_be_read(client, store, monkeypatch):
    def fail(_):
        raise DatabaseError("no answer from db.internal")

    headers = bearer(store, "read")
    assert client.get("/ui/session", headers=headers).status_code == 200
    monkeypatch.setattr(Tokens, "all", fail)
    time.sleep(STALE_SECONDS)
    assert "db.internal" not in problem(client.get("/ui/session", headers=headers), 503)["detail"]
    assert client.get("/healthz", headers={"Host": "tuner.test"}).status_code == 200


def test_a_server_outlives_its_database_and_says_when_it_is_ready(own_postgres):
    with Store(own_postgres.url) as store, TestClient(create_app(store)) as client:
        headers = bearer(store, "read")
        own_postgres.stop("immediate")
        for path in ("/readyz", "/v1/jobs"):
            assert "127.0.0.1" not in problem(client.get(path, headers=headers), 503)["detail"]
        assert client.get("/healthz").status_code == 200
        own_postgres.start()
        assert [client.get(path, headers=headers).status_code for path in ("/readyz", "/v1/jobs")] == [200, 200]


def test_callers_who_wait_for_a_failing_database_do_not_each_try_it_in_turn(store, monkeypatch):
    tries = []

    def fail(_):
        tries.append(time.sleep(0.05))
        raise DatabaseError("no answer")

    async def crowd():
        keyring = Keyring(store, required=True)
        return await asyncio.gather(*(keyring.find("a token") for _ in range(20)), return_exceptions=True)

    monkeypatch.setattr(Tokens, "all", fail)
    assert {type(each) for each in asyncio.run(crowd())} == {DatabaseError}
    assert len(tries) == 1


def test_with_tokens_the_service_answers_to_any_name(client, store):
    foreign = {"Host": "tuner.test", "Origin": "https://proxy.test"}
    headers = bearer(store, "read") | foreign
    assert client.get("/v1/jobs", headers=headers).status_code == 200
    assert client.get("/readyz", headers=foreign).status_code == 200
    problem(client.get("/v1/jobs", headers=foreign), 401)


def test_a_known_token_costs_no_query(client, store, monkeypatch):
    headers, queries, read = bearer(store, "read"), [], Tokens.all
    monkeypatch.setattr("loopwright_service.keyring.STALE_SECONDS", 3600)
    monkeypatch.setattr(Tokens, "all", lambda tokens: queries.append(1) or read(tokens))
    assert {client.get("/ui/session", headers=headers).status_code for _ in range(20)} == {200}
    assert len(queries) == 1


@pytest.mark.parametrize(
    ("scope", "path", "status"),
    [(None, "/v1/jobs", 401), ("read", "/v1/jobs", 403), ("read", "/v1/kernels/resolve", 403)],
)
def test_the_token_is_checked_before_a_large_body_is_read(store, scope, path, status):
    headers = {"Content-Type": "application/json", "Content-Length": str(limits.BODY_BYTES)}
    headers |= bearer(store, scope) if scope else {}
    request = {"type": "http", "method": "POST", "path": path, "query_string": b""}
    request["headers"] = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    sent = []

    async def receive():
        pytest.fail("the body was read")

    async def send(message):
        sent.append(message)

    asyncio.run(create_app(store, require_tokens=True)(request, receive, send))
    assert sent[0]["status"] == status


def test_the_database_holds_no_secret(store, tmp_path):
    token, secret = store.tokens.create("a name to find", "admin")
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("store.db*"))
    assert token.name.encode() in stored
    assert secret.rpartition("_")[2].encode() not in stored


def test_an_idempotency_key_gives_its_job_again_to_the_same_token_and_body(client, store):
    mine, theirs = (bearer(store, "submit") | {"Idempotency-Key": "nightly 7"} for _ in range(2))
    first = client.post("/v1/jobs", json=JOB, headers=mine).json()["id"]
    store.jobs.cancel(first)
    again = client.post("/v1/jobs", json=JOB, headers=mine).json()
    assert (again["id"], again["state"]) == (first, "cancelled")
    assert (
        "another request" in problem(client.post("/v1/jobs", json=JOB | {"priority": 1}, headers=mine), 422)["detail"]
    )
    assert client.post("/v1/jobs", json=JOB, headers=theirs).json()["id"] != first
    problem(client.post("/v1/jobs", json=JOB, headers=mine | {"Idempotency-Key": "x" * 256}), 422)


@pytest.mark.parametrize("route", ["/v1/jobs", "/v1/kernels/resolve"])
def test_each_token_may_queue_only_so_many_jobs(client, store, monkeypatch, route):
    def ask(rows, headers):
        return client.post(route, json=JOB | {"sizes": {"M": rows, "N": 4}}, headers=headers)

    monkeypatch.setattr(limits, "QUEUED_JOBS", 2)
    mine, theirs = bearer(store, "submit"), bearer(store, "submit")
    assert [ask(rows, mine).status_code for rows in (1, 2, 2)] == [202] * 3
    refused = ask(3, mine)
    assert "limit of 2 queued jobs" in problem(refused, 429)["detail"]
    assert int(refused.headers["retry-after"]) > 0
    assert ask(3, theirs).status_code == 202
    store.jobs.cancel(store.jobs.page().items[-1].id)
    assert ask(4, mine).status_code == 202
