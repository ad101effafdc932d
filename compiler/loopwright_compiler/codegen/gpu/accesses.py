"""What a statement reads and writes, and which parts of those indices a loop leaves alone."""

from collections.abc import Callable, Iterator

from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import Buffer, Expr, Fold, Load
from loopwright_compiler.ir.matrix import Product
from loopwright_compiler.ir.stmt import Copy, Stmt, Store
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.language.tree import INDEX


def all_nodes(root: Stmt) -> Iterator[Expr]:
    """Those that get code. Of a product, that is only what it is fed, and a fixed register needs none."""
    return nodes([expr for part in stmt.statements(root) for expr in _evaluated(part)])


def _evaluated(statement: Stmt) -> tuple[Expr, ...]:
    if isinstance(statement, Product) and statement.feeds:
        return tuple([expr for expr in statement.feeds.expressions if expr.variables])
    return stmt.expressions(statement)


def accesses(root: Stmt) -> list[tuple[Buffer, tuple[Expr, ...]]]:
    """The elements that `root` reads or writes."""
    parts = list(stmt.statements(root))
    writes = [write for part in parts if isinstance(part, Store) for write in part.writes]
    regions = [region for part in parts if isinstance(part, Copy) for region in (part.target, part.source)]
    return [
        *[(node.buffer, node.children) for node in all_nodes(root) if isinstance(node, Load)],
        *[(write.buffer, write.indices) for write in writes],
        *[(region.buffer, region.element(step)) for region in regions for step in range(region.length)],
    ]


def steady_parts(index: Expr, is_steady: Callable[[Expr], bool]) -> Iterator[Expr]:
    """The sum of the index's steady terms, and such sums from inside the others."""
    terms = build.linear_parts(index)[0]
    if steady := tuple([term for term in terms if is_steady(term[0])]):
        yield build.from_parts(steady)
    for atom in [atom for atom, _ in terms if not isinstance(atom, Load | Fold) and not is_steady(atom)]:
        for operand in [child for child in atom.children if child.dtype is INDEX]:
            yield from steady_parts(operand, is_steady)
