"""Writes attention as one launch without tensor cores. A block's scores and weights pass through shared memory.

They are stored with the queries last. So a thread of the softmax takes one query, and those of the two products read
and write whole vectors.
"""

from collections.abc import Set
from dataclasses import dataclass
from itertools import product
from math import ceil
from typing import Final

from loopwright_compiler.ir.expr import Var
from loopwright_runtime.cuda.target import GpuTarget
from loopwright_tuner.attention import Attention, Member, attention_ending_in
from loopwright_tuner.draft import Draft
from loopwright_tuner.gpu import device
from loopwright_tuner.gpu.loops import Loops
from loopwright_tuner.gpu.reads import bound_of, count_of, length_of
from loopwright_tuner.structure import Access, Graph

_FEWEST_QUERIES: Final = 16
_THREADS_OF_A_QUERY: Final = 2
_VECTOR: Final = 4
_DEEPEST_WHOLE: Final = 128
_DEPTH_OF_A_CHUNK: Final = 32
_WIDEST: Final = 128
_REGISTERS: Final = 128
_WARPS_THAT_HIDE_LATENCY: Final = 16


@dataclass(frozen=True, slots=True)
class Blocks:
    """What a block of threads takes at a time, and its copies of the keys and values."""

    queries: int
    keys: int
    stages: int

    @property
    def threads(self) -> int:
        return _THREADS_OF_A_QUERY * self.queries


def write_attentions(draft: Draft, target: GpuTarget, taken: Set[str]) -> set[str]:
    """Gives the stages that it has scheduled."""
    written: set[str] = set()
    for name in Graph(draft.stages, draft.pipeline).profiles:
        attention = None if name in written or name in taken else attention_ending_in(draft.schedule, name)
        if not attention or attention.column is None or attention.is_constant or attention.stages & {*written, *taken}:
            continue
        launch = _Launch(draft, attention, attention.column, target)
        options = launch.options()
        is_online = draft.choose(name, "online", [True, False] if options else [False], 3)
        if is_online:
            written |= launch.write(options)
    return written


