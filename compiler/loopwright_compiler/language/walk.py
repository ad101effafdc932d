"""Walks over the typed tree that use no recursion and visit a shared node once."""

from collections.abc import Container, Iterable, Iterator
from typing import assert_never

from loopwright_compiler.language import effort, tree


def children(node: tree.Expr) -> tuple[tree.Expr, ...]:
    match node:
        case tree.Constant() | tree.Size() | tree.Scalar() | tree.Variable() | tree.Operand():
            return ()
        case tree.Read():
            return node.indices
        case tree.Apply():
            return node.operands
        case tree.Cast():
            return (node.operand,)
        case tree.Conditional():
            return node.condition, node.then, node.otherwise
        case tree.Reduce(reduction):
            parts = [part for loop in reduction.loops for part in (loop.start, loop.stop, loop.condition) if part]
            parts += reduction.terms
            if reducer := reduction.reducer:
                parts += (*reducer.combine, *reducer.identity, *(reducer.init or ()))
            return tuple(parts)
        case _:
            assert_never(node)


def post_order(roots: Iterable[tree.Expr], skip: Container[tree.Expr] = ()) -> Iterator[tree.Expr]:
    """Every node under `roots`, each after its children, without entering the nodes in `skip`."""
    seen: set[tree.Expr] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, finished = pending.pop()
        if finished:
            yield node
        elif node not in seen and node not in skip:
            effort.check()
            seen.add(node)
            pending.append((node, True))
            pending.extend((child, False) for child in reversed(children(node)))
