"""Finds the values that suit an input, from how the operator uses it.

What a read demands of its index is pushed back through the arithmetic, the stages and the loop bounds that lead to
it, until it reaches inputs. This is a good guess and no proof: the reference has the last word.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final, TypeAlias

from loopwright_compiler.language import tree
from loopwright_compiler.language.tree import Expr
from loopwright_compiler.language.walk import post_order
from loopwright_compiler.reference import size_value

Interval: TypeAlias = tuple[float, float]

_MOST_DEMANDS: Final = 20_000
_LOOP_BOUNDS: Final = (0, 32)
"""For a bound of a loop whose variable indexes nothing."""


@dataclass(frozen=True, slots=True)
class Usage:
    """How an input or a scalar that steers reads or loops is used."""

    low: float
    high: float
    guarded: bool
    """The operator tests or clamps it, so values outside the range may be allowed, and are then worth trying."""
    ascending: bool
    """It gives both ends of a loop, as offsets do."""


@dataclass(frozen=True, slots=True)
class _Demand:
    node: Expr
    low: float
    high: float
    binding: bool = True
    """Otherwise it only suggests interesting values, as a comparison with a loop variable does."""
    guarded: bool = False

    def on(self, node: Expr, low: float, high: float) -> "_Demand":
        return _Demand(node, low, high, self.binding, self.guarded)


class Analysis:
    """An operator at fixed sizes. `scalars` holds those whose values are settled."""

    def __init__(self, operator: tree.Operator, sizes: Mapping[str, int], scalars: Mapping[str, float]) -> None:
        self._known = {**sizes, **scalars}
        self._shapes = {t.name: [size_value(d, sizes) for d in t.shape] for t in operator.inputs + operator.results}
        self._stages = {name: stage for stage in operator.stages for name in stage.names}
        self._intervals: dict[Expr, Interval | None] = {}
        """None for what depends on the data."""
        self._loops: dict[Expr, tree.Loop] = {}
        self._indices: defaultdict[Expr, list[Expr]] = defaultdict(list)
        """For each variable of a stage, the indices at which it is read."""
        self._tested: set[Expr | str] = set()
        self._demands: list[_Demand] = []
        self.fewest_terms = math.inf
        """The number of terms of the shortest reduction, as far as the sizes show."""
        for result in operator.results:
            for variable, extent in zip(self._stages[result.name].variables, self._shapes[result.name], strict=True):
                self._indices[variable] += [tree.Constant(end, tree.INDEX) for end in (0, max(extent - 1, 0))]
        for stage in reversed(operator.stages):
            if all(self._indices[variable] for variable in stage.variables):
                self._survey(stage)
        self.usages = self._follow_demands()

    def _follow_demands(self) -> dict[str, Usage]:
        reached: defaultdict[str, list[_Demand]] = defaultdict(list)
        seen: set[_Demand] = set()
        while self._demands and len(seen) < _MOST_DEMANDS:
            demand = self._demands.pop()
            node = demand.node
            if demand in seen or self._interval(node) is not None or not math.isfinite(demand.high - demand.low):
                continue
            seen.add(demand)
            name = _name(node)
            if name in self._tested or node in self._tested:
                demand = _Demand(node, demand.low, demand.high, demand.binding, guarded=True)
            if name is not None and name not in self._stages:
                reached[name].append(demand)
            else:
                self._demands += self._pass_on(demand)
        origins = [(self._origin(loop.start), self._origin(loop.stop)) for loop in self._loops.values()]
        offsets = {start for start, stop in origins if start == stop}
        return {name: _agree(demands, name in offsets) for name, demands in reached.items()}

    def _survey(self, stage: tree.Stage) -> None:
        for variable in stage.variables:
            self._intervals[variable] = _hull([self._interval(index) for index in self._indices[variable]])
        nodes = list(post_order(stage.values))
        conditions = [node.condition for node in nodes if isinstance(node, tree.Conditional)]
        # An outer reduction comes later in this order, and an inner loop's bounds may use its variables.
        for loop in (loop for n in reversed(nodes) if isinstance(n, tree.Reduce) for loop in n.reduction.loops):
            self._loops[loop.variable] = loop
            start, stop = self._interval(loop.start), self._interval(loop.stop)
            self._intervals[loop.variable] = start and stop and (start[0], max(stop[1] - 1, start[0]))
            self._demands += [_Demand(bound, *_LOOP_BOUNDS, binding=False) for bound in (loop.start, loop.stop)]
            conditions += [loop.condition] if loop.condition else []
        self._tested.update(_name(n) or n for n in post_order(conditions) if _name(n) or isinstance(n, tree.Variable))
        for node in nodes:
            match node:
                case tree.Reduce():
                    self.fewest_terms = min(self.fewest_terms, self._most_terms(node.reduction))
                case tree.Read():
                    for index, extent in zip(node.indices, self._shapes.get(node.tensor, ()), strict=False):
                        self._demands.append(_Demand(index, 0, extent - 1))
                    if producer := self._stages.get(node.tensor):
                        for variable, index in zip(producer.variables, node.indices, strict=True):
                            self._indices[variable].append(index)
                case tree.Apply("lt" | "le" | "gt" | "ge" | "eq" | "ne", (left, right)) if left.dtype.is_integer:
                    for one, other in ((left, right), (right, left)):
                        if (span := self._interval(other)) is not None:
                            slack = 2 if span[0] == span[1] else 0
                            self._demands.append(_Demand(one, span[0] - slack, span[1] + slack, binding=False))
                case tree.Apply("shl" | "shr" | "pow", (_, count)) if node.dtype.is_integer:
                    self._demands.append(_Demand(count, 0, min(node.dtype.bits, 32) - 1, binding=False))

    def _most_terms(self, reduction: tree.Reduction) -> float:
        bounds = [(self._interval(loop.start), self._interval(loop.stop)) for loop in reduction.loops]
        steps = [max(stop[1] - start[0], 0) if start and stop else math.inf for start, stop in bounds]
        return 0 if 0 in steps else math.prod(steps)

    def _interval(self, root: Expr) -> Interval | None:
        for node in post_order([root], skip=self._intervals):
            match node:
                case tree.Constant() if math.isfinite(node.value):
                    self._intervals[node] = (node.value, node.value)
                case tree.Size() | tree.Scalar() if math.isfinite(self._known.get(node.name, math.nan)):
                    self._intervals[node] = (self._known[node.name],) * 2
                case tree.Cast():
                    self._intervals[node] = self._intervals[node.operand]
                case tree.Conditional():
                    self._intervals[node] = _hull([self._intervals[node.then], self._intervals[node.otherwise]])
                case tree.Apply():
                    spans = [span for operand in node.operands if (span := self._intervals[operand])]
                    self._intervals[node] = _apply(node.operation, spans) if len(spans) == len(node.operands) else None
                case _:
                    self._intervals[node] = None
        return self._intervals[root]

    def _pass_on(self, demand: _Demand) -> Iterator[_Demand]:
        node, low, high = demand.node, demand.low, demand.high
        match node:
            case tree.Read():
                stage = self._stages[node.tensor]
                yield demand.on(stage.values[stage.names.index(node.tensor)], low, high)
            case tree.Variable() if loop := self._loops.get(node):
                yield from (demand.on(bound, low, high + 1) for bound in (loop.start, loop.stop))
            case tree.Variable():
                yield from (demand.on(index, low, high) for index in self._indices[node])
            case tree.Cast(operand) | tree.Apply("floor" | "ceil" | "round" | "abs", (operand,)):
                if operand.dtype.kind != "bool" and (demand.binding or not operand.dtype.is_float):
                    yield demand.on(operand, low, high)
            case tree.Conditional():
                yield from (demand.on(branch, low, high) for branch in (node.then, node.otherwise))
            case tree.Reduce(tree.Reduction("max" | "min", _, (term,))):
                yield demand.on(term, low, high)
            case tree.Reduce(tree.Reduction("sum", loops, (term,))):
                spans = [self._intervals.get(loop.variable) or _LOOP_BOUNDS for loop in loops]
                yield demand.on(term, low, high / math.prod(last - first + 1 for first, last in spans))
            case tree.Apply("neg", (operand,)):
                yield demand.on(operand, -high, -low)
            case tree.Apply("min" | "max", operands):
                yield from (_Demand(operand, low, high, demand.binding, guarded=True) for operand in operands)
            case tree.Apply("mod" | "and", (left, right)) if (span := self._interval(right)) and demand.binding:
                yield _Demand(left, 0, 4 * abs(span[1]) + 3, binding=False, guarded=True)
            case tree.Apply(operation, (left, right)):
                yield from self._pass_through_binary(demand, operation, left, right)

    def _pass_through_binary(self, demand: _Demand, operation: str, left: Expr, right: Expr) -> Iterator[_Demand]:
        low, high = demand.low, demand.high
        first, second = self._interval(left), self._interval(right)
        if first and operation in ("add", "mul"):
            left, right, first, second = right, left, second, first
        match operation:
            case "add" if second:
                yield demand.on(left, low - second[0], high - second[1])
            case "add":
                yield demand.on(left, low / 2, high / 2)
                yield demand.on(right, low / 2, high / 2)
            case "sub" if second:
                yield demand.on(left, low + second[1], high + second[0])
            case "sub" if first:
                yield demand.on(right, first[1] - high, first[0] - low)
            case "sub":
                yield demand.on(left, (low + high) / 2, high)
                yield demand.on(right, 0, (high - low) / 2)
            case "mul" if second and (factor := max(second, key=abs)):
                yield demand.on(left, *sorted((low / factor, high / factor)))
            case "mul" if not second:
                yield from (demand.on(operand, 0, math.sqrt(max(high, 0))) for operand in (left, right))
            case "div" if second and second[0] > 0:
                yield demand.on(left, low * second[1], high * second[0])
            case "floordiv" if second and second[0] > 0:
                yield demand.on(left, math.ceil(low) * second[1], (math.floor(high) + 1) * second[0] - 1)
            case "shl" if second and 0 <= second[1] < 64:
                yield demand.on(left, low / 2 ** second[1], high / 2 ** second[1])
            case "shr" if second and 0 <= second[0] < 64:
                yield demand.on(left, low * 2 ** second[0], (math.floor(high) + 1) * 2 ** second[0] - 1)

    def _origin(self, node: Expr) -> str | None:
        """The input that a bound is read from, through casts, stages and arithmetic with no other data."""
        while True:
            match node:
                case tree.Read(name) if name not in self._stages:
                    return name
                case tree.Read(name):
                    node = self._stages[name].values[self._stages[name].names.index(name)]
                case tree.Cast(operand):
                    node = operand
                case tree.Apply(_, operands) if len(data := [x for x in operands if not self._interval(x)]) == 1:
                    node = data[0]
                case _:
                    return None


def _name(node: Expr) -> str | None:
    return node.tensor if isinstance(node, tree.Read) else node.name if isinstance(node, tree.Scalar) else None


def _hull(spans: list[Interval | None]) -> Interval | None:
    known = [span for span in spans if span]
    return (min(low for low, _ in known), max(high for _, high in known)) if len(known) == len(spans) else None


def _apply(operation: str, spans: list[Interval]) -> Interval | None:
    first, second = spans[0], spans[-1]
    pairs = [(a, b) for a in first for b in second]
    match operation:
        case "add":
            ends = [a + b for a, b in pairs]
        case "sub":
            ends = [a - b for a, b in pairs]
        case "mul":
            ends = [a * b for a, b in pairs]
        case "div" | "floordiv" if second[0] > 0:
            ends = [a / b if operation == "div" else a // b for a, b in pairs]
        case "mod" if second[0] > 0:
            ends = [0, second[1] - 1]
        case "min" | "max":
            ends = [min(pair) if operation == "min" else max(pair) for pair in pairs]
        case "neg":
            ends = [-a for a in first]
        case "abs":
            ends = [*map(abs, first), abs(min(max(0, first[0]), first[1]))]
        case "floor" | "ceil" | "round":
            ends = [math.floor(first[0]), math.ceil(first[1])]
        case _:
            return None
    return (min(ends), max(ends)) if max(map(abs, ends)) < 2**64 else None


def _agree(demands: list[_Demand], ascending: bool) -> Usage:
    binding = [demand for demand in demands if demand.binding]
    low, high = max((d.low for d in binding), default=1.0), min((d.high for d in binding), default=0.0)
    if low > high:  # Nothing binds, or each demand holds in a branch of its own.
        ends = [end for demand in binding or demands for end in (demand.low, demand.high)]
        low, high = min(ends), max(ends)
    return Usage(low, high, all(demand.guarded for demand in binding), ascending)
