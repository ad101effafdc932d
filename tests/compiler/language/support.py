"""Small operators around one expression, and typed trees as short text."""

from pathlib import Path

import pytest

from loopwright_compiler.language import parse_operator, tree
from loopwright_runtime.dtypes import DTYPES
from loopwright_runtime.errors import OperatorError

EXAMPLES = [path.read_text() for path in sorted((Path(__file__).parents[3] / "examples").glob("*.op"))]

# An input of each type, named after it: BOOL, I8, ..., F64.
_INPUTS = ", ".join(f"{name.upper()}: {name}[N]" for name in DTYPES)

EVERY_FORM = '''\
def forms(A: f16[M, K + 1], Ids: u8[M], G: size, S: size = 2, eps: f32 = 1e-5) -> (f32[half], i32[M], f64[()]):
    """Uses each statement and most expressions."""
    assert M % G == 0 and S > 0, "whole groups"
    half = (M + 1) // 2
    E = mirror(A)
    P = pad(A, -inf)
    Top[i], At[i] = reduce(
        lambda a, b: a if a[0] > b[0] or (a[0] == b[0] and a[1] < b[1]) else b,
        (-inf, -1),
        ((P[i, k], k) for k in range(0, K, 2) if not isnan(A[i, k])),
        init=(eps, 0),
    )
    Y[i] = clamp(Top[2 * i], 0, 1) if 0 <= i < Ids[i] else max(E[i, j] ** 2 for j in range(-S, S)) / half
    Total = sum(f64(Y[j]) * (Ids[j] >> 1 & ~3) for j in range(half)) + argmin(Ids[j] for j in range(M))
    return Y, At, Total
'''


def around(expression):
    """An operator whose first stage, at line 2 and from column 12, is the expression."""
    return f"def f({_INPUTS}, eps: f32 = 1e-5) -> f64[N]:\n    Y[i] = {expression}\n    return Y\n"


def typed(expression):
    return parse_operator(around(expression)).stages[0].values[0]


def refusal(source):
    with pytest.raises(OperatorError) as caught:
        parse_operator(source)
    return caught.value


def show(node):
    match node:
        case tree.Constant(value, dtype):
            return f"{value}" if dtype in (tree.INDEX, DTYPES["bool"]) else f"{value}:{dtype}"
        case tree.Size(name) | tree.Scalar(name) | tree.Variable(name):
            return name
        case tree.Read(tensor, indices):
            return f"{tensor}[{', '.join(map(show, indices))}]"
        case tree.Apply(operation, operands):
            return f"{operation}({', '.join(map(show, operands))})"
        case tree.Cast(operand, dtype):
            return f"{dtype}({show(operand)})"
        case tree.Conditional(condition, then, otherwise):
            return f"({show(then)} if {show(condition)} else {show(otherwise)})"
        case tree.Reduce(reduction, item):
            return f"{reduction.kind}<{show(reduction.terms[item])}>"
