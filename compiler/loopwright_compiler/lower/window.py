"""Sliding windows: a stage stored outside some loops computes, at each step of them, only what is new."""

from collections.abc import Sequence
from dataclasses import dataclass

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import TRUE, ZERO, Expr, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Box, Interval
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.walk import substitute
from loopwright_compiler.lower.place import Enclosing


@dataclass(frozen=True, slots=True)
class Window:
    """The part of a region that is still to compute, if `is_needed`. Along `foldable`, older values are dead."""

    region: Box
    is_needed: Expr = TRUE
    foldable: int | None = None


def slide(region: Box, between: Sequence[Enclosing], facts: Facts) -> Window:
    """`between` are the loops from the stage's storage in to its computation.

    The step before this one of such a loop left a whole region behind, provided that the loops and guards inside it
    did then what they do now. If that region differs from this one along a single axis, only the difference is new.
    """
    spans, conditions = list(region), list[Expr]()
    reuses: list[int | None] = []
    for depth, loop in enumerate(between):
        variable, inner = loop.variable, between[depth + 1 :]
        steering = [*loop.guards, *[e for other in inner for e in (other.span.first, other.span.last, *other.guards)]]
        moving = [axis for axis, span in enumerate(region) if variable in span.first.variables | span.last.variables]
        # A named value hides how it depends on the loops around it.
        if not all(other.is_sequential for other in between[depth:]) or facts.at_most(loop.span.last, loop.span.first):
            continue
        if any(variable in expr.variables for expr in steering) or len(moving) > 1:
            continue
        is_first = variable <= loop.span.first
        if not moving:
            conditions.append(is_first)
            reuses.append(None)
            continue
        span = region[moving[0]]
        if any(other.variable in span.first.variables | span.last.variables for other in inner):
            continue
        if (new := _beyond_last_step(span, variable, facts.assume(~is_first))) is not None:
            is_first = _carried(span, between[: depth + 1], [*steering, *_ends(region, moving[0])], facts) & is_first
            # With the moving part outside the choice, the window's length still has a constant bound.
            pairs = (span.first, new.first), (span.last, new.last)
            first, last = [old + build.select(is_first, ZERO, simplify(end - old, facts)) for old, end in pairs]
            spans[moving[0]] = Interval(simplify(first, facts), simplify(last, facts))
            reuses.append(moving[0])
    return Window(tuple(spans), build.all_of(conditions), reuses[0] if reuses else None)


def _ends(region: Box, skipped: int) -> list[Expr]:
    return [end for axis, span in enumerate(region) if axis != skipped for end in (span.first, span.last)]


def _beyond_last_step(span: Interval, variable: Var, facts: Facts) -> Interval | None:
    first, last = [substitute(end, {variable: variable - 1}) for end in (span.first, span.last)]
    if facts.at_most(span.last, last) and not facts.at_most(first, span.first):
        return Interval(span.first, build.minimum(span.last, first - 1))
    if facts.at_most(first, span.first):
        return Interval(build.maximum(span.first, last + 1), span.last)
    return None


def _carried(span: Interval, loops: Sequence[Enclosing], others: list[Expr], facts: Facts) -> Expr:
    """When the innermost of these loops starts afresh. It does not, if the loop around it is its other half."""
    if len(loops) < 2:
        return TRUE
    outer, inner = loops[-2:]
    if not outer.is_sequential or outer.guards or any(outer.variable in expr.variables for expr in others):
        return TRUE
    is_first = outer.variable <= outer.span.first
    later, back = facts.assume(~is_first), {outer.variable: outer.variable - 1}
    last_step = simplify(substitute(inner.span.last, back), later)
    if outer.variable in inner.span.first.variables or not later.at_most(inner.span.first, last_step):
        return TRUE
    before = [substitute(end, {**back, inner.variable: last_step}) for end in (span.first, span.last)]
    assumed = [substitute(end, {inner.variable: inner.span.first - 1}) for end in (span.first, span.last)]
    return is_first if before == assumed and _is_linear(span, inner.variable) else TRUE


def _is_linear(span: Interval, variable: Var) -> bool:
    """Then the window moves across the seam between two runs of the loop just as it does within one."""
    return all(
        variable not in (end - variable * build.coefficient_of(end, variable)).variables
        for end in (span.first, span.last)
    )
