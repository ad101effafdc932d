"""Commands that fetch kernels from the service, and choose which it serves."""

from typer import Typer

app = Typer()
