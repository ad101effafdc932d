"""The command that hands a kernel to C and C++."""

from typer import Typer

app = Typer()
