import pytest
from fastapi.testclient import TestClient

from loopwright_service import create_app
from tests.service.support import GRAVITON, HASWELL, JOB, RENAMED, RENAMED_SCHEDULE, ZEN, problem, tune


def post(client, route, **fields):
    return client.post(f"/v1/kernels/{route}", json=JOB | fields)


def served(client, **fields):
    kernel = post(client, "resolve", **fields).json()
    return kernel["artifact"], kernel["held"]


def revoke(client, **subject):
    return client.post("/v1/revocations", json={"reason": "it is <wrong>"} | subject)


@pytest.fixture
def wins(client, store):
    return [tune(client, store, code=code).artifact for code in (b"first", b"second", b"third")]


def test_the_history_is_paged_in_the_callers_names(client, store, wins):
    store.signatures.put(wins[2], "signed")
    page = post(client, "history", source=RENAMED, limit=2).json()
    rest = post(client, "history", source=RENAMED, cursor=page["next"]).json()
    items = [(each["artifact"], each["state"], each["signature"]) for each in page["items"] + rest["items"]]
    assert items == [(wins[2], "present", "signed"), (wins[1], "replaced", None), (wins[0], "replaced", None)]
    assert (rest["items"][0]["schedule"], rest["next"]) == (RENAMED_SCHEDULE, None)
    assert post(client, "resolve").json()["signature"] == "signed"
    assert client.get(f"/v1/artifacts/{wins[2]}").headers["loopwright-signature"] == "signed"
    assert client.get("/v1/kernels").json()["items"] == post(client, "history").json()["items"][:1]
    assert "no size 'Q'" in problem(post(client, "history", sizes={"Q": 1}), 422)["detail"]


def test_a_rollback_shows_at_once_on_every_chip_and_a_release_keeps_it(client, store, wins):
    store.workers.register(ZEN)
    other = tune(client, store, HASWELL, code=b"haswell").artifact
    assert served(client) == (wins[2], False)
    assert post(client, "rollback").json()["artifact"] == wins[1]
    assert served(client) == served(client, chip=HASWELL.chip) == (wins[1], True)
    assert [each["artifact"] for each in client.get("/v1/kernels?held=true").json()["items"]] == [wins[1]]
    assert post(client, "release").json() == post(client, "release").json()
    assert (served(client), served(client, chip=HASWELL.chip)) == ((wins[1], False), (other, False))
    assert post(client, "rollback", artifact=f" {wins[0].upper()}\n").json()["artifact"] == wins[0]


def test_a_held_range_is_served_before_exact_sizes_and_is_rolled_back_by_its_own_key(client, store):
    ranged = {"M": {"min": 1, "max": 64}, "N": 16}
    first = tune(client, store, code=b"first", sizes=ranged).artifact
    tune(client, store, code=b"second", sizes=ranged)
    assert "M=1..64" in problem(post(client, "rollback"), 404)["detail"]
    exact = tune(client, store, code=b"exact").artifact
    post(client, "rollback", sizes=ranged)
    assert served(client) == (first, True)
    post(client, "release", sizes=ranged)
    assert served(client) == (exact, False)


def test_a_rollback_that_cannot_be_done_says_why_and_changes_nothing(client, store):
    assert "never had a winner" in problem(post(client, "rollback"), 404)["detail"]
    revoked, present = (tune(client, store, code=code).artifact for code in (b"first", b"second"))
    foreign = tune(client, store, GRAVITON, code=b"other", sizes={"M": 1, "N": 1}).artifact
    revoke(client, artifact=revoked)
    assert "no earlier winner" in problem(post(client, "rollback"), 409)["detail"]
    assert "is revoked" in problem(post(client, "rollback", artifact=revoked), 410)["detail"]
    assert "never won for this key" in problem(post(client, "rollback", artifact=foreign), 404)["detail"]
    assert served(client) == (present, False)


def test_a_revoked_artifact_is_gone_and_the_one_before_it_is_served(client, wins):
    revocation = revoke(client, artifact=wins[2]).json()
    assert served(client) == (wins[1], False)
    path = f"/v1/artifacts/{wins[2]}"
    assert "it is <wrong>" in problem(client.get(path, headers={"If-None-Match": "*"}), 410)["detail"]
    assert client.head(path).status_code == 410
    assert client.get("/v1/revocations").json() == {"items": [revocation], "next": None}


def test_with_its_version_revoked_a_key_is_a_miss(client, wins):
    assert revoke(client, compiler_version="1.0").json()["unseated"] == 1
    assert [client.get(f"/v1/artifacts/{artifact}").status_code for artifact in wins] == 3 * [410]
    problem(post(client, "resolve", queue=False), 404)
    assert post(client, "resolve").json()["state"] == "queued"
    assert {each["state"] for each in post(client, "history").json()["items"]} == {"revoked"}


@pytest.mark.parametrize(
    ("subject", "status"),
    [
        ({}, 422),
        ({"artifact": "0" * 64, "compiler_version": "1"}, 422),
        ({"artifact": "abc"}, 422),
        ({"artifact": "0" * 64}, 404),
    ],
)
def test_a_revocation_needs_one_subject_that_exists(client, subject, status):
    problem(revoke(client, **subject), status)
    assert client.get("/v1/revocations").json()["items"] == []


def test_a_reader_is_served_but_queues_nothing(client, store):
    tune(client, store, sizes={"M": {"min": 1, "max": 64}, "N": 16})
    before = store.jobs.page()
    with TestClient(create_app(store)) as reader:
        reader.headers["Authorization"] = f"Bearer {store.tokens.create('reader', 'read')[1]}"
        assert post(reader, "resolve", exact_sizes=True).json()["tuning"] is None
        problem(post(reader, "resolve", threads=3, queue=False), 404)
        assert "scope submit" in problem(post(reader, "resolve", threads=3), 403)["detail"]
    assert store.jobs.page() == before
