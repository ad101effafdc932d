"""The static files. They hold no data, so anyone may fetch them: a browser sends no token for a page."""

from contextlib import suppress
from pathlib import Path
from string import Template
from typing import Final

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles

from loopwright_store import DatabaseError

_FOLDER: Final = Path(__file__).parent.parent
_PAGE: Final = Template((_FOLDER / "index.html").read_text(encoding="utf-8"))
_FILES: Final = StaticFiles(directory=_FOLDER / "static")

_POLICY: Final = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # The browser then refuses to parse any string as HTML.
)
_HEADERS: Final = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # So that an upgrade never mixes old modules with new ones.
}

router = APIRouter()


@router.api_route("/", methods=["GET", "HEAD"])
async def get_page(request: Request) -> Response:
    """It tells whether to ask for a token. If that is not known now, the page's first request will tell."""
    needs_token = False
    with suppress(DatabaseError):
        needs_token = await request.app.state.keyring.is_required()
    return HTMLResponse(_PAGE.substitute(tokens="on" if needs_token else "off"), headers=_HEADERS)


@router.get("/static/{path:path}")
async def get_file(path: str, request: Request) -> Response:
    response = await _FILES.get_response(path, request.scope)
    response.headers.update(_HEADERS)
    return response
