"""What lowering knows at one point of the nest that it is building."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.bounds import Iterations
from loopwright_compiler.ir.expr import Const, Expr, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Box, Interval
from loopwright_compiler.ir.simplify import simplify

_LARGEST_ROUNDED_UP: Final = 1 << 12


@dataclass(frozen=True, slots=True)
class Enclosing:
    """A loop, or a named value, around a place. `guards` are the conditions between it and the next one inward."""

    variable: Var
    span: Interval
    is_sequential: bool
    guards: tuple[Expr, ...] = ()


@dataclass(frozen=True, slots=True)
class Place:
    """`regions` hold all that stages will compute from here inward. `sizes` are the facts at the root.

    In a launch, `threads` are the variables that differ between a block's threads, and `idle` the conditions on them
    that are not yet enforced, because all threads still have to meet further in.
    """

    sizes: Facts
    facts: Facts
    regions: Mapping[str, Box]
    loops: tuple[Enclosing, ...] = ()
    threads: Mapping[Var, Interval] = field(default_factory=dict)
    idle: tuple[Expr, ...] = ()

    def inside(self, variable: Var, start: Expr, stop: Expr, *, sequential: bool) -> Place:
        loop = Enclosing(variable, Interval(start, stop - 1), sequential)
        return replace(self, facts=self.facts.inside(variable, start, stop), loops=(*self.loops, loop))

    def given(self, condition: Expr) -> Place:
        loops = self.loops and (*self.loops[:-1], replace(self.loops[-1], guards=(*self.loops[-1].guards, condition)))
        return replace(self, facts=self.facts.assume(condition), loops=loops)

    def largest(self, extent: Expr, limit: Expr | None = None, *, rounds_sizes: bool = True) -> Expr | None:
        """A bound on `extent` here, in terms of sizes only. A small constant, if possible, for constant strides."""
        ceiling = self.facts.upper(extent)
        may_round = rounds_sizes or extent.from_data or any(loop.variable in extent.variables for loop in self.loops)
        if isinstance(ceiling, int) and ((may_round and ceiling <= _LARGEST_ROUNDED_UP) or isinstance(extent, Const)):
            return Const(max(ceiling, 0))
        symbolic = Iterations({loop.variable: loop.span for loop in self.loops}, self.sizes).highest(extent)
        bounds = [bound for bound in (symbolic, limit) if bound is not None]
        bounds += [Const(ceiling)] if isinstance(ceiling, int) else []
        return simplify(build.maximum(build.minimum(*bounds), 0), self.sizes) if bounds else None

    def for_all_threads(self, box: Box, limits: Box) -> Box:
        threads = Iterations(self.threads, self.facts)
        widened: list[Interval] = []
        for span, limit in zip(box, limits, strict=True):
            first, last = threads.bounds(span.first)[0], threads.highest(span.last)
            first = limit.first if first is None else build.maximum(first, limit.first)
            last = limit.last if last is None else build.minimum(last, limit.last)
            widened.append(Interval(simplify(first, self.facts), simplify(last, self.facts)))
        return tuple(widened)
