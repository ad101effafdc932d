"""Commands that look at a kernel, or at the installation, and change nothing."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from loopwright._cli import completion
from loopwright._cli.commands.flags import (
    ArtifactFile,
    Constants,
    Device,
    Json,
    Numerics,
    Ranges,
    Samples,
    Sizes,
    TargetName,
    Threads,
)
from loopwright._cli.commands.serving import Url
from loopwright._cli.failures import reporting_failures
from loopwright._cli.lists import CommandWithLists
from loopwright_runtime.numerics import DEFAULT_NUMERICS

app = Typer()


@app.command()
def inspect(file: ArtifactFile, json: Json = False) -> None:
    """Say what a kernel computes, and where it runs.

    None of its code is run.
    """
    with reporting_failures(as_json=json):
        from loopwright._cli import inspecting

        inspecting.run(file, as_json=json)


@app.command(cls=CommandWithLists)
def bench(
    files: Annotated[
        list[Path],
        Argument(
            metavar="FILE",
            help="Kernels (.lwk), operators' files, or lib:NAME.",
            readable=False,
            autocompletion=completion.operators,
        ),
    ],
    size: Sizes = None,
    schedule: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="An operator's schedule. Repeatable.  [default: the default]", readable=False),
    ] = None,
    constant: Constants = None,
    target: TargetName = "cpu",
    threads: Threads = None,
    device: Device = None,
    numerics: Numerics = DEFAULT_NUMERICS,
    budget: Annotated[str, Option(metavar="TIME", help="How long to time each kernel at each size.")] = "1s",
    ranges: Ranges = None,
    inputs: Samples = None,
    json: Json = False,
) -> None:
    """Check and time kernels on this machine, side by side.

    An operator is built first. It takes the sizes and constants that you leave out from a kernel named with it.
    """
    with reporting_failures(as_json=json):
        from loopwright._cli import benching, entrants, options

        flags = entrants.Flags(
            sizes=options.sizes(size or ()),
            schedules=schedule or [],
            constant=options.names(constant or ()),
            target=target,
            threads=threads,
            device=device,
            numerics=options.numerics(numerics),
        )
        seconds, bounds = options.budget(budget), options.ranges(ranges or ())
        benching.run(entrants.read(files, flags, as_json=json), seconds, bounds, inputs, as_json=json)


@app.command()
def doctor(url: Url = None, json: Json = False) -> None:
    """Check the hardware, driver, database and service.

    It creates and changes nothing, and exits with 1 if it finds a problem.
    """
    with reporting_failures(as_json=json):
        from loopwright._cli import doctoring

        doctoring.run(url, as_json=json)


@app.command("completion")
def print_completion(
    shell: Annotated[completion.Shell, Argument(metavar="SHELL", help="bash, zsh or fish.")],
) -> None:
    """Print the script that completes commands in a shell.

    For bash, put this in ~/.bashrc: eval "$(loopwright completion bash)"
    """
    print(completion.script(shell))