class _Launch:
    def __init__(self, draft: Draft, attention: Attention, column: Var, target: GpuTarget) -> None:
        self._draft, self._attention, self._column, self._target = draft, attention, column, target
        self._host, self._written = attention.host, attention.stages
        columns = min(bound_of(self._host.profile, column), length_of(self._host.profile, column), _WIDEST)
        self._across = 8 if columns <= 8 * _VECTOR else 16
        """The threads along a row of the result."""
        self._width = ceil(columns / (self._across * _VECTOR)) * self._across * _VECTOR

    def options(self) -> list[Blocks]:
        host, products = self._host, self._attention.products
        if length_of(host.profile, host.query) < _FEWEST_QUERIES or any(len(p.profile.lengths) > 1 for p in products):
            return []
        every = [Blocks(*lengths) for lengths in product((128, 64, 32), (32, 64, 16), (2, 1))]
        costs = {o: self._cost(o) for o in every if self._shared_bytes(o) <= device.shared_budget(self._target)}
        return device.ranked(costs) if costs else []

    def _depth(self, member: Member) -> int | None:
        """That of a product, if its operands' tiles hold all of it."""
        depth = bound_of(member.profile, next(iter(member.profile.lengths)))
        return max(int(depth), 1) if depth <= _DEEPEST_WHOLE else None

    def _shared_bytes(self, blocks: Blocks) -> int:
        members = [member for member in self._attention.members if member.key in member.profile.stage.axes]
        depth = sum((self._depth(member) or _DEPTH_OF_A_CHUNK) + _VECTOR for member in self._attention.products)
        elements = (blocks.queries + _VECTOR) * (depth + blocks.keys * len(members) + 8)
        elements += blocks.stages * blocks.keys * (depth + self._width)
        profiles = [member.profile for member in (self._host, *self._attention.members)]
        return elements * max(4, *[access.buffer.dtype.bytes for profile in profiles for access in profile.accesses])

    def _cost(self, blocks: Blocks) -> float:
        """Whole waves of blocks, each slowed by the waits that too few warps leave open, and by its steps' meetings."""
        host, target = self._host, self._target
        count = count_of(host.profile, self._attention.batch) * ceil(
            length_of(host.profile, host.query) / blocks.queries
        )
        resident = max(device.resident_blocks(target, blocks.threads, _REGISTERS, self._shared_bytes(blocks)), 1)
        turns = ceil(count / target.multiprocessors)
        warps = min(resident, turns) * blocks.threads / 32
        waits = (1.5 - 0.5 * blocks.stages / 2) * max(_WARPS_THAT_HIDE_LATENCY / warps, 1) ** 0.5
        steps = ceil(length_of(host.profile, host.key) / blocks.keys)
        return turns * (blocks.queries + 8) * steps * (blocks.keys + 8) * float(waits)

    def write(self, options: list[Blocks]) -> set[str]:
        draft, attention, host = self._draft, self._attention, self._host
        for step in attention.steps:
            draft.apply(step)
        self._blocks = draft.choose(host.name, "blocks", options, 1)
        self._write_host()
        for member in attention.members:
            loops, order = (
                Loops(draft, member.name),
                [axis.label for axis in (*member.others, member.key, member.query)],
            )
            loops.step(f"compute_at({self._step})")
            loops.step('store_in("shared")')
            if member.key in member.profile.stage.axes:
                loops.step(f"layout({', '.join(order)})")
            if member.is_product:
                self._write_product(member, loops)
            elif member.profile.lengths:
                loops.bind(member.query.label, "threadIdx.x")
                loops.unroll(member.key.label, self._blocks.keys, most=16, run=8)
            else:
                loops.cooperate(order, self._blocks.queries * self._blocks.keys, self._blocks.threads, _VECTOR)
        return self._written

    def _write_host(self) -> None:
        host, blocks, loops = self._host, self._blocks, Loops(self._draft, self._host.name)
        query, column = host.query.label, self._column.label
        step, key = loops.split(host.key.label, blocks.keys, "step", "key")
        loops.step(f"online({self._attention.softmax.top}, {step})")
        row_block, rows = loops.split(query, blocks.queries, f"{query}_block", f"{query}_tile")
        down, rows = loops.split(rows, self._across // _THREADS_OF_A_QUERY, f"{query}_thread", f"{query}_in")
        column_block, columns = loops.split(column, self._width, f"{column}_block", f"{column}_tile")
        piece, columns = loops.split(columns, self._across * _VECTOR, f"{column}_piece", f"{column}_row")
        across, lanes = loops.split(columns, _VECTOR, f"{column}_thread", f"{column}_in")
        grid = [*[axis.label for axis in self._attention.batch], row_block, column_block]
        loops.arrange([*grid, down, across, step, key, rows, piece, lanes])
        block, thread = loops.fuse(grid, "block"), loops.fuse([down, across], "thread")
        loops.bind(block, "blockIdx.x")
        loops.bind(thread, "threadIdx.x")
        loops.unroll(key, blocks.keys, most=8, run=8)
        for step_text in (f"unroll({rows})", f"unroll({piece})", f"vectorize({lanes}, {_VECTOR})"):
            loops.step(step_text)
        self._once, self._step = f"{host.name}, {block}", f"{host.name}, {step}"
        for access in host.profile.accesses:
            self._write_operand(host, access, self._step, blocks.keys * self._width)

    def _write_product(self, member: Member, loops: Loops) -> None:
        blocks, query, key = self._blocks, member.query.label, member.key.label
        across, lanes = loops.split(query, _VECTOR, f"{query}_thread", f"{query}_in")
        each = blocks.keys // (_VECTOR * _THREADS_OF_A_QUERY)
        down, keys = loops.split(key, each, f"{key}_thread", f"{key}_in")
        term, depth = next(iter(member.profile.lengths)).label, self._depth(member)
        terms = [term] if depth else [*loops.split(term, _DEPTH_OF_A_CHUNK, f"{term}_chunk", f"{term}_in")]
        loops.arrange([*[axis.label for axis in member.others], down, across, *terms, keys, lanes])
        loops.bind(loops.fuse([down, across], "thread"), "threadIdx.x")
        loops.unroll(terms[-1], depth or _DEPTH_OF_A_CHUNK, most=8, run=8)
        loops.step(f"unroll({keys})")
        loops.step(f"vectorize({lanes}, {_VECTOR})")
        for access in member.profile.accesses:
            is_query = member.query in access.variables
            site = f"{member.name}, {terms[0]}" if not depth else self._once if is_query else self._step
            rows = blocks.queries if is_query else blocks.keys
            self._write_operand(member, access, site, rows * (depth or _DEPTH_OF_A_CHUNK))

    def _write_operand(self, member: Member, access: Access, site: str, elements: int) -> None:
        if not self._attention.can_copy(member, access):
            return
        draft, source, indices = self._draft, access.buffer.name, [index.expr for index in access.indices]
        copy = draft.new_stage(f"{source}_shared", member.name, f"block{member.profile.accesses.index(access)}")
        draft.apply(f'{copy} = {source}.cache_read("shared", readers=[{member.name}])')
        loops, labels = Loops(draft, copy), [axis.label for axis in draft.stage(copy).axes]
        loops.step(f"compute_at({site})")
        along = self._column if member is self._host else member.query
        stored = sorted(labels, key=lambda label: indices[labels.index(label)] is along)
        is_turned = stored != labels
        if member is not self._host:
            loops.step(f"layout({', '.join(stored)}, pad={device.VECTOR_BYTES // access.buffer.dtype.bytes})")
        vector = 1 if is_turned else device.VECTOR_BYTES // access.buffer.dtype.bytes
        loops.cooperate(labels, elements, self._blocks.threads, vector)
        if site == self._step and self._blocks.stages > 1:
            loops.step(f"pipeline({self._blocks.stages})")
        self._written.add(copy)
