"""Commands that fetch kernels from the service, and choose which it serves."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from loopwright._cli import completion
from loopwright._cli.commands.flags import Budget, Constants, Json, Numerics, OperatorFile, Sizes
from loopwright._cli.failures import reporting_failures
from loopwright._cli.lists import CommandWithLists

app = Typer()

Url = Annotated[
    str | None,
    Option("--url", metavar="URL", help="The service.  [default: LOOPWRIGHT_URL, or http://127.0.0.1:8470]"),
]
PublicKey = Annotated[
    str | None, Option(metavar="KEY", help="Accept only what this key signed.  [default: LOOPWRIGHT_PUBLIC_KEY]")
]
Target = Annotated[
    str,
    Option(
        metavar="NAME",
        help="cpu or cuda for the workers' own, or one such as cpu:x86-64-v3 or cuda:sm_90.",
        autocompletion=completion.targets,
    ),
]
Threads = Annotated[int | None, Option(metavar="N", help="The kernel's threads.  [default: the workers']")]


@app.command()
def fetch(
    what: Annotated[str | None, Argument(metavar="JOB|SHA256", help="A job's id, or an artifact's hash.")] = None,
    lock: Annotated[
        Path | None, Option(metavar="FILE", help="Fetch all that this lock file pins.", readable=False)
    ] = None,
    out: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="The .lwk file, or a folder, such as kernels/.  [default: NAME.lwk, here; with --lock, the cache]",
        ),
    ] = None,
    url: Url = None,
    public_key: PublicKey = None,
    json: Json = False,
) -> None:
    """Download a job's best kernel, an artifact, or all that a lock file pins."""
    with reporting_failures(as_json=json):
        from loopwright._cli import fetching

        fetching.run(what, lock, out, url, public_key, as_json=json)


@app.command(cls=CommandWithLists)
def lock(
    file: Annotated[
        Path | None,
        Argument(
            metavar="FILE.op",
            help="The operator: a file, or lib:NAME.",
            readable=False,
            autocompletion=completion.operators,
        ),
    ] = None,
    size: Sizes = None,
    constant: Constants = None,
    target: Target = "cpu",
    threads: Threads = None,
    numerics: Numerics = "default",
    budget: Budget = "30s",
    lock: Annotated[Path, Option(metavar="FILE", help="The lock file.", readable=False)] = Path("loopwright.lock"),
    url: Url = None,
    public_key: PublicKey = None,
    json: Json = False,
) -> None:
    """Pin a key's winner in a lock file.

    A key that has none is tuned first. With no operator, every key in the file moves to its present winner.
    """
    with reporting_failures(file, as_json=json):
        from loopwright._cli import locking, remote

        if file is None:
            locking.update(lock, url, public_key, has_key_flags=bool(size or constant or threads), as_json=json)
        else:
            key = remote.read_key(file, size, constant, target, threads, numerics)
            locking.add(lock, key, budget, url, public_key, as_json=json)


@app.command(cls=CommandWithLists)
def history(
    file: OperatorFile,
    size: Sizes = None,
    constant: Constants = None,
    target: Target = "cpu",
    threads: Threads = None,
    numerics: Numerics = "default",
    url: Url = None,
    json: Json = False,
) -> None:
    """List the winners that a key has had, newest first."""
    with reporting_failures(file, as_json=json):
        from loopwright._cli import remote, winners

        winners.history(remote.read_key(file, size, constant, target, threads, numerics), url, as_json=json)


@app.command(cls=CommandWithLists)
def rollback(
    file: OperatorFile,
    size: Sizes = None,
    constant: Constants = None,
    target: Target = "cpu",
    threads: Threads = None,
    numerics: Numerics = "default",
    artifact: Annotated[
        str | None, Option(metavar="SHA256", help="The winner to go back to.  [default: the one before]")
    ] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Serve an earlier winner of a key, and hold it."""
    with reporting_failures(file, as_json=json):
        from loopwright._cli import remote, winners

        winners.rollback(remote.read_key(file, size, constant, target, threads, numerics), artifact, url, as_json=json)


@app.command(cls=CommandWithLists)
def release(
    file: OperatorFile,
    size: Sizes = None,
    constant: Constants = None,
    target: Target = "cpu",
    threads: Threads = None,
    numerics: Numerics = "default",
    url: Url = None,
    json: Json = False,
) -> None:
    """End the hold that a rollback put on a key."""
    with reporting_failures(file, as_json=json):
        from loopwright._cli import remote, winners

        winners.release(remote.read_key(file, size, constant, target, threads, numerics), url, as_json=json)


@app.command()
def revoke(
    reason: Annotated[str, Option(metavar="TEXT", help="Why. Whoever asks for it later is told this.")],
    artifact: Annotated[str | None, Argument(metavar="SHA256", help="An artifact's hash.")] = None,
    compiler_version: Annotated[
        str | None, Option(metavar="VERSION", help="Revoke all that this version of the compiler built.")
    ] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Never again serve an artifact, or a compiler version's."""
    with reporting_failures(as_json=json):
        from loopwright._cli import winners

        winners.revoke(artifact, compiler_version, reason, url, as_json=json)
