"""Commands that look after the database."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from loopwright._cli.commands.flags import GROUP_SETTINGS, Json
from loopwright._cli.failures import reporting_failures

app = Typer()
schedules = Typer(no_args_is_help=True, context_settings=GROUP_SETTINGS)
app.add_typer(schedules, name="schedules", help="Carry the best schedules from one installation to another.")

_SchedulesFile = Annotated[Path, Argument(metavar="FILE.json", help="The file of schedules.", readable=False)]
_DryRun = Annotated[bool, Option("--dry-run", help="Say what would be done, and change nothing.")]


@app.command()
def migrate(as_json: Json = False) -> None:
    """Create the database's schema, or upgrade it to this release's."""
    with reporting_failures(as_json=as_json):
        from loopwright._cli import upkeep

        upkeep.migrate(as_json)


@app.command()
def gc(
    older_than: Annotated[str, Option(metavar="AGE", help="Such as 30d, 12h, or 0 for any age.")] = "30d",
    dry_run: _DryRun = False,
    as_json: Json = False,
) -> None:
    """Remove old trials, artifacts that never won, and other leftovers. Workers may go on meanwhile."""
    with reporting_failures(as_json=as_json):
        from loopwright._cli import upkeep

        upkeep.collect(older_than, dry_run, as_json)


@schedules.command("export")
def export_schedules(file: _SchedulesFile, as_json: Json = False) -> None:
    """Write every present winner's operator, key and schedule to a file. It holds no machine code."""
    with reporting_failures(as_json=as_json):
        from loopwright._cli import transfer

        transfer.export(file, as_json)


@schedules.command("import")
def import_schedules(
    file: _SchedulesFile,
    budget: Annotated[str, Option(metavar="TIME", help="For each job, such as 10s or 2m.")] = "10s",
    threads: Annotated[
        int | None, Option(min=1, max=1024, metavar="N", help="Tune CPU kernels for N threads.  [default: the file's]")
    ] = None,
    dry_run: _DryRun = False,
    as_json: Json = False,
) -> None:
    """Queue jobs in which workers build, check and race the schedules of a file."""
    with reporting_failures(as_json=as_json):
        from loopwright._cli import options, transfer

        transfer.take_in(file, options.budget(budget), threads, dry_run, as_json)
