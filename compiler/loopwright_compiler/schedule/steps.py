"""The table of steps, and how a statement of a schedule's text calls one."""

import difflib
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Final, Literal, TypeAlias

from loopwright_compiler.ir.expr import Var
from loopwright_compiler.pipeline.stage import Pipeline, Tensor
from loopwright_compiler.schedule import (
    absorb,
    derived,
    gpu,
    loops,
    operands,
    placement,
    prefetch,
    syntax,
    teams,
    tensorize,
)
from loopwright_compiler.schedule.online import online
from loopwright_compiler.schedule.state import Plan, Schedule, listed, refusal
from loopwright_runtime.errors import ScheduleError

Kind: TypeAlias = Literal["loop", "any loop", "stage", "stages", "source", "number", "word"]
"""A `loop` is a present one of the stage named last. `any loop` may also be one that was split or fused.

A `source` is an input or a stage, whose loops play no part.
"""


@dataclass(frozen=True, slots=True)
class Step:
    """`function` takes the schedule, the stage, the names on the left if it `gives` any, then its parameters."""

    function: Callable[..., Schedule]
    usage: str
    parameters: dict[str, Kind]
    gives: Literal["two loops", "a loop", "a stage", "names"] | None = None

    def bind(self, statement: syntax.Statement) -> inspect.BoundArguments:
        """The statement's arguments, by the parameters that they fill."""
        own = [p for p in inspect.signature(self.function).parameters.values() if p.name in self.parameters]
        expected = {"two loops": 2, "a loop": 1, "a stage": 1, "names": len(statement.targets), None: 0}[self.gives]
        if (statement.arguments is None) == (self.gives == "names") and len(statement.targets) == expected:
            try:
                return inspect.Signature(own).bind(*statement.arguments or (), **statement.keywords)
            except TypeError:
                pass
        raise refusal(
            f"{statement.step} is written like this: {self.usage.replace('S.', f'{statement.stage}.')}", statement.at
        )


_SITE: Final[dict[str, Kind]] = {"host": "stage", "loop": "loop"}

STEPS: Final = {
    "split": Step(
        loops.split,
        "outer, inner = S.split(i, 8)",
        {"loop": "loop", "factor": "number", "nparts": "number"},
        "two loops",
    ),
    "fuse": Step(loops.fuse, "fused = S.fuse(i, j)", {"loops": "loop"}, "a loop"),
    "reorder": Step(loops.reorder, "S.reorder(j, i)", {"loops": "loop"}),
    "parallel": Step(loops.parallel, "S.parallel(i)", {"loop": "loop"}),
    "vectorize": Step(loops.vectorize, "S.vectorize(i), or S.vectorize(i, 32)", {"loop": "loop", "lanes": "number"}),
    "unroll": Step(loops.unroll, "S.unroll(i)", {"loop": "loop"}),
    "bind": Step(gpu.bind, 'S.bind(i, "threadIdx.x")', {"loop": "loop", "index": "word"}),
    "cooperate": Step(gpu.cooperate, "S.cooperate(i, vector=4)", {"loop": "loop", "vector": "number"}),
    "pipeline": Step(
        gpu.pipeline, 'S.pipeline(3), or S.pipeline(3, fill="bulk")', {"stages": "number", "fill": "word"}
    ),
    "swizzle": Step(gpu.swizzle, "S.swizzle(), or S.swizzle(rows=4)", {"rows": "number"}),
    "store_in": Step(placement.store_in, 'S.store_in("shared")', {"scope": "word"}),
    "tensorize": Step(tensorize.tensorize, 'S.tensorize(j, "dot2_i16")', {"loop": "loop", "name": "word"}),
    "distribute": Step(teams.distribute, "S.distribute(i, j), or S.distribute(i)", {"rows": "loop", "columns": "loop"}),
    "prefetch": Step(
        prefetch.prefetch, "S.prefetch(X, i, 1)", {"source": "source", "variable": "any loop", "distance": "number"}
    ),
    "online": Step(online, "S.online(Top, ko)", {"top": "source", "loop": "loop"}),
    "axes": Step(loops.axes, "i, j = S.axes", {}, "names"),
    "reduce_axes": Step(loops.reduce_axes, "k, = S.reduce_axes", {}, "names"),
    "inline": Step(placement.inline, "S.inline()", {}),
    "compute_root": Step(placement.compute_root, "S.compute_root()", {}),
    "compute_at": Step(placement.compute_at, "S.compute_at(Reader, i)", _SITE),
    "store_root": Step(placement.store_root, "S.store_root()", {}),
    "store_at": Step(placement.store_at, "S.store_at(Reader, i)", _SITE),
    "hoist_storage_root": Step(placement.hoist_storage_root, "S.hoist_storage_root()", {}),
    "hoist_storage": Step(placement.hoist_storage, "S.hoist_storage(Reader, i)", _SITE),
    "layout": Step(placement.layout, "S.layout(j, i, pad=0)", {"loops": "any loop", "pad": "number"}),
    "precompute": Step(placement.precompute, "S.precompute()", {}),
    "cache_read": Step(
        derived.cache_read,
        'Copy = S.cache_read("local", readers=[Reader])',
        {"scope": "word", "readers": "stages", "dtype": "word"},
        "a stage",
    ),
    "cache_operand": Step(
        operands.cache_operand, "Tile = S.cache_operand(X, i, k)", {"source": "source", "loops": "any loop"}, "a stage"
    ),
    "absorb": Step(absorb.absorb, "S.absorb(Sums)", {"source": "stage"}),
    "cache_write": Step(derived.cache_write, 'Cache = S.cache_write("local")', {"scope": "word"}, "a stage"),
    "rfactor": Step(
        derived.rfactor, "Partial = S.rfactor(k, factor_axis=0)", {"loop": "loop", "factor_axis": "number"}, "a stage"
    ),
}


