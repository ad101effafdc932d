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
from loopwright_tuner import default_schedule, write_schedule
from tests.fuzz.check import require_same_bits
from tests.fuzz.data import arguments_for, rough_arguments_for
from tests.fuzz.operators import random_operator
from tests.fuzz.variants import other_calls, random_variants, with_spans
from tests.gpu.checking import chooser, run_on_device

TARGETS = ["cuda", "cuda:sm_75"]


def pytest_generate_tests(metafunc):
    seeds = metafunc.config.getoption("gpu_seeds") or ("0..200" if metafunc.config.getoption("real_gpu") else "0..6")
    metafunc.parametrize("seed", range(*map(int, seeds.split(".."))))


def test_results_are_the_references(cuda, seed):
    random = Random(seed)
    case = replace(random_operator(random), seed=seed, gpu=True, numerics="fixed" if seed % 7 > 4 else "default")
    case = with_spans(random, case) if seed % 5 > 2 else case
    operator, target = parse_operator(case.operator), random.choice(TARGETS)
    problem = specialize(operator, case.given_sizes, case.constant, case.numerics)

    def build(schedule):
        print(target, replace(case, schedule=schedule))  # pytest shows it if the test fails.
        return lw.build(case.operator, schedule, case.given_sizes, target, case.constant, numerics=case.numerics)

    kernel = None
    if seed % 2:
        with suppress(lw.ScheduleError):
            kernel = build(random_variants(random, case, problem))
    if seed % 4 == 0:
        kernel = build(default_schedule(problem, resolve_target(target)))
    kernel = kernel or build(write_schedule(problem, resolve_target(target), chooser(seed)))
    for call in [case, *other_calls(replace(case, schedule=kernel.schedule), problem)]:
        check_call(cuda, kernel, operator, call)


def check_call(cuda, kernel, operator, case):
    sizes = {name: case.sizes[name] for name in (*case.symbolic, *case.spans)}
    options = {"bound": case.constant if case.seed % 3 else (), "misaligned": case.seed % 5 == 0}
    if case.numerics == "fixed":
        arguments, plain = (
            rough_arguments_for(case, operator),
            lw.build(case.operator, "", case.sizes, numerics="fixed"),
        )
        with suppress(IndexError):
            expected = plain(**arguments)
            results = run_on_device(cuda, kernel, operator, case.sizes, arguments | sizes, **options)
            require_same_bits(results, expected if operator.returns_tuple else [expected])
    arguments = arguments_for(case, operator)
    try:
        results = run_on_device(cuda, kernel, operator, case.sizes, arguments | sizes, **options)
    except IndexError:
        with pytest.raises(IndexError):
            evaluate(operator, case.sizes, arguments)
    else:
        assert find_mismatch(operator, case.sizes, arguments, results) is None
