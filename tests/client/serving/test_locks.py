"""Lock files, and the commands that speak to the service."""

import json
import shutil
import subprocess
import sys
from os import environ
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import loopwright as lw
from loopwright._cli import app
from loopwright_runtime.signing import PrivateKey
from tests.client.serving.support import DENSE, PLAIN, ROWS, VECTORS, Service, assert_right, integers, key
from tests.client.support import code_blocks

LOCK = Path("loopwright.lock")


@pytest.fixture
def run(service, home, monkeypatch):
    """Runs a command for the service. No other client has a URL."""
    Path("dense.op").write_text(DENSE)
    monkeypatch.delenv("LOOPWRIGHT_URL")

    def command(line, code=0):
        result = CliRunner().invoke(app, [*line.split(), "--url", service.url], catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in line else result.output

    return command


def flags(n, m=4):
    return f"dense.op --size M={m} N={n} K=16 --constant W"


def pins():
    return [entry["artifact"] for entry in json.loads(LOCK.read_bytes())["kernels"]]


def test_a_deployment_fetches_ahead_and_runs_what_is_pinned_with_no_service(service, client, run, home):
    winners = [service.publish(key(401), VECTORS), service.publish(key(402, (1, 8)), ROWS)]
    client.kernel(**key(402, (1, 8)))
    client.kernel(**key(401))
    client.write_lock(LOCK)
    client.close()
    assert sorted(pins()) == sorted(winners)
    shutil.rmtree(home)
    service.publish(key(401), PLAIN)

    with pytest.raises(lw.ArtifactError, match="run: loopwright fetch --lock"):
        lw.Client(lock=LOCK).kernel(**key(401))
    assert len(run(f"fetch --lock {LOCK} --json")["kernels"]) == 2
    pinned = lw.Client(lock=LOCK)
    for n, m, winner in [(401, 4, winners[0]), (402, 3, winners[1])]:
        kernel = pinned.kernel(**key(n, m) | {"source": f"# Only a comment differs.\n{DENSE}"})
        assert kernel.artifact == winner
        assert_right(kernel, n, m)
    for wanted in (key(402, 9), key(402, None), key(401, numerics="fixed"), key(401, threads=77)):
        with pytest.raises(lw.ArtifactError, match=r"pins no kernel.*it has \(K=16.*local_builds=True"):
            pinned.kernel(**wanted)
    assert_right(lw.Client(lock=LOCK, local_builds=True).kernel(**key(402, 9)), 402, 9)


def test_hot_shapes_are_pinned_too(service, client):
    whole, hot = service.publish(key(403, (1, 8))), service.publish(key(403, 2), VECTORS)
    layer = client.kernel(**key(403, (1, 8)), wait=30).bind(W=integers(403, 16))
    for rows in (2, 3) * 50:
        layer(integers(rows, 16))
    client.refresh()
    client.write_lock(LOCK)
    assert pins() == [whole, hot]
    kernel = lw.Client(lock=LOCK).kernel(**key(403, (1, 8)))
    assert (kernel.artifact, kernel.artifact_for(M=2), kernel.artifact_for(M=3)) == (whole, hot, whole)


def test_an_entry_s_artifact_serves_only_that_entry_s_sizes(service, run):
    old = service.publish(key(412, (1, 8)))
    run(f"lock {flags(412, 7)}")
    new = service.publish(key(412, (1, 8)), VECTORS)
    run(f"lock {flags(412, '1..8')}")
    kernel = lw.Client(lock=LOCK).kernel(**key(412, (1, 8)))
    assert [kernel.artifact_for(M=m) for m in (6, 7, 8)] == [new, old, new]


def test_a_lock_without_signatures_fails_when_fetched_and_not_when_deployed(service, run, home):
    signer = PrivateKey.generate()
    service.publish(key(413), signer=signer)
    (entry,) = run(f"lock {flags(413)} --json")["kernels"]
    LOCK.write_text(json.dumps({"format_version": 1, "kernels": [entry | {"signature": None}]}))
    shutil.rmtree(home)
    assert "is not signed" in run(f"fetch --lock {LOCK} --public-key {signer.public}", 1)


def test_a_lock_is_not_written_while_a_kernel_is_missing(service):
    LOCK.write_text("as it was")
    with lw.Client(service.url, timeout=1) as client, pytest.raises(lw.ServiceError, match="waiting for a worker"):
        client.kernel(**key(404), wait=0)
        client.write_lock(LOCK)
    assert LOCK.read_text() == "as it was"


def test_the_lock_command_adds_updates_and_keeps_one_order(service, run):
    first, other = service.publish(key(405)), service.publish(key(406))
    assert "new" in run(f"lock {flags(406)}")
    run(f"lock {flags(405)}")
    written = LOCK.read_text()
    assert "unchanged" in run(f"lock {flags(406)}")
    assert (pins(), LOCK.read_text()) == ([first, other], written)
    second = service.publish(key(405), VECTORS)
    assert [entry["previous"] for entry in run("lock --json")["kernels"]] == [first, other]
    assert pins() == [second, other]
    assert "name the operator" in run("lock --size M=1", 2)


def test_a_lock_from_other_hardware_serves_if_it_can_run_and_its_artifacts_may_lie_beside_it(service, run, home, down):
    winners = {
        (target, threads): service.publish(key(407, target=target, threads=threads))
        for target, threads in [("cpu", 500), ("cpu", 900), ("cuda:sm_90", None)]
    }
    for target, threads in winners:
        named = lw.build(**key(1), schedule="", target=target).target
        run(f"lock {flags(407)} --target {named}" + (f" --threads {threads}" if threads else ""))
    run(f"fetch --lock {LOCK} --out .")
    shutil.rmtree(home)
    client = lw.Client(lock=LOCK)
    assert client.kernel(**key(407)).artifact == winners["cpu", 500]
    assert client.kernel(**key(407, threads=900)).artifact == winners["cpu", 900]

    file = Path(f"{winners['cpu', 500]}.lwk")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(lw.ArtifactError, match="truncated or altered"):
        client.kernel(**key(407))
    with pytest.raises(lw.ArtifactError, match="truncated or altered"):
        lw.Client(down, lock=LOCK, retries=0).kernel(**key(407))
    run(f"fetch --lock {LOCK} --out .")
    assert_right(client.kernel(**key(407)), 407)


def test_a_lock_is_checked_against_its_keys_signatures_and_revocations(service, run):
    signer = PrivateKey.generate()
    signed, unsigned = service.publish(key(408), signer=signer), service.publish(key(409))
    run(f"lock {flags(408)} --public-key {signer.public}")
    assert "is not signed" in run(f"lock {flags(409)} --public-key {signer.public}", 1)
    run(f"lock {flags(409)}")
    assert "cannot fetch 1 of 2" in run(f"fetch --lock {LOCK} --public-key {signer.public}", 1)
    client = lw.Client(lock=LOCK, public_key=str(signer.public))
    assert client.kernel(**key(408)).artifact == signed
    with pytest.raises(lw.ArtifactError, match="is not signed"):
        client.kernel(**key(409))
    run(f"revoke {unsigned} --reason miscompiled")
    assert "miscompiled" in run(f"fetch --lock {LOCK}", 1)
    LOCK.write_text(LOCK.read_text().replace(unsigned, signed))
    with pytest.raises(lw.ArtifactError, match="was built for K=16 M=4 N=408"):
        lw.Client(lock=LOCK).kernel(**key(409))


ENTRY = {
    "operator": "op",
    "sizes": {"M": 1},
    "target": "cpu:aarch64",
    "threads": 1,
    "constant": [],
    "numerics": "fixed",
}


def lock_of(*entries, version=1):
    return json.dumps({"format_version": version, "kernels": [ENTRY | entry for entry in entries]}, indent=1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is not JSON"),
        ("{\n<<<<<<< HEAD\n}", "line 2"),
        ("[" * 10**6, "cannot use the lock file"),
        ("[]", "needs a whole number in format_version"),
        (lock_of(version=2), "format version 2.*upgrade"),
        (lock_of({"artifact": "../../x"}), "kernel 1: an artifact is named by the 64 hex digits"),
        (lock_of({"artifact": "a" * 64}, {"artifact": "a" * 64, "sizes": {"M": -1}}), "kernel 2: a size must be"),
        (lock_of({"artifact": "a" * 64, "threads": "1"}), "kernel 1: a key has"),
        (lock_of({"artifact": "a" * 64, "numerics": "Fixed"}), "kernel 1: numerics must be"),
        (lock_of({"artifact": "a" * 64}, {"artifact": "b" * 64}), "pins two artifacts"),
    ],
    ids=range(10),
)
def test_a_bad_lock_file_is_refused_with_the_cause(run, text, cause):
    LOCK.write_text(text)
    with pytest.raises(lw.ArtifactError, match=cause):
        lw.Client(lock=LOCK)
    assert "cannot use the lock file" in run(f"lock {flags(1)}", 2)
    assert LOCK.read_text() == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_lock_file_may_be_saved_as_on_windows(service, run, encoding):
    winner = service.publish(key(410))
    run(f"lock {flags(410)}")
    LOCK.write_text(LOCK.read_text().replace(winner, f"{winner.upper()} "), encoding, newline="\r\n")
    assert lw.Client(lock=LOCK).kernel(**key(410)).artifact == winner


