"""Commands that look after the database."""

from typer import Typer

app = Typer()
