"""`loopwright submit`."""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from loopwright._cli.batch import collecting, endings, orders, results, wording
from loopwright._cli.batch.following import Ending, follow
from loopwright._cli.batch.orders import Flags, Order
from loopwright._cli.batch.rows import Fault, FaultsError
from loopwright._cli.batch.service import Service
from loopwright._cli.batch.venue import Job, Venue, is_live
from loopwright._cli.failures import UsageError
from loopwright._cli.remote import report
from loopwright._cli.summary import count


@dataclass(frozen=True, slots=True)
class Request:
    paths: Sequence[Path]
    flags: Flags
    wait: bool
    timeout: float | None
    out: Path | None
    summary: Path | None
    again: bool
    dry_run: bool
    local: bool
    url: str | None
    public_key: str | None

    @property
    def waits(self) -> bool:
        return self.wait or self.local or self.out is not None or self.timeout is not None


def run(request: Request, *, as_json: bool) -> None:
    if request.local and (request.url or request.public_key):
        raise UsageError("--local uses no service; leave out --url and --public-key")
    with endings.reporting(as_json=as_json):
        wanted, faults = orders.read(request.paths, request.flags)
        if faults or request.dry_run:
            _check_here(wanted, faults, request.local)
            document = results.summary(list(map(results.planned, wanted)), queued=0, lock=None)
            if request.summary:
                results.check_destination(request.summary, request.paths)
                results.save(request.summary, document)
            lines = [wording.one_line(f"{order.place}: {order.title}") for order in wanted]
            budget = (
                f"{count(len(wanted), 'job')}, with budgets of {sum(order.budget for order in wanted):,g} s in all."
            )
            report(document, "\n".join([*lines, budget]), as_json=as_json)
            return
        if request.out:
            collecting.prepare(request.out)
        if request.summary:
            results.check_destination(request.summary, request.paths)
        with _opened_venue(request) as venue:
            _see_through(request, venue, wanted, as_json)


def _check_here(wanted: Sequence[Order], faults: list[Fault], is_local: bool) -> None:
    # Each takes a second to import, which a sound batch for the service is spared.
    if is_local:
        from loopwright._cli.batch.local import requests_for

        faults = faults + requests_for(wanted)[1]
    elif wanted:
        from loopwright._cli.batch.checking import faults_in

        faults = [*faults, *faults_in(wanted)]
    if faults:
        raise FaultsError(faults)


@contextmanager
def _opened_venue(request: Request) -> Iterator[Venue]:
    if not request.local:
        yield Service(request.url, request.public_key)
        return
    from loopwright._cli.batch.local import Local
    from loopwright._cli.stores import opened_store

    with opened_store() as store:
        yield Local(store)


def _see_through(request: Request, venue: Venue, wanted: Sequence[Order], as_json: bool) -> None:
    given, queued = venue.submit(wanted, again=request.again)
    ids = [job["id"] for job in given]
    jobs = dict(zip(ids, given, strict=True))
    _announce(list(jobs.values()), queued, with_obstacles=not request.waits)
    ending: Ending = "ended"
    if request.waits:
        ending = follow(
            venue, jobs, {name: order.title for name, order in zip(ids, wanted, strict=True)}, request.timeout
        )
    out = None if ending == "away" else request.out
    outcomes = collecting.collect(venue, jobs.values(), out) if out else {}
    records = [results.record(order, jobs[name], outcomes.get(name)) for order, name in zip(wanted, ids, strict=True)]
    lock = str(out / collecting.LOCK_NAME) if out else None
    document = results.summary(records, queued=queued, lock=lock)
    if request.summary:
        results.save(request.summary, document)
    if as_json:
        print(json.dumps(document, indent=2))
    else:
        wording.print_jobs([jobs[name] for name in ids], [order.title for order in wanted])
    sys.stdout.flush()
    for order, each in zip(wanted, records, strict=True):
        if each["error"]:
            _tell(f"{order.place}: error: {order.title}: {each['error']}")
    if request.waits:
        saved = sum(isinstance(outcome, collecting.Saved) for outcome in outcomes.values())
        _tell(
            f"{wording.tally(jobs.values())}."
            + (f" {count(saved, 'kernel')} in {out}, pinned by {lock}." if out else "")
        )
    has_failures = any(each["error"] or each["state"] == "cancelled" for each in records)
    endings.end(ending, has_failures=has_failures, again=request.again)


def _announce(jobs: Sequence[Job], queued: int, *, with_obstacles: bool) -> None:
    live = sum(map(is_live, jobs))
    kinds = {
        "queued": queued,
        "already under way": live - queued,
        "done before (--again repeats them)": len(jobs) - live,
    }
    _tell(f"{count(len(jobs), 'job')}: {', '.join(f'{number:,} {kind}' for kind, number in kinds.items() if number)}.")
    for obstacle in dict.fromkeys(job["waiting"] for job in jobs if job["waiting"] and with_obstacles):
        _tell(f"Some are {obstacle}.")


def _tell(text: str) -> None:
    print(wording.one_line(text), file=sys.stderr)
