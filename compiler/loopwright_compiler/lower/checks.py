"""Lets the vectors of one gathered row share the test of its index."""

from itertools import groupby

from loopwright_compiler.ir.expr import FAULT_FLAG, Const, Expr, Fold, Op
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.stmt import (
    Block,
    If,
    Lanes,
    Launch,
    Stmt,
    Store,
    block,
    buffers_written,
    map_children,
    map_expressions,
    statements,
)
from loopwright_compiler.ir.walk import rewriter


def share_checks(root: Stmt, facts: Facts) -> Stmt:
    """Neighbouring statements that all select on one test become the two sides of a single branch."""
    if isinstance(root, Lanes | Launch):
        return root
    root = map_children(root, lambda child: share_checks(child, facts))
    if not isinstance(root, Block):
        return root
    parts: list[Stmt] = []
    for test, neighbours in groupby(root.statements, _first_check):
        run = block(neighbours)
        if test is not None and isinstance(run, Block) and not _changes(run, test):
            run = If(test, _decided(run, test, holds=True), _decided(run, test, holds=False))
        parts.append(run)
    return block(parts)


def _first_check(statement: Stmt) -> Expr | None:
    """A test of an index from data that the statement is sure to make, and that is the same in all its lanes."""
    if not isinstance(statement, Lanes) or not isinstance(statement.count, Const) or statement.count.value < 1:
        return None
    parts = statement.body.statements if isinstance(statement.body, Block) else (statement.body,)
    pending = [write.value for part in parts if isinstance(part, Store) for write in part.writes]
    seen: set[Expr] = set()
    while pending:
        expr = pending.pop()
        if FAULT_FLAG in expr.buffers and expr not in seen and not isinstance(expr, Fold):
            seen.add(expr)
            match expr:
                case Op("select", (test, _, _)) if test.from_data and statement.variable not in test.variables:
                    return test
                case Op("select", (test, _, _)):
                    pending.append(test)
                case _:
                    pending += expr.children
    return None


def _changes(run: Stmt, test: Expr) -> bool:
    return any(not test.buffers.isdisjoint(buffers_written(part)) for part in statements(run))


def _decided(run: Stmt, test: Expr, *, holds: bool) -> Stmt:
    def decide(node: Expr) -> Expr:
        match node:
            case Op("select", (condition, then, otherwise)) if condition is test:
                return then if holds else otherwise
        return node

    rewrite = rewriter(decide, lambda expr: test.buffers <= expr.buffers)

    def visit(statement: Stmt) -> Stmt:
        return map_children(map_expressions(statement, rewrite), visit)

    return visit(run)
