"""The rules that change which stages there are, before any loop is arranged."""

from collections.abc import Container
from math import prod
from typing import Final

from loopwright_compiler.ir.build import is_op
from loopwright_runtime.errors import ScheduleError
from loopwright_runtime.target import Target
from loopwright_tuner.draft import Draft
from loopwright_tuner.structure import Graph, Profile, profile_of
from loopwright_tuner.tiles import TileModel

_INSTRUCTIONS_TO_STORE: Final = 3
_INSTRUCTIONS_TO_GUARD: Final = 0.3
"""For a test of indices, as in padding. Partitioning leaves it only at the borders."""
_NEGLIGIBLE_SHARE: Final = 0.01
_LARGEST_INLINED: Final = 400
_TERMS_WORTH_A_THREAD: Final = 1 << 15


def inline_cheap_stages(
    draft: Draft,
    to_store: float = _INSTRUCTIONS_TO_STORE,
    to_guard: float = _INSTRUCTIONS_TO_GUARD,
    kept: Container[str] = (),
) -> None:
    """A stage is inlined if computing it at each read costs less than storing it. Where that is close, it is a knob."""
    for name in reversed(Graph(draft.stages, draft.pipeline).profiles):
        stage = draft.stage(name)
        if stage.results or stage.reduction or name in kept:
            continue
        profile = profile_of(stage, draft.pipeline)
        readers = [
            profile_of(other, draft.pipeline) for other in draft.stages if not other.reads.isdisjoint(stage.buffers)
        ]
        reads = [(reader, access) for reader in readers for access in reader.accesses if access.buffer in stage.buffers]
        uses = sum(_evaluations(reader, access.variables) for reader, access in reads) / profile.points
        each = profile.work + len(profile.accesses)
        guards = sum(is_op(value, "select") and not value.children[0].from_data for value in stage.values)
        inlined, stored = uses * max(each - 1 - guards * (1 - to_guard), 0.1), each + to_store
        # A small stage wants many of its points at a time, and so pulls its producers out of their readers' loops.
        stored += _NEGLIGIBLE_SHARE * sum(reader.points * reader.terms for reader in readers) / profile.points
        if inlined > 8 * stored or len(reads) * each > _LARGEST_INLINED:
            continue
        options = [True] if uses <= 1 and len(reads) == 1 else [inlined <= stored, inlined > stored]
        if draft.choose(name, "inline", options, 0.5):
            try:
                draft.apply(f"{name}.inline()")
            except ScheduleError:  # The readers would grow past the compiler's limit.
                continue


def _evaluations(reader: Profile, variables: frozenset[object]) -> float:
    """How often a read is evaluated. It leaves the innermost loop if it does not change there."""
    loops = list(reader.extents)
    return prod(reader.extents[loop] for loop in loops if loop in variables or loop is not loops[-1])


def factor_long_reductions(draft: Draft, target: Target, kept: Container[str]) -> None:
    """A reduction with too few points to go around the threads is cut into partial results."""
    for name, profile in Graph(draft.stages, draft.pipeline).profiles.items():
        stage = profile.stage
        if not stage.reduction or profile.is_ordered or name in kept:
            continue
        if target.threads == 1 or profile.points * profile.terms < 2 * _TERMS_WORTH_A_THREAD:
            continue
        loop = max(stage.reduction_variables, key=lambda variable: min(profile.extents[variable], 8 * target.threads))
        is_short_of_points = profile.points < 4 * target.threads
        if profile.points > 64 * target.threads or any(length.from_data for length in profile.lengths.values()):
            continue
        counts = [
            count
            for count in (8 * target.threads, 32 * target.threads, 2 * target.threads)
            if count <= profile.extents[loop]
        ]
        if (
            not counts
            or (parts := draft.choose(name, "partials", [*counts, 1] if is_short_of_points else [1, *counts], 1.0)) == 1
        ):
            continue
        outer, inner = draft.new_loop(name, f"{loop.label}_part"), draft.new_loop(name, f"{loop.label}_step")
        # A factor that is a multiple of the widest vector keeps the tail to the last part.
        length = -(-profile.extents[loop] // parts)
        length = length if length < 64 else -(-length // 64) * 64
        how = f"nparts={parts}" if profile.lengths[loop].variables else length
        draft.apply(f"{outer}, {inner} = {name}.split({loop.label}, {how})")
        draft.apply(f"{draft.new_stage(f'{name}_partial', name, 'partial')} = {name}.rfactor({outer})")


def buffer_transposed_results(draft: Draft, target: Target, kept: Container[str]) -> None:
    """A result whose best vectors do not run along its rows is gathered in a buffer, and transposed from there."""
    graph = Graph(draft.stages, draft.pipeline)
    for name, profile in graph.profiles.items():
        stage = profile.stage
        if (
            name not in kept
            and stage.results
            and stage.reduction
            and len(stage.axes) > 1
            and not graph.readers(profile)
        ):
            vector = TileModel(profile, graph, target).ranked(profile.extents, 1)[0].vector
            if vector in stage.axes[:-1] and profile.extents[stage.axes[-1]] > 1:
                draft.apply(f'{draft.new_stage(f"{name}_tile", name, "tile")} = {name}.cache_write("local")')
