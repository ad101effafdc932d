"""What a client refuses to load, and what it makes of a cache that is damaged, full or shared."""

import errno
import io
import json
import os
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import pytest

import loopwright as lw
from loopwright._client import cache
from loopwright_runtime.signing import PrivateKey
from tests.client.serving.support import PLAIN, VECTORS, Service, artifact_of, assert_right, key
from tests.client.support import eventually

SIGNER, STRANGER = PrivateKey.generate(), PrivateKey.generate()


def truncated(data):
    return data[: len(data) // 2]


def altered(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def of_a_newer_format(artifact):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(artifact.to_bytes())) as old, zipfile.ZipFile(buffer, "w") as new:
        new.writestr("manifest.json", json.dumps(json.loads(old.read("manifest.json")) | {"format_version": 99}))
    vars(artifact)["_file"] = buffer.getvalue()
    return artifact


def for_a_richer_processor(artifact):
    manifest = artifact.manifest
    return replace(artifact, manifest=replace(manifest, features=(*manifest.features, "avx512er")))


def cached_files(home):
    return sorted(path for path in (home / "cache").rglob("*") if path.is_file())


@pytest.mark.parametrize("damage", [truncated, altered])
def test_a_damaged_download_is_refused_and_not_kept(service, gate, home, damage):
    def damaging(request, pass_on):
        response = pass_on(request)
        return httpx.Response(200, content=damage(response.content)) if request.method == "GET" else response

    wanted = key(301 if damage is truncated else 302)
    winner, gate.always = service.publish(wanted), damaging
    with lw.Client(gate.url, local_builds=False) as client:
        for attempt in (lambda: client.fetch(winner), lambda: client.kernel(**wanted)):
            with pytest.raises(lw.ArtifactError, match="truncated or altered: it does not match its hash"):
                attempt()
        assert not list(home.rglob("*.lwk"))
        gate.always = None
        assert client.kernel(**wanted).artifact == winner


@pytest.mark.parametrize(
    ("n", "change", "cause"),
    [(303, of_a_newer_format, "format version 99.*upgrade"), (304, for_a_richer_processor, "lacks avx512er")],
)
def test_a_winner_that_cannot_run_here_is_an_error_or_leaves_the_kernel_as_it_is(service, client, n, change, cause):
    sound = service.publish(key(n), VECTORS)
    kernel = client.kernel(**key(n), wait=30)
    service.publish(key(n), artifact=change(artifact_of(key(n), PLAIN)))
    with pytest.raises(lw.ArtifactError, match=cause):
        client.refresh()
    assert kernel.artifact == client.kernel(**key(n)).artifact == sound
    with pytest.raises(lw.ArtifactError, match=cause):
        lw.Client(service.url, local_builds=False, cache="another").kernel(**key(n))


def test_with_a_public_key_only_signed_kernels_are_loaded(service, monkeypatch):
    monkeypatch.setenv("LOOPWRIGHT_PUBLIC_KEY", str(SIGNER.public))
    with lw.Client(service.url) as client:
        with pytest.raises(lw.ServiceError, match="waiting for a worker"):
            client.kernel(**key(305), wait=0)
        with pytest.raises(lw.TargetError, match="local builds are off; give a range"):
            client.kernel(**key(305, None))
        for schedule, signer, cause in [(PLAIN, None, "is not signed"), (VECTORS, STRANGER, "is signed by the key")]:
            winner = service.publish(key(305), schedule, signer=signer)
            with pytest.raises(lw.ArtifactError, match=cause):
                client.kernel(**key(305))
            with pytest.raises(lw.ArtifactError, match=cause):
                client.fetch(winner)
        winner = service.publish(key(305), None, signer=SIGNER)
        assert client.kernel(**key(305)).artifact == client.fetch(winner).artifact == winner


def test_with_a_public_key_the_cache_is_not_trusted(service, client, home):
    def offline(**options):
        return lw.Client(public_key=str(SIGNER.public), retries=0, **options)

    signed = [service.publish(key(n), VECTORS, signer=SIGNER) for n in (306, 307)]
    service.publish(key(308), VECTORS)
    for n in (306, 307, 308, 309):
        client.kernel(**key(n), wait=0 if n == 309 else 30)
    client.close()
    assert offline().kernel(**key(306)).artifact == signed[0]
    for n in (308, 309):
        with pytest.raises(lw.ServiceError, match="cannot reach"):
            offline().kernel(**key(n))

    # Every note now points to a kernel that is properly signed, but for other sizes.
    notes = {path: path.read_text() for path in cached_files(home) if path.suffix == ".json"}
    (winner,) = (text for text in notes.values() if signed[1] in text)
    for path, text in notes.items():
        path.write_text(winner if "artifact" in text else text.replace("306", "307"))
    with pytest.raises(lw.ServiceError, match="cannot reach"):
        offline().kernel(**key(306))
    with offline(local_builds=True) as asked:
        assert_right(asked.kernel(**key(306)), 306)


def test_a_token_that_may_only_read_follows_winners_and_queues_nothing(tmp_path, caplog):
    (folder := tmp_path / "service").mkdir()
    with Service(folder) as service:
        reader, admin = (service.store.tokens.create(scope, scope)[1] for scope in ("read", "admin"))
        eventually(lambda: httpx.get(f"{service.url}/v1/jobs", trust_env=False).status_code == 401)
        with pytest.raises(lw.ServiceError, match="LOOPWRIGHT_TOKEN"):
            lw.Client(service.url).resolve(**key(1))
        with lw.Client(service.url, reader) as client:
            kernel = client.kernel(**key(1))
            client.refresh()
            assert service.jobs_of(1) == []
            winner = service.publish(key(1), token=admin)
            client.refresh()
            assert kernel.artifact == winner
            with pytest.raises(lw.ServiceError, match="admin"):
                client.rollback(**key(1))
    assert "submit" in caplog.text and reader not in caplog.text


@pytest.mark.parametrize(("n", "content"), [(310, b""), (311, b"[1]"), (312, b'{"artifact": "../x", "name": 1}')])
@pytest.mark.parametrize("suffix", [".json", ".lwk"])
def test_a_damaged_cache_mends_itself(service, client, home, n, content, suffix):
    winner = service.publish(key(n))
    for _ in range(2):
        kernel = client.kernel(**key(n), wait=30)
        assert kernel.artifact == winner
        assert lw.Client(local_builds=False).kernel(**key(n)).artifact == kernel.artifact
        for path in cached_files(home):
            if path.suffix == suffix:
                path.write_bytes(content)


def test_a_cache_that_is_full_or_cannot_be_made_costs_one_warning(service, home, monkeypatch, caplog, tmp_path):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    winner = service.publish(key(313))
    (tmp_path / "file").touch()
    monkeypatch.setattr(os, "fsync", full)
    for folder, cause in [(tmp_path / "file", "Not a directory"), (None, "No space left")]:
        with lw.Client(service.url, cache=folder) as client:
            assert client.kernel(**key(313), wait=30).artifact == winner
        assert caplog.text.count(cause) == 1
    assert cached_files(home) == []


def test_the_cache_drops_what_was_used_longest_ago_but_nothing_pinned(home, monkeypatch):
    artifact, store = artifact_of(key(1), PLAIN), cache.Cache(None)
    artifacts = [replace(artifact, schedule=f"# {number}") for number in range(5)]
    paths = [cache.file_in(store.artifacts, each.sha256) for each in artifacts]
    monkeypatch.setattr(cache, "MOST_BYTES", 3 * len(artifacts[0].to_bytes()))
    store.pinned.mkdir(parents=True)
    artifact.save(pinned := cache.file_in(store.pinned, artifact.sha256))
    os.utime(pinned, (0, 0))
    for number, each in enumerate(artifacts):
        store.keep(each)
        os.utime(paths[number], (number + 1, number + 1))
        store.mark_used(paths[0])
    assert cached_files(home) == sorted([pinned, paths[0], paths[3], paths[4]])


def test_clients_that_share_a_cache_all_get_the_winner_while_it_is_trimmed(service, monkeypatch):
    def start(_):
        with lw.Client(service.url, local_builds=False) as client:
            return client.kernel(**key(314)).artifact

    winner = service.publish(key(314))
    monkeypatch.setattr(cache, "MOST_BYTES", 8192)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(start, range(8))) == {winner}
