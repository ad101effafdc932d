"""The shapes of a kernel's results while PyTorch traces it, when sizes may be symbols."""

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, Final

import torch

from loopwright_compiler.language import syntax
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.header import declaration
from loopwright_runtime.kernel import Kernel, caller_of

_ARITHMETIC: Final[Mapping[type, Callable[[Any, Any], Any]]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_FUNCTIONS: Final[Mapping[str, Callable[[Any, Any], Any]]] = {"min": torch.sym_min, "max": torch.sym_max}


def result_shapes(
    kernel: Kernel, shapes: Mapping[str, Sequence[Any]], given: Mapping[str, Any]
) -> Sequence[Sequence[Any]]:
    """From the shapes of all inputs, and the sizes passed by name. The real call checks that these agree."""
    caller = caller_of(kernel)
    manifest = caller.manifest
    for tensor in manifest.inputs:
        if len(shapes[tensor.name]) != len(tensor.shape):
            raise ValueError(
                f"{tensor.name} has shape {shapes[tensor.name]}, but this kernel takes {declaration(tensor)}"
            )
    sizes = {**given, **manifest.fixed_sizes}
    for size in manifest.free_sizes:
        if size.sources:
            source = size.sources[0]
            sizes[size.name] = shapes[source.input][source.axis] - source.offset
    try:
        return [[_value(_parsed(str(dimension)), sizes) for dimension in result.shape] for result in manifest.results]
    except (NotImplementedError, OperatorError):
        # The kernel's own code knows every expression, but needs numbers. `int` ties the graph to these.
        return caller.result_shapes({name: int(value) for name, value in sizes.items()})


def _parsed(dimension: str) -> ast.expr:
    """By the language's parser, since two threads must not meet in Python's."""
    match syntax.parse_text(dimension, OperatorError).body:
        case [ast.Expr(node)]:
            return node
    raise NotImplementedError


def _value(node: ast.expr, sizes: Mapping[str, Any]) -> Any:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name) if name in sizes:
            return sizes[name]
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand, sizes)
        case ast.BinOp(left, kind, right) if type(kind) in _ARITHMETIC:
            return _ARITHMETIC[type(kind)](_value(left, sizes), _value(right, sizes))
        case ast.Call(ast.Name(name), operands) if name in _FUNCTIONS:
            return reduce(_FUNCTIONS[name], [_value(operand, sizes) for operand in operands])
    raise NotImplementedError
