"""Carries a schedule between two spellings of one operator."""

from collections.abc import Iterable
from dataclasses import replace

from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.language.tree import Operator
from loopwright_compiler.pipeline.naming import stage_names, unused_name
from loopwright_compiler.schedule import syntax
from loopwright_compiler.schedule.steps import Kind, arguments_of, step_of


class _Names:
    """A one-to-one renaming that grows: a name that the schedule makes up stays, unless it is taken."""

    def __init__(self, pairs: Iterable[tuple[str, str]], reserved: Iterable[str] = ()) -> None:
        self.known, self._reserved = dict(pairs), set(reserved)

    def __call__(self, name: str) -> str:
        if name not in self.known:
            self.known[name] = unused_name(name, {*self.known.values(), *self._reserved})
        return self.known[name]


@deep_recursion()
def translate_schedule(schedule: str, origin: Operator, destination: Operator) -> str:
    """A schedule for `origin`, in the names of `destination`. Comments are lost unless all names are the same."""
    if origin.id != destination.id:
        raise ValueError(f"{origin.name} and {destination.name} are different operators")
    pairs = list(zip(stage_names(origin), stage_names(destination), strict=True))
    values = [name for stage in destination.stages for name in stage.names]
    if values == [name for stage in origin.stages for name in stage.names] and all(
        a.loops == b.loops for a, b in pairs
    ):
        return schedule
    stages = _Names([(old.name, new.name) for old, new in pairs] + [(name, name) for name in origin.parameters], values)
    loops = {old.name: _Names(zip(old.loops, new.loops, strict=True)) for old, new in pairs}
    return "".join([f"{_renamed(statement, stages, loops)}\n" for statement in syntax.parse_schedule(schedule)])


def _renamed(statement: syntax.Statement, stages: _Names, loops: dict[str, _Names]) -> syntax.Statement:
    def loops_of(stage: str) -> _Names:
        return loops.setdefault(stage, _Names(()))

    own = owner = loops_of(statement.stage.text)
    renamed: dict[syntax.Argument, syntax.Argument] = {}

    def rename(kind: Kind, argument: syntax.Argument) -> None:
        nonlocal owner
        match argument:
            case syntax.Name(text) if kind == "stage":
                owner, renamed[argument] = loops_of(text), replace(argument, text=stages(text))
            case syntax.Name(text) if kind == "source":
                renamed[argument] = replace(argument, text=stages(text))
            case syntax.Name(text):
                renamed[argument] = replace(argument, text=owner(text))
            case syntax.Names(items):
                renamed[argument] = replace(argument, items=tuple([replace(i, text=stages(i.text)) for i in items]))

    step = step_of(statement)
    arguments_of(step, step.bind(statement), rename)
    if step.gives == "a stage":
        loops[statement.targets[0]] = _Names(own.known.items())
    return replace(
        statement,
        targets=tuple(map(stages if step.gives == "a stage" else own, statement.targets)),
        stage=replace(statement.stage, text=stages(statement.stage.text)),
        arguments=statement.arguments and tuple([renamed.get(argument, argument) for argument in statement.arguments]),
        keywords={name: renamed.get(argument, argument) for name, argument in statement.keywords.items()},
    )
