"""Evaluates expressions at many points at once.

A stored stage may not have been computed yet at the points that are read. Such a read gives None, which spreads
through the expression, while the walk goes on to find all else that is wanted.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Final, TypeAlias, TypeGuard, assert_never

import numpy as np

from loopwright_compiler.language import tree
from loopwright_compiler.language.tree import Expr
from loopwright_compiler.reference import reductions, rescaling
from loopwright_compiler.reference.binding import Binding
from loopwright_compiler.reference.faults import Faults
from loopwright_compiler.reference.operations import apply, cast
from loopwright_compiler.reference.reductions import Block
from loopwright_compiler.reference.structure import Structure
from loopwright_compiler.reference.values import Array, Value, bounded, exact, holder, select, worst
from loopwright_runtime.dtypes import BOOL

_BLOCK_TERMS: Final = 1 << 17
_WORK_PER_NODE: Final = 2000
"""What NumPy's overhead on a node is worth, in elements."""

Lookup: TypeAlias = Callable[[int, int, Sequence[Array]], Value | None]
"""A stored value, given the numbers of its stage and of itself, and the coordinates."""


@dataclass(frozen=True, slots=True)
class Scope:
    variables: Mapping[tree.Variable, Array]
    rank: int
    """The number of axes in use. A loop adds one in front, so that all from outside it still broadcasts."""
    active: Array | None = None
    """The points whose values will be used, if not all."""
    arguments: tuple[Sequence[Value], ...] = ()
    reordered: float | None = None
    """With `arguments`, for the body of a custom reducer."""

    def narrowed(self, mask: Array) -> "Scope":
        return replace(self, active=mask if self.active is None else self.active & mask)


@dataclass(slots=True)
class _Walk:
    """What one pass over a reduction's loops found beside its terms."""

    complete: bool = True
    fault: Array | None = None
    unknown: Array | None = None


