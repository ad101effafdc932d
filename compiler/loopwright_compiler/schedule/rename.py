"""Carries a schedule between two spellings of one operator.

The service does so in every answer. Schedules are many but their lines recur, so each line is parsed only once.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Final

from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.language.tree import Operator
from loopwright_compiler.pipeline.naming import stage_names, unused_name
from loopwright_compiler.schedule import syntax
from loopwright_compiler.schedule.steps import Kind, arguments_of, step_of
from loopwright_compiler.schedule.variants import parse_branches, write_branches
from loopwright_runtime.errors import ScheduleError

# The names of sizes are part of an operator's identity, so conditions stay as they are.
_HEAD: Final = re.compile(r"(?:el)?if [\w <=>]+:|else:")
_NUMBER: Final = re.compile(r"(?<=[( =])[1-9][0-9]{0,8}(?=[,)])")
_INDENT: Final = "    "


class _Names(dict[str, str]):
    """A one-to-one renaming that grows: a name that the schedule makes up stays, unless it is taken."""

    def __init__(self, known: Mapping[str, str], reserved: Iterable[str] = ()) -> None:
        super().__init__(known)
        self._taken = {*known.values(), *reserved}

    def __missing__(self, name: str) -> str:
        return self.adopt(name, name)

    def adopt(self, name: str, wanted: str) -> str:
        self[name] = new = unused_name(wanted, self._taken) if wanted in self._taken else wanted
        self._taken.add(new)
        return new


@dataclass(frozen=True, slots=True)
class _Spelling:
    """What the destination calls the origin's stages, and each stage's loops."""

    stages: Mapping[str, str]
    loops: Mapping[str, Mapping[str, str]]
    values: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class _Step:
    """A line, as a format with a field for each of `arguments`, then each of `targets`, then `stage`."""

    text: str
    arguments: tuple[tuple[Kind, str], ...]
    targets: tuple[str, ...]
    stage: str
    gives_a_stage: bool
    absorbs: bool


def translate_schedule(schedule: str, origin: Operator, destination: Operator) -> str:
    """A schedule for `origin`, in the names of `destination`. Comments are lost unless all names are the same."""
    if origin.id != destination.id:
        raise ValueError(f"{origin.name} and {destination.name} are different operators")
    spelling = _spelling(origin, destination)
    if spelling is None:
        return schedule
    lines = [_read_line(line) for line in schedule.split("\n")]
    if lines.pop() == "" and all(lines):
        return _renamed(filter(None, lines), spelling)
    with deep_recursion():
        branches = parse_branches(schedule)
    return write_branches([(branch.bounds, _renamed(map(_step, branch.steps), spelling)) for branch in branches])


@lru_cache(maxsize=256)
@deep_recursion()
def _spelling(origin: Operator, destination: Operator) -> _Spelling | None:
    """None if all names are the same."""
    pairs = list(zip(stage_names(origin), stage_names(destination), strict=True))
    values = [name for stage in destination.stages for name in stage.names]
    if values == [name for stage in origin.stages for name in stage.names] and all(
        a.loops == b.loops for a, b in pairs
    ):
        return None
    stages = {old.name: new.name for old, new in pairs} | {name: name for name in origin.parameters}
    loops = {old.name: dict(zip(old.loops, new.loops, strict=True)) for old, new in pairs}
    return _Spelling(stages, loops, tuple(values))


def _renamed(lines: Iterable[_Step | str], spelling: _Spelling) -> str:
    stages, loops = _Names(spelling.stages, spelling.values), dict[str, _Names]()

    def loops_of(stage: str) -> _Names:
        if stage not in loops:
            loops[stage] = _Names(spelling.loops.get(stage, {}))
        return loops[stage]

    written = []
    for line in lines:
        if isinstance(line, str):
            if line.endswith(":"):  # Each variant makes up its own names.
                stages, loops = _Names(spelling.stages, spelling.values), {}
            written.append(f"{line}\n")
            continue
        own = owner = loops_of(line.stage)
        names = []
        for kind, name in line.arguments:
            if kind == "stage":
                owner = loops_of(name)
            names.append(stages[name] if kind in ("stage", "source") else owner[name])
        if line.absorbs:  # Both stages have as many axes, and the reduction's loops come after those.
            for old, new in list(owner.items())[len(spelling.loops.get(line.stage, own)) :]:
                own.adopt(unused_name(old, own), new)
        if line.gives_a_stage:
            loops[line.targets[0]] = _Names(own)
        for name in line.targets:
            names.append(stages[name] if line.gives_a_stage else own[name])
        written.append(line.text.format(*names, stages[line.stage]))
    return "".join(written)


@lru_cache(maxsize=1 << 14)
def _read_line(line: str) -> _Step | str | None:
    """A step, or a line without names to change. None unless it is just as `write_branches` would write it."""
    if line in ("", f"{_INDENT}pass") or _HEAD.fullmatch(line):
        return line
    text = line.removeprefix(_INDENT)
    step, numbers = _read_step(_NUMBER.sub("1", text)), iter(_NUMBER.findall(text))
    return step and replace(step, text=line.removesuffix(text) + _NUMBER.sub(lambda _: next(numbers), step.text))


@lru_cache(maxsize=1 << 12)
def _read_step(text: str) -> _Step | None:
    """Most new lines differ from an old one only in their numbers, which are all 1 here."""
    try:
        statements = syntax.parse_schedule(text)
        return _step(statements[0]) if list(map(str, statements)) == [text] else None
    except ScheduleError:  # It is raised again for the whole text, with the right position.
        return None


def _step(statement: syntax.Statement) -> _Step:
    arguments: list[tuple[Kind, str]] = []
    fields: dict[syntax.Argument, syntax.Argument] = {}

    def field(kind: Kind, name: syntax.Name) -> syntax.Name:
        arguments.append((kind, name.text))
        return replace(name, text=f"{{{len(arguments) - 1}}}")

    def take_out(kind: Kind, argument: syntax.Argument) -> None:
        match argument:
            case syntax.Name():
                fields[argument] = field(kind, argument)
            case syntax.Names(items):
                fields[argument] = replace(argument, items=tuple([field("source", item) for item in items]))
            case syntax.Literal(str() as word):
                fields[argument] = replace(argument, value=word.replace("{", "{{").replace("}", "}}"))

    step = step_of(statement)
    arguments_of(step, step.bind(statement), take_out)
    *targets, stage = [f"{{{len(arguments) + place}}}" for place in range(len(statement.targets) + 1)]
    blank = replace(
        statement,
        targets=tuple(targets),
        stage=replace(statement.stage, text=stage),
        arguments=statement.arguments and tuple([fields.get(argument, argument) for argument in statement.arguments]),
        keywords={name: fields.get(argument, argument) for name, argument in statement.keywords.items()},
    )
    gives_a_stage, absorbs = step.gives == "a stage", statement.step.text == "absorb"
    return _Step(f"{blank}\n", tuple(arguments), statement.targets, statement.stage.text, gives_a_stage, absorbs)
