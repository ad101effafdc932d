"""Which branches of a schedule serve a problem's sizes, and the pipeline that each is applied to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, TRUE, Expr
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.lower.program import Program
from loopwright_compiler.pipeline.assemble import assemble, lies_in
from loopwright_compiler.pipeline.stage import Pipeline, Requirement
from loopwright_compiler.problem import Problem
from loopwright_compiler.schedule.state import Schedule, refusal
from loopwright_compiler.schedule.steps import apply_steps
from loopwright_compiler.schedule.variants import ANY_SIZE, Box, Branch, condition_text, parse_branches, share_out
from loopwright_runtime.errors import OperatorError, ScheduleError
from loopwright_runtime.manifest import Fault
from loopwright_runtime.sizes import Size, SizeRange, ends


@dataclass(frozen=True, slots=True, eq=False)
class Variant:
    """The first whose `bounds` hold serves a call. They are facts for its program, which does not check them."""

    bounds: Box
    schedule: Schedule
    program: Program


def as_sizes(box: Box) -> dict[str, Size]:
    return {name: low if low == high else SizeRange(low, high) for name, (low, high) in box.items()}


def condition_of(bounds: Box, pipeline: Pipeline) -> Expr:
    sizes = as_sizes(bounds)
    return build.all_of([lies_in(size, sizes[size.label]) for size in pipeline.sizes if size.label in sizes])


def served_branches(problem: Problem, text: str) -> list[tuple[Box, Branch]]:
    """Each branch that some call reaches, with the bounds that it adds to the problem's own."""
    branches, given = parse_branches(text), problem.given_sizes
    names = [parameter.size.name for parameter in problem.operator.sizes]
    whole = {name: ends(given[name]) if name in given else ANY_SIZE for name in names}
    for branch in branches:
        if strangers := [name for name in branch.bounds if name not in whole]:
            sizes = ", ".join(names) or "none"
            raise refusal(f"{problem.operator.name} has no size {strangers[0]}; its sizes are: {sizes}", branch.at)
    shares, left = share_out(whole, [branch.bounds for branch in branches])
    if left:
        named = {name: left[0][name] for branch in branches for name in branch.bounds}
        raise refusal(f"no variant serves {condition_text(named)}; end the schedule with an else", branches[-1].at)
    return [
        ({name: bounds for name, bounds in share.items() if bounds != whole[name]}, branch)
        for share, branch in zip(shares, branches, strict=True)
        if share is not None
    ]


def lower_variants(
    problem: Problem, text: str, lower: Callable[[Schedule], Program]
) -> tuple[Pipeline, Sequence[Variant]]:
    """A pipeline with the faults and the requirements of all variants, and those. A lone one keeps its own."""
    served = served_branches(problem, text)
    if len(served) == 1:
        schedule = apply_steps(problem.pipeline, served[0][1].steps)
        program = lower(schedule)
        return program.pipeline, [Variant({}, schedule, program)]
    checks, variants = _Checks(problem.pipeline), list[Variant]()
    for bounds, branch in served:
        sizes = {**problem.given_sizes, **as_sizes(bounds)}
        is_fixed = problem.pipeline.has_fixed_numerics
        try:
            pipeline = assemble(problem.operator, sizes, problem.constant, is_fixed, variant_of=list(checks.faults))
        except OperatorError as error:
            if not variants and branch is served[-1][1]:
                raise
            checks.refuse(bounds, error)
            continue
        try:
            schedule = apply_steps(pipeline, branch.steps)
            variants.append(Variant(bounds, schedule, lower(schedule)))
        except ScheduleError as error:
            raise error if error.line else refusal(error.cause, branch.at) from None
        checks.add(variants[-1])
    return replace(problem.pipeline, requirements=tuple(checks.requirements), faults=tuple(checks.faults)), variants


class _Checks:
    """What a call must meet: the operator's requirements, then those of the variant that it reaches."""

    def __init__(self, whole: Pipeline) -> None:
        self._whole = whole
        self.requirements = list(whole.requirements)
        self.faults = {fault: number for number, fault in enumerate(whole.faults, 1)}
        self._is_taken: Expr = FALSE

    def add(self, variant: Variant) -> None:
        faults, elsewhere = variant.program.pipeline.faults, ~self._reaches(variant.bounds)
        numbers = [self._number(fault) for fault in faults]
        known = {need.condition for need in self._whole.requirements}
        for need in variant.program.run.requirements:
            if need.condition not in known and simplify(need.condition, self._whole.facts) is not TRUE:
                condition = elsewhere | need.condition
                self.requirements.append(replace(need, condition=condition, fault=numbers[need.fault - 1]))

    def refuse(self, bounds: Box, error: OperatorError) -> None:
        """The operator accepts none of these sizes, so they get no code."""
        fault = Fault("sizes", error.cause.replace("$", "$$"), error.line or 1, error.column or 1)
        self.requirements.append(Requirement(~self._reaches(bounds), self._number(fault)))

    def _reaches(self, bounds: Box) -> Expr:
        condition, earlier = condition_of(bounds, self._whole), self._is_taken
        self._is_taken = earlier | condition
        return condition & ~earlier

    def _number(self, fault: Fault) -> int:
        return self.faults.setdefault(fault, len(self.faults) + 1)