class Interpreter:
    def __init__(self, operator: tree.Operator, binding: Binding, structure: Structure, lookup: Lookup) -> None:
        self._stages = operator.stages
        self._binding = binding
        self._structure = structure
        self._lookup = lookup
        returned = {result.name: s for result, s in zip(operator.results, binding.result_shapes, strict=True)}
        # All the values of a returned stage cover its shape, returned themselves or not.
        self._shapes = {
            name: returned[result]
            for stage in operator.stages
            for result in stage.names
            if result in returned
            for name in stage.names
        } | returned
        self._shapes |= {name: array.shape for name, array in binding.inputs.items()}
        self.faults = Faults()
        self.work = 0
        self.stalled = False
        """Whether a value that was not there yet has ever hidden which others are wanted."""

    def evaluate(self, roots: tuple[Expr, ...], scope: Scope) -> list[Value | None]:
        values: dict[Expr, Value | None] = {}
        reduced: dict[tree.Reduction, Sequence[Value] | None] = {}
        for node, finished in self._structure.program(roots):
            if isinstance(node, tree.Reduce):
                if node.reduction not in reduced:
                    reduced[node.reduction] = self._reduce(node.reduction, scope)
                items = reduced[node.reduction]
                value = None if items is None else items[node.item]
            elif _all_there(operands := [values[operand] for operand in self._structure.operands(node)]):
                value = self._evaluate_node(node, operands, scope)
            else:
                value = None
                self.stalled |= node in self._structure.costly
            values[node] = value
            self.work += _WORK_PER_NODE + (0 if value is None else value.nominal.size)
            for operand in finished:
                del values[operand]
        return [values[root] for root in roots]

    def _evaluate_node(self, node: Expr, operands: Sequence[Value], scope: Scope) -> Value | None:
        match node:
            case tree.Constant():
                return exact(node.value, node.dtype)
            case tree.Size():
                return exact(self._binding.sizes[node.name], node.dtype)
            case tree.Scalar():
                return self._binding.scalars[node.name]
            case tree.Variable():
                return Value(scope.variables[node])
            case tree.Operand():
                return scope.arguments[node.side][node.item]
            case tree.Read():
                return self._read(node, operands, scope)
            case tree.Apply():
                value = apply(node.operation, operands, node.operands[0].dtype, scope.reordered)
                return value.with_faults(*(operand.fault for operand in operands))
            case tree.Cast():
                return cast(operands[0], node.operand.dtype, node.dtype).with_faults(operands[0].fault)
            case tree.Conditional():
                if not self._structure.is_lazy(node):
                    return select(*operands)
                taken, either = operands[0].nominal, operands[0].uncertain
                [then] = self.evaluate((node.then,), scope.narrowed(taken | either))
                [otherwise] = self.evaluate((node.otherwise,), scope.narrowed(~taken | either))
                return select(operands[0], then, otherwise) if then and otherwise else None
            case tree.Reduce():
                raise AssertionError("the values of a reduction are evaluated together")
            case _:
                assert_never(node)

    def _read(self, node: tree.Read, indices: Sequence[Value], scope: Scope) -> Value | None:
        coordinates = [index.nominal for index in indices]
        faults = [index.fault for index in indices]
        shape = self._shapes.get(node.tensor)
        for axis, extent in enumerate(shape or ()):
            if (index := coordinates[axis]).min() < 0 or index.max() >= extent:
                after = f" on axis {axis} of {node.tensor}, which has shape {shape}"
                bad = (index < 0) | (index >= extent)
                faults.append(self.faults.mark(bad, node.position, f"{node.text} reads index", index, after))
                coordinates[axis] = np.where(bad, 0, index)

        value: Value | None
        if shape is not None and 0 in shape:
            value = exact(0, node.dtype)
        elif (array := self._binding.inputs.get(node.tensor)) is not None:
            offsets = [index * math.prod(array.shape[axis + 1 :]) for axis, index in enumerate(coordinates)]
            places = reduce(np.add, sorted(offsets, key=np.size), np.zeros((), np.int64))
            value = Value(np.asarray(array.reshape(-1).take(places), holder(node.dtype)))
        else:
            value = self._read_stage(node, coordinates, worst(faults), scope)
        if value is None:
            return None
        if (doubt := worst(index.error for index in indices)) is not None:
            value = value.unknown_where(doubt > 0)
        return value.with_faults(*faults)

    def _read_stage(self, node: tree.Read, coordinates: list[Array], fault: Array | None, scope: Scope) -> Value | None:
        number, item = self._structure.places[node.tensor]
        if number in self._structure.inlined:
            stage = self._stages[number]
            inner = replace(scope, variables=dict(zip(stage.variables, coordinates, strict=True)))
            return self.evaluate((stage.values[item],), inner)[0]
        if any(index in self._structure.from_data for index in node.indices):
            # An index that will not be used can be anything, and so can the cost of a stage there.
            used = (scope if fault is None else scope.narrowed(fault == 0)).active
            coordinates = coordinates if used is None else [np.where(used, index, 0) for index in coordinates]
        return self._lookup(number, item, coordinates)

    def _reduce(self, reduction: tree.Reduction, scope: Scope) -> Sequence[Value] | None:
        walk = _Walk()
        dtype = reduction.terms[0].dtype

        def blocks() -> Iterator[Block]:
            return self._blocks(reduction, scope, (), None, walk)

        values: Sequence[Value]
        match reduction.kind:
            case "sum" if reduction in self._structure.rescalings:
                values = [self._rescaled_sum(reduction, scope, walk)]
            case "sum":
                values = [reductions.sum_of(blocks(), dtype)]
            case "prod":
                values = [reductions.product_of(blocks(), dtype)]
            case "max" | "min" | "any" | "all":
                values = [reductions.extreme_of(blocks(), dtype, reduction.kind in ("max", "any"))]
            case "argmax" | "argmin":
                values = [reductions.position_of(blocks, dtype, reduction.kind == "argmax")]
            case "reduce":
                values = self._fold(reduction, blocks(), scope, walk)
            case _:
                assert_never(reduction.kind)
        if not walk.complete:
            return None
        if walk.unknown is not None:
            values = [value.unknown_where(walk.unknown) for value in values]
        return [value.with_faults(walk.fault) for value in values]

    def _rescaled_sum(self, reduction: tree.Reduction, scope: Scope, walk: _Walk) -> Value:
        dtype, aside = reduction.terms[0].dtype, _Walk()
        relative, absolute, rounds_first = np.zeros(()), np.zeros(()), np.asarray(False)
        for found in self._structure.rescalings[reduction]:
            [shift] = self.evaluate((found.shift,), scope)
            scores = self._blocks(found.scores, scope, (), None, aside)
            applies, count = rescaling.rises(scores, found.shift.dtype, shift or exact(0, dtype))
            aside.complete &= shift is not None
            relative = relative + rescaling.drift(applies, count, found.shift.dtype)
            for deviation in found.deviations:
                reach = rescaling.magnitude_of(self._blocks(deviation, scope, (), None, aside), dtype)
                absolute = absolute + np.where(applies, reach, 0)
                rounds_first = rounds_first | (found.is_normalised & applies & np.isinf(reach))
        undivided = any(found.is_normalised for found in self._structure.rescalings[reduction])
        total = reductions.sum_of(self._blocks(reduction, scope, (), None, walk), dtype, relative, undivided)
        walk.complete &= aside.complete
        error = total.radius + np.where(np.isfinite(total.nominal), np.nan_to_num(absolute, nan=np.inf), 0)
        # A weight that is rounded before it is divided may not be 0, where plain loops have 0 times infinity.
        return bounded(total.nominal, error).unknown_where(rounds_first & np.isnan(total.nominal))

    def _fold(self, reduction: tree.Reduction, blocks: Iterator[Block], scope: Scope, walk: _Walk) -> Sequence[Value]:
        reducer = reduction.reducer
        assert reducer is not None

        def combine(left: Sequence[Value], right: Sequence[Value], reordered: float) -> Sequence[Value]:
            values = self.evaluate(reducer.combine, Scope({}, 0, arguments=(left, right), reordered=reordered))
            assert _all_there(values)
            return values

        start = self.evaluate(reducer.init or reducer.identity, scope)
        if not _all_there(start):
            walk.complete = False
            return reductions.fold(blocks, [exact(0, term.dtype) for term in reduction.terms], combine)
        walk.fault = worst(value.fault for value in start)
        return reductions.fold(blocks, [replace(value, fault=None) for value in start], combine)

    def _blocks(
        self, reduction: tree.Reduction, scope: Scope, steps: tuple[int, ...], present: Value | None, walk: _Walk
    ) -> Iterator[Block]:
        """Run the loops from number `len(steps)` inward, in blocks of bounded size."""
        roots = self._structure.factors(reduction) or reduction.terms
        outside = Block(steps, scope.rank, present, (), np.zeros(()))
        if len(steps) == len(reduction.loops):
            terms = self.evaluate(roots, scope)
            walk.complete &= _all_there(terms)
            if walk.complete and _all_there(terms):
                _note_faults(walk, outside, terms)
                self.work += math.prod(np.broadcast_shapes(*(term.nominal.shape for term in terms))) // 4
                yield replace(outside, terms=tuple(terms), position=scope.variables[reduction.loops[-1].variable])
            return

        loop = reduction.loops[len(steps)]
        if (extent := self._extent(loop, scope, outside, walk)) is None:
            return
        start, count = extent
        longest = int(count.max())
        stride = max(_BLOCK_TERMS // self._width(reduction, scope, steps, start, count), 1)
        for first in range(0, longest, stride):
            step = np.arange(first, min(first + stride, longest)).reshape(-1, *(1,) * scope.rank)
            inner = Scope({**scope.variables, loop.variable: start + step * loop.step}, scope.rank + 1, scope.active)
            taken = present
            if count.min() < first + len(step):
                taken, inner = _both(taken, Value(step < count)), inner.narrowed(step < count)
            inner_steps = (len(step), *steps)
            for test in self._conditions_due(reduction, len(steps)):
                [condition] = self.evaluate((test,), inner)
                if condition is None:
                    walk.complete, self.stalled = False, True
                    break
                _note_faults(walk, Block(inner_steps, inner.rank, taken, (), step), [condition])
                taken, inner = _both(taken, condition), inner.narrowed(condition.nominal | condition.uncertain)
            else:
                yield from self._blocks(reduction, inner, inner_steps, taken, walk)

    def _conditions_due(self, reduction: tree.Reduction, depth: int) -> list[tree.Expr]:
        """Only a term or a bound from data needs a condition, so it waits while the next loops may be empty."""
        loops, is_from_data = reduction.loops, self._structure.is_bounded_by_data
        if depth + 1 < len(loops) and not is_from_data(loops[depth + 1]):
            return []
        first = max([number for number in range(depth + 1) if is_from_data(loops[number])], default=0)
        return [loop.condition for loop in loops[first : depth + 1] if loop.condition is not None]

    def _extent(self, loop: tree.Loop, scope: Scope, outside: Block, walk: _Walk) -> tuple[Array, Array] | None:
        """A loop's first value and number of steps."""
        start, stop = self.evaluate((loop.start, loop.stop), scope)
        if start is None or stop is None:
            walk.complete, self.stalled = False, True
            return None
        # Unsigned, so that the length is right even from the lowest int64 to the highest.
        length = np.where(stop.nominal > start.nominal, stop.nominal - start.nominal, 0).astype(np.uint64)
        count = np.minimum(length // loop.step + (length % loop.step > 0), 2**62).astype(np.int64)
        if self._structure.is_bounded_by_data(loop):
            if (long := count > tree.DATA_LOOP_LIMIT).any():
                before, after = f"the loop over {loop.variable.name} takes", f" steps, over {tree.DATA_LOOP_LIMIT}"
                stop = stop.with_faults(self.faults.mark(long, loop.position, before, count, after))
            _note_faults(walk, outside, [start, stop])
            fault = worst((start.fault, stop.fault))
            used = (scope if fault is None else scope.narrowed(fault == 0)).active
            count = count if used is None else np.where(used, count, 0)
        if start.error is not None or stop.error is not None:
            walk.unknown = worst((walk.unknown, outside.flat(start.uncertain | stop.uncertain).max(0)))
        return start.nominal, count

    def _width(self, reduction: tree.Reduction, scope: Scope, steps: tuple[int, ...], *bounds: Array) -> int:
        """The most elements that one step of a loop can take in any array."""
        outer = steps + (1,) * (scope.rank - len(steps))
        factors = self._structure.factors(reduction)
        groups = [self._structure.variables[factor] for factor in factors] if factors else [frozenset(scope.variables)]
        return max(
            math.prod(np.broadcast_shapes(outer, *(x.shape for x in (*bounds, *arrays))))
            for arrays in ([array for v, array in scope.variables.items() if v in group] for group in groups)
        )


def _all_there(values: Sequence[Value | None]) -> TypeGuard[Sequence[Value]]:
    return all(value is not None for value in values)


def _both(first: Value | None, second: Value) -> Value:
    return Value(second.nominal, second.error) if first is None else apply("and", [first, second], BOOL)


def _note_faults(walk: _Walk, block: Block, values: Sequence[Value]) -> None:
    """Keep the faults of the steps that are taken."""
    if (fault := worst(value.fault for value in values)) is not None:
        fault = block.flat(fault if block.present is None else fault * block.present.nominal).max(0)
        walk.fault = worst((walk.fault, fault)) if fault.any() else walk.fault
