"""Takes vector lanes apart. A GPU's thread has no vector arithmetic, only wide loads and stores.

Where every lane is active, the lanes become one store of several values. Their loads then stand side by side in one
basic block, and so do their stores, which lets LLVM join those that `alignment` vouches for.
"""

from collections.abc import Iterator, Sequence
from typing import cast

from loopwright_compiler.codegen.gpu.accesses import all_nodes
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import Const, Expr, Op
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import Block, If, Lanes, Stmt, Store, block, when
from loopwright_compiler.ir.walk import substituter
from loopwright_compiler.lower.tidy import rewritten, tidy, tidy_at


def as_scalars(lanes: Lanes, facts: Facts) -> Stmt:
    if isinstance(lanes.count, Const) and isinstance(lanes.body, Store) and _is_linear(lanes):
        steps = map(Const, range(lanes.count.value))
        return _side_by_side([rewritten(lanes.body, substituter({lanes.variable: step})) for step in steps])
    guarded = when(lanes.variable < lanes.count, lanes.body)
    copies = [tidy_at(guarded, {lanes.variable: Const(n)}, facts) for n in range(lanes.width)]
    copies = [copy for copy in copies if not stmt.is_nothing(copy)]
    tests = _strongest([test for copy in reversed(copies) for test in _guards(copy)], facts)
    if len(copies) < 2 or not tests:
        return _side_by_side(copies)
    is_whole = build.all_of(tests)
    whole, partial = [[tidy(copy, facts.assume(case)) for copy in copies] for case in (is_whole, ~is_whole)]
    return when(is_whole, _side_by_side(whole), _side_by_side(partial))


def _is_linear(lanes: Lanes) -> bool:
    """Whether the lane's number is only ever added, so that knowing it leaves nothing more to simplify."""
    operations = [node for node in all_nodes(lanes.body) if isinstance(node, Op) and not node.from_data]
    return not any(lanes.variable in node.variables and node.name != "mul" for node in operations)


def _guards(root: Stmt) -> Iterator[Expr]:
    """The conditions on indices that stand between a lane and its write, or the read that it only copies.

    A padded read inside a computation keeps its own test. Other statements can then use its value too, and a warp at
    the border does not run the computation twice.
    """
    conditions = [s.condition for s in stmt.statements(root) if isinstance(s, If) and stmt.is_nothing(s.otherwise)]
    for write in [write for s in stmt.statements(root) if isinstance(s, Store) for write in s.writes]:
        match write.value:
            case Op("select", (condition, then, otherwise)) if bool(then.buffers) != bool(otherwise.buffers):
                conditions.append(condition if then.buffers else ~condition)
    for condition in conditions:
        yield from (part for part in build.conjuncts(condition) if build.is_op(part, "nonneg") and not part.from_data)


def _strongest(tests: Sequence[Expr], facts: Facts) -> list[Expr]:
    """Without those that the others imply or rule out."""
    kept: list[Expr] = []
    for test in dict.fromkeys(tests):
        if not isinstance(simplify(test, facts.assume(*kept)), Const):
            kept = [*[old for old in kept if not isinstance(simplify(old, facts.assume(test)), Const)], test]
    return kept


def _side_by_side(copies: Sequence[Stmt]) -> Stmt:
    """No lane touches what another writes, so their statements may run in any order."""
    match copies:
        case [Store(), *_] if all(isinstance(copy, Store) for copy in copies):
            return Store(tuple([write for copy in cast("list[Store]", copies) for write in copy.writes]))
        case [If(condition), *_] if all(isinstance(copy, If) and copy.condition is condition for copy in copies):
            return when(condition, *map(_side_by_side, zip(*map(stmt.children, copies), strict=True)))
        case [Block(parts), *_] if all(isinstance(c, Block) and len(c.statements) == len(parts) for c in copies):
            return block(map(_side_by_side, zip(*map(stmt.children, copies), strict=True)))
    return block(copies)
