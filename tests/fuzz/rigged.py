"""Checkers with a fault planted in the compiler, for the fuzzer's own tests. They run in child processes."""

import ctypes
import time
from unittest.mock import patch

from loopwright_compiler import compile_kernel, specialize
from loopwright_compiler.language import parse_operator
from tests.fuzz.check import check


def _with_compiler(compiler, job, announce):
    with patch("tests.fuzz.check.compile_kernel", compiler):
        return check(job, announce)


def subtracts_when_unrolled(job, announce):
    def compiler(problem, schedule, target):
        if "unroll" in schedule:
            signature, _, body = problem.operator.source.partition("\n")
            operator = parse_operator(f"{signature}\n{body.replace(' + B', ' - B')}")
            problem = specialize(operator, problem.sizes, problem.constant)
        return compile_kernel(problem, schedule, target)

    return _with_compiler(compiler, job, announce)


def checks_no_index(job, announce):
    def compiler(problem, schedule, target):
        operator = parse_operator(problem.operator.source.replace("Ids[i]", "Ids[i] % 2"))
        return compile_kernel(specialize(operator, problem.sizes), schedule, target)

    return _with_compiler(compiler, job, announce)


def dies_of_a_step(job, announce):
    def compiler(problem, schedule, target):
        if "unroll" in schedule:
            ctypes.string_at(0)
        if "parallel" in schedule:
            time.sleep(600)
        return compile_kernel(problem, schedule, target)

    return _with_compiler(compiler, job, announce)
