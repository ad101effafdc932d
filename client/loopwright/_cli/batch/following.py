"""Waiting for jobs to end."""

import math
import time
from collections.abc import Iterable, Mapping
from typing import Final, Literal, TypeAlias

from loopwright._cli.batch.board import opened_board
from loopwright._cli.batch.venue import Job, Venue, is_live
from loopwright._client.connection import RequestError

Ending: TypeAlias = Literal["ended", "timed_out", "interrupted", "away"]

OUTAGE_SECONDS: Final = 60
"""How long the service may be away, where no timeout says how long to wait."""


def follow(venue: Venue, jobs: dict[str, Job], titles: Mapping[str, str], timeout: float | None) -> Ending:
    """Keeps `jobs`, which are by id, up to date. However this ends, they go on."""
    heard_at = time.monotonic()
    deadline, is_away = math.inf if timeout is None else heard_at + timeout, False
    with opened_board(jobs, titles) as board:

        def show(news: Iterable[Job]) -> None:
            jobs.update({job["id"]: job for job in news})
            board.show()

        try:
            while live := [job for job in jobs.values() if is_live(job)]:
                if time.monotonic() >= deadline:
                    return "away" if is_away else "timed_out"
                venue.advance(live, deadline, show)
                try:
                    show(venue.look([job["id"] for job in live]))
                except RequestError as error:
                    if not error.may_pass:
                        raise
                    if not is_away:
                        board.say(f"{error}; trying again")
                    if timeout is None and time.monotonic() - heard_at >= OUTAGE_SECONDS:
                        return "away"
                    is_away = True
                else:
                    if is_away:
                        board.say("The service is back.")
                    heard_at, is_away = time.monotonic(), False
        except KeyboardInterrupt:
            return "interrupted"
    return "ended"
