"""From the typed tree to stages of compiler expressions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final, assert_never

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import (
    FAULT_FLAG,
    TRUE,
    ZERO,
    Buffer,
    Const,
    Expr,
    Fold,
    Load,
    Origin,
    Reducer,
    Reduction,
    Var,
)
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.folds import combined
from loopwright_compiler.ir.simplify import proves
from loopwright_compiler.ir.walk import nodes, substituter
from loopwright_compiler.language import tree
from loopwright_compiler.language.tree import DATA_LOOP_LIMIT, INDEX
from loopwright_compiler.pipeline.numerics import ordered_as_written, rounded_as_written
from loopwright_compiler.pipeline.reducers import search_reducer, simple_reducer
from loopwright_compiler.pipeline.stage import FIRST_STAGE_ID, Numbering, Stage, Tensor
from loopwright_runtime.dtypes import I32, I64
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.manifest import Fault

_MOST_EXPANSIONS: Final = 2000
_NEED_EXACTNESS: Final = frozenset({"lt", "le", "gt", "ge", "floordiv", "mod"})
"""The rules for these take it that indices never overflow, which one from data may."""


@dataclass(slots=True)
class _Scope:
    """The values of the tree's variables. `expanded` marks a copy of a stage's definition at one of its reads."""

    values: dict[object, Expr] = field(default_factory=dict)
    reductions: dict[tree.Reduction, tuple[Reduction, tuple[Expr, ...]]] = field(default_factory=dict)
    expanded: bool = False


class Translator:
    """Translates one operator. Every reduction becomes a `Fold`, but the one that is a stage's whole definition.

    An index that comes from data has no range to compute a stage over. In an input or a result it is checked as the
    kernel runs; in any other stage, the read is replaced by the stage's definition.
    """

    def __init__(self, operator: tree.Operator, sizes: Mapping[str, int], has_fixed_numerics: bool = False) -> None:
        self._has_fixed_numerics = has_fixed_numerics
        parameters = Numbering(0)
        # Fixed sizes take an id too, so that the variants of a range agree on the others'.
        variables = [parameters.variable(parameter.size.name) for parameter in operator.sizes]
        self.sizes: dict[str, Expr] = {
            size.label: Const(sizes[size.label]) if size.label in sizes else size for size in variables
        }
        self.scalars = {scalar.name: parameters.variable(scalar.name, scalar.dtype) for scalar in operator.scalars}
        self.numbering = Numbering(FIRST_STAGE_ID)
        self.facts = Facts()
        self.faults: dict[Fault, int] = {}
        self.origins: dict[Var, tree.Reduction] = {}
        """The reduction in the text that each `Fold` of a stage's own definition came from, by its first variable."""
        self.data_bound: set[Var] = set()
        """Reduction variables whose range comes from data."""
        self._expansions: dict[tuple[tree.Stage, tuple[Expr, ...]], _Scope] = {}
        self._definitions = {name: (stage, n) for stage in operator.stages for n, name in enumerate(stage.names)}
        self.inputs = tuple([self._tensor(tensor) for tensor in operator.inputs])
        self.results = tuple([self._tensor(tensor) for tensor in operator.results])
        self._buffers = {tensor.buffer.name: tensor.buffer for tensor in self.inputs}
        self.shapes = {tensor.buffer: tensor.shape for tensor in self.inputs}
        """The shapes of the buffers that have one of their own: inputs, and the values of returned stages."""

    def _tensor(self, tensor: tree.Tensor) -> Tensor:
        return Tensor(self.numbering.buffer(tensor.name, tensor.dtype), tuple(map(self.of_sizes, tensor.shape)))

    def of_sizes(self, expr: tree.Expr) -> Expr:
        return self._expr(expr, _Scope())

    def fault_number(self, fault: Fault) -> int:
        return self.faults.setdefault(fault, len(self.faults) + 1)

    @property
    def expanded(self) -> set[str]:
        """The stages whose definitions have been put in place of a read."""
        return {stage.names[0] for stage, _ in self._expansions}

    def is_from_data(self, index: Expr) -> bool:
        return index.from_data or not self.data_bound.isdisjoint(index.variables)

    def stage(self, stage: tree.Stage, own: tree.Reduction | None) -> Stage:
        axes = tuple([self.numbering.variable(variable.name) for variable in stage.variables])
        scope = _Scope(dict(zip(stage.variables, axes, strict=True)))
        if own is None:
            reduction, values = None, tuple([self._expr(value, scope) for value in stage.values])
        else:
            reduction, finished = self._reduction(own, scope)
            values = tuple([finished[value.item] for value in stage.values if isinstance(value, tree.Reduce)])
        returned = [(stage.names.index(r.buffer.name), r) for r in self.results if r.buffer.name in stage.names]
        buffers: list[Buffer] = []
        for item, (name, value) in enumerate(zip(stage.names, values, strict=True)):
            in_place = [result.buffer for n, result in returned if n == item and result.buffer.dtype is value.dtype]
            buffers.append(in_place[0] if in_place else self.numbering.buffer(name, value.dtype))
            self._buffers[name] = buffers[-1]
        if returned:
            self.shapes.update(dict.fromkeys(buffers, returned[0][1].shape))
        results = tuple([(item, result.buffer) for item, result in returned])
        return Stage(stage.names[0], axes, tuple(buffers), values, reduction, results)

    def _expr(self, expr: tree.Expr, scope: _Scope) -> Expr:
        if expr not in scope.values:
            scope.values[expr] = self._translated(expr, scope)
        return scope.values[expr]

    def _translated(self, expr: tree.Expr, scope: _Scope) -> Expr:
        match expr:
            case tree.Constant(value, dtype):
                return build.constant(value, dtype)
            case tree.Size(name):
                return self.sizes[name]
            case tree.Scalar(name):
                return self.scalars[name]
            case tree.Variable(name):
                raise KeyError(f"{name} is used outside its loop")
            case tree.Operand(side, item):
                return scope.values[side, item]
            case tree.Read():
                return self._read(expr, tuple([self._expr(index, scope) for index in expr.indices]))
            case tree.Apply(operation, operands):
                values = [self._expr(operand, scope) for operand in operands]
                if operation in _NEED_EXACTNESS and any(value.dtype is INDEX and value.from_data for value in values):
                    return build.cast(build.apply(operation, *[build.cast(value, I64) for value in values]), expr.dtype)
                if self._has_fixed_numerics and expr.dtype.is_float:
                    return rounded_as_written(expr, values)
                return build.apply(operation, *values)
            case tree.Cast(operand, dtype):
                return build.cast(self._expr(operand, scope), dtype)
            case tree.Conditional(condition, then, otherwise):
                return build.select(*[self._expr(part, scope) for part in (condition, then, otherwise)])
            case tree.Reduce(source, item):
                reduction, finished = self._reduction(source, scope)
                state = {variable: Fold(reduction, n) for n, variable in enumerate(reduction.reducer.left)}
                return substituter(state)(finished[item])
            case _:
                assert_never(expr)

    def _read(self, read: tree.Read, indices: tuple[Expr, ...]) -> Expr:
        buffer = self._buffers[read.tensor]
        load = Load(buffer, indices, Origin(read.text, read.position))
        if not any(map(self.is_from_data, indices)):
            return load
        if buffer not in self.shapes:
            return self._expansion(read, indices)
        checks = [
            build.apply("within", index, extent)
            for index, extent in zip(indices, self.shapes[buffer], strict=True)
            if self.is_from_data(index) and not self._is_surely_within(index, extent)
        ]
        if not checks:
            return load
        message = f"{read.text} reads outside {read.tensor}: an index that is known only at run time is out of bounds"
        number = self.fault_number(Fault("index", message, read.position.line, read.position.column))
        return build.select(build.all_of(checks), load, build.fault(number, buffer.dtype))

    def _is_surely_within(self, index: Expr, extent: Expr) -> bool:
        may_overflow = any(build.is_op(node, "cast") and node.children[0].dtype.bits > 32 for node in nodes([index]))
        return not may_overflow and proves(self.facts, (index >= 0) & (index < extent))

    def _expansion(self, read: tree.Read, indices: tuple[Expr, ...]) -> Expr:
        stage, item = self._definitions[read.tensor]
        if (stage, indices) not in self._expansions:
            if len(self._expansions) >= _MOST_EXPANSIONS:
                raise OperatorError(
                    f"{read.text} is reached through an index that comes from tensor values, so its stages are computed"
                    f" where they are read, which takes more than {_MOST_EXPANSIONS} copies of them; return"
                    f" {read.tensor} too, so that it has a shape and is stored",
                    read.position.line,
                    read.position.column,
                )
            self._expansions[stage, indices] = _Scope(dict(zip(stage.variables, indices, strict=True)), expanded=True)
        value = self._expr(stage.values[item], self._expansions[stage, indices])
        # A read evaluates its indices, and meets their faults, even if the definition has no use for them.
        faulting = [index for index in indices if FAULT_FLAG in index.buffers]
        return build.apply("after", value, *faulting) if faulting else value

    def _reduction(self, source: tree.Reduction, scope: _Scope) -> tuple[Reduction, tuple[Expr, ...]]:
        """The reduction, and its values as functions of its final state."""
        if source not in scope.reductions:
            scope.reductions[source] = self._new_reduction(source, scope)
        return scope.reductions[source]

    def _new_reduction(self, source: tree.Reduction, scope: _Scope) -> tuple[Reduction, tuple[Expr, ...]]:
        variables: list[Var] = []
        extents: list[Expr] = []
        conditions: list[Expr] = []
        for loop in source.loops:
            start = self._expr(loop.start, scope)
            extents.append(self._extent(loop, start, self._expr(loop.stop, scope), conditions))
            variables.append(self.numbering.variable(loop.variable.name))
            if self.is_from_data(extents[-1]):
                self.data_bound.add(variables[-1])
            scope.values[loop.variable] = start + variables[-1] * loop.step
            if loop.condition is not None:
                conditions += build.clauses(self._expr(loop.condition, scope))
        if not scope.expanded:
            self.origins[variables[0]] = source
        terms = tuple([self._expr(term, scope) for term in source.terms])
        finished: tuple[Expr, ...]
        if source.reducer is not None:
            reducer = self._pinned(self._custom_reducer(source.reducer, terms), source)
            init = tuple([self._expr(value, scope) for value in source.reducer.init or ()])
            finished = combined(reducer, init, reducer.left) if init else reducer.left
        elif source.kind in ("argmax", "argmin"):
            counter = I32 if self.facts.upper(extents[0]) < 2**31 else I64
            reducer = search_reducer(source.kind, terms[0].dtype, counter, self.numbering)
            terms = (terms[0], build.cast(variables[0], counter))
            finished = (_found(build.cast(reducer.left[1], I64), start, source.loops[0].step),)
        else:
            reducer = self._pinned(simple_reducer(source.kind, terms[0].dtype, self.numbering), source)
            finished = reducer.left
        return Reduction(tuple(variables), tuple(extents), tuple(conditions), terms, reducer), finished

    def _pinned(self, reducer: Reducer, source: tree.Reduction) -> Reducer:
        return ordered_as_written(reducer, source) if self._has_fixed_numerics else reducer

    def _extent(self, loop: tree.Loop, start: Expr, stop: Expr, conditions: list[Expr]) -> Expr:
        extent = build.ceil_divide(stop - start, loop.step)
        if extent.from_data and self.facts.upper(extent) > DATA_LOOP_LIMIT:
            message = f"the loop over {loop.variable.name} would take more than {DATA_LOOP_LIMIT:,} steps"
            number = self.fault_number(Fault("limit", message, loop.position.line, loop.position.column))
            # Comparing the ends, and not only their difference, keeps an overflow from passing as a length.
            ordered = build.cast(start, I64) < build.cast(stop, I64)
            short = build.apply("within", stop - start, DATA_LOOP_LIMIT * loop.step + 1)
            extent = build.select(ordered, build.select(short, extent, build.fault(number, INDEX)), ZERO)
        reached = build.in_turn(conditions) if extent.buffers else TRUE
        return build.select(reached, extent, ZERO)

    def _custom_reducer(self, source: tree.Reducer, terms: tuple[Expr, ...]) -> Reducer:
        sides = [
            tuple([self.numbering.variable(f"{label}{n}", term.dtype) for n, term in enumerate(terms)])
            for label in ("state", "term")
        ]
        scope = _Scope({(side, n): variable for side in (0, 1) for n, variable in enumerate(sides[side])})
        combine = tuple([self._expr(value, scope) for value in source.combine])
        return Reducer(sides[0], sides[1], combine, combine, tuple([self._expr(v, scope) for v in source.identity]))


def _found(position: Expr, start: Expr, step: int) -> Expr:
    """The loop variable's value at a position in its range, or -1 for none."""
    if start is ZERO and step == 1:
        return position
    return build.select(position < 0, Const(-1, I64), build.cast(start, I64) + position * step)
