"""The command line."""

import atexit
import gc
import io
import sys
from typing import Annotated

import typer
from typer import Option

from loopwright import __version__
from loopwright._cli.commands import GROUPS
from loopwright._cli.commands.flags import GROUP_SETTINGS

app = typer.Typer(
    help="Turn a tensor operator into a fast, verified kernel.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings=GROUP_SETTINGS,
)

for group in GROUPS:
    app.add_typer(group)


def main() -> None:
    # Python's usual collections would take a fifth of the time to import, and as long again to exit.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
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
