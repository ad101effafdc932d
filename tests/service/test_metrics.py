"""What Prometheus reads."""

from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from loopwright_service import create_app
from loopwright_store import DatabaseError, Store
from loopwright_store.census import Census
from tests.client.support import ROOT
from tests.service.support import JOB, ZEN, tune


def scrape(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    return {(each.name.removeprefix("loopwright_"), *each.labels.values()): each.value for each in samples}


def test_the_fleet_and_the_requests_are_counted(database_url):
    with Store(database_url) as store, TestClient(create_app(store)) as client:
        worker = store.workers.register(ZEN)
        tune(client, store)
        for fields in ({}, {}, {"target": "cuda"}, {"threads": 2}, {"threads": 3, "queue": False}, {"threads": 0}):
            client.post("/v1/kernels/resolve", json=JOB | fields)
        store.queue.claim(ZEN, worker=worker.id)
        values = scrape(client)
    outcomes = ("found", "pending", "absent", "refused", "throttled", "error")
    assert [values["resolves_total", outcome] for outcome in outcomes] == [2, 2, 1, 1, 0, 0]
    assert [values["jobs", state] for state in ("queued", "running", "succeeded", "failed")] == [1, 1, 1, 0]
    assert (values["queue_depth", "cuda"], values["queue_depth", ZEN.isa]) == (1, 0)
    assert values["queue_oldest_seconds", "cuda"] > values["queue_oldest_seconds", ZEN.isa] == 0
    assert (values["workers", ZEN.isa], values["workers_busy", ZEN.isa], values["workers", "cuda"]) == (1, 1, 0)
    assert values["http_requests_total", "POST", "/v1/jobs", "202"] == 1
    assert values["http_request_seconds_count", "POST", "/v1/kernels/resolve"] == 6


def test_no_caller_can_add_series(client):
    for number in range(5):
        client.get(f"/v1/jobs/{number}")
        client.get(f"/nowhere/{number}")
        client.request(f"VERB{number}", "/nowhere")
    counts = {name[1:]: value for name, value in scrape(client).items() if name[0] == "http_requests_total"}
    assert counts == {("GET", "/v1/jobs/{job_id}", "404"): 5, ("GET", "none", "404"): 5, ("other", "none", "404"): 5}


def test_a_bug_is_counted_and_so_is_a_database_that_fails(store, monkeypatch):
    def fail(_):
        raise DatabaseError("it is down")

    app = create_app(store)
    app.get("/broken")(lambda: 1 / 0)
    with TestClient(app, raise_server_exceptions=False) as client:
        client.get("/broken")
        assert scrape(client)["database_up",] == 1
        monkeypatch.setattr(Census, "backlogs", fail)
        values = scrape(client)
    assert (values["database_up",], values["http_requests_total", "GET", "/broken", "500"]) == (0, 1)


def test_the_manual_names_every_metric(client):
    manual = (ROOT / "docs/monitoring.md").read_text()
    names = [family.name for family in client.app.state.metrics.registry.collect()]
    assert [name for name in names if name.startswith("loopwright_") and f"`{name}" not in manual] == []
