"""What an accepted schedule exercises, and above all which kinds of step meet in it."""

from itertools import combinations, combinations_with_replacement

from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.schedule.state import Schedule, Split
from loopwright_compiler.schedule.steps import STEPS, apply_statement
from loopwright_compiler.schedule.syntax import parse_schedule
from tests.fuzz.case import Coverage
from tests.fuzz.draft import lengths


def all_pairs():
    """Any two kinds can meet: where one stage cannot have both, a producer at the root and its reader can."""
    return set(combinations_with_replacement(sorted(STEPS), 2))


@deep_recursion()
def coverage_of(case, pipeline):
    """Two steps meet if they are on one stage, or on two of which one read the other at some point."""
    schedule = Schedule.plain(pipeline)
    steps, neighbours = [], _neighbours(schedule)
    for statement in parse_schedule(case.schedule):
        schedule, kind = apply_statement(schedule, statement), statement.step.text
        stages = {statement.stage.text}
        if STEPS[kind].gives == "a stage":
            stages = {*statement.targets} if kind == "cache_read" else {*statement.targets, *stages}
        if STEPS[kind].gives == "a stage" or kind == "inline":
            neighbours |= _neighbours(schedule)
        steps.append((kind, stages))
    pairs = {
        tuple(sorted([kind, other_kind]))
        for (kind, stages), (other_kind, others) in combinations(steps, 2)
        if any(stage == other or frozenset([stage, other]) in neighbours for stage in stages for other in others)
    }
    is_irregular = bool(case.symbolic) or any(map(_leaves_a_remainder, schedule.plans.values()))
    return Coverage(len(steps), len(pipeline.stages), is_irregular, frozenset(pairs))


def _neighbours(schedule):
    return {
        frozenset([plan.name, reader.name]) for plan in schedule.plans.values() for reader in schedule.readers(plan)
    }


def _leaves_a_remainder(plan):
    known = lengths(plan)
    return any(isinstance(split, Split) and known.get(split.whole, 0) % split.factor for split in plan.relations)
