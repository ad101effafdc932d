"""An embedding server whose encoder runs on kernels from a Loopwright service."""

import argparse
import sys
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

import loopwright as lw
from examples.embeddings.encoder import Encoder, ask_for_kernels
from examples.embeddings.model import DEFAULT_MODEL, Model, load_model


class Texts(BaseModel):
    texts: Annotated[list[Annotated[str, Field(max_length=20_000)]], Field(min_length=1, max_length=256)]


class Embeddings(BaseModel):
    embeddings: list[list[float]]


def create_app(model: Model, kernels: dict[str, lw.Kernel]) -> FastAPI:
    app, encoder = FastAPI(title="Embeddings"), Encoder(model, kernels)

    # A kernel's call releases the GIL, so a plain function in FastAPI's pool of threads blocks no other request.
    @app.post("/embed")
    def embed(request: Texts) -> Embeddings:
        return Embeddings(embeddings=encoder(model.tokenize(request.texts)).tolist())

    @app.get("/kernels")
    def artifacts() -> dict[str, str]:
        """The artifact that each kernel runs at this moment."""
        return {name: kernel.artifact for name, kernel in kernels.items()}

    # The usual answer repeats the input, which may be huge, or hold characters that UTF-8 cannot.
    @app.exception_handler(RequestValidationError)
    def refuse(_: Request, error: RequestValidationError) -> JSONResponse:
        return JSONResponse({"detail": [{"loc": each["loc"], "msg": each["msg"]} for each in error.errors()]}, 422)

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="LOOPWRIGHT_URL says where the service is.")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a name on the model hub, or a folder")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--budget", type=float, default=270, help="seconds of tuning to ask for, in all")
    parser.add_argument("--lock", type=Path, help="run the kernels that this file pins, with no service")
    parser.add_argument("--write-lock", type=Path, metavar="LOCK", help="pin the best kernels so far, and exit")
    options = parser.parse_args()
    try:
        model = load_model(options.model)
        with lw.Client(lock=options.lock) as client:
            kernels = ask_for_kernels(client, model, options.budget)
            if options.write_lock:
                client.refresh()
                client.write_lock(options.write_lock)
            else:
                uvicorn.run(create_app(model, kernels), port=options.port)
    except (lw.Error, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
