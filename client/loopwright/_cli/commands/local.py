"""Commands that work on one operator, on this machine."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from loopwright._cli.commands.flags import (
    AnyTargetName,
    Budget,
    Constants,
    Device,
    Json,
    KernelFile,
    Numerics,
    OperatorFile,
    Ranges,
    Samples,
    ScheduleFile,
    Sizes,
    TargetName,
    Threads,
)
from loopwright._cli.failures import reporting_failures
from loopwright._cli.lists import CommandWithLists
from loopwright_runtime.numerics import DEFAULT_NUMERICS

app = Typer()


@app.command(cls=CommandWithLists)
def tune(
    file: OperatorFile,
    size: Sizes = None,
    target: TargetName = "cpu",
    budget: Budget = "30s",
    constant: Constants = None,
    out: KernelFile = None,
    threads: Threads = None,
    device: Device = None,
    ranges: Ranges = None,
    inputs: Samples = None,
    sampler: Annotated[str, Option(metavar="NAME", help="What proposes candidates: guided, tpe or random.")] = "guided",
    seed: Annotated[int | None, Option(metavar="N", help="Fixes the sampler's random draws.")] = None,
    stop_early: Annotated[bool, Option(help="End before the budget once nothing has improved for long.")] = True,
    numerics: Numerics = DEFAULT_NUMERICS,
    json: Json = False,
) -> None:
    """Tune an operator on this machine, with no server.

    The job is recorded in the database, and goes on from what earlier jobs found. Ctrl-C keeps the best so far.
    """
    with reporting_failures(file, as_json=json):
        from loopwright._cli import files, options, tuning

        request = tuning.Request(
            file=file,
            sizes=options.sizes(size or ()),
            target=target,
            threads=threads,
            device=device,
            budget_seconds=options.budget(budget),
            constant=options.names(constant or ()),
            numerics=options.numerics(numerics),
            ranges=options.ranges(ranges or ()),
            inputs=inputs,
            out=files.kernel_file(out, file),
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
    numerics: Numerics = DEFAULT_NUMERICS,
    json: Json = False,
) -> None:
    """Check an operator, and list its stages and loops."""
    with reporting_failures(file, schedule, as_json=json):
        from loopwright._cli import checking, subject

        checking.run(subject.read(file, schedule, size, constant, target, numerics), as_json=json)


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
    numerics: Numerics = DEFAULT_NUMERICS,
    json: Json = False,
) -> None:
    """Print the loop nest that a schedule gives."""
    with reporting_failures(file, schedule, as_json=json):
        from loopwright._cli import compiling, subject

        form = compiling.form(final=final, llvm=llvm, asm=asm, ptx=ptx)
        compiling.lower(subject.read(file, schedule, size, constant, target, numerics, threads), form, as_json=json)


@app.command(cls=CommandWithLists)
def build(
    file: OperatorFile,
    size: Sizes = None,
    constant: Constants = None,
    schedule: ScheduleFile = None,
    target: TargetName = "cpu",
    threads: Threads = None,
    out: KernelFile = None,
    numerics: Numerics = DEFAULT_NUMERICS,
    json: Json = False,
) -> None:
    """Compile an operator with one schedule, and save the kernel.

    Sizes that are left out are settled at each call.
    """
    with reporting_failures(file, schedule, as_json=json):
        from loopwright._cli import compiling, files, subject

        wanted = subject.read(file, schedule, size, constant, target, numerics, threads)
        compiling.build(wanted, files.kernel_file(out, file), as_json=json)
