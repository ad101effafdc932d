"""The line that starts an operator: its inputs, scalars and sizes, and the types of its results."""

import ast
from dataclasses import dataclass, replace
from typing import Final

from loopwright_compiler.language import tree
from loopwright_compiler.language.expressions import Expressions, subscripts
from loopwright_compiler.language.limits import MAX_PARAMETERS, MAX_RANK
from loopwright_compiler.language.messages import Located, error, position, suggest
from loopwright_compiler.language.numbers import Number
from loopwright_compiler.language.promotion import Value
from loopwright_compiler.language.scope import Binding, Readable
from loopwright_compiler.language.tree import INDEX
from loopwright_runtime.dtypes import DTYPES, DType
from loopwright_runtime.manifest import SizeSource

_FOREIGN_TYPES: Final = {
    "float": "f32", "double": "f64", "half": "f16", "int": "i32", "bfloat16": "bf16",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32)},
}  # fmt: skip
_FORMS: Final = "a tensor is `A: f32[M, N]`, a scalar `eps: f32` and a size `K: size`"


@dataclass(frozen=True, slots=True)
class Signature:
    parameters: tuple[str, ...]
    inputs: tuple[tree.Tensor, ...]
    scalars: tuple[tree.Scalar, ...]
    sizes: tuple[tree.SizeParameter, ...]
    results: tuple[ast.Subscript, ...]
    """Still as written, because their shapes may use named sizes."""
    returns_tuple: bool


def read_signature(reader: Expressions, function: ast.FunctionDef) -> Signature:
    """Defines every parameter and size in the reader's scope."""
    parameters = _parameters(function)
    results = _result_annotations(function)
    tensors: list[tuple[str, ast.Subscript]] = []
    scalars: list[tree.Scalar] = []
    sizes: dict[str, tree.SizeParameter] = {}

    def define_size(name: str, default: int | None, at: Located) -> None:
        sizes[name] = tree.SizeParameter(tree.Size(name), (), default, position(at))
        reader.scope.define(name, Binding("a size", Value(sizes[name].size, weak=True)), at)

    for parameter, default in parameters:
        name = parameter.arg
        match parameter.annotation:
            case ast.Subscript() as annotation:
                if default:
                    raise error(default, f"the input `{name}` cannot have a default; only scalars and sizes can")
                tensor = Readable(element_type(annotation.value), len(subscripts(annotation)))
                reader.scope.define(name, Binding("an input", tensor), parameter)
                tensors.append((name, annotation))
            case ast.Name("size"):
                define_size(name, _size_default(reader, default) if default else None, parameter)
            case None:
                raise error(parameter, f"`{name}` needs a type; {_FORMS}")
            case other:
                dtype = element_type(other)
                scalars.append(tree.Scalar(name, dtype, _default(reader, default, dtype) if default else None))
                reader.scope.define(name, Binding("a scalar", Value(scalars[-1])), parameter)

    for annotation in [annotation for _, annotation in tensors] + results:
        for node in _names_in_shape(annotation):
            is_named_size = annotation in results and node.id in reader.scope.assigned
            if node.id not in reader.scope.bindings and not is_named_size:
                _refuse_out(node.id, node)
                define_size(node.id, None, node)

    if len(tensors) + len(scalars) + len(sizes) > MAX_PARAMETERS:
        raise error(function, f"there are more parameters and sizes than the limit of {MAX_PARAMETERS}; merge some")

    inputs = tuple(read_tensor(reader, name, annotation) for name, annotation in tensors)
    for shown in inputs:
        for axis, dimension in enumerate(shown.shape):
            if found := _size_plus_constant(dimension):
                size, offset = sizes[found[0].name], found[1]
                sizes[size.size.name] = replace(size, sources=(*size.sources, SizeSource(shown.name, axis, offset)))
    in_order = sorted(sizes.values(), key=lambda size: (size.position.line, size.position.column))
    names = tuple(parameter.arg for parameter, _ in parameters)
    returns_tuple = isinstance(function.returns, ast.Tuple)
    return Signature(names, inputs, tuple(scalars), tuple(in_order), tuple(results), returns_tuple)


