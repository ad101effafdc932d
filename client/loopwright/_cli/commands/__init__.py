"""The commands' declarations. Each imports its work only when it runs, so that `--help` is quick."""

from typing import Final

from loopwright._cli.commands import access, daemons, database, exporting, library, local, serving

GROUPS: Final = tuple(module.app for module in (local, library, exporting, serving, daemons, database, access))
