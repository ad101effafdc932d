"""What holds for every route. All requests here go to the application in this process."""

import json
import sqlite3
from contextlib import closing

import pytest
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loopwright_service import create_app, limits
from loopwright_service.requests import NewJob
from tests.service.support import JOB, problem

JSON = {"Content-Type": "application/json"}


def test_the_probes_answer_and_readiness_follows_the_database(client, tmp_path):
    assert client.get("/readyz").json() == {"status": "ok"}
    with closing(sqlite3.connect(tmp_path / "store.db")) as connection:
        connection.executescript("UPDATE alembic_version SET version_num = '9999'; DROP TABLE workers")
    assert "newer release" in problem(client.get("/readyz"), 503)["detail"]
    problem(client.get("/v1/workers"), 503)
    assert client.get("/healthz").json() == {"status": "ok"}


def test_the_schema_describes_errors_as_problem_documents(client):
    schema = client.get("/openapi.json").json()
    operations = [operation for path in schema["paths"].values() for operation in path.values()]
    assert {"submit_job", "resolve_kernel", "get_artifact"} <= {operation["operationId"] for operation in operations}
    for operation in operations:
        errors = [answer for status, answer in operation["responses"].items() if status >= "400"]
        assert {media for answer in errors for media in answer["content"]} == {"application/problem+json"}


@pytest.mark.parametrize("path", ["/nowhere", "/docs", "/redoc"])
def test_an_unknown_path_points_at_the_schema(client, path):
    assert "/openapi.json" in problem(client.get(path), 404)["detail"]


@pytest.mark.parametrize(("path", "allowed"), [("/v1/operators", "POST"), ("/v1/jobs", "GET, POST")])
def test_a_wrong_method_lists_the_right_ones(client, path, allowed):
    response = client.delete(path)
    problem(response, 405)
    assert response.headers["allow"] == allowed


BAD_BODIES = {
    "cut": (b'{"source": ', 400),
    "not UTF-8": (b'{"source": "\xff"}', 400),
    "surrogate": (rb'{"source": "\ud800"}', 400),
    "surrogate in a name": (rb'{"\udc00": 1}', 400),
    "NaN": (b'{"budget_seconds": NaN}', 400),
    "infinity": (b'{"budget_seconds": Infinity}', 400),
    "overflow": (b'{"source": "", "ranges": {"A": [0, 1e999]}}', 422),
    "digits": (b'{"threads": ' + b"9" * 100_000 + b"}", 400),
    "deep": (b"[" * 10_000, 400),
    "wide": (b"[" + b"[]," * 200_000 + b"[]]", 413),
    "long name": (b'{"' + b"x" * 100_000 + b'": 1}', 422),
    "many names": (json.dumps(dict.fromkeys(range(1000))).encode(), 422),
    "empty": (b"", 422),
    "null": (b"null", 422),
    "list": (b"[]", 422),
}


@pytest.mark.parametrize("route", ["/v1/operators", "/v1/jobs", "/v1/kernels/resolve"])
@pytest.mark.parametrize("case", BAD_BODIES)
def test_a_bad_body_gets_a_short_problem_document(client, route, case):
    body, status = BAD_BODIES[case]
    assert len(problem(client.post(route, content=body, headers=JSON), status)["detail"]) < 2100


def test_a_body_must_say_that_it_is_json(client):
    response = client.post("/v1/jobs", content=json.dumps(JOB), headers={"Content-Type": "text/plain"})
    assert "Content-Type: application/json" in problem(response, 415)["detail"]


def test_a_body_may_come_from_a_file_with_a_byte_order_mark(client):
    headers = {"Content-Type": "application/json; charset=utf-8"}
    assert client.post("/v1/jobs", content=json.dumps(JOB).encode("utf-8-sig"), headers=headers).status_code == 202


def test_a_body_past_the_limit_is_refused_whether_or_not_it_states_its_length(client):
    declared = client.post("/v1/jobs", content=b"{}", headers=JSON | {"Content-Length": str(limits.BODY_BYTES + 1)})
    streamed = client.post("/v1/jobs", content=iter([b" " * limits.BODY_BYTES, b"{}"]), headers=JSON)
    for response in (declared, streamed):
        assert "64 MiB" in problem(response, 413)["detail"]


_NAMES = st.sampled_from(["M", "N", "S", "A", "Scale"]) | st.text(max_size=3)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | _NAMES | st.sampled_from([2**63 - 1, 2**63, "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_NAMES, inner, max_size=3),
    max_leaves=5,
)
_SIZES = st.fixed_dictionaries({name: st.integers(0, 2**63 - 1) for name in "MNS"})


@settings(max_examples=120, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.dictionaries(st.sampled_from(list(NewJob.model_fields)), _VALUES, max_size=2)
    | st.fixed_dictionaries({"sizes": _SIZES})
)
def test_any_request_is_either_accepted_or_explained(client, fields):
    response = client.post("/v1/jobs", content=json.dumps(JOB | fields), headers=JSON)
    if response.status_code == 202:
        assert client.get(response.headers["location"]).json() == response.json()
    else:
        problem(response, 400 if "not valid JSON" in response.text else 422)


def test_a_bug_is_a_problem_document_too(store):
    app = create_app(store)
    app.get("/broken")(lambda: 1 / 0)
    with TestClient(app, raise_server_exceptions=False) as client:
        assert "ZeroDivisionError" in problem(client.get("/broken"), 500)["detail"]


@pytest.mark.parametrize("host", ["localhost", "LocalHost:8470", "127.0.0.1:8470", "[::1]:8470", "[::1]"])
def test_local_hosts_and_their_own_pages_are_served(client, host):
    assert client.get("/healthz", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


@pytest.mark.parametrize("host", ["other.test", "localhost.other.test", "localhost:80@other.test", "[::1", ""])
def test_a_foreign_host_is_refused(client, host):
    assert "Host" in problem(client.get("/healthz", headers={"Host": host}), 403)["detail"]


@pytest.mark.parametrize("origin", ["https://other.test", "null", "http://localhost:3000"])
def test_a_foreign_origin_is_refused_before_anything_happens(client, store, origin):
    response = client.post("/v1/jobs", json=JOB, headers={"Host": "localhost:8470", "Origin": origin})
    assert "Origin" in problem(response, 403)["detail"]
    assert store.jobs.page().items == ()


def test_further_host_names_can_be_allowed(store):
    with TestClient(create_app(store, hosts=["Tuner.test"])) as client:
        assert client.get("/healthz", headers={"Host": "tuner.test:8470"}).status_code == 200
