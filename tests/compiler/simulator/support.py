from dataclasses import replace
from pathlib import Path

import numpy as np

from loopwright_compiler import specialize
from loopwright_compiler.ir.stmt import map_children
from loopwright_compiler.language import parse_operator
from loopwright_compiler.reference import find_mismatch, size_value
from loopwright_compiler.simulator import lower_for_simulator, simulate, simulate_program

EXAMPLES = Path(__file__).parents[3] / "examples"


def example(name):
    return (EXAMPLES / name).read_text()


def arguments_for(operator, sizes):
    random = np.random.default_rng(0)
    arrays = {}
    for tensor in operator.inputs:
        shape = [size_value(extent, sizes) for extent in tensor.shape]
        values = random.normal(size=shape) if tensor.dtype.is_float else random.integers(0, 100, shape)
        arrays[tensor.name] = np.asarray(values).astype(tensor.dtype.numpy)
    return arrays


def assert_right(source, schedule, sizes, *, fixed=False, constant=()):
    operator = parse_operator(source)
    kernel = simulate(specialize(operator, sizes if fixed else {}, constant), schedule)
    arguments = arguments_for(operator, sizes)
    assert find_mismatch(operator, sizes, arguments, kernel(**arguments, **sizes)) is None


def run_doctored(source, schedule, sizes, change):
    """Runs the lowered program as it is, and then with `change` applied to each statement, inner ones first."""

    def visit(statement):
        return change(map_children(statement, visit))

    operator = parse_operator(source)
    problem, arguments = specialize(operator, sizes), arguments_for(operator, sizes)
    program = lower_for_simulator(problem, schedule)
    assert find_mismatch(operator, sizes, arguments, simulate_program(problem, program)(**arguments)) is None
    doctored = replace(program, run=replace(program.run, body=visit(program.run.body)))
    return lambda: simulate_program(problem, doctored)(**arguments)
