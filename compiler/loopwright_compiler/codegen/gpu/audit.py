"""The audit as launches. The host never learns of the fault flag, so every call enqueues them, and they test it."""

from dataclasses import replace
from typing import Final

from loopwright_compiler.codegen.invariants import changed_buffers
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FAULT_FLAG, ONE, ZERO, Buffer, Const, Load
from loopwright_compiler.ir.stmt import (
    BLOCK_INDICES,
    THREAD_INDICES,
    For,
    If,
    Launch,
    Let,
    Produce,
    Stmt,
    Store,
    Write,
    block,
    is_nothing,
    when,
)
from loopwright_compiler.pipeline.stage import Numbering

FAULT_RECORD: Final = Buffer(-2, "record", FAULT_FLAG.dtype)
"""The caller's. It outlasts the call, and keeps the first fault until the caller clears it."""

SINGLE: Final = (ONE, ONE, ONE)
_THREADS: Final = 128
_MOST_BLOCKS: Final = 256
"""Few enough to be resident all at once, since they usually start only to leave again."""

_IS_FLAGGED: Final = build.apply("ne", Load(FAULT_FLAG, ()), 0)


def is_audit(statement: Stmt) -> bool:
    return isinstance(statement, If) and statement.condition.buffers == {FAULT_FLAG}


def audit_launch(stage: Stmt, numbering: Numbering) -> Launch:
    if FAULT_FLAG not in changed_buffers(stage):
        return _spread(when(_IS_FLAGGED, stage), numbering)
    # This is the last stage, which replaces the flag with its verdict.
    is_first = _IS_FLAGGED & build.apply("eq", Load(FAULT_RECORD, ()), 0)
    record = when(is_first, Store((Write(FAULT_RECORD, (), Load(FAULT_FLAG, ())),)))
    return Launch(SINGLE, SINGLE, block([when(_IS_FLAGGED, stage), record]))


def _spread(stage: Stmt, numbering: Numbering) -> Launch:
    """Threads share an unscheduled stage's outer loops, or the audit of a large call would take minutes."""
    if isinstance(stage, If) and is_nothing(stage.otherwise):
        launch = _spread(stage.then, numbering)
        return replace(launch, body=when(stage.condition, launch.body))
    loops, body = list[For](), stage.body if isinstance(stage, Produce) else stage
    while isinstance(body, For) and not body.reduces and body.start is ZERO:
        if any(loop.variable in body.stop.variables for loop in loops):
            break
        loops, body = [*loops, body], body.body
    if not loops:
        return Launch(SINGLE, SINGLE, stage)
    count, turn = build.product([build.maximum(loop.stop, 0) for loop in loops]), numbering.variable("turn")
    rest = point = (turn * _MOST_BLOCKS + BLOCK_INDICES[0]) * _THREADS + THREAD_INDICES[0]
    for loop in reversed(loops):
        body, rest = Let(loop.variable, rest % loop.stop, loop.stop, body), rest // loop.stop
    blocks = build.minimum(build.maximum(build.ceil_divide(count, _THREADS), 1), _MOST_BLOCKS)
    turns = For(turn, ZERO, build.ceil_divide(count, _MOST_BLOCKS * _THREADS), when(point < count, body))
    return Launch((blocks, ONE, ONE), (Const(_THREADS), ONE, ONE), turns)
