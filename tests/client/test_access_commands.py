"""`loopwright token` and `loopwright signing`, and a real server that obeys them."""

import json
import sqlite3
import stat
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from typer.testing import CliRunner

import loopwright as lw
from loopwright._cli import app
from loopwright_runtime import signing
from loopwright_runtime.artifact import Artifact
from loopwright_store import Store
from tests.client.support import MATMUL, eventually, serving

KEY = {"source": MATMUL, "sizes": {"M": 5, "K": 7, "N": 9}, "constant": ["B"]}


def run(*arguments, code=0):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout.strip() if code == 0 else result.stderr


def test_tokens_are_made_listed_and_revoked():
    assert json.loads(run("token", "list", "--json")) == {"items": []}
    secret = run("token", "create", " ci ")
    made = json.loads(run("token", "create", "ci", "--scope", "Admin, read", "--json"))
    listed = json.loads(run("token", "list", "--json"))["items"]
    assert [(each["name"], each["scope"]) for each in listed] == [("ci", "submit"), ("ci", "admin")]
    assert made == listed[1] | {"token": made["token"]}
    assert made["id"] in run("token", "list") and made["token"] not in run("token", "list")

    assert "several tokens" in run("token", "revoke", "ci", code=2)
    assert run("token", "revoke", secret) == f"revoked the token {listed[0]['id']} (ci)"
    assert json.loads(run("token", "revoke", "ci", "--json"))["id"] == made["id"]
    assert all(each["revoked_at"] for each in json.loads(run("token", "list", "--json"))["items"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["token", "create", "ci", "--scope", "root"], "read, submit, admin"),
        (["token", "create", "a\nb"], "printable"),
        (["token", "revoke", "lw_0123456789ab_hunter2"], "no token has the id or name '0123456789ab'"),
        (["signing", "show", "absent"], "cannot read the signing key absent"),
        (["signing", "show", __file__], "holds no private signing key"),
        (["signing", "show", "lwsecret1:" + "0" * 64], "not the key itself"),
        (["signing", "sign", "key"], "--unsigned"),
        (["worker", "--signing-key", "absent"], "cannot read the signing key absent"),
    ],
)
def test_a_mistake_is_explained(arguments, words):
    assert words in run(*arguments, code=2)


def test_a_private_key_is_its_owners_alone_and_is_never_overwritten():
    public = run("signing", "create", "key")
    assert stat.S_IMODE(Path("key").stat().st_mode) == 0o600
    assert "never overwritten" in run("signing", "create", "key", code=2)
    assert json.loads(run("signing", "show", "key", "--json"))["public_key"] == public


def test_a_public_server_demands_tokens_signs_its_kernels_and_logs_no_secret(postgres_url, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_DATABASE_URL", postgres_url)
    secret, public = run("token", "create", "ci"), run("signing", "create", "key")
    with serving("--host", "0.0.0.0", "--target", "cpu", "--signing-key", "key", "--log-format", "json") as (_, http):
        http.base_url = http.base_url.copy_with(host="127.0.0.1")
        http.headers["Host"] = "tuner.test"
        assert http.get("/v1/jobs").status_code == 401
        http.headers["Authorization"] = f"Bearer {secret}"
        job = http.post("/v1/jobs", json=KEY | {"budget_seconds": 0.1}).json()["id"]
        eventually(lambda: http.get(f"/v1/jobs/{job}").json()["state"] == "succeeded")

        kernel = http.post("/v1/kernels/resolve", json=KEY).json()
        download = http.get(f"/v1/artifacts/{kernel['artifact']}")
        artifact = Artifact.from_bytes(download.content)
        for fields in (kernel, signing.key_of(artifact.manifest)):
            signing.verify(public, kernel["signature"], artifact.sha256, fields)
        assert kernel["signature"] == download.headers["loopwright-signature"]
        assert kernel["signature"] == http.get(f"/v1/jobs/{job}").json()["best"]["signature"]
        assert kernel["signature"] == http.post("/v1/kernels/history", json=KEY).json()["items"][0]["signature"]

        run("token", "revoke", "ci")
        assert http.get("/v1/jobs").status_code == 401

    log = Path("log").read_text()
    events = [json.loads(line) for line in log.splitlines()]
    assert {event["logger"] for event in events if event.get("job") == job} >= {
        "loopwright.service",
        "loopwright.worker",
    }
    for hidden in (secret, Path("key").read_text().strip(), urlsplit(postgres_url).password):
        assert hidden not in log


def test_a_new_key_takes_over_only_what_the_old_one_signed(home):
    def signed_by(public):
        with Store() as store:
            signatures = store.signatures.all()
        signer = signing.read_public_keys(public)[0].id
        return {sha256 for sha256, signature in signatures.items() if signer in (signature or "")}

    good, forged, plain = (lw.build(MATMUL, "", dict.fromkeys("MKN", size)) for size in (2, 3, 4))
    old, new = run("signing", "create", "old"), run("signing", "create", "new")
    Store().close()

    def write(statement, *values):
        with closing(sqlite3.connect(next(home.glob("*.db")))) as connection, connection:
            connection.execute(statement, values)

    def plant(kernel):
        kernel.save("kernel.lwk")
        artifact = Artifact.load("kernel.lwk")
        row = artifact.sha256, artifact.to_bytes()
        write("INSERT INTO artifacts (sha256, data, compiler_version, created_at) VALUES (?, ?, '1', 0)", *row)
        return artifact.sha256

    good = plant(good)
    assert run("signing", "sign", "old", "--unsigned") == "signed 1, skipped 0"
    forged, plain = plant(forged), plant(plain)
    write("INSERT INTO signatures SELECT ?, signature FROM signatures", forged)
    outcome = json.loads(run("signing", "sign", "new", "--trust", old, "--json"))
    assert set(outcome["skipped"]) == {forged, plain}
    assert signed_by(new) == {good}
    run("signing", "sign", "new", "--unsigned")
    assert signed_by(new) == {good, plain}
