"""Derives a GPU schedule from an operator's structure, asking a chooser wherever the hardware model may be wrong.

Attention and products of 16-bit matrices go to the tensor cores, and any other attention is one launch without them.
The other stages are taken from the results backward. Each that no launch has taken in yet starts one: a tiled launch if
its threads gain from sharing what they read, and otherwise a sweep through its rows.
"""

from typing import Final

from loopwright_compiler.ir.expr import Buffer
from loopwright_runtime.cuda.target import GpuTarget
from loopwright_tuner.draft import Draft
from loopwright_tuner.gpu.cores import Cores, absorb_epilogue, find_products
from loopwright_tuner.gpu.fused import Fused, find_chains, fitting_chain
from loopwright_tuner.gpu.groups import Group, Member
from loopwright_tuner.gpu.online import write_attentions
from loopwright_tuner.gpu.products import product_of
from loopwright_tuner.gpu.reads import contiguous_loop, count_of, length_of, reads_by_buffer, stride
from loopwright_tuner.gpu.rewrites import can_be_staged, copy_to_shared, factor_across_blocks, stage_contractions
from loopwright_tuner.gpu.sweeps import Sweep, choose_group
from loopwright_tuner.gpu.tiles import Tiled
from loopwright_tuner.rewrites import inline_cheap_stages
from loopwright_tuner.structure import Graph, Profile

_INSTRUCTIONS_TO_STORE: Final = 60
"""What a GPU computes in the time that it takes to write an element to memory and read it back."""
_SHORTEST_TRANSPOSED: Final = 8
_MOST_STAGED: Final = 4


def write_gpu_schedule(draft: Draft, target: GpuTarget) -> None:
    chains = {chain.mixing.profile.stage.name: chain for chain in find_chains(draft, target)}
    chained = {name for host, chain in chains.items() for name in (host, *chain.members)}
    written = write_attentions(draft, target, chained)
    products = find_products(draft, target, {*chained, *written})
    factor_across_blocks(draft, target, {*chained, *products, *written})
    contractions = stage_contractions(draft, {*chained, *products, *written})
    kept = chained.union(written, *contractions.values())
    inline_cheap_stages(draft, _INSTRUCTIONS_TO_STORE, to_guard=1, kept=kept)
    products = [absorb_epilogue(draft, name, kept) for name in products]
    # Inlining may have changed how their factors are read, so each is looked at again.
    for name in chains:
        if chain := fitting_chain(draft, name, target):
            written.update(Fused(draft, chain, target).write())
    for name in products:
        graph = Graph(draft.stages, draft.pipeline)
        if product := product_of(graph, graph.profiles[name]):
            written.update(Cores(draft, graph, product, target).write())
    _Sketch(draft, contractions, written, target).write()


class _Sketch:
    """`contractions` are the reductions to tile, with their operands' shared copies. The `written` have their loops."""

    def __init__(self, draft: Draft, contractions: dict[str, list[str]], written: set[str], target: GpuTarget) -> None:
        self._draft, self._contractions, self._target = draft, contractions, target
        self._graph = Graph(draft.stages, draft.pipeline)
        self._written, self._apart = written, {*contractions, *written}

    def write(self) -> None:
        for name in self._graph.profiles:
            if name in self._written:
                continue
            root = self._graph.profiles[name]
            if leader := self._leader(root):
                self._write_tiled(root, leader, self._contractions[leader.name])
                continue
            group = choose_group(self._draft, self._graph, root, self._apart, self._target)
            if len(group.members) == 1 and not group.root.columns and (staged := self._stage_reads(root)):
                root = self._graph.profiles[name]
                self._write_tiled(root, Member(root, group.root.rows), staged)
            else:
                Sweep(self._draft, group, self._target).write()
                self._written.update([member.name for member in group.members])

    def _leader(self, root: Profile) -> Member | None:
        """The contraction that the root is, or the costliest of which it is an epilogue."""
        group = Group(self._graph, root, root.stage.axes, apart=())
        leaders = [
            member
            for member in group.members
            if member.name in self._contractions
            and (member is group.root or (not root.lengths and self._graph.readers(member.profile) == [root]))
        ]
        return max(leaders, key=lambda member: count_of(member.profile, member.profile.extents), default=None)

    def _write_tiled(self, root: Profile, leader: Member, staged: list[str]) -> None:
        profiles = [self._graph.profiles[name] for name in staged]
        Tiled(self._draft, self._graph, root, leader, profiles, self._target).write()
        self._written.update([leader.name, *staged])

    def _stage_reads(self, root: Profile) -> list[str]:
        """What a pointwise root reads from shared memory: its stencils' producers, and transposing copies."""
        graph, draft, name = self._graph, self._draft, root.stage.name
        if root.lengths or not root.stage.axes:
            return []
        buffers = [buffer for buffer in reads_by_buffer(root) if can_be_staged(graph, root, buffer)]
        producers = [graph.makers[buffer].stage.name for buffer in buffers if self._is_private(root, buffer)]
        transposed = [b for b in buffers if not self._is_private(root, b) and self._is_transposed(root, b)]
        if not 0 < len(producers) + len(transposed) <= _MOST_STAGED or not draft.choose(
            name, "tiled", [True, False], 1
        ):
            return []
        copies = [copy_to_shared(draft, graph, buffer, [root]) for buffer in transposed]
        self._graph = Graph(draft.stages, draft.pipeline)
        return [*producers, *copies]

    def _is_private(self, root: Profile, buffer: Buffer) -> bool:
        """Whether a pointwise stage makes the buffer for the root alone, which would repeat little of it."""
        maker = self._graph.makers.get(buffer)
        return (
            maker is not None
            and maker.stage.name not in self._written
            and not (maker.lengths or maker.stage.results)
            and self._graph.readers(maker) == [root]
            and reads_by_buffer(root)[buffer][0].variables.issuperset(root.stage.axes)
        )

    def _is_transposed(self, root: Profile, buffer: Buffer) -> bool:
        access, last = reads_by_buffer(root)[buffer][0], root.stage.axes[-1]
        along = contiguous_loop(self._graph, root, access)
        return (
            along is not None
            and min(length_of(root, along), length_of(root, last), stride(self._graph, access, last))
            >= _SHORTEST_TRANSPOSED
        )
