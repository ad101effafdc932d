"""An operator together with the sizes and constants that a kernel is built for."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Final

from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.expr import FALSE, Const, Expr, Op, Var
from loopwright_compiler.ir.walk import nodes, substitute, substituter
from loopwright_compiler.language import effort
from loopwright_compiler.language.tree import INDEX, Operator
from loopwright_compiler.pipeline.assemble import assemble
from loopwright_compiler.pipeline.stage import Pipeline, Requirement, Stage, Tensor
from loopwright_compiler.schedule.variants import Box
from loopwright_runtime.dtypes import BOOL
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.numerics import DEFAULT_NUMERICS, FIXED_NUMERICS, known_numerics
from loopwright_runtime.sizes import GivenSize, Size, SizeRange, ends, read_size

MOST_RANGES: Final = 4

_FEW_NEIGHBOURS: Final = 40
_MOST_NEIGHBOURS: Final = 1100
"""How many sizes near a given one are tried, in search of one that the operator accepts."""


@dataclass(frozen=True, eq=False)
class Problem:
    """`sizes` are the fixed ones. Shapes and costs are those of `largest`, so each other size needs a range."""

    operator: Operator
    sizes: dict[str, int]
    constant: tuple[str, ...]
    pipeline: Pipeline
    numerics: str = DEFAULT_NUMERICS
    ranges: dict[str, SizeRange] = field(default_factory=dict)
    # Not a `cached_property`: under Python 3.11's one lock for it, a slow proof would hold up every thread.
    _largest: list["Problem"] = field(default_factory=list, init=False, repr=False)

    @property
    def given_sizes(self) -> dict[str, Size]:
        """The fixed sizes and the ranges, in the operator's order."""
        given: dict[str, Size] = {**self.sizes, **self.ranges}
        return {name: given[name] for parameter in self.operator.sizes if (name := parameter.size.name) in given}

    def require_all_sizes(self) -> None:
        missing = [parameter for parameter in self.operator.sizes if parameter.size.name not in self.given_sizes]
        if missing:
            names, at = [parameter.size.name for parameter in missing], missing[0].position
            subject = f"the size {names[0]} has" if len(names) == 1 else f"the sizes {', '.join(names)} have"
            raise OperatorError(
                f"{subject} no value; tuning needs every size, as in {names[0]}=128 or {names[0]}=1..512",
                at.line,
                at.column,
            )

    def at(self, sizes: Mapping[str, Size]) -> "Problem":
        """The same, with these values or ranges in the place of its own."""
        return specialize(self.operator, {**self.given_sizes, **sizes}, self.constant, self.numerics)

    @property
    def largest(self) -> "Problem":
        """The problem at the accepted sizes that cost most. Raises OperatorError if it accepts none near the top."""
        if not self.ranges:
            return self
        if not self._largest:
            self._largest.append(self._find_largest())
        return self._largest[0]

    def _find_largest(self) -> "Problem":
        self.require_all_sizes()
        top = {name: span.max for name, span in self.ranges.items()}
        best = self.at(self.accepted_near(top) or top)
        for name, span in self.ranges.items():  # A larger size may well mean less work, as a stride does.
            if point := self.accepted_near({**best.sizes, name: span.min}, tries=_FEW_NEIGHBOURS):
                best = max(best, self.at(point), key=lambda problem: problem.operations + problem.bytes_moved)
        return best

    def accepts(self, point: Mapping[str, int]) -> bool:
        """Whether a call may have these values of the ranged sizes, as far as they decide it."""
        return self._meets(self.pipeline.requirements, point)

    def accepted_near(
        self, point: Mapping[str, int], box: Box | None = None, tries: int = _MOST_NEIGHBOURS
    ) -> dict[str, int] | None:
        """This point if it is accepted, or else a near one that is, within the ranges or a part of them."""
        facts, needs, limits = self.pipeline.facts, self.pipeline.requirements, dict[str, tuple[int, int]]()
        for size in self.pipeline.typical:
            low, high = box[size.label] if box else ends(self.ranges[size.label])
            # Facts count on there being work, which a size of 0 has not.
            limits[size.label] = low and int(max(low, facts.lower(size))), int(min(high, facts.upper(size)))
        found = next(_outward(point, limits), None)
        for count, need in enumerate(needs, 1):  # Each moves only the sizes that it is about.
            if found and not self._meets([need], found):
                fixed = {size.label for size in self.pipeline.typical if size not in need.condition.variables}
                nearby = _outward(found, {**limits, **{name: (found[name], found[name]) for name in fixed}})
                found = next((p for p in itertools.islice(nearby, tries) if self._meets(needs[:count], p)), None)
        return found

    @deep_recursion()
    def _meets(self, needs: Iterable[Requirement], point: Mapping[str, int]) -> bool:
        pipeline = self.pipeline
        there = substituter({size: Const(point[size.label]) for size in pipeline.typical})
        return all(
            there(need.condition) is not FALSE or (need.buffer is not None and there(pipeline.has_work) is FALSE)
            for need in needs
        )

    def _shape(self, tensor: Tensor) -> tuple[int, ...]:
        self.require_all_sizes()
        return tuple([_number(extent) for extent in tensor.shape])

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        return {tensor.buffer.name: self._shape(tensor) for tensor in self.largest.pipeline.inputs}

    @property
    def result_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple([self._shape(tensor) for tensor in self.largest.pipeline.results])

    @property
    def bytes_moved(self) -> int:
        """The size of the inputs and results together."""
        tensors = (*self.largest.pipeline.inputs, *self.largest.pipeline.results)
        return sum(prod(self._shape(tensor)) * tensor.buffer.dtype.bytes for tensor in tensors)

    @property
    def operations(self) -> int:
        """The arithmetic on tensor values, with each stage computed once. A math function counts as one operation."""
        self.require_all_sizes()
        return sum(_operations(stage) for stage in self.largest.pipeline.stages if stage.live is not FALSE)


