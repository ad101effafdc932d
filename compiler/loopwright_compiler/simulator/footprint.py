"""What can be told of a statement's use of memory without running it."""

from collections.abc import Callable
from typing import NamedTuple

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Buffer, Expr, Load, Var
from loopwright_compiler.ir.matrix import LoadMatrices, Product
from loopwright_compiler.ir.stmt import Allocate, Lanes, Stmt, Store, buffers_written, children, expressions, statements
from loopwright_compiler.ir.walk import nodes


class MatrixBuffers(NamedTuple):
    """`carriers` only take operands to products, and those that are `asynchronous` are used by `wgmma`."""

    carriers: frozenset[Buffer] = frozenset()
    asynchronous: frozenset[Buffer] = frozenset()


def matrix_buffers(root: Stmt) -> MatrixBuffers:
    fed: set[Buffer] = set()
    meant: set[Buffer] = set()
    asynchronous: set[Buffer] = set()
    for statement in statements(root):
        if isinstance(statement, LoadMatrices):
            fed.update(statement.written)
        elif isinstance(statement, Product) and statement.feeds:
            used = [load.buffer for load in statement.feeds.expressions if isinstance(load, Load)]
            fed.update(used)
            meant.update(statement.total.buffers, statement.left.buffers, statement.right.buffers)
            asynchronous.update(used if statement.instruction.is_asynchronous else ())
    return MatrixBuffers(frozenset(fed - meant), frozenset(asynchronous))


def written_buffers(root: Stmt) -> list[Buffer]:
    """Those that `root` writes but does not allocate: the only ones that its copies could race for."""
    inner = list(statements(root))
    private = {statement.buffer for statement in inner if isinstance(statement, Allocate)}
    written = [buffer for statement in inner for buffer in buffers_written(statement)]
    return [buffer for buffer in dict.fromkeys(written) if buffer not in private]


def contested_buffers(lanes: Lanes) -> list[Buffer]:
    """The written buffers, but for those in which each lane plainly keeps to an element of its own."""
    inner = list(statements(lanes.body))
    loads = [node for node in nodes([e for part in inner for e in expressions(part)]) if isinstance(node, Load)]
    accesses = {(load.buffer, load.children) for load in loads}
    accesses |= {(write.buffer, write.indices) for part in inner if isinstance(part, Store) for write in part.writes}

    def is_divided(buffer: Buffer) -> bool:
        first, *others = [indices for accessed, indices in accesses if accessed is buffer]
        return not others and any(_differs_by_lane(index, lanes.variable) for index in first)

    return [buffer for buffer in written_buffers(lanes.body) if not is_divided(buffer)]


def _differs_by_lane(index: Expr, lane: Var) -> bool:
    varying = [atom for atom, _ in build.linear_parts(index)[0] if lane in atom.variables]
    return not index.from_data and len(varying) == 1 and varying[0] is lane


def allocation_chains(root: Stmt, counts: Callable[[Allocate], bool]) -> list[tuple[Allocate, ...]]:
    """The sets of allocations that are alive together, among those that count."""
    chains = [chain for child in children(root) for chain in allocation_chains(child, counts)]
    if isinstance(root, Allocate) and counts(root):
        return [(root, *chain) for chain in chains or [()]]
    return chains
