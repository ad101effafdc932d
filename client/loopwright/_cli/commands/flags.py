"""Flags that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

Threads = Annotated[
    int | None, Option(metavar="N", help="The most threads for a kernel.  [default: all that this process may use]")
]
AnyTargetName = Annotated[
    str, Option(metavar="NAME", help="cpu, an instruction set such as cpu:x86-64-v3, sim, cuda or cuda:sm_90.")
]
TargetName = Annotated[
    str, Option(metavar="NAME", help="cpu or cuda, or an instruction set such as cpu:x86-64-v3 or cuda:sm_90.")
]
Device = Annotated[int | None, Option(metavar="N", help="The GPU to tune on, counted from 0.  [default: the first]")]
OperatorFile = Annotated[Path, Argument(metavar="FILE.op", help="The operator: a file, or lib:NAME.", readable=False)]
ScheduleFile = Annotated[
    Path | None, Option(metavar="FILE", help="The schedule.  [default: the target's default schedule]", readable=False)
]
KernelFile = Annotated[
    Path | None, Option(metavar="FILE.lwk", help="Where to save the kernel.  [default: FILE.lwk, here]", readable=False)
]
Sizes = Annotated[
    list[str] | None,
    Option(metavar="NAME=N|LO..HI", help="A size or a range. Repeat it, or list several: --size M=1..512 N=64."),
]
Constants = Annotated[
    list[str] | None, Option(metavar="INPUT", help="An input that stays the same between calls. Repeatable.")
]
Numerics = Annotated[str, Option(metavar="NAME", help="default, or fixed for the same bits from every schedule.")]
Budget = Annotated[str, Option(metavar="TIME", help="How long to search: 30, 30s, 2m or 1h.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
