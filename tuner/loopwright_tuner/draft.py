"""A schedule as it is being written, and the choices made on the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from loopwright_compiler.pipeline.naming import unused_name
from loopwright_compiler.pipeline.stage import Pipeline, Stage
from loopwright_compiler.schedule.state import Schedule
from loopwright_compiler.schedule.steps import apply_statement
from loopwright_compiler.schedule.syntax import parse_schedule
from loopwright_tuner.options import Describer

_Option = TypeVar("_Option")


@dataclass(frozen=True, slots=True)
class Knob:
    """A choice by rank: the model's favourite is 0. `weight` guesses how much it matters."""

    name: str
    options: tuple[str, ...]
    weight: float

    @property
    def count(self) -> int:
        return len(self.options)


Chooser: TypeAlias = Callable[[Knob], int]


class Draft:
    """Steps that change which stages there are take effect at once, so that later rules see the outcome."""

    def __init__(self, pipeline: Pipeline, chooser: Chooser) -> None:
        self.pipeline, self._chooser = pipeline, chooser
        self._schedule = Schedule.plain(pipeline)
        self._lines: list[str] = []
        self.last_applied = ""
        # Knobs know a stage by its place, since its name may be another caller's.
        self._keys = {name: f"stage{number}" for number, name in enumerate(self._schedule.plans)}
        self._loop_names: dict[str, set[str]] = {}

    @property
    def text(self) -> str:
        return "".join([f"{line}\n" for line in self._lines])

    @property
    def schedule(self) -> Schedule:
        """With the steps that were applied, but not those that were only written."""
        return self._schedule

    @property
    def stages(self) -> list[Stage]:
        return [plan.stage for plan in self._schedule.plans.values()]

    def stage(self, name: str) -> Stage:
        return self._schedule.plans[name].stage

    def choose(self, stage: str, name: str, options: Sequence[_Option], weight: float) -> _Option:
        distinct = [option for rank, option in enumerate(options) if option not in options[:rank]]
        if len(distinct) == 1:
            return distinct[0]
        described = Describer(self._schedule, self._keys).describe(stage, distinct)
        return distinct[self._chooser(Knob(f"{self._keys[stage]}.{name}", described, weight))]

    def write(self, line: str) -> None:
        self._lines.append(line)

    def apply(self, line: str) -> None:
        self.last_applied = line
        self._schedule = apply_statement(self._schedule, *parse_schedule(line))
        self.write(line)

    def new_stage(self, wanted: str, parent: str, role: str) -> str:
        taken = [buffer.name for stage in self.pipeline.stages for buffer in stage.buffers]
        name = unused_name(wanted, [*self._keys, *taken, *[tensor.buffer.name for tensor in self.pipeline.inputs]])
        self._keys[name] = f"{self._keys[parent]}.{role}"
        return name

    def new_loop(self, stage: str, wanted: str) -> str:
        taken = self._loop_names.setdefault(stage, set(self._schedule.plans[stage].names))
        taken.add(name := unused_name(wanted, taken))
        return name

    def split(self, stage: str, loop: str, factor: int, outer: str, inner: str) -> tuple[str, str]:
        names = self.new_loop(stage, outer), self.new_loop(stage, inner)
        self.write(f"{names[0]}, {names[1]} = {stage}.split({loop}, {factor})")
        return names

    def fuse(self, stage: str, loops: Sequence[str], wanted: str) -> str:
        """One loop for any number of adjacent ones. For none, it is a new outermost loop of one step."""
        if len(loops) == 1:
            return loops[0]
        fused = self.new_loop(stage, wanted)
        self.write(f"{fused} = {stage}.fuse({', '.join(loops)})")
        return fused