def apply_schedule(pipeline: Pipeline, text: str) -> Schedule:
    """For a text without variants."""
    return apply_steps(pipeline, syntax.parse_schedule(text))


def apply_steps(pipeline: Pipeline, statements: Iterable[syntax.Statement]) -> Schedule:
    schedule = Schedule.plain(pipeline)
    for statement in statements:
        schedule = apply_statement(schedule, statement)
    return placement.prepared_for_all_sizes(schedule)


def step_of(statement: syntax.Statement) -> Step:
    name = statement.step
    if name.text not in STEPS:
        raise refusal(f"there is no step {name}; {_choices(name.text, STEPS, 'the steps')}", name.at)
    return STEPS[name.text]


def arguments_of(step: Step, bound: inspect.BoundArguments, change: Callable[[Kind, syntax.Argument], object]) -> None:
    """Replaces each bound argument, from left to right."""
    for name, value in bound.arguments.items():
        kind = step.parameters[name]
        bound.arguments[name] = (
            tuple([change(kind, v) for v in value]) if isinstance(value, tuple) else change(kind, value)
        )


def apply_statement(schedule: Schedule, statement: syntax.Statement) -> Schedule:
    step = step_of(statement)
    bound = step.bind(statement)
    inputs = {tensor.buffer.name: tensor for tensor in schedule.pipeline.inputs}
    copies_input = step.function is derived.cache_read and statement.stage.text in inputs
    subject: Plan | Tensor = inputs[statement.stage.text] if copies_input else _stage(schedule, statement.stage)
    owner = subject

    def resolve(kind: Kind, argument: syntax.Argument) -> object:
        nonlocal owner
        match kind, argument:
            case "stage", syntax.Name():
                owner = _stage(schedule, argument)
                return owner
            case "source", syntax.Name(name):
                return inputs.get(name) or _stage(schedule, argument)
            case "loop" | "any loop", syntax.Name() if isinstance(owner, Plan):
                return _loop(schedule, owner, argument, present=kind == "loop")
            case "stages", syntax.Names(items):
                return [_stage(schedule, item) for item in items]
            case ("number", syntax.Literal(int() as value)) | ("word", syntax.Literal(str() as value)):
                return value
        wanted = {"any loop": "loop", "stages": "list of stages", "source": "tensor", "word": "quoted word"}.get(
            kind, kind
        )
        raise refusal(f"a {wanted} must stand here, as in {step.usage}", argument.at)

    if statement.stage.text in schedule.pipeline.at_their_reads and step.function is not placement.inline:
        raise refusal(
            f"{statement.stage} is read only at indices that come from tensor values, so it is computed at each read"
            " and has no loops; remove this step, or return the stage too, which gives it a shape and storage",
            statement.at,
        )
    arguments_of(step, bound, resolve)
    if step.gives == "a stage" and statement.targets[0] in _taken(schedule):
        raise refusal(f"{statement.targets[0]} already names a stage or an input; choose another name", statement.at)
    names = (statement.targets,) if step.gives else ()
    try:
        return step.function(replace(schedule, at=statement.at), subject, *names, *bound.args, **bound.kwargs)
    except ScheduleError as error:
        raise error if error.line else refusal(error.cause, statement.at) from None


def _taken(schedule: Schedule) -> Iterator[str]:
    yield from (*schedule.plans, *schedule.inlined)
    yield from (tensor.buffer.name for tensor in schedule.pipeline.inputs)
    yield from (buffer.name for plan in schedule.plans.values() for buffer in plan.stage.buffers)


def _choices(given: str, known: Iterable[str], what: str) -> str:
    names = list(known)
    close = difflib.get_close_matches(given, names, 1, 0.75)
    return f"did you mean {close[0]}?" if close else f"{what} are {', '.join(names[:30]) or 'none'}"


def _stage(schedule: Schedule, name: syntax.Name) -> Plan:
    if name.text in schedule.plans:
        return schedule.plans[name.text]
    if name.text in schedule.inlined:
        line = schedule.inlined[name.text].line
        raise refusal(f"line {line} inlined {name}, so it is no stage any more; remove that step or this one", name.at)
    if any(tensor.buffer.name == name.text for tensor in schedule.pipeline.inputs):
        raise refusal(
            f'{name} is an input, and has no loops; make a copy with Copy = {name}.cache_read("local")', name.at
        )
    for plan in schedule.plans.values():
        if any(buffer.name == name.text for buffer in plan.stage.buffers):
            raise refusal(f"{name} is computed with {plan.name}; call the stage by that name", name.at)
    raise refusal(f"there is no stage {name}; {_choices(name.text, schedule.plans, 'the stages')}", name.at)


def _loop(schedule: Schedule, plan: Plan, name: syntax.Name, *, present: bool) -> Var:
    loop = plan.names.get(name.text)
    if loop is not None and (loop in plan.loops or not present):
        return loop
    names = {variable: label for label, variable in plan.names.items()}
    own = f"{plan.name}'s loops are {', '.join([names.get(other, other.label) for other in plan.loops]) or 'none'}"
    for relation in plan.relations:
        if loop in relation.sources:
            raise refusal(f"line {relation.at.line} turned {name} into {listed(relation.products)}; {own}", name.at)
    for other in schedule.plans.values():
        if other.names.get(name.text) in other.loops:
            raise refusal(f"{name} is a loop of {other.name}, not of {plan.name}; {own}", name.at)
    raise refusal(f"{plan.name} has no loop {name}; {own}", name.at)