def test_commands_show_and_choose_a_key_s_winners(service, run):
    assert "no winner" in run(f"history {flags(411, '1..8')}")
    first, second = (service.publish(key(411, (1, 8)), schedule) for schedule in (PLAIN, VECTORS))
    wanted = flags(411, "1..8")
    assert first in run(f"rollback {wanted}")
    rows = [line.split() for line in run(f"history {wanted}").splitlines()]
    assert [(row[3], row[-1]) for row in rows] == [(second, "replaced"), (first, "held")]
    released = run(f"release {wanted} --json")
    assert (released["artifact"], released["held"], released["sizes"]["M"]) == (first, False, {"min": 1, "max": 8})
    assert run(f"rollback {wanted} --artifact {second} --json")["artifact"] == second

    assert run(f"fetch {released['job']} --json")["path"] == "dense.lwk"
    assert run(f"fetch {second} --out new/ --json")["path"] == "new/dense.lwk"
    run(f"fetch {second} --out other.lwk")
    assert (lw.load("dense.lwk").artifact, lw.load("other.lwk").artifact) == (first, second)

    run(f"revoke {first} --reason slow")
    states = {item["artifact"]: item["state"] for item in run(f"history {wanted} --json")["items"]}
    assert states == {first: "revoked", second: "present"}
    assert "slow" in run(f"fetch {first} --json", 1)["error"]["message"]
    assert "version 0.0.1 of the compiler" in run("revoke --compiler-version 0.0.1 --reason old")


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("fetch", 2, "give one thing to fetch"),
        ("fetch --lock missing.lock", 2, "cannot read missing.lock"),
        ("fetch Nothing", 2, "there is no job 'nothing'; `loopwright jobs`"),
        ("fetch out/loopwright.lock", 2, "goes after --lock"),
        ("revoke --reason none", 2, "give one thing to revoke"),
        ("revoke abc --reason short", 2, "64 hex digits"),
        ("history dense.op --size M=1", 2, "dense.op:1:"),
        (f"history {flags(1)} --target gpu", 2, "cannot tune for 'gpu'"),
        (f"lock {flags(1)} --public-key abc", 2, "not a public key"),
    ],
)
def test_commands_name_a_mistake(run, line, code, cause):
    assert cause in run(line, code)


def test_the_docs_run_against_a_service_with_a_worker(tmp_path, monkeypatch):
    (folder := tmp_path / "service").mkdir()
    *steps, deployment = code_blocks("docs/serving.md", "python")
    commands, curl = code_blocks("docs/serving.md", "sh")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{environ['PATH']}")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    names = {}
    with Service(folder, "--workers", "1", "--target", "cpu") as service:
        monkeypatch.setenv("LOOPWRIGHT_URL", service.url)
        exec("".join(steps), names)
        names["client"].close()
        subprocess.run(["bash", "-euo", "pipefail", "-c", commands + curl], check=True, timeout=300)
    monkeypatch.delenv("LOOPWRIGHT_URL")
    exec(deployment, names)
    assert [entry["name"] for entry in json.loads(LOCK.read_text())["kernels"]] == ["dense_relu", "softmax"]
    np.testing.assert_allclose(lw.load("softmax.lwk")(np.ones((8, 100), np.float32)), 0.01, rtol=1e-6)
