"""Downloading artifacts."""

from typing import Annotated, Final

from fastapi import APIRouter, Header, Response

from loopwright_service.access import Reader
from loopwright_service.problems import Refusal
from loopwright_service.routes.state import TheStore

_MEDIA_TYPE: Final = "application/octet-stream"

router = APIRouter(prefix="/v1/artifacts", tags=["artifacts"])


@router.head("/{sha256}", include_in_schema=False)
@router.get(
    "/{sha256}",
    response_class=Response,
    responses={200: {"content": {_MEDIA_TYPE: {}}}, 304: {"description": "The caller has it already."}},
)
def get_artifact(sha256: str, _: Reader, store: TheStore, if_none_match: Annotated[str, Header()] = "") -> Response:
    """The bytes of an `.lwk` file. They never change, but once it is revoked the answer is 410."""
    if revocation := store.revocations.of(sha256):
        raise Refusal(410, str(revocation), {"Cache-Control": "no-store"})
    data = store.artifacts.get(sha256)
    if data is None:
        raise Refusal(404, f"there is no artifact {sha256!r}; give the SHA-256 that a job or a resolve answered with")
    etag = f'"{sha256}"'
    headers = {"ETag": etag, "Cache-Control": "private, max-age=31536000, immutable"}
    if signature := store.signatures.get(sha256):
        headers["Loopwright-Signature"] = signature
    if any(tag.strip().removeprefix("W/") in (etag, "*") for tag in if_none_match.split(",")):
        return Response(status_code=304, headers=headers)
    headers["Content-Disposition"] = f'attachment; filename="{sha256}.lwk"'
    return Response(data, headers=headers, media_type=_MEDIA_TYPE)
