"""An operator together with the sizes and constants that a kernel is built for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from math import prod
from numbers import Integral

from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.expr import FALSE, Const, Expr, Op, Var
from loopwright_compiler.ir.walk import nodes, substitute
from loopwright_compiler.language.tree import INDEX, Operator
from loopwright_compiler.pipeline.assemble import assemble
from loopwright_compiler.pipeline.stage import Pipeline, Stage, Tensor
from loopwright_runtime.dtypes import BOOL
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.numerics import DEFAULT_NUMERICS, known_numerics


@dataclass(frozen=True, slots=True, eq=False)
class Problem:
    """`sizes` are the fixed ones. The properties need all sizes to be."""

    operator: Operator
    sizes: dict[str, int]
    constant: tuple[str, ...]
    pipeline: Pipeline
    numerics: str = DEFAULT_NUMERICS

    def require_all_sizes(self) -> None:
        missing = [parameter for parameter in self.operator.sizes if parameter.size.name not in self.sizes]
        if missing:
            names, at = [parameter.size.name for parameter in missing], missing[0].position
            subject = f"the size {names[0]} has" if len(names) == 1 else f"the sizes {', '.join(names)} have"
            raise OperatorError(
                f"{subject} no value; tuning needs every size, as in {names[0]}=128", at.line, at.column
            )

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        self.require_all_sizes()
        return tuple([_number(extent) for extent in tensor.shape])

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {tensor.buffer.name: self._shape(tensor) for tensor in self.pipeline.inputs}

    @property
    def result_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple([self._shape(tensor) for tensor in self.pipeline.results])

    @property
    def bytes_moved(self) -> int:
        """The size of the inputs and results together."""
        tensors = (*self.pipeline.inputs, *self.pipeline.results)
        return sum(prod(self._shape(tensor)) * tensor.buffer.dtype.bytes for tensor in tensors)

    @property
    def operations(self) -> int:
        """The arithmetic on tensor values, with each stage computed once. A math function counts as one operation."""
        self.require_all_sizes()
        return sum(_operations(stage) for stage in self.pipeline.stages if stage.live is not FALSE)


@deep_recursion()
def specialize(
    operator: Operator, sizes: Mapping[str, int], constant: Iterable[str] = (), numerics: str = DEFAULT_NUMERICS
) -> Problem:
    """Fixes these sizes, leaves the others symbolic, and proves the operator's reads in bounds as far as that goes."""
    known = {parameter.size.name: parameter for parameter in operator.sizes}
    for name, value in sizes.items():
        if name not in known:
            raise OperatorError(f"{operator.name} has no size {name!r}; its sizes are: {', '.join(known) or 'none'}")
        if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < 2**63:
            shown = "a number past 64 bits" if isinstance(value, int) and abs(value) >= 2**63 else repr(value)
            at = known[name].position
            raise OperatorError(
                f"the size {name} must be a whole number of at least 0, not {shown}", at.line, at.column
            )
    fixed = {name: sizes.get(name, parameter.default) for name, parameter in known.items()}
    inputs = [tensor.name for tensor in operator.inputs]
    wanted = [constant] if isinstance(constant, str) else list(constant)
    for name in wanted:
        if name not in inputs:
            raise OperatorError(f"{name!r} cannot be constant: the input tensors are {', '.join(inputs) or 'none'}")
    numbers = {name: int(value) for name, value in fixed.items() if value is not None}
    constants = tuple([name for name in inputs if name in wanted])
    return Problem(operator, numbers, constants, assemble(operator, numbers, constants), known_numerics(numerics))


def _number(expr: Expr) -> int:
    assert isinstance(expr, Const)
    return int(expr.value)


def arithmetic_in(exprs: Iterable[Expr]) -> int:
    computed = [node for node in nodes(exprs) if isinstance(node, Op) and node.dtype not in (INDEX, BOOL)]
    return sum(node.name not in ("cast", "select", "fault") for node in computed)


def typical_extents(stage: Stage) -> dict[Var, int]:
    """For fixed sizes: each loop's length in the middle of the stage's domain. One bounded by data counts as 1."""
    extents = {axis: max(_number(span.extent), 0) for axis, span in zip(stage.axes, stage.domain, strict=True)}
    middle = {axis: (span.first + span.last) // 2 for axis, span in zip(stage.axes, stage.domain, strict=True)}
    for variable, extent in zip(stage.reduction_variables, stage.expressions, strict=False):
        there = substitute(extent, middle)
        extents[variable] = max(there.value, 0) if isinstance(there, Const) else 1
        middle[variable] = Const(extents[variable] // 2)
    return extents


@deep_recursion()
def _operations(stage: Stage) -> int:
    extents = typical_extents(stage)
    count = prod(extents[axis] for axis in stage.axes) * arithmetic_in(stage.values)
    if reduction := stage.reduction:
        count += prod(extents.values()) * (
            arithmetic_in(reduction.terms) + max(arithmetic_in(reduction.reducer.advance), 1)
        )
    return count
