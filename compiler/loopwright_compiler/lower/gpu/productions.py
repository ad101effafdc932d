"""Takes the production of some stages out of a nest, together with the statements that lead to it."""

from collections.abc import Container

from loopwright_compiler.ir.stmt import (
    NOTHING,
    Allocate,
    Block,
    If,
    Let,
    Produce,
    Stmt,
    free_buffers,
    map_children,
)


def only(body: Stmt, stage: str) -> Stmt:
    """The production of a stage that is placed in this loop body, under its guards."""
    if isinstance(body, Block | If | Let | Allocate):
        return pruned(map_children(body, lambda child: only(child, stage)))
    return body if isinstance(body, Produce) and body.stage == stage else NOTHING


def without(body: Stmt, stages: Container[str]) -> Stmt:
    if isinstance(body, Block | If | Let | Allocate):
        return pruned(map_children(body, lambda child: without(child, stages)))
    return NOTHING if isinstance(body, Produce) and body.stage in stages else body


def pruned(statement: Stmt) -> Stmt:
    is_unused = isinstance(statement, Allocate) and statement.buffer not in free_buffers(statement.body)
    return statement.body if isinstance(statement, Allocate) and is_unused else statement
