"""Commands that run until they are stopped."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option, Typer

from loopwright._cli import completion
from loopwright._cli.commands.flags import Device, TargetName, Threads
from loopwright._cli.failures import reporting_failures

app = Typer()

_SigningKey = Annotated[
    Path | None,
    Option(
        metavar="FILE", envvar="LOOPWRIGHT_SIGNING_KEY", help="The private key to sign artifacts with.", readable=False
    ),
]
_LogFormat = Annotated[
    Literal["text", "json"], Option(envvar="LOOPWRIGHT_LOG_FORMAT", help="json writes one object on each line.")
]


@app.command()
def serve(
    port: Annotated[int, Option(min=0, max=65535, metavar="PORT", help="0 picks a free one.")] = 8470,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="The address to listen on. All but loopback need tokens.")
    ] = "127.0.0.1",
    workers: Annotated[int, Option(min=0, max=64, metavar="N", help="Local workers for each target; 0 for none.")] = 1,
    target: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="What they tune for. Repeatable.  [default: cpu, and cuda if this machine can]",
            autocompletion=completion.targets,
        ),
    ] = None,
    signing_key: _SigningKey = None,
    log_format: _LogFormat = "text",
) -> None:
    """Run the HTTP service, and workers for it."""
    with reporting_failures():
        from loopwright._cli import daemons, options

        daemons.prepare(signing_key, log_format)
        daemons.serve(host, port, workers, options.names(target or ()))


@app.command()
def worker(
    target: TargetName = "cpu",
    threads: Threads = None,
    device: Device = None,
    signing_key: _SigningKey = None,
    log_format: _LogFormat = "text",
) -> None:
    """Take jobs from the database and tune them."""
    with reporting_failures():
        from loopwright._cli import daemons

        daemons.prepare(signing_key, log_format)
        daemons.work(target, threads, device)
