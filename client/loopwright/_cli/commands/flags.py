"""Flags that several commands take."""

from pathlib import Path
from typing import Annotated, Final

from typer import Argument, Option

from loopwright._cli import completion

# With no default for --help, a group of commands imports Pydantic to read it, which doubles the time that help takes.
GROUP_SETTINGS: Final = {"help_option_names": ["-h", "--help"], "default_map": {"help": False}}

Threads = Annotated[
    int | None, Option(metavar="N", help="The most threads for a kernel.  [default: all that this process may use]")
]
AnyTargetName = Annotated[
    str,
    Option(
        metavar="NAME",
        help="cpu, an instruction set such as cpu:x86-64-v3, sim, cuda or cuda:sm_90.",
        autocompletion=completion.targets,
    ),
]
TargetName = Annotated[
    str,
    Option(
        metavar="NAME",
        help="cpu or cuda, or an instruction set such as cpu:x86-64-v3 or cuda:sm_90.",
        autocompletion=completion.targets,
    ),
]
Device = Annotated[int | None, Option(metavar="N", help="The GPU to tune on, counted from 0.  [default: the first]")]
OperatorFile = Annotated[
    Path,
    Argument(
        metavar="FILE.op",
        help="The operator: a file, or lib:NAME.",
        readable=False,
        autocompletion=completion.operators,
    ),
]
ArtifactFile = Annotated[Path, Argument(metavar="FILE.lwk", help="The kernel.", readable=False)]
ScheduleFile = Annotated[
    Path | None, Option(metavar="FILE", help="The schedule.  [default: the target's default schedule]", readable=False)
]
KernelFile = Annotated[
    str | None, Option(metavar="FILE.lwk", help="Where to save the kernel.  [default: FILE.lwk, here]")
]
Sizes = Annotated[
    list[str] | None,
    Option(metavar="NAME=N|LO..HI", help="A size or a range. Repeat it, or list several: --size M=1..512 N=64."),
]
Constants = Annotated[
    list[str] | None, Option(metavar="INPUT", help="An input that stays the same between calls. Repeatable.")
]
Ranges = Annotated[
    list[str] | None, Option("--range", metavar="INPUT=LO..HI", help="Bounds for an input's test values. Repeatable.")
]
Samples = Annotated[Path | None, Option(metavar="FILE.npz", help="Sample inputs to check and time on.", readable=False)]
Numerics = Annotated[str, Option(metavar="NAME", help="default, or fixed for the same bits from every schedule.")]
Budget = Annotated[str, Option(metavar="TIME", help="How long to search: 30, 30s, 2m or 1h.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
