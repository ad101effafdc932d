"""Places the fences between a thread's own accesses to shared memory and those of the asynchronous units.

`wgmma` and the copy engine reach that memory by another way than threads do, and a barrier orders nothing across the
two. So a thread fences before it tells others that it has written what a product will read, or has read what a bulk
copy will overwrite. Without the second, the copy could overtake a load that has been issued but is not yet done.
"""

from dataclasses import replace
from typing import Final, TypeAlias

from loopwright_compiler.ir.bulk import BulkLoad, Release, bulk_targets
from loopwright_compiler.ir.expr import Buffer
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.matrix import FenceShared, Product
from loopwright_compiler.ir.stmt import (
    Barrier,
    Block,
    Copy,
    For,
    Launch,
    Stmt,
    Wait,
    block,
    buffers_read,
    buffers_written,
    children,
    map_children,
    statements,
)

Buffers: TypeAlias = frozenset[Buffer]

_NONE: Final[Buffers] = frozenset()


def place_fences(root: Stmt, facts: Facts) -> Stmt:
    if not isinstance(root, Launch):
        return map_children(root, lambda child: place_fences(child, facts))
    fencing = _Fencing(root)
    return replace(root, body=fencing.visit(root.body, _NONE)[0]) if fencing.described or fencing.refilled else root


class _Fencing:
    def __init__(self, launch: Launch) -> None:
        parts = list(statements(launch))
        self.described = frozenset([buffer for part in parts if isinstance(part, Product) for buffer in part.described])
        self.refilled = bulk_targets(launch)
        self._landing = self.described.intersection([part.target.buffer for part in parts if isinstance(part, Copy)])

    def _exposed(self, statement: Stmt) -> Buffers:
        """The buffers that this statement itself leaves in need of a fence."""
        if isinstance(statement, Product | BulkLoad):
            return _NONE
        if isinstance(statement, Wait):
            return self._landing
        return self.described.intersection(buffers_written(statement)) | (self.refilled & buffers_read(statement))

    def visit(self, statement: Stmt, unfenced: Buffers) -> tuple[Stmt, Buffers]:
        unfenced |= self._exposed(statement)
        match statement:
            case Barrier() if unfenced:
                return block([FenceShared(), statement]), _NONE
            case Release(_, buffers) if not unfenced.isdisjoint(buffers):
                return block([FenceShared(), statement]), _NONE
            case Block(parts):
                done: list[Stmt] = []
                for part in parts:
                    part, unfenced = self.visit(part, unfenced)
                    done.append(part)
                return block(done), unfenced
            case For(body=body):  # A step may follow another, and the loop may have none.
                unfenced |= self.visit(body, _NONE)[1]
                body, after = self.visit(body, unfenced)
                return replace(statement, body=body), unfenced | after
        ways = {id(child): self.visit(child, unfenced) for child in children(statement)}
        rebuilt = map_children(statement, lambda child: ways[id(child)][0])
        return rebuilt, _NONE.union(*[after for _, after in ways.values()]) if ways else unfenced
