"""What the application hands to its routes."""

from typing import Annotated, cast

from fastapi import Depends, Request

from loopwright_service.waiting import WaitingRoom
from loopwright_store import Store


async def _store(request: Request) -> Store:
    return cast(Store, request.app.state.store)


async def _waiting_room(request: Request) -> WaitingRoom:
    return cast(WaitingRoom, request.app.state.waiting_room)


TheStore = Annotated[Store, Depends(_store)]
TheWaitingRoom = Annotated[WaitingRoom, Depends(_waiting_room)]
