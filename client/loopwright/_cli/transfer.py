"""`loopwright schedules`. Machine code never travels: the receiving workers build, check and time their own."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Final

from loopwright._cli import schedule_file
from loopwright._cli.failures import UsageError
from loopwright._cli.files import check_writable
from loopwright._cli.schedule_file import Entry, as_lines, as_text
from loopwright._cli.stores import opened_store
from loopwright_compiler import specialize, translate_schedule
from loopwright_compiler.schedule.variants import parse_branches
from loopwright_runtime.errors import Error, ScheduleError, SourceError
from loopwright_runtime.files import write_atomically
from loopwright_runtime.sizes import SizeRange, ends, size_to_json
from loopwright_service import limits, sources
from loopwright_service.problems import Refusal
from loopwright_store import Job, JobRequest, Key, Store, Winner
from loopwright_workers.checking import Hints, validate_hints

_PRIORITY: Final = -100
"""Behind whatever someone is waiting for."""


def export(path: Path, as_json: bool) -> None:
    check_writable(path, [])
    with opened_store() as store:
        winners = list(_winners(store))
        if Path(store.name).resolve() == path.resolve():
            raise UsageError(f"cannot write {path}: it is the database")
    winners.sort(key=lambda pair: (pair[1].name, pair[0].key.problem, pair[0].key.isa, pair[0].id))
    write_atomically(path, schedule_file.encode([_entry(winner, job) for winner, job in winners]))
    count = len(winners)
    print(json.dumps({"file": str(path), "schedules": count}) if as_json else f"schedules written to {path}: {count}")
    if names := sorted({job.name for _, job in winners if job.has_inputs}):
        print(f"sample inputs are not exported, so {', '.join(names)} will be checked on others", file=sys.stderr)


def take_in(path: Path, budget_seconds: float, threads: int | None, dry_run: bool, as_json: bool) -> None:
    requests = _read_requests(path, budget_seconds, threads)
    jobs: list[Job] = []
    new: list[JobRequest] = []
    with opened_store() as store:
        for request in requests:
            if starts := store.starts.untried(request):
                new.append(replace(request, starts=starts))
        for request in [] if dry_run else new:
            store.operators.add(sources.stored(request.source))
            jobs.append(store.jobs.submit(request))
        fleet = [worker.hardware for worker in store.workers.all() if worker.alive]
    total, queued = (sum(len(request.starts) for request in each) for each in (requests, new))
    if as_json:
        print(
            json.dumps({"dry_run": dry_run, "new": queued, "known": total - queued, "jobs": [job.id for job in jobs]})
        )
    else:
        verb = "would queue" if dry_run else "queued"
        print(f"schedules: {queued} new, {total - queued} known already; jobs: {verb} {len(new)}")
    unfit = Counter((each.key.isa, each.key.threads) for each in new if not any(map(each.key.fits, fleet)))
    for (isa, needed), count in unfit.items():
        hint = f"loopwright worker --target {isa}{f' --threads {needed}' if isa.startswith('cpu') else ''}"
        print(f"no running worker fits {count} of them; start one with: {hint}", file=sys.stderr)


def _winners(store: Store) -> Iterator[tuple[Winner, Job]]:
    cursor = None
    while True:
        page = store.winners.page(cursor=cursor)
        for winner in page.items:
            job = store.jobs.get(winner.job)
            assert job is not None
            yield winner, job
        if (cursor := page.next) is None:
            return


def _entry(winner: Winner, job: Job) -> Entry:
    key = winner.key
    sizes = {
        name: size_to_json(size if isinstance(size, int) else SizeRange(*size, job.weights.get(name, {})))
        for name, size in key.sizes.items()
    }
    return Entry(
        operator=as_lines(job.source),
        sizes=sizes,
        target=key.isa,
        threads=key.threads or 1,
        constant=list(key.constant),
        numerics=key.numerics,
        ranges={name: list(bounds) for name, bounds in job.ranges.items()},
        schedule=as_lines(sources.in_names_of(job.source, winner.schedule)),
        chip=key.chip,
        seconds=winner.seconds,
        compiler_version=winner.compiler_version,
    )


def _read_requests(path: Path, budget_seconds: float, threads: int | None) -> list[JobRequest]:
    """One for each key, in which the winners of all its chips race."""
    requests: dict[tuple[str, str, int | None], JobRequest] = {}
    for number, entry in enumerate(schedule_file.read(path), 1):
        try:
            request = _request(entry, budget_seconds, threads)
        except SourceError as error:
            part = "schedule" if isinstance(error, ScheduleError) else "operator"
            where = part if error.line is None else f"line {error.line} of its {part}"
            raise schedule_file.faulty(path, number, f"{where}: {error.cause}") from None
        except (Error, Refusal) as error:
            raise schedule_file.faulty(
                path, number, error.detail if isinstance(error, Refusal) else str(error)
            ) from None
        name = (request.key.problem, request.key.isa, request.key.threads)
        first = requests.get(name, request)
        requests[name] = replace(first, starts=tuple(dict.fromkeys(first.starts + request.starts)))
    return list(requests.values())


def _request(entry: Entry, budget_seconds: float, threads: int | None) -> JobRequest:
    source, schedule = as_text(entry.operator), as_text(entry.schedule)
    operator = sources.parse(source)
    problem = specialize(operator, entry.sizes, entry.constant, entry.numerics)
    problem.require_all_sizes()
    limits.check_job(problem)
    ranges = {name: (low, high) for name, (low, high) in entry.ranges.items()}
    validate_hints(operator, problem.largest.sizes, Hints(ranges, {}))
    # Whether this compiler accepts its steps is for a trial to say, which has limits on time and memory.
    parse_branches(schedule)
    start = translate_schedule(schedule, operator, sources.parse(sources.stored(source).canonical_source))
    sizes = {name: ends(size) for name, size in problem.given_sizes.items()}
    threads = (threads or entry.threads) if entry.target.startswith("cpu") else 1
    key = Key(operator.id, sizes, entry.target, threads, problem.constant, problem.numerics)
    weights = {name: span.weights for name, span in problem.ranges.items() if span.weights}
    return JobRequest(
        key, source, budget_seconds, _PRIORITY, ranges, name=operator.name, weights=weights, starts=(start,)
    )