def read_tensor(reader: Expressions, name: str, annotation: ast.Subscript) -> tree.Tensor:
    dimensions = subscripts(annotation)
    if len(dimensions) > MAX_RANK:
        raise error(annotation, f"a tensor has at most {MAX_RANK} dimensions, not {len(dimensions)}; merge some")
    shape = tuple(_dimension(reader, dimension) for dimension in dimensions)
    return tree.Tensor(name, element_type(annotation.value), shape, position(annotation))


def element_type(node: ast.expr) -> DType:
    if not isinstance(node, ast.Name):
        raise error(node, f"this is not a type; {_FORMS}")
    if node.id not in DTYPES:
        advice = suggest(_FOREIGN_TYPES.get(node.id, node.id), DTYPES, f"there are {', '.join(DTYPES)}")
        raise error(node, f"there is no element type `{node.id}`; {advice} ({_FORMS})")
    return DTYPES[node.id]


def _parameters(function: ast.FunctionDef) -> list[tuple[ast.arg, ast.expr | None]]:
    arguments = function.args
    if special := [*arguments.posonlyargs, *filter(None, [arguments.vararg, arguments.kwarg]), *arguments.kwonlyargs]:
        raise error(special[0], "`*` and `/` are not supported among the parameters; list each one plainly")
    for parameter in arguments.args:
        _refuse_out(parameter.arg, parameter)
    missing = [None] * (len(arguments.args) - len(arguments.defaults))
    return list(zip(arguments.args, [*missing, *arguments.defaults], strict=True))


def _refuse_out(name: str, at: Located) -> None:
    if name == "out":
        raise error(at, "`out` is kept for the `out=` argument of a kernel's call; choose another name")


def _result_annotations(function: ast.FunctionDef) -> list[ast.Subscript]:
    advice = "write `-> f32[M, N]`, `-> f32[()]` for rank 0, or `-> (f32[M], i32[M])` for several"
    returns = function.returns
    written = returns.elts if isinstance(returns, ast.Tuple) else [returns] if returns else []
    if not written:
        raise error(function, f"`{function.name}` does not declare its results; {advice}")
    annotations = []
    for node in written:
        if not isinstance(node, ast.Subscript):
            raise error(node, f"a result needs a type and a shape; {advice}")
        if isinstance(node.value, ast.Name) and node.value.id.lower() == "tuple":
            raise error(node, f"several results go in round brackets; {advice}")
        annotations.append(node)
    return annotations


def _names_in_shape(annotation: ast.Subscript) -> list[ast.Name]:
    nodes = list(ast.walk(annotation.slice))
    functions = {node.func for node in nodes if isinstance(node, ast.Call)}
    names = [node for node in nodes if isinstance(node, ast.Name) and node not in functions]
    return sorted(names, key=lambda node: (node.lineno, node.col_offset))


def _dimension(reader: Expressions, node: ast.expr) -> tree.Expr:
    expr = reader.value(node).expr
    reader.budget.admit([expr], node)
    if expr.dtype != INDEX or not reader.budget.holds_only_sizes(expr):
        cause = "a dimension must be an integer made only of sizes and integers"
        raise error(node, f"{cause}; declare a parameter as `K: size`, and divide with `//`")
    if isinstance(expr, tree.Constant) and expr.value < 0:
        raise error(node, f"a dimension cannot be {expr.value}; write a size's name, or a number from 0 up")
    return expr


def _default(reader: Expressions, node: ast.expr, dtype: DType) -> Number:
    value = reader.value(node)
    if value.literal is None:
        raise error(node, "a default must be a literal, such as `2` or `1e-5`")
    if dtype.is_float:
        return float(value.literal)
    constant = reader.arithmetic.adopt(value, dtype, "this default", position(node))
    assert isinstance(constant, tree.Constant)
    return constant.value


def _size_default(reader: Expressions, node: ast.expr) -> int:
    number = reader.value(node).literal
    if type(number) is not int or number < 0:
        raise error(node, "the default of a size must be an integer from 0 up, such as `2`")
    return number


def _size_plus_constant(dimension: tree.Expr) -> tuple[tree.Size, int] | None:
    offset = 0
    while not isinstance(dimension, tree.Size):
        match dimension:
            case tree.Apply("add", (rest, tree.Constant(number)) | (tree.Constant(number), rest)):
                offset += int(number)
            case tree.Apply("sub", (rest, tree.Constant(number))):
                offset -= int(number)
            case _:
                return None
        dimension = rest
    return dimension, offset
