"""Writes attention on a CPU as one pass over blocks of keys, for each block of queries.

Vectors run across queries up to the weights. So the softmax merges no lanes, and of the three operands only the queries
are packed, once for all the keys.
"""

from dataclasses import replace
from math import ceil, lcm, prod
from typing import Final

from loopwright_compiler.ir.expr import Var
from loopwright_compiler.lower.loops import native_lanes
from loopwright_runtime.target import Target
from loopwright_tuner.attention import Attention, Member, attention_ending_in
from loopwright_tuner.blocks import length_of_piece
from loopwright_tuner.draft import Draft
from loopwright_tuner.nests import Arrangement, NestWriter
from loopwright_tuner.packing import working_type, write_panels, write_rows
from loopwright_tuner.reads import Packing
from loopwright_tuner.structure import Graph
from loopwright_tuner.tiles import Tile

_QUERIES: Final = (96, 48, 192)
_KEYS: Final = (48, 96, 24, 192)
"""The scores and weights of the first lengths stay close to the first cache."""

_TASKS_FOR_A_THREAD: Final = 4


def write_attentions(draft: Draft, target: Target) -> set[str]:
    """Gives the stages that it has scheduled."""
    written: set[str] = set()
    for name in Graph(draft.stages, draft.pipeline).profiles:
        attention = None if name in written else attention_ending_in(draft.schedule, name)
        if not attention or not written.isdisjoint(attention.stages) or attention.is_constant:
            continue
        host = attention.host
        if host.profile.extents[host.query] < native_lanes(host.profile.stage, target.isa.vector_bytes):
            continue
        wins = _wins(attention, target)
        if draft.choose(name, "online", [wins, not wins], 3):
            written |= _Writer(draft, attention, target).write()
    return written


def _wins(attention: Attention, target: Target) -> bool:
    """Whole rows of scores are a little quicker, while the keys and values that each row needs stay in the cache."""
    host, keys = attention.host, attention.host.profile.extents[attention.host.key]
    if attention.is_ragged:
        return keys >= _KEYS[0]
    columns = 0 if attention.column is None else host.profile.extents[attention.column]
    depth = columns + sum(product.profile.terms for product in attention.products)
    element_bytes = target.isa.vector_bytes // native_lanes(host.profile.stage, target.isa.vector_bytes)
    return keys * depth * element_bytes > target.l2_bytes


