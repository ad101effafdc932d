"""`loopwright check`."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from loopwright._cli.failures import printable
from loopwright._cli.subject import Subject
from loopwright_compiler import Problem
from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.expr import FALSE, TRUE
from loopwright_compiler.ir.printer import show
from loopwright_compiler.lower.passes import lower
from loopwright_compiler.lower.sites import describe
from loopwright_compiler.pipeline.stage import Pipeline, Tensor
from loopwright_compiler.schedule.state import Plan
from loopwright_compiler.schedule.variants import condition_text
from loopwright_compiler.variants import Variant, lower_variants
from loopwright_runtime.errors import OperatorError


@dataclass(frozen=True, slots=True)
class _Stage:
    name: str
    dtypes: list[str]
    loops: list[str]
    reduction_loops: list[str]
    computed_at: str | None


@dataclass(frozen=True, slots=True)
class _Variant:
    condition: str
    stages: list[_Stage]
    inlined: list[str]


@dataclass(frozen=True, slots=True)
class _Check:
    """One that is left for the `call`'s start, or for when the kernel `run`s."""

    when: str
    message: str
    line: int
    column: int


@deep_recursion()
def run(subject: Subject, *, as_json: bool) -> None:
    problem, text = subject.problem, subject.given_schedule or ""
    # Some steps are refused only when they are lowered.
    _, lowered = lower_variants(problem, text, lambda schedule: lower(schedule, subject.destination.machine))
    signature, checks = _signature(problem), list(dict.fromkeys(_checks(problem.pipeline)))
    variants = [_variant(variant) for variant in lowered]
    if not as_json:
        print(printable("\n".join(_lines(signature, variants, checks))), flush=True)
    document = {
        **subject.report(text),
        "signature": signature,
        "stages": list(map(asdict, variants[-1].stages)),
        "inlined": variants[-1].inlined,
        **({"variants": list(map(asdict, variants))} if len(variants) > 1 else {}),
        "bounds_checks": list(map(asdict, checks)),
    }
    if as_json:
        print(json.dumps(document, indent=2))


def _type(tensor: Tensor) -> str:
    return f"{tensor.buffer.dtype}[{', '.join(map(show, tensor.shape)) or '()'}]"


def _signature(problem: Problem) -> str:
    operator, pipeline = problem.operator, problem.pipeline
    types = {size.label: "size" for size in pipeline.sizes}
    types |= {name: f"size = {value}" for name, value in problem.given_sizes.items()}
    types |= {tensor.buffer.name: _type(tensor) for tensor in pipeline.inputs}
    for scalar in operator.scalars:
        types[scalar.name] = scalar.dtype.name + ("" if scalar.default is None else f" = {scalar.default}")
    parameters = ", ".join(f"{name}: {types[name]}" for name in operator.parameters)
    results = ", ".join(map(_type, pipeline.results))
    return f"{operator.name}({parameters}) -> {f'({results})' if operator.returns_tuple else results}"


def _variant(variant: Variant) -> _Variant:
    schedule = variant.schedule
    return _Variant(condition_text(variant.bounds), list(map(_stage, schedule.plans.values())), list(schedule.inlined))


def _stage(plan: Plan) -> _Stage:
    return _Stage(
        plan.name,
        [buffer.dtype.name for buffer in plan.stage.buffers],
        [loop.label for loop in plan.loops],
        [loop.label for loop in plan.reduction_loops],
        describe(plan.compute) if plan.compute.stage else None,
    )


def _checks(pipeline: Pipeline) -> Iterator[_Check]:
    for requirement in pipeline.requirements:
        if requirement.buffer is not None and requirement.condition is not TRUE:
            fault = pipeline.faults[requirement.fault - 1]
            if requirement.condition is FALSE:
                cause = f"this reads outside {requirement.buffer.name}, whatever the sizes"
                advice = "guard the read with a condition, or read through pad, repeat_edge or mirror"
                raise OperatorError(f"{cause}; {advice}", fault.line, fault.column)
            message = f"the read of {requirement.buffer.name} needs {show(requirement.condition)}"
            yield _Check("call", message, fault.line, fault.column)
    yield from (_Check("run", f.message, f.line, f.column) for f in pipeline.faults if f.kind != "sizes")


def _stage_lines(variant: _Variant, is_alone: bool) -> Iterator[str]:
    stages, inlined = variant.stages, variant.inlined
    sizes = "" if is_alone else f" for {variant.condition or 'the other sizes'}"
    yield f"Stages and their loops{sizes}, outermost first:"
    labels = [f"{stage.name}: {', '.join(stage.dtypes)}" for stage in stages]
    for label, stage in zip(labels, stages, strict=True):
        loops = ", ".join(f"{loop} (reduces)" if loop in stage.reduction_loops else loop for loop in stage.loops)
        place = f"; in {stage.computed_at}" if stage.computed_at else ""
        yield f"  {label:<{max(map(len, labels))}}  {loops or 'no loops'}{place}"
    if inlined:
        yield f"  Inlined: {', '.join(inlined)}"
    yield ""


def _lines(signature: str, variants: list[_Variant], checks: list[_Check]) -> Iterator[str]:
    yield from (signature, "")
    for variant in variants:
        yield from _stage_lines(variant, len(variants) == 1)
    for when, heading in (("call", "Checked at the start of each call:"), ("run", "A call raises IndexError if:")):
        if lines := [f"  line {check.line}: {check.message}" for check in checks if check.when == when]:
            yield from (heading, *lines)
    yield f"Every {'other ' if checks else ''}read is proved in bounds."
