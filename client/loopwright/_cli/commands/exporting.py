"""The command that hands a kernel to C and C++."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from loopwright._cli.commands.flags import ArtifactFile, Json
from loopwright._cli.failures import reporting_failures

app = Typer()


@app.command()
def export(
    file: ArtifactFile,
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="Of the files, and before each function.  [default: the operator's]"),
    ] = None,
    out: Annotated[
        Path,
        Option(metavar="DIR", help="The folder for the files.", readable=False),
    ] = Path(),
    shared: Annotated[bool, Option("--shared", help="Link libNAME.so, with $CC or cc, in place of NAME.o.")] = False,
    json: Json = False,
) -> None:
    """Write a kernel as NAME.h and NAME.o, or as a shared library, for C and C++.

    Its functions are NAME_run and so on, whichever artifact it is, so an upgrade needs no change to your program.
    """
    with reporting_failures(as_json=json):
        from loopwright._cli import exporting

        exporting.export(file, name, out, is_shared=shared, as_json=json)
