"""Reductions over generators, built in and custom."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import TYPE_CHECKING, Final, get_args

from loopwright_compiler.language import tree
from loopwright_compiler.language.messages import count, error, position
from loopwright_compiler.language.promotion import Value, common_type, settled_type
from loopwright_compiler.language.reducer_laws import checked_reducer
from loopwright_compiler.language.tree import INDEX, ReductionKind
from loopwright_compiler.language.walk import post_order
from loopwright_runtime.dtypes import BOOL, I32, I64, U8, DType

if TYPE_CHECKING:
    from loopwright_compiler.language.expressions import Expressions, Values

REDUCTIONS: Final[dict[str, ReductionKind]] = {kind: kind for kind in get_args(ReductionKind)}

_ON_BOOL: Final[dict[ReductionKind, ReductionKind]] = {"max": "any", "min": "all"}
_MAX_WIDENINGS: Final = 8
_REDUCE_FORM: Final = "`reduce(lambda a, b: a + b, 0, (A[k] for k in range(N)))`"


def read_reduction(reader: Expressions, kind: ReductionKind, node: ast.Call) -> Values:
    if kind == "reduce":
        return _custom(reader, node)
    if node.keywords or len(node.args) != 1 or not isinstance(generator := node.args[0], ast.GeneratorExp):
        raise error(node, f"`{kind}` takes one generator and nothing else; write `{kind}(A[k] for k in range(N))`")
    gives_index = kind in ("argmax", "argmin")
    if gives_index and len(generator.generators) > 1:
        cause = f"`{kind}` takes one `for`, whose variable it gives"
        raise error(generator.generators[1].target, f"{cause}; use one loop, and index with `k // W` and `k % W`")
    with reader.scope.nested():
        loops = tuple(_loop(reader, clause) for clause in generator.generators)
        term = reader.values(generator.elt)
    if isinstance(term, tuple):
        raise error(generator.elt, f"`{kind}` takes single values; to reduce tuples, use `reduce`")
    if kind in ("any", "all"):
        term = reader.arithmetic.truth(term)
    dtype = _strong_type([term])
    if kind in ("sum", "prod") and not dtype.is_float and dtype.bits < 32:
        dtype = I32
    elif dtype == BOOL and gives_index:
        dtype = U8
    elif dtype == BOOL:
        kind = _ON_BOOL.get(kind, kind)
    reduction = tree.Reduction(kind, loops, (reader.arithmetic.convert(term, dtype),), None, position(node))
    if gives_index:
        return Value(tree.Reduce(reduction, 0, I64))
    return Value(tree.Reduce(reduction, 0, dtype), wraps=term.wraps if dtype == term.dtype else None)


def _loop(reader: Expressions, clause: ast.comprehension) -> tree.Loop:
    if clause.is_async or not isinstance(clause.target, ast.Name):
        raise error(clause.target, "a loop has one variable; write `for k in range(N)`, once for each")
    match clause.iter:
        case ast.Call(ast.Name("range"), arguments, []) if 1 <= len(arguments) <= 3:
            bounds = [reader.index(argument, "an argument of `range`") for argument in arguments]
        case _:
            raise error(clause.iter, "a loop runs over `range(stop)`, `range(start, stop)` or `range(start, stop, 2)`")
    if len(bounds) == 1:
        bounds.insert(0, tree.Constant(0, INDEX))
    start, stop, step, *_ = *bounds, tree.Constant(1, INDEX)
    if not isinstance(step, tree.Constant) or step.value <= 0:
        cause = "a step must be a positive constant"
        raise error(arguments[2], f"{cause}; count the steps instead, and index with `start + k * step`")
    variable = reader.scope.define_variable(clause.target)
    conditions = [reader.condition(condition) for condition in clause.ifs]
    condition = reader.arithmetic.all_of(conditions).expr if conditions else None
    return tree.Loop(variable, start, stop, int(step.value), condition, position(clause.target))


def _custom(reader: Expressions, node: ast.Call) -> Values:
    match node.args:
        case [ast.Lambda() as function, identity_node, ast.GeneratorExp() as generator]:
            pass
        case _:
            raise error(node, f"`reduce` takes a lambda, an identity and a generator; write {_REDUCE_FORM}")
    for number, keyword in enumerate(node.keywords):
        if number or keyword.arg != "init":
            raise error(keyword, "the only named argument of `reduce` is `init`, given once")
    with reader.scope.nested():
        loops = tuple(_loop(reader, clause) for clause in generator.generators)
        read = reader.values(generator.elt)
    is_tuple = isinstance(read, tuple)
    terms = read if isinstance(read, tuple) else (read,)
    identity = _one_per_term(reader, identity_node, len(terms), "the identity")
    _require_closed(identity, identity_node, "the identity", "give it as `init=` instead")
    init = _one_per_term(reader, node.keywords[0].value, len(terms), "`init`") if node.keywords else None

    # A value's type is that of its terms, widened until it holds what the function returns.
    dtypes = [
        _strong_type([term, *([] if identity[item].weak else [identity[item]]), *([init[item]] if init else [])])
        for item, term in enumerate(terms)
    ]
    for _ in range(_MAX_WIDENINGS):
        operands, combined = _combine(reader, function, dtypes, is_tuple)
        widened = [_strong_type(pair) for pair in zip(operands, combined, strict=True)]
        if widened == dtypes:
            break
        dtypes = widened
    else:
        raise error(function, "the types of these values do not settle; cast each term to the type that it should have")

    def converted(values: Sequence[Value]) -> tuple[tree.Expr, ...]:
        return tuple(map(reader.arithmetic.convert, values, dtypes))

    neutral = tuple(
        reader.arithmetic.adopt(value, dtype, "the identity", position(identity_node))
        for value, dtype in zip(identity, dtypes, strict=True)
    )
    exprs = converted(terms)
    reducer = tree.Reducer(converted(combined), neutral, converted(init) if init else None)
    reducer = checked_reducer(reducer, exprs, reader.budget, function, identity_node)
    reduction = tree.Reduction("reduce", loops, exprs, reducer, position(node))
    results = tuple(Value(tree.Reduce(reduction, item, dtype)) for item, dtype in enumerate(dtypes))
    return results if is_tuple else results[0]


def _combine(
    reader: Expressions, function: ast.Lambda, dtypes: list[DType], is_tuple: bool
) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """One argument of the lambda, and its result, for values of these types."""
    match function.args:
        case ast.arguments([], [first, second], None, [], [], None, []) if first.arg != second.arg:
            pass
        case _:
            raise error(function, f"the lambda of `reduce` takes two parameters; write {_REDUCE_FORM}")
    # Refused before the body is read: it is read several times, so nested reducers would take exponential time.
    if any(isinstance(node, ast.GeneratorExp) for node in ast.walk(function.body)):
        raise error(function.body, "the lambda of `reduce` cannot hold a reduction; move that into the terms")
    with reader.scope.nested():
        for side, parameter in enumerate((first, second)):
            operands = tuple(Value(tree.Operand(side, item, dtype)) for item, dtype in enumerate(dtypes))
            reader.scope.define_operand(parameter, operands if is_tuple else operands[0])
        combined = _one_per_term(reader, function.body, len(dtypes), "the lambda's result")
    _require_closed(combined, function.body, "the lambda of `reduce`", "move it into the terms")
    return operands, combined


def _one_per_term(reader: Expressions, node: ast.expr, length: int, role: str) -> tuple[Value, ...]:
    values = reader.items(node)
    if len(values) != length:
        raise error(node, f"{role} has {count(len(values), 'value')} but each term has {length}; make them agree")
    return values


def _require_closed(values: Sequence[Value], at: ast.expr, role: str, advice: str) -> None:
    for node in post_order(value.expr for value in values):
        match node:
            case tree.Read():
                raise error(node.position, f"{role} cannot read `{node.tensor}`; {advice}")
            case tree.Variable():
                raise error(at, f"{role} cannot use the variable `{node.name}`; {advice}")
            case tree.Reduce():
                raise error(at, f"{role} cannot hold a reduction; {advice}")


def _strong_type(values: Sequence[Value]) -> DType:
    dtype = common_type(values)
    return settled_type(dtype) if all(value.weak for value in values) else dtype
