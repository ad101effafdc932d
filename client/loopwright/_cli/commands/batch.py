"""Commands that queue jobs, and follow them."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from loopwright._cli import completion
from loopwright._cli.commands.flags import Budget, Constants, Json, Numerics, Ranges, Sizes
from loopwright._cli.commands.serving import PublicKey, Target, Threads, Url
from loopwright._cli.failures import UsageError, reporting_failures
from loopwright._cli.lists import CommandWithLists

app = Typer()

JobIds = Annotated[list[str], Argument(metavar="JOB", help="The ids of jobs.")]
Timeout = Annotated[
    str | None, Option(metavar="TIME", help="Stop waiting after this long, such as 90s or 8h. The jobs stay.")
]


@app.command(cls=CommandWithLists)
def submit(
    paths: Annotated[
        list[Path],
        Argument(
            metavar="FILE",
            help="Operators (files, or lib:NAME) or manifests (.toml, .json, .csv).",
            readable=False,
            autocompletion=completion.operators,
        ),
    ],
    size: Sizes = None,
    constant: Constants = None,
    target: Target = "cpu",
    budget: Budget = "30s",
    threads: Threads = None,
    numerics: Numerics = "default",
    priority: Annotated[int, Option(metavar="N", help="Higher runs first.")] = 0,
    ranges: Ranges = None,
    sampler: Annotated[str, Option(metavar="NAME", help="What proposes candidates: guided, tpe or random.")] = "guided",
    seed: Annotated[int | None, Option(metavar="N", help="Fixes the sampler's random draws.")] = None,
    stop_early: Annotated[bool, Option(help="End before the budget once nothing has improved for long.")] = True,
    wait: Annotated[bool, Option("--wait", help="Follow the jobs until they end.")] = False,
    timeout: Timeout = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Wait, and save the kernels and a lock file here.", readable=False)
    ] = None,
    summary: Annotated[
        Path | None, Option(metavar="FILE", help="Save the summary, as .csv or .json.", readable=False)
    ] = None,
    again: Annotated[bool, Option("--again", help="Tune again what has been tuned.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Check and list the jobs, and submit none.")] = False,
    local: Annotated[bool, Option("--local", help="Tune on this machine, with no server.")] = False,
    url: Url = None,
    public_key: PublicKey = None,
    json: Json = False,
) -> None:
    """Tune many operators, from their files or from a manifest.

    Nothing is submitted unless every row is sound. Running it again picks up where it was, and repeats nothing. Flags
    such as --budget apply wherever a manifest does not say otherwise.
    """
    with reporting_failures(as_json=json):
        from loopwright._cli import options
        from loopwright._cli.batch import orders, submitting

        settings = {
            "target": target,
            "budget": budget,
            "constant": constant or [],
            "threads": threads,
            "numerics": numerics,
            "priority": priority,
            "ranges": options.ranges(ranges or ()),
        }
        flags = orders.Flags(settings, options.sizes(size or ()), orders.search(sampler, seed, stop_early))
        request = submitting.Request(
            paths, flags, wait, _seconds(timeout), out, summary, again, dry_run, local, url, public_key
        )
        submitting.run(request, as_json=json)


@app.command()
def jobs(
    state: Annotated[
        Literal["queued", "running", "succeeded", "failed", "cancelled"] | None, Option(help="Only jobs in this state.")
    ] = None,
    name: Annotated[str | None, Option(metavar="TEXT", help="Only operators with this in their name.")] = None,
    operator: Annotated[str | None, Option(metavar="ID", help="Only this operator: an id, a file or lib:NAME.")] = None,
    target: Annotated[
        str | None,
        Option(metavar="NAME", help="Only cpu, cuda, or one instruction set.", autocompletion=completion.targets),
    ] = None,
    limit: Annotated[int, Option(metavar="N", min=1, help="The most jobs to list.")] = 100,
    cursor: Annotated[str | None, Option(metavar="NEXT", help="Go on from where an earlier list ended.")] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """List the service's jobs, newest first."""
    with reporting_failures(Path(operator or ""), as_json=json):
        from loopwright._cli.batch.jobs import filtering, show

        show(filtering(state, name, operator, target), limit, cursor, url, as_json=json)


@app.command()
def watch(ids: JobIds, timeout: Timeout = None, url: Url = None, json: Json = False) -> None:
    """Follow jobs until they end."""
    with reporting_failures(as_json=json):
        from loopwright._cli.batch import jobs

        jobs.watch(ids, _seconds(timeout), url, as_json=json)


@app.command()
def cancel(ids: JobIds, url: Url = None, json: Json = False) -> None:
    """Stop jobs. Each keeps its best kernel so far."""
    with reporting_failures(as_json=json):
        from loopwright._cli.batch import jobs

        jobs.cancel(ids, url, as_json=json)


def _seconds(timeout: str | None) -> float | None:
    if timeout is None:
        return None
    from loopwright._budget import seconds_in

    if (seconds := seconds_in(timeout)) is None:
        raise UsageError(f"the timeout {timeout!r} is not a time; write it like 30, 30s, 2m or 8h")
    return seconds
