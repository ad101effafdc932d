"""Ranges around a case's sizes, a random schedule for each variant, and the sizes at which to call the kernel."""

from contextlib import suppress
from dataclasses import replace
from random import Random

from loopwright_compiler import specialize
from loopwright_compiler.ir.expr import FALSE, Const
from loopwright_compiler.ir.walk import substitute
from loopwright_compiler.language import parse_operator
from loopwright_compiler.schedule.variants import holds, write_branches
from loopwright_compiler.variants import as_sizes, served_branches
from loopwright_runtime.errors import OperatorError
from tests.fuzz.schedules import random_schedule

_MORE_CALLS = 5


def with_spans(random, case):
    """The case itself if its reads cannot be proved in bounds over the ranges."""
    names = random.sample(list(case.sizes), min(len(case.sizes), random.randint(1, 3)))
    spans = {name: (random.randint(0, case.sizes[name]), case.sizes[name] + random.randint(1, 9)) for name in names}
    ranged = replace(case, spans=spans, symbolic=tuple(name for name in case.symbolic if name not in spans))
    return ranged if _is_served(ranged) else case


def _is_served(case):
    """A proof of bounds for a range may be looser than that for one size."""
    operator = parse_operator(case.operator)
    try:
        specialize(operator, case.sizes)
        pipeline = specialize(operator, case.given_sizes).pipeline
    except OperatorError:
        return False
    values = {size: Const(case.sizes[size.label]) for size in pipeline.sizes}
    return all(substitute(need.condition, values) is not FALSE for need in pipeline.requirements)


def random_variants(random, case, problem, **options):
    """Some branches get the same steps, or nearly, so that their prepared tensors look alike."""
    if not case.spans:
        return random_schedule(random, problem.pipeline, case.gpu, start=case.schedule, **options)
    whole = case.spans | {name: (0, case.sizes[name] + 2) for name in case.symbolic if random.random() < 0.3}
    conditions = [_condition(random, whole) for _ in range(random.choice([0, 1, 2, 2, 3]))] + [{}]
    served = served_branches(problem, write_branches([(bounds, "") for bounds in conditions]))
    seeds, branches = [random.random(), random.random()], []
    for bounds, _ in served:
        steps = ""
        with suppress(OperatorError):
            pipeline = problem.at(as_sizes(bounds)).pipeline
            steps = random_schedule(Random(random.choice(seeds)), pipeline, case.gpu, **options)
        branches.append((bounds, steps))
    return write_branches([*branches[:-1], ({}, branches[-1][1])])


def _condition(random, whole):
    names = random.sample(list(whole), random.randint(1, len(whole)))
    values = {name: random.choices(range(whole[name][0], whole[name][1] + 1), k=random.randint(1, 2)) for name in names}
    return {name: (min(drawn), max(drawn)) for name, drawn in values.items()}


def other_calls(case, problem):
    """The case at other sizes that the operator accepts, mostly at the ends of its variants."""
    random, boxes = Random(case.seed), [bounds for bounds, _ in served_branches(problem, case.schedule)]
    for number in range(_MORE_CALLS if case.spans else 0):
        box = case.spans | boxes[number % len(boxes)]
        point = {name: random.choice([*box[name], random.randint(*box[name])]) for name in case.spans}
        if _is_served(call := replace(case, sizes=case.sizes | point)):
            yield call


def own_variant(case, problem):
    """The case with only the steps that serve its own sizes, and the pipeline that they apply to."""
    bounds, branch = next(pair for pair in served_branches(problem, case.schedule) if holds(pair[0], case.sizes))
    return replace(case, schedule=branch.text), (problem.at(as_sizes(bounds)) if bounds else problem).pipeline
