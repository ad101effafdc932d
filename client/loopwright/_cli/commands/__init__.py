"""The commands' declarations. Each imports its work only when it runs, so that `--help` is quick."""

from typing import Final

from loopwright._cli.commands import access, batch, daemons, database, examining, exporting, library, local, serving

GROUPS: Final = tuple(
    module.app for module in (local, examining, library, exporting, batch, serving, daemons, database, access)
)
