"""`loopwright fetch`."""

from contextlib import suppress
from pathlib import Path

from loopwright._cli import files
from loopwright._cli.failures import UsageError
from loopwright._cli.remote import blaming_flags, connected, no_such_jobs, report
from loopwright._client.cache import file_in
from loopwright._client.connection import RequestError
from loopwright._client.lock import Entry, Lock
from loopwright._client.process import warn
from loopwright._client.settings import open_supply
from loopwright._client.supply import DamagedCopyError, Supply
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import ArtifactError


def run(
    what: str | None, lock: Path | None, out: str | None, url: str | None, public_key: str | None, *, as_json: bool
) -> None:
    if lock is not None and what is None:
        _fetch_pinned(read_lock(lock), Path(out) if out else None, url, public_key, as_json)
    elif what is not None and lock is None:
        _fetch_one(what, out, url, public_key, as_json)
    else:
        raise UsageError("give one thing to fetch: a job's id, an artifact's hash, or --lock FILE")


def read_lock(path: Path) -> Lock:
    try:
        return Lock.read(path)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except ArtifactError as error:
        raise UsageError(str(error)) from None


def _fetch_one(what: str, out: str | None, url: str | None, public_key: str | None, as_json: bool) -> None:
    if not what.strip().isalnum():
        raise UsageError(f"{what!r} is neither a job's id nor an artifact's hash; a lock file goes after --lock")
    what = what.strip().lower()
    with connected(url, public_key) as client:
        try:
            kernel = client.fetch(what)
        except RequestError as error:
            if error.status == 404 and str(error).startswith("there is no job"):
                raise no_such_jobs([what]) from None
            raise
    path = Path(out or "")
    if out and out.endswith("/"):
        path.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        path /= Path(f"{kernel.name}.lwk").name
    files.check_writable(path, [])
    kernel.save(path)
    document = {"artifact": kernel.artifact, "path": str(path), "name": kernel.name, "target": kernel.target}
    report(document, f"Saved {path}: {kernel.name} for {kernel.target}, {kernel.artifact}", as_json=as_json)


def _fetch_pinned(lock: Lock, out: Path | None, url: str | None, public_key: str | None, as_json: bool) -> None:
    """One that is revoked does not keep the others from being fetched."""
    with blaming_flags():
        supply = open_supply(url, public_key=public_key)
    folder = out or supply.cache.pinned
    folder.mkdir(parents=True, exist_ok=True)
    fetched, faults = [], []
    for entry in lock.entries:
        path = file_in(folder, entry.pin.artifact)
        try:
            artifact = _artifact(supply, entry, folder, lock.path.parent)
        except ArtifactError as error:
            faults.append(f"{entry.name} ({entry.key}): {error}")
            continue
        if not (path.is_file() and path.read_bytes() == artifact.to_bytes()):
            artifact.save(path)
        fetched.append({**entry.to_json(), "path": str(path)})
    if faults:
        raise ArtifactError("\n".join([f"cannot fetch {len(faults)} of {len(lock.entries)} kernels", *faults]))
    report({"kernels": fetched}, f"{folder} has every kernel of {lock.path.name}: {len(fetched)}", as_json=as_json)


def _artifact(supply: Supply, entry: Entry, *folders: Path) -> Artifact:
    """A copy on the disk will do, unless the service is there to say that it was revoked."""
    with suppress(DamagedCopyError):
        if artifact := supply.stored(entry.pin, entry.key, *folders):
            try:
                if not supply.is_revoked(artifact.sha256):
                    return artifact
            except RequestError as error:
                warn(f"cannot check for revocations: {error}")
                return artifact
    return supply.download(entry.pin, entry.key)
