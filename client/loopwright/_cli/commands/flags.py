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
OperatorFile = Annotated[Path, Argument(metavar="FILE.op", help="The operator.", readable=False)]
ScheduleFile = Annotated[
    Path | None, Option(metavar="FILE", help="The schedule.  [default: the target's default schedule]", readable=False)
]
KernelFile = Annotated[
    Path | None, Option(metavar="FILE.lwk", help="Where to save the kernel.  [default: FILE.lwk, here]", readable=False)
]
Sizes = Annotated[
    list[str] | None, Option(metavar="NAME=N", help="A size. Repeat it, or list several: --size M=128 N=64.")
]
Constants = Annotated[
    list[str] | None, Option(metavar="INPUT", help="An input that stays the same between calls. Repeatable.")
]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON document.")]
