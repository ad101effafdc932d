"""The command line. This module declares it; each command imports its work only when it runs, so `--help` is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from loopwright import __version__
from loopwright._cli.failures import reporting_failures

app = typer.Typer(
    help="Turn a tensor operator into a fast, verified kernel.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

TargetName = Annotated[str, Option(metavar="NAME", help="cpu, or an instruction set such as cpu:x86-64-v3.")]
Threads = Annotated[
    int | None, Option(metavar="N", help="The most threads for a kernel.  [default: all that this process may use]")
]


def main() -> None:
    app(prog_name="loopwright")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"loopwright {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


@app.command(context_settings={"allow_extra_args": True})
def tune(
    context: typer.Context,
    file: Annotated[Path, Argument(metavar="FILE.op", help="The operator.", readable=False)],
    size: Annotated[
        list[str] | None, Option(metavar="NAME=N", help="A size. Repeat it, or list several: --size M=128 N=64.")
    ] = None,
    target: TargetName = "cpu",
    budget: Annotated[str, Option(metavar="TIME", help="How long to search: 30, 30s, 2m or 1h.")] = "30s",
    constant: Annotated[
        list[str] | None, Option(metavar="INPUT", help="An input that stays the same between calls. Repeatable.")
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="FILE.lwk", help="Where to save the kernel.  [default: FILE.lwk, here]", readable=False),
    ] = None,
    threads: Threads = None,
    ranges: Annotated[
        list[str] | None,
        Option("--range", metavar="INPUT=LO..HI", help="Bounds for an input's test values. Repeatable."),
    ] = None,
    inputs: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Sample inputs to check and time on.", readable=False)
    ] = None,
    json: Annotated[bool, Option("--json", help="Print the result as one JSON document.")] = False,
) -> None:
    """Tune an operator on this machine, with no server.

    The job is recorded in the database, and goes on from what earlier jobs found. Ctrl-C keeps the best so far.
    """
    with reporting_failures(file, as_json=json):
        from loopwright._cli import options, tuning

        # A flag takes one word, so the rest of `--size M=1 N=2` or `--constant W Bias` is left over.
        more_constants = [word for word in context.args if constant and "=" not in word]
        more_sizes = [word for word in context.args if word not in more_constants]
        request = tuning.Request(
            file=file,
            sizes=options.sizes([*(size or ()), *more_sizes]),
            target=target,
            threads=threads,
            budget_seconds=options.budget(budget),
            constant=options.names([*(constant or ()), *more_constants]),
            ranges=options.ranges(ranges or ()),
            inputs=inputs,
            out=out or Path(f"{file.stem}.lwk"),
        )
        tuning.run(request, as_json=json)


@app.command()
def serve(
    port: Annotated[int, Option(min=0, max=65535, metavar="PORT", help="0 picks a free one.")] = 8470,
    host: Annotated[str, Option(metavar="ADDRESS", help="A loopback address to listen on.")] = "127.0.0.1",
    workers: Annotated[int, Option(min=0, max=64, metavar="N", help="Local workers; 0 for none.")] = 1,
) -> None:
    """Run the HTTP service, and workers for it."""
    with reporting_failures():
        from loopwright._cli import daemons

        daemons.serve(host, port, workers)


@app.command()
def worker(target: TargetName = "cpu", threads: Threads = None) -> None:
    """Take jobs from the database and tune them."""
    with reporting_failures():
        from loopwright._cli import daemons

        daemons.work(target, threads)
