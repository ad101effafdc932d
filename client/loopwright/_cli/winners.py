"""`loopwright history`, `rollback`, `release` and `revoke`."""

from dataclasses import asdict
from typing import Any

from loopwright._cli.failures import UsageError
from loopwright._cli.remote import connected, report
from loopwright._cli.summary import duration
from loopwright._client.records import Winner
from loopwright_runtime.sizes import read_size, size_to_json


def history(key: dict[str, Any], url: str | None, *, as_json: bool) -> None:
    with connected(url) as client:
        winners = client.history(**key)
    text = "\n".join(map(_row, winners)) or "This key has had no winner."
    report({"items": [_document(winner) for winner in winners]}, text, as_json=as_json)


def rollback(key: dict[str, Any], artifact: str | None, url: str | None, *, as_json: bool) -> None:
    with connected(url) as client:
        winner = client.rollback(**key, artifact=artifact)
    report(_document(winner), f"Holding {winner.artifact} until `loopwright release`.", as_json=as_json)


def release(key: dict[str, Any], url: str | None, *, as_json: bool) -> None:
    with connected(url) as client:
        winner = client.release(**key)
    report(_document(winner), f"Serving {winner.artifact} until a faster kernel is found.", as_json=as_json)


def revoke(artifact: str | None, compiler_version: str | None, reason: str, url: str | None, *, as_json: bool) -> None:
    if (artifact is None) == (compiler_version is None):
        raise UsageError("give one thing to revoke: an artifact's hash, or --compiler-version VERSION")
    with connected(url) as client:
        client.revoke(artifact, compiler_version=compiler_version, reason=reason)
    subject = artifact or f"all that version {compiler_version} of the compiler built"
    document = {"artifact": artifact, "compiler_version": compiler_version, "reason": reason}
    report(document, f"Revoked {subject}.", as_json=as_json)


def _row(winner: Winner) -> str:
    state = "held" if winner.held else winner.state
    return f"{winner.created_at:%Y-%m-%d %H:%M:%S %Z}  {winner.artifact}  {duration(winner.seconds):>9}  {state}"


def _document(winner: Winner) -> dict[str, Any]:
    sizes = {name: size_to_json(read_size(size)) for name, size in winner.sizes.items()}
    return asdict(winner) | {"sizes": sizes, "created_at": winner.created_at.isoformat()}