@deep_recursion()
@effort.limited(effort.LOCAL_SECONDS)
def specialize(
    operator: Operator, sizes: Mapping[str, GivenSize], constant: Iterable[str] = (), numerics: str = DEFAULT_NUMERICS
) -> Problem:
    """Fixes or bounds these sizes, leaves the others symbolic, and proves the reads in bounds as far as that goes."""
    given = _read_sizes(operator, sizes)
    inputs = [tensor.name for tensor in operator.inputs]
    wanted = [constant] if isinstance(constant, str) else list(constant)
    for name in wanted:
        if name not in inputs:
            raise OperatorError(f"{name!r} cannot be constant: the input tensors are {', '.join(inputs) or 'none'}")
    constants = tuple([name for name in inputs if name in wanted])
    pipeline = assemble(operator, given, constants, known_numerics(numerics) == FIXED_NUMERICS)
    fixed = {name: size for name, size in given.items() if isinstance(size, int)}
    ranges = {name: size for name, size in given.items() if isinstance(size, SizeRange)}
    return Problem(operator, fixed, constants, pipeline, numerics, ranges)


def _read_sizes(operator: Operator, sizes: Mapping[str, GivenSize]) -> dict[str, Size]:
    known = {parameter.size.name: parameter for parameter in operator.sizes}
    for name in sizes:
        if name not in known:
            raise OperatorError(f"{operator.name} has no size {name!r}; its sizes are: {', '.join(known) or 'none'}")
    given: dict[str, Size] = {}
    for name, parameter in known.items():
        if name in sizes or parameter.default is not None:
            try:
                given[name] = read_size(sizes.get(name, parameter.default))
            except ValueError as error:
                at = parameter.position
                raise OperatorError(f"the size {name} {error}", at.line, at.column) from None
    ranged = [name for name, size in given.items() if isinstance(size, SizeRange)]
    if len(ranged) > MOST_RANGES:
        raise OperatorError(f"{', '.join(ranged)} all have ranges, and the limit is {MOST_RANGES}; fix some of them")
    return given


def _outward(point: Mapping[str, int], limits: Box) -> Iterator[dict[str, int]]:
    """The points within the limits, by their greatest distance from this one along any size."""
    if any(low > high for low, high in limits.values()):
        return
    sides: list[list[int]] = [[] for _ in limits]
    for distance in range(max([high - low for low, high in limits.values()], default=0) + 1):
        for place, (name, (low, high)) in enumerate(limits.items()):
            centre = min(max(point[name], low), high)
            new = [value for value in dict.fromkeys((centre - distance, centre + distance)) if low <= value <= high]
            for values in itertools.product(*sides[:place], new, *sides[place + 1 :]):
                yield dict(zip(limits, values, strict=True))
            sides[place] += new


def _number(expr: Expr) -> int:
    assert isinstance(expr, Const)
    return int(expr.value)


def arithmetic_in(exprs: Iterable[Expr]) -> int:
    computed = [node for node in nodes(exprs) if isinstance(node, Op) and node.dtype not in (INDEX, BOOL)]
    return sum(node.name not in ("cast", "select", "fault") for node in computed)


def typical_extents(stage: Stage) -> dict[Var, int]:
    """For fixed sizes: each loop's length in the middle of the stage's domain. One bounded by data counts as 1."""
    extents = {axis: max(_number(span.extent), 0) for axis, span in zip(stage.axes, stage.domain, strict=True)}
    middle = {axis: (span.first + span.last) // 2 for axis, span in zip(stage.axes, stage.domain, strict=True)}
    for variable, extent in zip(stage.reduction_variables, stage.expressions, strict=False):
        there = substitute(extent, middle)
        extents[variable] = max(there.value, 0) if isinstance(there, Const) else 1
        middle[variable] = Const(extents[variable] // 2)
    return extents


@deep_recursion()
def _operations(stage: Stage) -> int:
    extents = typical_extents(stage)
    count = prod(extents[axis] for axis in stage.axes) * arithmetic_in(stage.values)
    if reduction := stage.reduction:
        count += prod(extents.values()) * (
            arithmetic_in(reduction.terms) + max(arithmetic_in(reduction.reducer.advance), 1)
        )
    return count
