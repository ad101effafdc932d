"""The command line. This module declares it; each command imports its work only when it runs, so `--help` is quick."""

import io
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from loopwright import __version__
from loopwright._cli.failures import reporting_failures
from loopwright._cli.lists import CommandWithLists

app = typer.Typer(
    help="Turn a tensor operator into a fast, verified kernel.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

Threads = Annotated[
    int | None, Option(metavar="N", help="The most threads for a kernel.  [default: all that this process may use]")
]
AnyTargetName = Annotated[
    str, Option(metavar="NAME", help="cpu, an instruction set such as cpu:x86-64-v3, sim, cuda or cuda:sm_90.")
]
TargetName = Annotated[
    str, Option(metavar="NAME", help="cpu or cuda, or an instruction set such as cpu:x86-64-v3 or cuda:sm_90.")
]
Device = Annotated[int | None, Option(metavar="N", help="The GPU to tune on, counted from 0.  [default: the first]")]
OperatorFile = Annotated[Path, Argument(metavar="FILE.op", help="The operator.", readable=False)]
ScheduleFile = Annotated[
    Path | None, Option(metavar="FILE", help="The schedule.  [default: the target's default schedule]", readable=False)
]
KernelFile = Annotated[
    Path | None, Option(metavar="FILE.lwk", help="Where to save the kernel.  [default: FILE.lwk, here]", readable=False)
]
Sizes = Annotated[
    list[str] | None, Option(metavar="NAME=N", help="A size. Repeat it, or list several: --size M=128 N=64.")
]
Constants = Annotated[
    list[str] | None, Option(metavar="INPUT", help="An input that stays the same between calls. Repeatable.")
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may lack the letters of an operator's names.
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


@app.command(cls=CommandWithLists)
def tune(
    file: OperatorFile,
    size: Sizes = None,
    target: TargetName = "cpu",
    budget: Annotated[str, Option(metavar="TIME", help="How long to search: 30, 30s, 2m or 1h.")] = "30s",
    constant: Constants = None,
    out: KernelFile = None,
    threads: Threads = None,
    device: Device = None,
    ranges: Annotated[
        list[str] | None,
        Option("--range", metavar="INPUT=LO..HI", help="Bounds for an input's test values. Repeatable."),
    ] = None,
    inputs: Annotated[
        Path | None, Option(metavar="FILE.npz", help="Sample inputs to check and time on.", readable=False)
    ] = None,
    sampler: Annotated[str, Option(metavar="NAME", help="What proposes candidates: guided, tpe or random.")] = "guided",
    seed: Annotated[int | None, Option(metavar="N", help="Fixes the sampler's random draws.")] = None,
    stop_early: Annotated[bool, Option(help="End before the budget once nothing has improved for long.")] = True,
    json: Json = False,
) -> None:
    """Tune an operator on this machine, with no server.

    The job is recorded in the database, and goes on from what earlier jobs found. Ctrl-C keeps the best so far.
    """
    with reporting_failures(file, as_json=json):
        from loopwright._cli import options, tuning

        request = tuning.Request(
            file=file,
            sizes=options.sizes(size or ()),
            target=target,
            threads=threads,
            device=device,
            budget_seconds=options.budget(budget),
            constant=options.names(constant or ()),
            ranges=options.ranges(ranges or ()),
            inputs=inputs,
            out=out or Path(f"{file.stem}.lwk"),
            settings=tuning.settings(sampler, seed, stop_early),
        )
        tuning.run(request, as_json=json)


@app.command(cls=CommandWithLists)
def check(
    file: OperatorFile,
    size: Sizes = None,
    constant: Constants = None,
    schedule: Annotated[Path | None, Option(metavar="FILE", help="A schedule to check too.", readable=False)] = None,
    target: AnyTargetName = "cpu",
    json: Json = False,
) -> None:
    """Check an operator, and list its stages and loops."""
    with reporting_failures(file, schedule, as_json=json):
        from loopwright._cli import checking, subject

        checking.run(subject.read(file, schedule, size, constant, target), as_json=json)


@app.command(cls=CommandWithLists)
def lower(
    file: OperatorFile,
    size: Sizes = None,
    constant: Constants = None,
    schedule: ScheduleFile = None,
    target: AnyTargetName = "cpu",
    threads: Threads = None,
    final: Annotated[bool, Option("--final", help="Print the nest after partitioning and unrolling.")] = False,
    llvm: Annotated[bool, Option("--llvm", help="Print the LLVM IR.")] = False,
    asm: Annotated[bool, Option("--asm", help="Print the assembly.")] = False,
    ptx: Annotated[bool, Option("--ptx", help="Print the PTX of a GPU target.")] = False,
    json: Json = False,
) -> None:
    """Print the loop nest that a schedule gives."""
    with reporting_failures(file, schedule, as_json=json):
        from loopwright._cli import compiling, subject

        form = compiling.form(final=final, llvm=llvm, asm=asm, ptx=ptx)
        compiling.lower(subject.read(file, schedule, size, constant, target, threads), form, as_json=json)


@app.command(cls=CommandWithLists)
def build(
    file: OperatorFile,
    size: Sizes = None,
    constant: Constants = None,
    schedule: ScheduleFile = None,
    target: TargetName = "cpu",
    threads: Threads = None,
    out: KernelFile = None,
    json: Json = False,
) -> None:
    """Compile an operator with one schedule, and save the kernel.

    Sizes that are left out are settled at each call.
    """
    with reporting_failures(file, schedule, as_json=json):
        from loopwright._cli import compiling, subject

        wanted = subject.read(file, schedule, size, constant, target, threads)
        compiling.build(wanted, out or Path(f"{file.stem}.lwk"), as_json=json)


@app.command()
def serve(
    port: Annotated[int, Option(min=0, max=65535, metavar="PORT", help="0 picks a free one.")] = 8470,
    host: Annotated[str, Option(metavar="ADDRESS", help="A loopback address to listen on.")] = "127.0.0.1",
    workers: Annotated[int, Option(min=0, max=64, metavar="N", help="Local workers for each target; 0 for none.")] = 1,
    target: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="What they tune for. Repeatable.  [default: cpu, and cuda if this machine can]"),
    ] = None,
) -> None:
    """Run the HTTP service, and workers for it."""
    with reporting_failures():
        from loopwright._cli import daemons, options

        daemons.serve(host, port, workers, options.names(target or ()))


@app.command()
def worker(target: TargetName = "cpu", threads: Threads = None, device: Device = None) -> None:
    """Take jobs from the database and tune them."""
    with reporting_failures():
        from loopwright._cli import daemons

        daemons.work(target, threads, device)
