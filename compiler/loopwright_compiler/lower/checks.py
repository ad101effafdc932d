"""Lets the vectors of one gathered row share the test of its index."""

from itertools import groupby

from loopwright_compiler.ir.build import is_op
from loopwright_compiler.ir.expr import FAULT_FLAG, Const, Expr, Op
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.stmt import (
    Block,
    If,
    Lanes,
    Launch,
    Stmt,
    block,
    buffers_written,
    map_children,
    map_expressions,
    statements,
    stored_values,
)
from loopwright_compiler.ir.walk import rewriter, sure_nodes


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

    def is_check(expr: Expr) -> bool:
        tests = expr.children[:1] if is_op(expr, "select") else ()
        return any(test.from_data and statement.variable not in test.variables for test in tests)

    checks = sure_nodes(stored_values(statement.body), lambda expr: FAULT_FLAG in expr.buffers, is_check)
    return next((check.children[0] for check in checks), None)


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
