"""Sizes, scalars and inputs, checked against an operator's signature."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from loopwright_compiler.language import tree
from loopwright_compiler.reference.operations import apply, cast
from loopwright_compiler.reference.structure import post_order
from loopwright_compiler.reference.values import Array, Value, exact, select
from loopwright_runtime.errors import OperatorError


@dataclass(frozen=True, slots=True)
class Binding:
    sizes: dict[str, int]
    scalars: dict[str, Value]
    inputs: dict[str, Array]
    result_shapes: tuple[tuple[int, ...], ...]


def size_value(expression: tree.Expr, sizes: Mapping[str, int]) -> int:
    """The value of a dimension or an assertion."""
    values: dict[tree.Expr, Value] = {}
    with np.errstate(all="ignore"):
        for node in post_order([expression]):
            match node:
                case tree.Constant():
                    values[node] = exact(node.value, node.dtype)
                case tree.Size():
                    values[node] = exact(sizes[node.name], node.dtype)
                case tree.Apply():
                    values[node] = apply(node.operation, [values[x] for x in node.operands], node.operands[0].dtype)
                case tree.Cast():
                    values[node] = cast(values[node.operand], node.operand.dtype, node.dtype)
                case tree.Conditional():
                    values[node] = select(values[node.condition], values[node.then], values[node.otherwise])
                case _:
                    raise ValueError("the expression holds more than sizes")
    return int(values[expression].nominal)


def bind(operator: tree.Operator, given_sizes: Mapping[str, int], arguments: Mapping[str, Any]) -> Binding:
    """Sizes may also stand among the arguments, as in a call of a kernel."""
    known = {*operator.parameters, *(parameter.size.name for parameter in operator.sizes)}
    if strangers := [name for name in (*arguments, *given_sizes) if name not in known]:
        raise TypeError(f"{operator.name} has no parameter or size {strangers[0]!r}")
    required = [tensor.name for tensor in operator.inputs] + [s.name for s in operator.scalars if s.default is None]
    if missing := [name for name in required if name not in arguments]:
        raise TypeError(f"{operator.name} needs a value for {', '.join(missing)}")

    inputs = {tensor.name: np.asarray(arguments[tensor.name], order="C") for tensor in operator.inputs}
    for tensor in operator.inputs:
        array = inputs[tensor.name]
        if array.dtype != tensor.dtype.numpy:
            raise TypeError(f"{tensor.name} must be {tensor.dtype}, not {array.dtype}")
        if array.ndim != len(tensor.shape):
            raise ValueError(f"{tensor.name} must have rank {len(tensor.shape)}, not shape {array.shape}")

    sizes = {p.size.name: _settle(p, {**arguments, **given_sizes}, inputs) for p in operator.sizes}
    for assertion in operator.assertions:
        if not size_value(assertion.condition, sizes):
            raise _fault(f"the sizes {sizes} break `{assertion.text}`", assertion.position)
    for tensor in operator.inputs:
        if inputs[tensor.name].shape != (shape := _shape(tensor, sizes)):
            raise ValueError(f"{tensor.name} must have shape {shape}, not {inputs[tensor.name].shape}")

    scalars = {
        scalar.name: exact(np.asarray(arguments.get(scalar.name, scalar.default), scalar.dtype.numpy), scalar.dtype)
        for scalar in operator.scalars
    }
    return Binding(sizes, scalars, inputs, tuple(_shape(result, sizes) for result in operator.results))


def _settle(parameter: tree.SizeParameter, given: Mapping[str, Any], inputs: Mapping[str, Array]) -> int:
    name = parameter.size.name
    if name in given:
        return int(given[name])
    if parameter.default is not None:
        return parameter.default
    if not parameter.sources:
        raise _fault(f"no input shows the size {name}: give it in `sizes`", parameter.position)
    source = parameter.sources[0]
    return int(inputs[source.input].shape[source.axis]) - source.offset


def _shape(tensor: tree.Tensor, sizes: Mapping[str, int]) -> tuple[int, ...]:
    shape = tuple(size_value(dimension, sizes) for dimension in tensor.shape)
    if min(shape, default=0) < 0:
        raise _fault(f"the sizes {sizes} give {tensor.name} the shape {shape}", tensor.position)
    return shape


def _fault(cause: str, position: tree.Position) -> OperatorError:
    return OperatorError(cause, position.line, position.column)
