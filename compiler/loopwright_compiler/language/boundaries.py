"""`pad`, `repeat_edge` and `mirror`, written out as ordinary stages."""

from typing import Final

from loopwright_compiler.language import tree
from loopwright_compiler.language.arithmetic import Arithmetic
from loopwright_compiler.language.promotion import Value, literal

BOUNDARIES: Final = {"pad": "pad(A, 0)", "repeat_edge": "repeat_edge(A)", "mirror": "mirror(A)"}
"""Each kind, with an example of its use."""


def boundary_stage(
    name: str, kind: str, tensor: tree.Tensor, fill: tree.Expr | None, text: str, at: tree.Position
) -> tree.Stage:
    """The stage `name = kind(tensor)`. Only `pad` has a `fill`, which is of the tensor's type."""
    arithmetic = Arithmetic()
    zero, one, two = literal(0), literal(1), literal(2)

    def apply(operation: tree.Operation, *operands: Value) -> Value:
        return arithmetic.apply(operation, operands, at)

    def inside(index: Value, extent: Value) -> list[Value]:
        return [arithmetic.compare("le", zero, index), arithmetic.compare("lt", index, extent)]

    def source(index: Value, extent: Value) -> Value:
        if kind == "pad":
            return index
        last = apply("sub", extent, one)
        if kind == "repeat_edge":
            return apply("min", apply("max", index, zero), last)
        period = apply("max", apply("sub", apply("mul", two, extent), two), one)
        phase = apply("mod", index, period)
        # The last `min` changes no value. It lets the bounds proof see that the read is inside.
        reflected = apply("min", apply("min", phase, apply("sub", period, phase)), last)
        return arithmetic.choose(arithmetic.all_of(inside(index, extent)), index, reflected, at)

    variables = tuple(tree.Variable(f"i{axis}") for axis in range(len(tensor.shape)))
    axes = [(Value(i, weak=True), Value(n, weak=True)) for i, n in zip(variables, tensor.shape, strict=True)]
    value: tree.Expr = tree.Read(tensor.name, tuple(source(*axis).expr for axis in axes), tensor.dtype, at, text)
    if fill is not None and axes:
        condition = arithmetic.all_of([test for axis in axes for test in inside(*axis)])
        value = tree.Conditional(condition.expr, value, fill, tensor.dtype)
    return tree.Stage((name,), variables, (value,), at)
