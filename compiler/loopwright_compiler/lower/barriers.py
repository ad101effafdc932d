"""Places barriers between the stages of a launch, from what they read and write in shared memory."""

from dataclasses import dataclass, replace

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
    Store,
    block,
    children,
    expressions,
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


def place_barriers(root: Stmt, facts: Facts) -> Stmt:
    if not isinstance(root, Launch):
        return map_children(root, lambda child: place_barriers(child, facts))
    shared = frozenset([s.buffer for s in statements(root) if isinstance(s, Allocate) and s.scope == "shared"])
    return replace(root, body=_Placing(shared).visit(root.body, _Accesses(), frozenset())[0]) if shared else root


class _Placing:
    """Within the production of a shared stage each element stays with one thread, so only stages can conflict.

    Lowering keeps every thread on the way to such a production. A barrier is put only on that way.
    """

    def __init__(self, shared: frozenset[Buffer]) -> None:
        self._shared = shared

    def _written_by(self, statement: Stmt) -> frozenset[Buffer]:
        """The shared buffers that this statement writes, without the stages that are placed inside it."""
        if isinstance(statement, Store):
            return self._shared.intersection([write.buffer for write in statement.writes])
        inner = [self._written_by(child) for child in children(statement) if not isinstance(child, Produce)]
        return frozenset[Buffer]().union(*inner)

    def _leads_to_production(self, statement: Stmt) -> bool:
        return any(isinstance(inner, Produce) and self._written_by(inner) for inner in statements(statement))

    def _reads(self, parts: list[Stmt]) -> frozenset[Buffer]:
        return self._shared.intersection(frozenset[Buffer]().union(*[e.buffers for s in parts for e in expressions(s)]))

    def visit(self, statement: Stmt, since: _Accesses, own: frozenset[Buffer]) -> tuple[Stmt, _Accesses]:
        """`since` are the accesses since the last barrier. `own` are the buffers being produced around here."""
        is_way = self._leads_to_production(statement)
        produced = self._written_by(statement) if isinstance(statement, Produce) else frozenset()
        needs = _Accesses(
            self._reads([statement] if is_way else list(statements(statement))) - own - produced, produced
        )
        wait: list[Stmt] = [Barrier()] if since.conflicts_with(needs) else []
        since = needs if wait else since | needs
        if is_way:
            statement, since = self._within(statement, replace(since, writes=since.writes - produced), own | produced)
        return block([*wait, statement]), since | _Accesses(writes=produced)

    def _within(self, statement: Stmt, since: _Accesses, own: frozenset[Buffer]) -> tuple[Stmt, _Accesses]:
        if isinstance(statement, Block):
            parts: list[Stmt] = []
            for part in statement.statements:
                part, since = self.visit(part, since, own)
                parts.append(part)
            return block(parts), since
        if isinstance(statement, Produce) and not self._leads_to_production(statement.body):
            needs = _Accesses(self._reads(list(statements(statement))) - own)
            wait: list[Stmt] = [Barrier()] if since.conflicts_with(needs) else []
            return block([*wait, statement]), needs if wait else since | needs
        while True:
            done = {id(child): self.visit(child, since, own) for child in children(statement)}
            after = _Accesses()
            for _, accesses in done.values():
                after |= accesses
            # A loop may start again from where it ended, or not run at all.
            if not isinstance(statement, For) or since | after == since:
                rebuilt = map_children(statement, lambda child: done[id(child)][0])  # noqa: B023
                return rebuilt, since | after if isinstance(statement, For | If) else after
            since |= after
