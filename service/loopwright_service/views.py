"""From the store's records to answers."""

from dataclasses import asdict
from typing import Any

from loopwright_compiler.language import tree
from loopwright_runtime.errors import ScheduleError
from loopwright_service import answers, sources
from loopwright_service.fleet import Fleet
from loopwright_store import Job, Key, Page, Revocation, Store, Trial, Winner, Worker


def operator(source: str) -> answers.Operator:
    parsed = sources.parse(source)
    return answers.Operator(
        id=parsed.id,
        name=parsed.name,
        docstring=parsed.docstring,
        source=source,
        sizes={parameter.size.name: parameter.default for parameter in parsed.sizes},
        inputs=[_tensor(tensor) for tensor in parsed.inputs],
        results=[_tensor(tensor) for tensor in parsed.results],
        warnings=[answers.Remark(line=at.line, column=at.column, detail=detail) for at, detail in parsed.warnings],
    )


def job(record: Job, fleet: Fleet, source: str | None = None) -> answers.Job:
    """`source` is the text of a caller who shares the job, and may use other names."""
    name = record.name if source is None else sources.parse(source).name
    source = source or record.source
    best = None
    if record.best is not None:
        schedule = sources.in_names_of(source, record.best.schedule)
        best = answers.Best(artifact=record.best.artifact, seconds=record.best.seconds, schedule=schedule)
    return answers.Job(
        **keyed(record.key),
        **record.search,
        id=record.id,
        name=name,
        source=source,
        state=record.state,
        waiting=fleet.obstacle(record),
        error=record.error,
        ending=record.ending,
        priority=record.priority,
        budget_seconds=record.budget_seconds,
        spent_seconds=record.spent_seconds,
        ranges={name: list(bounds) for name, bounds in record.ranges.items()},
        weights={
            name: answers.Weights(values=list(seen), weights=list(seen.values()))
            for name, seen in record.weights.items()
        },
        has_inputs=record.has_inputs,
        attempt=record.attempt,
        worker=record.worker,
        trials=record.trials,
        failures=dict(record.failures),
        best=best,
        plain_seconds=record.plain_seconds,
        default_seconds=record.default_seconds,
        created_at=record.created_at,
        started_at=record.started_at,
        finished_at=record.finished_at,
    )


def whole_job(store: Store, record: Job) -> answers.Job:
    return signed(store, [job(record, Fleet.read(store))])[0]


def signed(store: Store, jobs: list[answers.Job]) -> list[answers.Job]:
    if bests := [each.best for each in jobs if each.best]:
        signatures = store.signatures.of(best.artifact for best in bests)
        for best in bests:
            best.signature = signatures.get(best.artifact)
    return jobs


def trial(record: Trial, source: str) -> answers.Trial:
    result = record.result
    try:
        schedule = sources.in_names_of(source, result.schedule)
    except ScheduleError:  # The compiler refused it too, so it has no canonical form, and was stored as written.
        schedule = result.schedule
    return answers.Trial(
        number=record.number,
        outcome=result.outcome,
        seconds=result.seconds,
        detail=result.detail,
        schedule=schedule,
        relative_time=result.relative_time,
        knobs=dict(result.knobs),
        elapsed_seconds=record.elapsed_seconds,
    )


def kernel(record: Winner, source: str, exact: bool, tuning: str | None = None) -> answers.Kernel:
    return answers.Kernel(**_stored(record, source), match="exact" if exact else "compatible", tuning=tuning)


def winner(record: Winner, source: str) -> answers.Winner:
    return answers.Winner(**_stored(record, source), state=record.state)


def revocation(record: Revocation) -> answers.Revocation:
    return answers.Revocation(**asdict(record))


def miss(record: Job, fleet: Fleet) -> answers.Miss:
    return answers.Miss(job=record.id, state=record.state, waiting=fleet.obstacle(record), error=record.error)


def worker(record: Worker) -> answers.Worker:
    return answers.Worker(
        id=record.id,
        target=record.hardware.isa,
        chip=record.hardware.chip,
        threads=record.hardware.threads,
        host=record.host,
        job=record.job,
        started_at=record.started_at,
        heartbeat_at=record.heartbeat_at,
    )


def cursor(page: Page[Any]) -> str | None:
    return None if page.next is None else str(page.next)


def _tensor(tensor: tree.Tensor) -> answers.Tensor:
    return answers.Tensor(name=tensor.name, dtype=tensor.dtype.name, rank=len(tensor.shape))


def _stored(record: Winner, source: str) -> dict[str, Any]:
    return keyed(record.key) | {
        "artifact": record.artifact,
        "seconds": record.seconds,
        "schedule": sources.in_names_of(source, record.schedule),
        "signature": record.signature,
        "held": record.held,
        "compiler_version": record.compiler_version,
        "evidence": record.evidence,
        "job": record.job,
        "created_at": record.created_at,
    }


def keyed(key: Key) -> dict[str, Any]:
    return {
        "operator": key.operator,
        "sizes": {
            name: size if isinstance(size, int) else {"min": size[0], "max": size[1]}
            for name, size in key.sizes.items()
        },
        "target": key.isa,
        "chip": key.chip,
        "threads": key.threads,
        "constant": key.constant,
        "numerics": key.numerics,
    }
