"""Schemathesis against the application in this process. For a longer run: SCHEMA_EXAMPLES=500 SCHEMA_SEED=7."""

import json
import os
from urllib.parse import quote

import pytest
import schemathesis
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from loopwright_service import create_app
from loopwright_store import Store
from tests.service.support import JOB, ZEN, tune

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_headers_conformance,
    response_schema_conformance,
]
EXAMPLES = int(os.environ.get("SCHEMA_EXAMPLES", 8))

AWKWARD = [
    "",
    "\0",
    "a\0b",
    "\ud800",
    "\U0010ffff",
    "x" * 5000,
    "9" * 30,
    -1,
    2**31,
    2**63 - 1,
    2**63,
    10**30,
    1e308,
    5e-324,
]


@pytest.fixture
def service(database_url):
    """The schema of a service with something in it, a client, and the ids that lead there."""
    with Store(database_url) as store:
        app = create_app(store)
        with TestClient(app) as client:
            store.workers.register(ZEN)
            tune(client, store, code=b"earlier")
            winner = tune(client, store)
            client.headers["Authorization"] = f"Bearer {store.tokens.create('fuzzer', 'admin')[1]}"
            ids = {"job_id": winner.job, "operator_id": winner.key.operator, "sha256": winner.artifact}
            yield schemathesis.openapi.from_dict(app.openapi()), client, ids


def operations(schema):
    # Revocations come last, since they take away what the others find.
    return sorted((each.ok() for each in schema.get_all_operations()), key=lambda each: "revocations" in each.path)


def body_fields(operation):
    document = operation.schema.raw_schema
    body = document["paths"][operation.path][operation.method].get("requestBody")
    name = body and body["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    return document["components"]["schemas"][name]["properties"] if name else {}


def sound_body(operation, ids):
    """Random text is never an operator, so without this no request would get past the parser."""
    sound = JOB | {"wait_seconds": 0, "artifact": ids["sha256"], "reason": "a test", "jobs": [JOB]}
    return {name: sound[name] for name in body_fields(operation) if name in sound}


def check(client, case):
    request = case.as_transport_kwargs(base_url="http://testserver")
    headers = {name: value for name, value in request["headers"].items() if name.lower() != "authorization"}
    content = json.dumps(request["json"]) if "json" in request else None
    response = client.request(case.method, request["url"], params=request["params"], headers=headers, content=content)
    case.validate_response(response, checks=CHECKS)
    return response.status_code


@pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)
def test_generated_requests_get_answers_within_the_schema(service):
    schema, client, ids = service
    for operation in operations(schema):
        fuzz(client, operation, ids)


def fuzz(client, operation, ids):
    cases = st.one_of([operation.as_strategy(generation_mode=mode) for mode in GenerationMode])

    @seed(int(os.environ.get("SCHEMA_SEED", 0)))
    @settings(
        max_examples=EXAMPLES,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    @given(cases, st.booleans())
    def run(case, is_grounded):
        if is_grounded:
            case.path_parameters = {name: ids[name] for name in case.path_parameters or {}}
            if isinstance(case.body, dict):
                case.body = {name: value for name, value in case.body.items() if name != "operator"}
                case.body |= sound_body(operation, ids)
        check(client, case)

    run()


def test_awkward_values_in_every_field_get_answers_within_the_schema(service):
    schema, client, ids = service
    for operation in operations(schema):
        path, body = {each.name: ids[each.name] for each in operation.path_parameters}, sound_body(operation, ids)
        sound = {"path_parameters": path} | ({"body": body, "media_type": "application/json"} if body else {})
        for value in AWKWARD:
            changes = [{"body": body | {name: value}} for name in body_fields(operation)]
            if "sizes" in body:
                sizes = [value, {"min": 1, "max": value}, {"min": 1, "max": 9, "values": [2], "weights": [value]}]
                changes += [{"body": body | {"sizes": {"M": size, "N": 4}}} for size in sizes]
                changes += [{"body": body | {"sizes": {str(value): 1}}}, {"body": body | {"constant": [value]}}]
            if value not in ("", "\ud800"):  # A URL cannot spell these.
                changes += [{"path_parameters": {name: quote(str(value))}} for name in path]
                changes += [{"query": {each.name: value}} for each in operation.query]
            for change in changes:
                check(client, operation.Case(**sound | change))
        assert check(client, operation.Case(**sound)) < 300, operation.label
