"""What the application hands to its routes."""

from typing import Annotated, cast

from fastapi import Depends, Request

from loopwright_store import Store


async def _store(request: Request) -> Store:
    return cast(Store, request.app.state.store)


TheStore = Annotated[Store, Depends(_store)]
