"""Visiting and rewriting expressions. Each shared node is handled once."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Expr, Fold, Load, Op, Sum, Var
from loopwright_compiler.language import effort


def nodes(roots: Iterable[Expr]) -> Iterator[Expr]:
    """Every distinct node under `roots`, parents first, from left to right."""
    effort.check()
    seen: set[Expr] = set()
    pending = list(roots)[::-1]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            yield node
            pending.extend(node.children[::-1])


def sure_nodes(
    roots: Iterable[Expr], wanted: Callable[[Expr], object], is_end: Callable[[Expr], object]
) -> Iterator[Expr]:
    """The outermost nodes that are an end, of those that evaluating `roots` is sure to come to, from left to right.

    The walk keeps to `wanted` nodes. It enters no reduction, and of a `select` only the condition.
    """
    seen: set[Expr] = set()
    pending = list(roots)[::-1]
    while pending:
        node = pending.pop()
        if node not in seen and wanted(node):
            seen.add(node)
            if is_end(node):
                yield node
            elif not isinstance(node, Fold):
                pending.extend(node.children[:1] if build.is_op(node, "select") else node.children[::-1])


def with_children(expr: Expr, children: Sequence[Expr]) -> Expr:
    effort.check()
    operands = tuple(children)
    if operands == expr.children:
        return expr
    match expr:
        case Sum(terms, offset):
            return build.linear(zip(operands, [coefficient for _, coefficient in terms], strict=True), offset)
        case Op("cast"):
            return build.cast(operands[0], expr.dtype)
        case Op("bitcast"):
            return build.bitcast(operands[0], expr.dtype)
        case Op(name):
            return build.apply(name, *operands)
        case Load(buffer):
            return Load(buffer, operands, expr.origin)
        case Fold(reduction, item):
            return Fold(reduction.with_parts(operands), item)
    raise TypeError(f"{expr} has no children")


def rewriter(rule: Callable[[Expr], Expr], wanted: Callable[[Expr], object] = lambda _: True) -> Callable[[Expr], Expr]:
    """A function that applies `rule` to each node after its children, and leaves alone what is not `wanted`."""
    done: dict[Expr, Expr] = {}

    def rewrite(expr: Expr) -> Expr:
        result = done.get(expr)
        if result is None:
            if not wanted(expr):
                return expr
            result = with_children(expr, [rewrite(child) for child in expr.children])
            # A node may collapse into one of its children, which has had its turn.
            result = done[expr] = rule(result) if type(result) is type(expr) else result
        return result

    return rewrite


def substituter(values: Mapping[Var, Expr]) -> Callable[[Expr], Expr]:
    """A function that replaces these variables, all at once."""
    done: dict[Expr, Expr] = {variable: value for variable, value in values.items()}  # noqa: C416
    replaced = frozenset(values)

    def replace(expr: Expr) -> Expr:
        result = done.get(expr)
        if result is None:
            if replaced.isdisjoint(expr.variables):
                return expr
            result = done[expr] = with_children(expr, [replace(child) for child in expr.children])
        return result

    return replace


def substitute(expr: Expr, values: Mapping[Var, Expr]) -> Expr:
    return substituter(values)(expr)
