"""Builds kernels from text, natively and in the simulator, and compares their results exactly."""

import textwrap
import tomllib
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from loopwright_compiler import compile_kernel, lower_to_text, specialize
from loopwright_compiler.driver import machine_of
from loopwright_compiler.ir.stmt import Allocate, statements
from loopwright_compiler.language import parse_operator
from loopwright_compiler.lower.passes import OUTLINE, PASSES, lower
from loopwright_compiler.schedule.steps import apply_schedule
from loopwright_compiler.simulator import simulate
from loopwright_runtime.host import host_target
from loopwright_runtime.kernel import Kernel
from loopwright_runtime.target import X86_64_V3, Target

EXAMPLES = Path(__file__).parents[2] / "examples"
SUITE = tomllib.loads((EXAMPLES / "suite.toml").read_text())
CPU_EXAMPLES = [name for name, entry in SUITE.items() if "cpu" in entry]

AVX2 = Target(X86_64_V3, threads=4)
"""For tests that read code without running it, so that they see the same on every machine."""

parsed = cache(parse_operator)


def example(file_name):
    return (EXAMPLES / file_name).read_text()


def problem_of(source, sizes=None, constant=()):
    return specialize(parsed(source), sizes or {}, constant)


def suite_problem(name):
    return problem_of(example(f"{name}.op"), SUITE[name]["cpu"], SUITE[name].get("constant", ()))


def native(source, schedule="", sizes=None, constant=()):
    problem = problem_of(source, sizes, constant)
    return Kernel(compile_kernel(problem, textwrap.dedent(schedule), host_target(threads=2)))


def simulated(source, schedule="", sizes=None, constant=()):
    return simulate(problem_of(source, sizes, constant), textwrap.dedent(schedule))


def nest(source, schedule="", sizes=None, constant=()):
    return lower_to_text(problem_of(source, sizes, constant), textwrap.dedent(schedule), AVX2)


def lowered(source, schedule="", sizes=None, constant=(), *, finished=False):
    """The program in outline or, if `finished`, as code generation gets it."""
    state = apply_schedule(problem_of(source, sizes, constant).pipeline, textwrap.dedent(schedule))
    return lower(state, machine_of(AVX2), PASSES if finished else OUTLINE)


def allocations(program):
    return {s.buffer.name: s for s in statements(program.run.body) if isinstance(s, Allocate)}


def whole_numbers(shape, dtype=np.int32, low=-20, high=20, seed=0):
    """Small enough that sums of their products are exact in any order, as floats too."""
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def assert_same(got, expected):
    """Equal types, shapes and values. NaN equals NaN."""
    got, expected = [value if isinstance(value, tuple) else (value,) for value in (got, expected)]
    for number, (ours, right) in enumerate(zip(got, expected, strict=True)):
        np.testing.assert_array_equal(ours, right, strict=True, err_msg=f"result {number}")


either_way = pytest.mark.parametrize("build", [native, simulated])
