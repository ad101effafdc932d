"""The one background thread of a client, which updates its subscriptions in turn."""

import os
import random
import threading
import time
import weakref
from dataclasses import dataclass
from typing import Final

from loopwright._client.process import busy, log, start_thread, warn
from loopwright._client.subscription import Subscription
from loopwright_runtime.errors import Error

_FIRST_PAUSE_SECONDS: Final = 0.5
"""Lets a process make its first calls before it imports httpx."""
_SLOWING: Final = 1.5

_followers: Final[weakref.WeakSet["Follower"]] = weakref.WeakSet()


@dataclass(slots=True)
class _Turn:
    due: float
    pause: float


class Follower:
    """Its thread runs while any kernel lives, even if the client has gone, and starts again in a forked child."""

    def __init__(self, poll_seconds: float) -> None:
        self._poll_seconds = poll_seconds
        self._first_pause = min(_FIRST_PAUSE_SECONDS, poll_seconds)
        self._turns: dict[Subscription, _Turn] = {}
        self._changed = threading.Condition()
        self._is_running = False
        _followers.add(self)

    @property
    def subscriptions(self) -> list[Subscription]:
        return list(self._turns)

    def add(self, subscription: Subscription) -> None:
        with self._changed:
            self._turns[subscription] = _Turn(time.monotonic() + self._first_pause, self._first_pause)
            self._changed.notify()
            if not self._is_running:
                start_thread(self._run)
                self._is_running = True

    def clear(self) -> None:
        with self._changed:
            for subscription in self._turns:
                subscription.end()
            self._turns.clear()
            self._changed.notify()

    def _run(self) -> None:
        while due := self._next():
            subscription, turn = due
            with busy():
                has_changed = _update(subscription)
            # Winners come fastest early in a job. The jitter spreads a fleet's polls.
            turn.pause = self._first_pause * 2 if has_changed else turn.pause * _SLOWING
            turn.pause = min(turn.pause, self._poll_seconds)
            turn.due = time.monotonic() + turn.pause * random.uniform(0.8, 1)

    def _next(self) -> tuple[Subscription, _Turn] | None:
        with self._changed:
            while self._turns:
                subscription, turn = min(self._turns.items(), key=lambda item: item[1].due)
                if not subscription.is_alive:
                    del self._turns[subscription]
                elif (seconds := turn.due - time.monotonic()) > 0:
                    self._changed.wait(seconds)
                else:
                    return subscription, turn
            self._is_running = False
            return None

    def _after_fork(self) -> None:
        self._changed, self._is_running = threading.Condition(), False
        for subscription in self.subscriptions:
            subscription.after_fork()
            self.add(subscription)


def _update(subscription: Subscription) -> bool:
    """Trouble is not reported once the subscription has ended: its client has closed the connection under it."""
    try:
        has_changed, troubles = subscription.update()
    except (Error, MemoryError) as error:
        if subscription.is_alive:
            warn(f"cannot upgrade {subscription.request}: {str(error) or 'out of memory'}")
        return False
    except Exception:
        if subscription.is_alive:
            log.exception("a bug in Loopwright stopped an upgrade of %s", subscription.request)
        return False
    for feed, trouble in troubles.items() if subscription.is_alive else ():
        feed.warn_of(trouble)
    return has_changed


def _after_fork_in_child() -> None:
    for follower in list(_followers):
        follower._after_fork()


os.register_at_fork(after_in_child=_after_fork_in_child)
