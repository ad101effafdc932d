"""What `loopwright bench` is to time: kernels from files, and operators that it builds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from loopwright._building import pose
from loopwright._cli import files
from loopwright._cli.failures import UsageError, reporting_failures
from loopwright._cli.inspecting import sizes_served
from loopwright._targets import target_to_tune
from loopwright_compiler import compile_kernel
from loopwright_compiler.language import parse_operator
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.errors import OperatorError, ScheduleError
from loopwright_runtime.host import require_runnable, tuning_target
from loopwright_runtime.sizes import Size, SizeRange, ends
from loopwright_tuner import default_schedule
from loopwright_workers.hardware import require_tunable
from loopwright_workers.task import Task

_KERNEL_SUFFIX: Final = ".lwk"


@dataclass(frozen=True, slots=True)
class Flags:
    sizes: dict[str, Size]
    schedules: Sequence[Path]
    constant: Sequence[str]
    target: str
    threads: int | None
    device: int | None
    numerics: str


@dataclass(frozen=True, slots=True)
class Entrant:
    """A kernel at one set of sizes, which `task` fixes."""

    label: str
    artifact: Artifact
    task: Task


def read(paths: Sequence[Path], flags: Flags, *, as_json: bool) -> list[Entrant]:
    saved = {path: files.read_artifact(path) for path in paths if path.suffix.lower() == _KERNEL_SUFFIX}
    if saved.keys() == set(paths) and (flags.schedules or flags.constant or flags.threads):
        raise UsageError("--schedule, --constant and --threads are for building, and a .lwk file is built already")
    kernels: list[tuple[str, Artifact]] = []
    for path in paths:
        if path in saved:
            kernels.append((str(path), saved[path]))
            continue
        for schedule in flags.schedules or (None,):
            with reporting_failures(path, schedule, as_json=as_json):
                label = f"{path} with {schedule or 'the default schedule'}"
                kernels.append((label, _build(path, schedule, flags, list(saved.values()))))
    if unknown := flags.sizes.keys() - {name for _, artifact in kernels for name in _size_names(artifact)}:
        raise UsageError(f"no kernel here has the size {min(unknown)}; `loopwright inspect` lists a kernel's sizes")
    return [entrant for label, artifact in kernels for entrant in _at_each_size(label, artifact, flags)]


def _build(path: Path, schedule: Path | None, flags: Flags, saved: Sequence[Artifact]) -> Artifact:
    source = files.read_text(path, OperatorError)
    operator = parse_operator(source)
    twin = next((artifact.manifest for artifact in saved if artifact.manifest.operator_id == operator.id), None)
    names, inputs = {each.size.name for each in operator.sizes}, {tensor.name for tensor in operator.inputs}
    sizes = (sizes_served(twin) if twin else {}) | flags.sizes
    inherited = [tensor.name for tensor in twin.inputs if tensor.constant and tensor.name in inputs] if twin else []
    own_sizes = {name: size for name, size in sizes.items() if name in names}
    problem = pose(source, own_sizes, flags.constant or inherited, flags.numerics)
    problem.require_all_sizes()
    target = target_to_tune(flags.target, flags.threads, flags.device)
    require_tunable(target)
    text = files.read_text(schedule, ScheduleError) if schedule else default_schedule(problem, target)
    return compile_kernel(problem, text, target)


def _size_names(artifact: Artifact) -> list[str]:
    return [*artifact.manifest.fixed_sizes, *(size.name for size in artifact.manifest.free_sizes)]


def _at_each_size(label: str, artifact: Artifact, flags: Flags) -> Iterator[Entrant]:
    """Ranges are timed at their low ends, their middles and their high ends."""
    manifest = artifact.manifest
    require_runnable(manifest)
    target = tuning_target(manifest.isa, device=flags.device if manifest.is_gpu else None)
    require_tunable(target)
    served = sizes_served(manifest)
    sizes = served | {name: flags.sizes[name] for name in _size_names(artifact) if name in flags.sizes}
    for name, size in served.items():
        if not all(value in SizeRange(*ends(size)) for value in ends(sizes[name])):
            raise UsageError(f"{label} serves {name}={size}, and not {name}={sizes[name]}")
    for point in dict.fromkeys(zip(*map(_low_middle_high, sizes.values()), strict=True)) or [()]:
        task = Task(artifact.operator, dict(zip(sizes, point, strict=True)), (), target)
        try:
            task.require_memory()
        except OperatorError as error:
            raise UsageError(f"{label}: {error.cause}") from None
        yield Entrant(label, artifact, task)


def _low_middle_high(size: Size) -> tuple[int, int, int]:
    low, high = ends(size)
    return low, low if low == high else math.isqrt(max(low, 1) * high), high
