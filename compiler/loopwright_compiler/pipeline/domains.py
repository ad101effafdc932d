"""Finds the region that each stage must cover, from the results backward, and what the sizes must meet for that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, ZERO, Buffer, Expr, Load, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Box, Interval
from loopwright_compiler.ir.simplify import proves, simplify
from loopwright_compiler.language import effort
from loopwright_compiler.pipeline.reads import RegionRead, regions_read
from loopwright_compiler.pipeline.stage import Stage
from loopwright_runtime.errors import OperatorError


@dataclass(frozen=True, slots=True)
class Obligation:
    """Whenever `happens`, `reached` must lie in `range(extent)`."""

    stage: str
    load: Load
    axis: int
    happens: Expr
    reached: Interval
    extent: Expr

    def condition(self, facts: Facts) -> Expr:
        inside = build.all_of(build.conjuncts((self.reached.first >= 0) & (self.reached.last < self.extent)))
        return simplify(~self.happens | simplify(inside, facts.assume(self.happens)), facts)


def infer_domains(
    stages: Sequence[Stage], shapes: Mapping[Buffer, tuple[Expr, ...]], data_bound: frozenset[Var], facts: Facts
) -> tuple[tuple[Stage, ...], list[Obligation]]:
    """The stages with their domains, and the obligations of their reads of buffers that have `shapes`."""
    needs: dict[Buffer, list[tuple[Expr, Box]]] = {}
    done: list[Stage] = []
    obligations: list[Obligation] = []
    for stage in reversed(stages):
        if stage.results:
            domain = tuple(map(Interval.of_extent, shapes[stage.buffers[0]]))
            live = simplify(build.all_of([span.extent > 0 for span in domain]), facts)
        else:
            live, domain = _union([need for buffer in stage.buffers for need in needs.get(buffer, ())], stage, facts)
        done.append(replace(stage, domain=domain, live=live))
        if live is FALSE:
            continue
        own: list[Obligation] = []
        ranges = dict(zip(stage.axes, domain, strict=True))
        for read in regions_read(stage, stage.reads, ranges, facts, branches=True):
            happens = simplify(build.all_of([live, *read.happens]), facts)
            if happens is FALSE:
                continue
            if read.load.buffer in shapes:
                own += _obligations(stage, read, happens, shapes[read.load.buffer], data_bound)
            else:
                box = tuple([_reached(read, axis) for axis in range(len(read.ends))])
                needs.setdefault(read.load.buffer, []).append((happens, box))
        obligations[:0] = own
        effort.finish_stage()
    return tuple(done[::-1]), obligations


def _reached(read: RegionRead, axis: int) -> Interval:
    first, last = read.ends[axis]
    if first is None or last is None:
        origin = read.load.origin
        raise OperatorError(
            f"index {axis + 1} of {origin.text if origin else read.load.buffer.name} has no bound that follows from the"
            " sizes; write it with +, -, *, //, %, min and max",
            *((origin.position.line, origin.position.column) if origin else ()),
        )
    return Interval(first, last)


def _obligations(
    stage: Stage, read: RegionRead, happens: Expr, shape: tuple[Expr, ...], data_bound: frozenset[Var]
) -> Iterator[Obligation]:
    for axis, (index, extent) in enumerate(zip(read.load.children, shape, strict=True)):
        # The others are checked as the kernel runs.
        if not index.from_data and data_bound.isdisjoint(index.variables):
            yield Obligation(stage.name, read.load, axis, happens, _reached(read, axis), extent)


def _union(needs: list[tuple[Expr, Box]], stage: Stage, facts: Facts) -> tuple[Expr, Box]:
    """When any of the boxes is needed, and a box around those that are. An unneeded one may lie anywhere."""
    if not needs:
        return FALSE, tuple([Interval.of_extent(ZERO) for _ in stage.axes])
    groups: dict[Expr, Box] = {}
    for happens, box in needs:
        groups[happens] = _hull(groups[happens], box, facts) if happens in groups else box
    (live, domain), *others = groups.items()
    for happens, box in others:
        hull = _hull(domain, box, facts)
        domain = tuple(
            [
                Interval(
                    _either(live, happens, whole.first, old.first, new.first, facts),
                    _either(live, happens, whole.last, old.last, new.last, facts),
                )
                for whole, old, new in zip(hull, domain, box, strict=True)
            ]
        )
        live = happens if proves(facts.assume(live), happens) else simplify(live | happens, facts)
    return live, domain


def _either(first: Expr, second: Expr, both: Expr, only_first: Expr, only_second: Expr, facts: Facts) -> Expr:
    return simplify(build.select(first, build.select(second, both, only_first), only_second), facts)


def _hull(one: Box, other: Box, facts: Facts) -> Box:
    return tuple(
        [
            Interval(simplify(build.minimum(a.first, b.first), facts), simplify(build.maximum(a.last, b.last), facts))
            for a, b in zip(one, other, strict=True)
        ]
    )
