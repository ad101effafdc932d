"""A small matrix product in block tiles, and ways to look at a GPU's nest."""

import textwrap
from dataclasses import replace

from loopwright_compiler.ir.stmt import For, Produce, statements
from loopwright_compiler.lower.program import Machine
from loopwright_compiler.simulator import lower_for_simulator, simulate_program
from loopwright_runtime.cuda.target import ARCHITECTURES
from tests.compiler.support import assert_same, problem_of, whole_numbers

SM_75, SM_90 = [Machine.of_gpu(ARCHITECTURES[f"cuda:sm_{capability}"]) for capability in (75, 90)]

PRODUCT = """def product(A: i32[M, K], B: i32[K, N]) -> i32[M, N]:
    C[i, j] = sum(A[i, k] * B[k, j] for k in range(K))
    return C
"""

# 8 by 8 a block, 2 by 4 a thread, and 4 terms a step.
TILES = """
io, i1 = C.split(i, 8)
it, ii = C.split(i1, 2)
jo, j1 = C.split(j, 8)
jt, ji = C.split(j1, 4)
ko, ki = C.split(k, 4)
C.reorder(io, jo, it, jt, ko, ki, ii, ji)
C.bind(io, "blockIdx.y")
C.bind(jo, "blockIdx.x")
C.bind(it, "threadIdx.y")
C.bind(jt, "threadIdx.x")
C.unroll(ii)
C.vectorize(ji)
"""


def staging(name, site="ko", vector=4):
    return f"""
{name}S = {name}.cache_read("shared")
{name}S.compute_at(C, {site})
row, column = {name}S.axes
both = {name}S.fuse(row, column)
{name}S.cooperate(both, vector={vector})
"""


STAGED = TILES + staging("A") + staging("B")


class Lowered:
    """A program, which can be searched and called."""

    def __init__(self, source, schedule, sizes=None, machine=SM_90):
        self.problem = problem_of(source, sizes)
        self.program = lower_for_simulator(self.problem, textwrap.dedent(schedule), machine)
        self.body = self.program.run.body

    def __call__(self, *arguments, body=None):
        program = replace(self.program, run=replace(self.program.run, body=body or self.body))
        return simulate_program(self.problem, program)(*arguments)

    def loop(self, label):
        """The last of that name, which in a pipeline is the steady one."""
        return [loop for loop in found(self.body, For) if loop.variable.label == label][-1]

    def production(self, stage):
        return [part for part in found(self.body, Produce) if part.stage == stage][-1]

    def assert_multiplies(self, rows, terms, columns, body=None):
        a, b = whole_numbers((rows, terms)), whole_numbers((terms, columns), seed=1)
        assert_same(self(a, b, body=body), a @ b)


def found(root, kind):
    return [statement for statement in statements(root) if isinstance(statement, kind)]
