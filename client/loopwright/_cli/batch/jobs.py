"""`loopwright jobs`, `watch` and `cancel`."""

import json
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final
from urllib.parse import quote

from loopwright._cli import files
from loopwright._cli.batch import endings, wording
from loopwright._cli.batch.following import follow
from loopwright._cli.batch.service import Service, jobs_in
from loopwright._cli.batch.venue import Job
from loopwright._cli.failures import UsageError
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.host import TARGET_NAMES

_PAGE_ITEMS: Final = 1000
_OPERATOR_ID: Final = re.compile(r"op[0-9]+-[0-9a-f]+")


def filtering(state: str | None, name: str | None, operator: str | None, target: str | None) -> dict[str, str | None]:
    """A filter that could match no job is a slip, which an empty list would hide."""
    if target and (target := target.strip().lower()) not in TARGET_NAMES:
        raise UsageError(f"there is no target {target!r}; choose one of {', '.join(TARGET_NAMES)}")
    if operator and not _OPERATOR_ID.fullmatch(operator):
        from loopwright_compiler.language import parse_operator

        operator = parse_operator(files.read_text(Path(operator), OperatorError)).id
    return {"state": state, "name": name, "operator": operator, "target": target}


def show(filters: Mapping[str, str | None], limit: int, cursor: str | None, url: str | None, *, as_json: bool) -> None:
    with endings.reporting(as_json=as_json):
        connection, jobs = Service(url).connection, list[Job]()
        while len(jobs) < limit:
            query = {**filters, "cursor": cursor, "limit": min(limit - len(jobs), _PAGE_ITEMS)}
            page = connection.send("GET", "/v1/jobs", query=query).json()
            jobs += jobs_in(page)
            if (cursor := page.get("next")) is None:
                break
    _print(jobs, as_json, cursor)
    if not jobs:
        advice = (
            "No job fits these filters." if any(filters.values()) else "No jobs yet; `loopwright submit` adds some."
        )
        print(advice, file=sys.stderr)
    elif cursor and not as_json:
        print(wording.one_line(f"There are more: raise --limit, or go on with --cursor {cursor}"), file=sys.stderr)


def watch(ids: Sequence[str], timeout: float | None, url: str | None, *, as_json: bool) -> None:
    with endings.reporting(as_json=as_json):
        service = Service(url)
        jobs = {job["id"]: job for job in service.look(_distinct(ids), retry=True)}
        ending = follow(service, jobs, {name: wording.title(job) for name, job in jobs.items()}, timeout)
    _print(list(jobs.values()), as_json)
    for job in (job for job in jobs.values() if job["error"]):
        print(wording.one_line(f"{job['id']}: error: {job['error']}"), file=sys.stderr)
    endings.end(ending, has_failures=any(job["state"] != "succeeded" for job in jobs.values()))


def cancel(ids: Sequence[str], url: str | None, *, as_json: bool) -> None:
    """A wrong id among them cancels none."""
    with endings.reporting(as_json=as_json):
        service = Service(url)
        paths = [f"/v1/jobs/{quote(job['id'], safe='')}/cancel" for job in service.look(_distinct(ids), retry=True)]
        jobs = [service.connection.send("POST", path).json() for path in paths]
    _print(jobs, as_json)


def _distinct(ids: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(each.strip().lower() for each in ids))


def _print(jobs: Sequence[Job], as_json: bool, cursor: str | None = None) -> None:
    if as_json:
        print(json.dumps({"items": jobs, "next": cursor}, indent=2))
    elif jobs:
        wording.print_jobs(jobs, [wording.title(job) for job in jobs])
    sys.stdout.flush()  # A closed pipe must show itself here, where it ends the command quietly.
