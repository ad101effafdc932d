"""The rules that add stages for a GPU, before any loop is arranged."""

from collections.abc import Container
from math import ceil, inf, prod
from typing import Final

from loopwright_compiler.ir.expr import Buffer
from loopwright_runtime.cuda.target import WARP, GpuTarget
from loopwright_tuner.draft import Draft
from loopwright_tuner.gpu.reads import (
    Footprint,
    bound_of,
    contiguous_loop,
    count_of,
    has_independent_loops,
    heaviest,
    length_of,
    reads_by_buffer,
    reduction_loops,
)
from loopwright_tuner.structure import Graph, Profile

_LEAST_REUSE: Final = 5
_LARGEST_WINDOW_BYTES: Final = 1 << 12
_TERMS_WORTH_A_BLOCK: Final = 1 << 12
_POINTS_IN_A_TILE: Final = 1 << 12
_UNKNOWN_TERMS: Final = 1 << 22


def reuse_of(profile: Profile) -> dict[Buffer, int]:
    """For each buffer whose reads move with the reduction: how many points share each of them."""
    return {
        buffer: count_of(profile, [axis for axis in profile.stage.axes if axis not in reads[0].variables])
        for buffer, reads in reads_by_buffer(profile).items()
        if not reads[0].variables.isdisjoint(profile.lengths)
    }


def is_contraction(profile: Profile) -> bool:
    """Whether every large operand of a reduction is shared by many points, and no two by the same ones."""
    moving = [access for access in profile.accesses if not access.variables.isdisjoint(profile.lengths)]
    others = [frozenset(profile.stage.axes) - access.variables for access in moving]
    return (
        len(set(others)) > 1
        and all(count_of(profile, axes) >= _LEAST_REUSE for axes in others)
        and has_independent_loops(profile)
        and (
            len(profile.lengths) == 1 or all(n.variables.isdisjoint(profile.extents) for n in profile.lengths.values())
        )
        and count_of(profile, profile.lengths) >= 4
    )


def can_be_staged(graph: Graph, reader: Profile, buffer: Buffer) -> bool:
    """Whether any tile of the reader needs a box of the buffer that has a known, modest size."""
    footprint, maker = Footprint.of(reader, reads_by_buffer(reader)[buffer]), graph.makers.get(buffer)
    windows = {loop: int(bound_of(reader, loop)) for loop in reduction_loops(reader)[0]}
    outside_terms = (*reader.lengths.values(), *reader.stage.values) if reader.lengths else ()
    return (
        footprint.is_exact
        and bool(footprint.steps)
        and prod(footprint.box(windows)) * buffer.dtype.bytes <= _LARGEST_WINDOW_BYTES
        and not any(buffer in expr.buffers for expr in outside_terms)
        and (maker is None or len(maker.stage.buffers) == 1)
    )


def copy_to_shared(draft: Draft, graph: Graph, buffer: Buffer, readers: list[Profile]) -> str:
    names = [reader.stage.name for reader in readers]
    source = maker.stage.name if (maker := graph.makers.get(buffer)) else buffer.name
    role = f"shared{list(reads_by_buffer(readers[0])).index(buffer)}"
    copy = draft.new_stage(f"{source}_shared", names[0], role)
    draft.apply(f'{copy} = {source}.cache_read("shared", readers=[{", ".join(names)}])')
    return copy


def stage_contractions(draft: Draft, apart: Container[str] = ()) -> dict[str, list[str]]:
    """The reductions to tile, with shared copies of their operands. What is inlined later lands in the copies."""
    graph, staged = Graph(draft.stages, draft.pipeline), dict[str, list[str]]()
    for name, profile in graph.profiles.items():
        if name in apart or not is_contraction(profile):
            continue
        reuse = reuse_of(profile)
        if min(reuse.values()) >= WARP or draft.choose(name, "tiled", [True, False], 0.5):
            buffers = [buffer for buffer in reuse if can_be_staged(graph, profile, buffer)]
            staged[name] = [copy_to_shared(draft, graph, buffer, [profile]) for buffer in buffers[:4]]
    return staged


def factor_across_blocks(draft: Draft, target: GpuTarget, apart: Container[str] = ()) -> None:
    """A reduction with too few points to go around the multiprocessors is cut into partial results."""
    graph = Graph(draft.stages, draft.pipeline)
    for name, profile in graph.profiles.items():
        lengths = profile.lengths.values()
        if name in apart or not lengths or profile.is_ordered or any(length.from_data for length in lengths):
            continue
        points, terms = count_of(profile, profile.stage.axes), count_of(profile, profile.lengths)
        if is_contraction(profile):
            blocks, wanted, least_terms = ceil(points / _POINTS_IN_A_TILE), target.multiprocessors, 256
        elif contiguous_loop(graph, profile, heaviest(profile)) in profile.lengths:
            blocks, wanted, least_terms = points, 8 * target.multiprocessors, _TERMS_WORTH_A_BLOCK
        else:
            blocks, wanted, least_terms = ceil(points / WARP), 8 * target.multiprocessors, _TERMS_WORTH_A_BLOCK // WARP
        most = wanted / blocks
        # The outermost loop that is long enough leaves each part in one piece of memory.
        loop = max(profile.lengths, key=lambda variable: min(length_of(profile, variable), most))
        steps = length_of(profile, loop)
        if bound_of(profile, loop) == inf and steps > profile.extents[loop]:
            terms = max(terms, _UNKNOWN_TERMS // points)
        parts = int(min(most, terms / least_terms, steps))
        if parts < 2:
            continue
        counts = [count for count in (parts, 2 * parts, parts // 2, parts // 4) if 1 < count <= steps]
        # A second launch costs about as much as a few parts save.
        is_worthwhile = parts >= 8 or (parts >= 3 and is_contraction(profile))
        if (parts := draft.choose(name, "partials", [*counts, 1] if is_worthwhile else [1, *counts], 1.0)) == 1:
            continue
        outer, inner = draft.new_loop(name, f"{loop.label}_part"), draft.new_loop(name, f"{loop.label}_step")
        how = f"nparts={parts}" if profile.lengths[loop].variables else 1 << (ceil(steps / parts) - 1).bit_length()
        draft.apply(f"{outer}, {inner} = {name}.split({loop.label}, {how})")
        draft.apply(f"{draft.new_stage(f'{name}_partial', name, 'partial')} = {name}.rfactor({outer})")
