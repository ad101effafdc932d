"""Commands that manage tokens and signing keys."""

from typer import Typer

app = Typer()
