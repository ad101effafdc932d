"""The fuzzer's operators, compiled to PTX and run on the device: with its schedules, and with the tuner's."""

from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

import loopwright as lw
from loopwright_compiler import specialize
from loopwright_compiler.language import parse_operator
from loopwright_compiler.reference import evaluate, find_mismatch
from loopwright_runtime.host import resolve_target
from loopwright_tuner import write_schedule
from tests.fuzz.data import arguments_for
from tests.fuzz.operators import random_operator
from tests.fuzz.schedules import random_schedule
from tests.gpu.checking import chooser, run_on_device

TARGETS = ["cuda", "cuda:sm_75"]


def pytest_generate_tests(metafunc):
    seeds = metafunc.config.getoption("gpu_seeds") or ("0..200" if metafunc.config.getoption("real_gpu") else "0..6")
    metafunc.parametrize("seed", range(*map(int, seeds.split(".."))))


def test_results_are_the_references(cuda, seed):
    random = Random(seed)
    case = replace(random_operator(random), seed=seed, gpu=True)
    operator, target = parse_operator(case.operator), random.choice(TARGETS)
    problem = specialize(operator, case.fixed_sizes, case.constant)

    def build(schedule):
        print(target, replace(case, schedule=schedule))  # pytest shows it if the test fails.
        return lw.build(case.operator, schedule, case.fixed_sizes, target, case.constant)

    kernel = None
    if seed % 2:
        with suppress(lw.ScheduleError):
            kernel = build(random_schedule(random, problem.pipeline, True))
    kernel = kernel or build(write_schedule(problem, resolve_target(target), chooser(seed if seed % 4 else 0)))

    arguments = arguments_for(case, operator)
    symbolic = {name: case.sizes[name] for name in case.symbolic}
    options = {"bound": case.constant if seed % 3 else (), "misaligned": seed % 5 == 0}
    try:
        results = run_on_device(cuda, kernel, operator, case.sizes, arguments | symbolic, **options)
    except IndexError:
        with pytest.raises(IndexError):
            evaluate(operator, case.sizes, arguments)
    else:
        assert find_mismatch(operator, case.sizes, arguments, results) is None
