"""The command that shows the ready operators."""

from typing import Annotated

from typer import Argument, Typer

from loopwright._cli import completion
from loopwright._cli.commands.flags import Json
from loopwright._cli.failures import reporting_failures

app = Typer()


@app.command()
def library(
    name: Annotated[
        str | None,
        Argument(metavar="[NAME]", help="An operator whose text to print.", autocompletion=completion.library_names),
    ] = None,
    json: Json = False,
) -> None:
    """List the ready operators, or print one.

    Write lib:NAME wherever a command takes an operator's file.
    """
    with reporting_failures(as_json=json):
        from loopwright._cli import library

        if name is None:
            library.list_all(as_json=json)
        else:
            library.show(name, as_json=json)
