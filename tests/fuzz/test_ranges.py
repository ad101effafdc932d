"""Random operators over ranges, with a random schedule for each variant. RANGE_SEEDS=0..2000 tries more."""

import os
from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

from loopwright_compiler import compile_kernel, specialize
from loopwright_compiler.language import parse_operator
from loopwright_compiler.reference import evaluate, find_mismatch
from loopwright_compiler.schedule.variants import share_out, write_branches
from loopwright_compiler.variants import as_sizes
from loopwright_runtime.errors import OperatorError, ScheduleError
from loopwright_runtime.host import host_target
from loopwright_runtime.kernel import Kernel
from loopwright_tuner import default_schedule
from tests.fuzz.data import arguments_for
from tests.fuzz.operators import random_operator
from tests.fuzz.schedules import random_schedule


def random_variants(random, problem, whole):
    conditions = [
        {name: tuple(sorted(random.choices(range(low, high + 1), k=2))) for name, (low, high) in whole.items()},
        {name: (value := random.randint(*ends), value) for name, ends in whole.items() if random.random() < 0.7},
        {},
    ]
    branches = []
    for bounds, share in zip(conditions, share_out(whole, conditions)[0], strict=True):
        steps = ""
        with suppress(OperatorError):
            steps = random_schedule(random, problem.at(as_sizes(share)).pipeline, False) if share else ""
        branches.append((bounds, steps))
    return write_branches(branches)


def calls_checked(seed):
    random = Random(seed)
    case = replace(random_operator(random), seed=seed)
    operator, target = parse_operator(case.operator), host_target(threads=2)
    names = random.sample(list(case.sizes), min(len(case.sizes), 2))
    whole = {name: (random.randint(0, case.sizes[name]), case.sizes[name] + random.randint(1, 30)) for name in names}
    try:
        problem = specialize(operator, {**case.sizes, **whole}, case.constant)
        schedule = random_variants(random, problem, whole) if seed % 4 else default_schedule(problem, target)
        kernel = Kernel(compile_kernel(problem, schedule, target))
    except OperatorError:
        return 0
    except ScheduleError:
        assert seed % 4, "the default is refused"
        return 0
    checked, layers = 0, {}
    for _ in range(8):
        point = {name: random.randint(*ends) for name, ends in whole.items()}
        sizes = {**case.sizes, **point}
        try:
            arguments = arguments_for(replace(case, sizes=sizes), operator)
            evaluate(operator, sizes, arguments)
        except (OperatorError, IndexError, ValueError):
            continue
        if problem.accepts(point):
            constants = {name: arguments[name] for name in case.constant}
            shapes = tuple(array.shape for array in constants.values())
            layer = layers[shapes] = layers.get(shapes) or kernel.bind(**constants)
            results = layer(**{name: value for name, value in arguments.items() if name not in constants}, **point)
            fault = find_mismatch(operator, sizes, arguments, results)
            assert fault is None, f"seed {seed} at {point}:\n{case.operator}\n{schedule}"
            checked += 1
    return checked


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_every_variant_agrees_with_the_reference():
    first, stop = map(int, os.environ.get("RANGE_SEEDS", "0..12").split(".."))
    assert sum(map(calls_checked, range(first, stop))) >= 2 * (stop - first)
