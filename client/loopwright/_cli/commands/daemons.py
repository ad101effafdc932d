"""Commands that run until they are stopped."""

from typing import Annotated

from typer import Option, Typer

from loopwright._cli.commands.flags import Device, TargetName, Threads
from loopwright._cli.failures import reporting_failures

app = Typer()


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
