"""Commands that manage tokens and signing keys."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from loopwright._cli.commands.flags import GROUP_SETTINGS, Json
from loopwright._cli.failures import reporting_failures

app = Typer()
token = Typer(no_args_is_help=True, context_settings=GROUP_SETTINGS)
signing = Typer(no_args_is_help=True, context_settings=GROUP_SETTINGS)
app.add_typer(token, name="token", help="Manage the tokens that the service lets in.")
app.add_typer(signing, name="signing", help="Manage the key that workers sign artifacts with.")

_KeyFile = Annotated[Path, Argument(metavar="FILE", help="The private key's file.", readable=False)]


@token.command("create")
def create_token(
    name: Annotated[str, Argument(metavar="NAME", help="Who or what it is for.")],
    scope: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="read, submit or admin. Each includes those before it.  [default: submit]"),
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a token and print it, this once. From then on the service demands tokens."""
    with reporting_failures(as_json=as_json):
        from loopwright._cli import tokens

        tokens.create(name, scope or ["submit"], as_json)


@token.command("list")
def list_tokens(as_json: Json = False) -> None:
    """List the tokens, without their secrets."""
    with reporting_failures(as_json=as_json):
        from loopwright._cli import tokens

        tokens.show(as_json)


@token.command("revoke")
def revoke_token(
    which: Annotated[str, Argument(metavar="ID", help="The token's id, or its name.")], as_json: Json = False
) -> None:
    """Revoke a token. When this returns, no server accepts it."""
    with reporting_failures(as_json=as_json):
        from loopwright._cli import tokens

        tokens.revoke(which, as_json)


@signing.command("create")
def create_key(file: _KeyFile, as_json: Json = False) -> None:
    """Make a key pair: write the private key to a new file, and print the public key."""
    with reporting_failures(as_json=as_json):
        from loopwright._cli import signing_keys

        signing_keys.create(file, as_json)


@signing.command("show")
def show_key(file: _KeyFile, as_json: Json = False) -> None:
    """Print the public key of a private one."""
    with reporting_failures(as_json=as_json):
        from loopwright._cli import signing_keys

        signing_keys.show(file, as_json)


@signing.command("sign")
def sign_stored(
    file: _KeyFile,
    trust: Annotated[
        list[str] | None, Option(metavar="PUBLIC_KEY", help="Sign what this earlier key has signed. Repeatable.")
    ] = None,
    unsigned: Annotated[
        bool, Option("--unsigned", help="Sign what has no signature, taking the database's word for it.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Sign the artifacts that are already stored, after making or changing the key."""
    with reporting_failures(as_json=as_json):
        from loopwright._cli import signing_keys

        signing_keys.sign_stored(file, trust or [], unsigned, as_json)
