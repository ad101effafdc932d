"""Places barriers between the stages of a launch, from what they read and write in shared memory."""

from dataclasses import dataclass, replace
from typing import Final

from loopwright_compiler.ir.bulk import AwaitPhase, Release
from loopwright_compiler.ir.expr import Buffer
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.stmt import (
    Allocate,
    Barrier,
    Block,
    For,
    If,
    Launch,
    Produce,
    Stmt,
    block,
    buffers_read,
    buffers_written,
    children,
    map_children,
    statements,
)


@dataclass(frozen=True, slots=True)
class _Accesses:
    reads: frozenset[Buffer] = frozenset()
    writes: frozenset[Buffer] = frozenset()

    def __or__(self, other: "_Accesses") -> "_Accesses":
        return _Accesses(self.reads | other.reads, self.writes | other.writes)

    def conflicts_with(self, later: "_Accesses") -> bool:
        return bool(self.writes & (later.reads | later.writes) or self.reads & later.writes)


_NONE: Final = _Accesses()


def place_barriers(root: Stmt, facts: Facts) -> Stmt:
    if not isinstance(root, Launch):
        return map_children(root, lambda child: place_barriers(child, facts))
    shared = shared_buffers(root)
    # A pipeline has brought its own barriers.
    ahead = [_produced(s) for s in statements(root) if isinstance(s, Produce) and s.timing != "now"]
    unguarded = shared.difference(*ahead)
    return replace(root, body=_Placing(unguarded).visit(root.body, _NONE, frozenset())[0]) if unguarded else root


def shared_buffers(launch: Launch) -> frozenset[Buffer]:
    return frozenset([s.buffer for s in statements(launch) if isinstance(s, Allocate) and s.scope == "shared"])


def _produced(statement: Stmt) -> frozenset[Buffer]:
    """The buffers that this statement writes, without the stages that are placed inside it."""
    inner = [_produced(child) for child in children(statement) if not isinstance(child, Produce)]
    return frozenset(buffers_written(statement)).union(*inner)


def holds_meeting(root: Stmt, shared: frozenset[Buffer]) -> bool:
    """Whether it has a barrier, or the production of one of these buffers, which may get one."""
    return any(
        isinstance(inner, Barrier | AwaitPhase | Release)
        or (isinstance(inner, Produce) and not shared.isdisjoint(_produced(inner)))
        for inner in statements(root)
    )


def _barriers(root: Stmt) -> int:
    return sum(isinstance(inner, Barrier) for inner in statements(root))


class _Placing:
    """Within the production of a shared stage each element stays with one thread, so only stages can conflict.

    Lowering keeps every thread on the way to such a production. A barrier is put only on that way.
    """

    def __init__(self, shared: frozenset[Buffer]) -> None:
        self._shared = shared
        self._done: dict[tuple[int, _Accesses, frozenset[Buffer]], tuple[Stmt, _Accesses]] = {}

    def _reads(self, parts: list[Stmt]) -> frozenset[Buffer]:
        return self._shared.intersection(frozenset[Buffer]().union(*map(buffers_read, parts)))

    def visit(self, statement: Stmt, since: _Accesses, own: frozenset[Buffer]) -> tuple[Stmt, _Accesses]:
        """`since` are the accesses since the last barrier. `own` are the buffers being produced around here."""
        key = id(statement), since, own
        if key not in self._done:
            self._done[key] = self._visit(statement, since, own)
        return self._done[key]

    def _visit(self, statement: Stmt, since: _Accesses, own: frozenset[Buffer]) -> tuple[Stmt, _Accesses]:
        if isinstance(statement, Barrier):
            return statement, _NONE
        produced = self._shared & _produced(statement) if isinstance(statement, Produce) else frozenset()
        is_way = any(holds_meeting(child, self._shared) for child in children(statement))
        reads = self._reads([statement] if is_way else list(statements(statement)))
        needs = _Accesses(reads - own - produced, produced)

        def after(since: _Accesses) -> tuple[Stmt, _Accesses]:
            if not is_way:
                return statement, since | needs
            inner, left = self._within(statement, since | _Accesses(needs.reads), own | produced)
            return inner, left | _Accesses(writes=produced)

        if not since.conflicts_with(needs):
            unprotected = after(since)
            # A barrier that only what came before calls for goes outside a loop or a branch, and so serves for all.
            if not isinstance(statement, For | If) or _barriers(unprotected[0]) <= _barriers(after(_NONE)[0]):
                return unprotected
        inner, left = after(_NONE)
        return block([Barrier(), inner]), left

    def _within(self, statement: Stmt, since: _Accesses, own: frozenset[Buffer]) -> tuple[Stmt, _Accesses]:
        if isinstance(statement, Block):
            parts: list[Stmt] = []
            for part in statement.statements:
                part, since = self.visit(part, since, own)
                parts.append(part)
            return block(parts), since
        while True:
            done = {id(child): self.visit(child, since, own) for child in children(statement)}
            after = _NONE
            for _, accesses in done.values():
                after |= accesses
            # A loop may start again from where it ended, or not run at all.
            if not isinstance(statement, For) or since | after == since:
                rebuilt = map_children(statement, lambda child: done[id(child)][0])  # noqa: B023
                return rebuilt, since if isinstance(statement, For) else after
            since |= after
