"""Cached operands in lowering: they are read by their host's own loops, and their regions are whole tiles."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import Const, Expr, Load, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Box, Interval
from loopwright_compiler.ir.simplify import proves, simplify
from loopwright_compiler.ir.walk import nodes, rewriter
from loopwright_compiler.lower.place import Place
from loopwright_compiler.schedule.operands import fuses_behind
from loopwright_compiler.schedule.state import Fuse, Plan, Split
from loopwright_compiler.schedule.unfold import Unfolding

LARGEST_TILE: Final = 1 << 12
"""No region runs further than this past an operand's domain."""


def is_operand(plan: Plan) -> bool:
    return plan.stage.buffers[0].zero_from is not None


def lies_in_tile(factor: Expr, regions: Mapping[str, Box], facts: Facts) -> bool:
    """Whether this is a read of a cached operand that needs no guard to stay within what was computed of it."""
    if not isinstance(factor, Load) or factor.buffer.zero_from is None:
        return False
    pairs = zip(factor.children, regions[factor.buffer.name], strict=True)
    return all(proves(facts, (index >= span.first) & (index <= span.last)) for index, span in pairs)


def is_zero_unless(factor: Expr, guard: Expr, facts: Facts) -> bool:
    """Whether this is a read of a cached operand that gives 0 wherever the guard fails."""
    if not isinstance(factor, Load) or factor.buffer.zero_from is None:
        return False
    for index, end in zip(factor.children, factor.buffer.zero_from, strict=True):
        facts = facts.assume(index < end)
    return proves(facts, guard)


def by_fused_loops(plan: Plan, region: Box, facts: Facts) -> tuple[Plan, tuple[Var, ...]]:
    """The plan with each index of an operand that spells out a fused loop replaced by that loop; and those loops.

    The two are equal at every point of the stage, but only the loop's own range shows that a tile is contiguous.
    """
    stage = plan.stage
    if all(buffer.zero_from is None for buffer in stage.reads):
        return plan, ()
    fuses = [step for step in plan.relations if isinstance(step, Fuse) and step.fused not in plan.reducing]
    fuses = [fuse for fuse in fuses if fuses_behind(plan, fuse.fused) is not None]
    axes = dict(zip(stage.axes, region, strict=True))
    positions = Unfolding(axes, {}, fuses, facts).positions({axis: axis for axis in axes})
    at_a_point = Iterations(axes, facts).facts
    loops = {simplify(positions[fuse.fused], at_a_point): fuse.fused for fuse in fuses if fuse.parts}

    def reindexed(node: Expr) -> Expr:
        if not isinstance(node, Load) or node.buffer.zero_from is None:
            return node
        return Load(node.buffer, tuple([loops.get(simplify(index, at_a_point), index) for index in node.children]))

    return replace(plan, stage=stage.rewritten(rewriter(reindexed, lambda e: e.buffers))), tuple(loops.values())


def whole_tiles(plan: Plan, box: Box, reader: Plan, fixed: Iterable[Var], place: Place) -> Box:
    """What a reader needs of an operand while its `fixed` loops stand still, as if no edge cut the tile short."""
    buffer, limits = plan.stage.buffers[0], place.regions[plan.name]
    loads = [node for node in nodes(reader.stage.expressions) if isinstance(node, Load) and node.buffer is buffer]
    standing = set(fixed)
    for relation in reversed(reader.relations):
        standing.update(relation.sources if standing.intersection(relation.products) else ())
    spans: list[Interval] = []
    for axis, (span, limit) in enumerate(zip(box, limits, strict=True)):
        counters = [atom for load in loads for atom, step in build.linear_parts(load.children[axis])[0] if step == 1]
        tile = max([_tile(reader, counter, standing) for counter in counters], default=1)
        ceiling = place.facts.upper(span.extent)
        extent = Const(ceiling) if isinstance(ceiling, int) and ceiling <= LARGEST_TILE else span.extent
        last = span.first + build.ceil_divide(extent, tile) * tile - 1
        # What an outer loop has settled may already be stored, or have had its own sources computed.
        last = last if limits is plan.stage.domain else build.minimum(last, limit.last)
        spans.append(Interval(span.first, simplify(last, place.facts)))
    return tuple(spans)


def _tile(reader: Plan, loop: Expr, standing: set[Var]) -> int:
    """The largest factor by which the loop was split, such that the inner part runs whole."""
    for split in reader.relations:
        if isinstance(split, Split) and split.whole is loop:
            is_whole = not split.nparts and split.inner not in standing and split.factor <= LARGEST_TILE
            return split.factor if is_whole else _tile(reader, split.inner, standing)
    return 1