class _Writer:
    def __init__(self, draft: Draft, attention: Attention, target: Target) -> None:
        self._draft, self._attention, self._target = draft, attention, target
        self._host, self._written = attention.host, attention.stages

    def write(self) -> set[str]:
        draft, attention, host, column = self._draft, self._attention, self._host, self._attention.column
        for step in attention.steps:
            draft.apply(step)
        tiles = {product: self._tile(product, product.query, product.key) for product in attention.products}
        tile = self._along_queries(host) if column is None else self._tile(host, column, host.query)
        queries = self._queries(lcm(*[own.length(member.query) for member, own in (*tiles.items(), (host, tile))]))
        rows, length = lcm(*[own.rows for own in tiles.values()]), self._longest(host.key)
        keys = [length_of_piece(length, rows, ceil(length / most)) for most in _KEYS]
        arrangement = Arrangement(
            tile,
            {axis: tile.length(axis) for axis in (host.query, column) if axis is not None},
            {axis: queries if axis is host.query else 1 for axis in (*attention.batch, host.query)},
            vector_first=True,
            chunk=max(draft.choose(host.name, "keys", keys, 1), 2),
            is_parallel=self._target.threads > 1,
        )
        writer = self._write_nest(host, arrangement)
        task, block = [f"{host.name}, {site.loop}" for site in writer.sites[:2]]
        draft.write(f"{host.name}.online({attention.softmax.top}, {writer.sites[1].loop})")
        self._write_operands(host, tile, task, block)
        for member in attention.members:
            draft.write(f"{member.name}.compute_at({block})")
            if member in tiles:
                steps = {axis: tiles[member].length(axis) for axis in member.profile.stage.axes}
                self._write_layout(member)
                self._write_nest(member, Arrangement(tiles[member], steps))
                self._write_operands(member, tiles[member], task, block)
            else:
                self._write_sweep(member)
        return self._written

    def _longest(self, variable: Var) -> int:
        """Of the host's loops. Under a causal mask, the last query has twice the keys of a typical one."""
        profile = self._host.profile
        return profile.extents[variable] * (2 if variable is self._host.key and self._attention.is_ragged else 1)

    def _along_queries(self, member: Member) -> Tile:
        return Tile(member.query, native_lanes(member.profile.stage, self._target.isa.vector_bytes), 4)

    def _tile(self, member: Member, vector: Var, row_axis: Var) -> Tile:
        """Those that fill the registers. The best waste fewest lanes, and then load least."""
        lanes, extent = self._along_queries(member).lanes, member.profile.extents[vector]
        room, needed = self._target.isa.vector_registers - 1, ceil(extent / lanes)
        tiles = [
            Tile(vector, lanes, vectors, row_axis, rows)
            for vectors in range(1, min(needed, 4) + 1)
            for rows in [max(n for n in (2, 3, 4, 6, 8, 12) if n * vectors + min(n, vectors) <= room)]
        ]

        def cost(tile: Tile) -> float:
            partial = 1 + 0.2 * bool(needed % tile.vectors) * tile.vectors / needed
            return partial * (2 + 1 / tile.rows + 1 / tile.vectors) * (1 + 0.03 * (tile.vectors == 3))

        return self._draft.choose(member.name, "block_tile", sorted(tiles, key=cost), 1)

    def _queries(self, granule: int) -> int:
        host, threads = self._host, self._target.threads
        extent, batch = self._longest(host.query), prod(map(self._longest, self._attention.batch))
        fewest = ceil(_TASKS_FOR_A_THREAD * threads / batch) if threads > 1 else 1
        options = [length_of_piece(extent, granule, max(ceil(extent / most), fewest)) for most in _QUERIES]
        return self._draft.choose(host.name, "queries", options, 1)

    def _write_nest(self, member: Member, arrangement: Arrangement) -> NestWriter:
        """With symbolic sizes, each partial tile has general code, which is not worth more copies."""
        options = [1, 2] if self._draft.pipeline.sizes else [2, 4, 1]
        arrangement = replace(arrangement, unroll=self._draft.choose(member.name, "block_unroll", options, 0.5))
        writer = NestWriter(self._draft, member.profile, member.profile.whole, 1)
        writer.write(arrangement)
        return writer

    def _write_layout(self, member: Member) -> None:
        self._draft.write(f"{member.name}.layout({_listed(*member.others, member.key, member.query)})")

    def _write_sweep(self, member: Member) -> None:
        """A reduction keeps all the block's queries in registers."""
        if not member.profile.lengths:
            self._write_layout(member)
        self._draft.write(f"{member.name}.reorder({_listed(*member.others, member.key, member.query)})")
        lanes = "" if member.profile.lengths else f", {self._along_queries(member).length(member.query)}"
        self._draft.write(f"{member.name}.vectorize({member.query.label}{lanes})")

    def _write_operands(self, member: Member, tile: Tile, task: str, block: str) -> None:
        """The queries are packed for each task. Keys and values of 16 bits are widened for each block."""
        draft, profile = self._draft, member.profile
        for number, access in enumerate(profile.accesses):
            buffer, indices = access.buffer, [index.expr for index in access.indices]
            if not self._attention.can_copy(member, access):
                continue
            packing, dtype = None, working_type(buffer, tile)
            if member.query in indices:
                packing = Packing(buffer, member.query, indices.index(member.query), 0, is_wanted=True)
            elif dtype is None:
                continue
            copy = draft.new_stage(f"{buffer.name}_{'packed' if packing else 'wide'}", member.name, f"block{number}")
            widening = f', dtype="{dtype.name}"' if dtype else ""
            draft.apply(f'{copy} = {buffer.name}.cache_read("local", readers=[{member.name}]{widening})')
            draft.write(f"{copy}.compute_at({task if packing else block})")
            if packing:
                write_panels(draft, copy, packing, profile, tile, is_parallel=False, is_once=False)
            else:
                write_rows(draft, copy, is_parallel=False)
            self._written.add(copy)


def _listed(*loops: Var) -> str:
    return ", ".join([loop.label for loop in loops])
