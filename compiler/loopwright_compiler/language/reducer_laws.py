"""Tries a custom reducer on sample values, since schedules may regroup and reorder its terms.

Samples are what the reduction's own terms give when the tensors hold random values, and combinations of those. So a
count that starts at 1 is never tried with -3, and a reducer need only be lawful on values that it can meet.
"""

import ast
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Final, TypeAlias

import numpy as np

from loopwright_compiler.language import tree
from loopwright_compiler.language.limits import Budget
from loopwright_compiler.language.messages import error
from loopwright_compiler.language.walk import post_order
from loopwright_runtime.dtypes import BOOL, DType
from loopwright_runtime.errors import OperatorError

Column: TypeAlias = np.ndarray[Any, Any]
"""One value in every trial. Floats are held as float64, so that rounding is far below the tolerance."""
State: TypeAlias = list[Column]

_TRIALS: Final = 512
_TOLERANCE: Final = 1e-5
_ADVICE: Final = "so the result would depend on the schedule"


def _integer_power(base: Column, exponent: Column) -> Column:
    return np.where((exponent >= 0) | (abs(base) == 1), base ** np.where(exponent < 0, exponent % 2, exponent), 0)


_OPERATIONS: Final[dict[tree.Operation, Callable[..., Any]]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative, "abs": np.abs,
    "min": np.minimum, "max": np.maximum, "floordiv": np.floor_divide, "mod": np.mod,
    "pow": lambda base, exponent: base**exponent if base.dtype.kind == "f" else _integer_power(base, exponent),
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "invert": np.invert,
    "shl": np.left_shift, "shr": np.right_shift, "floor": np.floor, "ceil": np.ceil, "round": np.rint,
    "sqrt": np.sqrt, "rsqrt": lambda x: 1 / np.sqrt(x), "exp": np.exp, "log": np.log, "log1p": np.log1p,
    "tanh": np.tanh, "erf": np.vectorize(math.erf), "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "sin": np.sin, "cos": np.cos, "isnan": np.isnan,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal, "ne": np.not_equal,
}  # fmt: skip


def checked_reducer(
    reducer: tree.Reducer, terms: Sequence[tree.Expr], budget: Budget, function: ast.expr, identity: ast.expr
) -> tree.Reducer:
    """Raises on a counterexample. Otherwise returns the reducer, made safe to apply to two identities."""
    # Charged here as well as with their stage, which bounds the time that all the trials of an operator take.
    budget.admit([*reducer.combine, *reducer.identity, *terms], function)
    with np.errstate(all="ignore"):
        trials = _Trials(reducer, terms)
        a, b, c = trials.states(3)
        _check_commutative(trials, a, b, function)
        _check_associative(trials, a, b, c, function)
        _check_identity(trials, a, identity)
        if reducer.init:
            # A schedule may then start from `init` alone, so even one use of the identity must not show.
            _check_neutral(trials, trials.combine(a, b), identity)
        twice = trials.combine(trials.identity, trials.identity)
        if all(np.array_equal(*pair, equal_nan=True) for pair in zip(twice, trials.identity, strict=True)):
            return reducer
    return _keeping_identity(reducer)


class _Trials:
    """Evaluates a reducer in all trials at once."""

    def __init__(self, reducer: tree.Reducer, terms: Sequence[tree.Expr]) -> None:
        # The legacy generator's stream is frozen, so an operator that passes today passes in every release.
        self._random = np.random.RandomState(0)
        self._reducer = reducer
        self._terms = terms
        self._parameters: dict[tree.Expr, Column] = {}
        self._terms_made = 0
        constants = (node.value for node in post_order(reducer.combine) if isinstance(node, tree.Constant))
        self._landmarks = sorted({abs(float(number)) for number in constants if 1 < abs(number) < 1 << 31})
        self.identity = self._evaluate(reducer.identity, self._parameter)

    def combine(self, left: State, right: State) -> State:
        def leaf(node: tree.Expr) -> Column:
            return (left, right)[node.side][node.item] if isinstance(node, tree.Operand) else self._parameter(node)

        return self._evaluate(self._reducer.combine, leaf)

    def states(self, number: int) -> list[State]:
        """Single terms in the early trials, and partial results in the late ones."""
        late = np.arange(_TRIALS) >= _TRIALS * 3 // 4
        singles = [self._term() for _ in range(number)]
        pairs = [self.combine(single, self._term()) for single in singles]
        return [[np.where(late, *both) for both in zip(*two, strict=True)] for two in zip(pairs, singles, strict=True)]

    def counterexample(self, one: State, other: State, sources: Sequence[State]) -> int | None:
        """The first trial in which two results differ."""
        failed = _differ(one, other, sources)
        for state in (one, other, *sources):
            failed &= self.regular(state)
        return int(failed.argmax()) if failed.any() else None

    def regular(self, state: State) -> Column:
        """Where nothing overflowed or was divided by 0. An infinity written in a term, as for a runner-up, is fine."""
        regular = np.ones(_TRIALS, bool)
        for term, column in zip(self._terms, state, strict=True):
            regular &= np.isfinite(column) | (column == term.value if isinstance(term, tree.Constant) else False)
        return regular

    def _term(self) -> State:
        self._terms_made += 1
        drawn: dict[object, Column] = {}

        def leaf(node: tree.Expr) -> Column:
            if isinstance(node, tree.Size | tree.Scalar):
                return self._parameter(node)
            key = node.text if isinstance(node, tree.Read) else node
            if key not in drawn:
                # No two terms come from the same step of a loop.
                steps = isinstance(node, tree.Variable)
                drawn[key] = self._integers(0, 3) * 7 + self._terms_made if steps else self._sample(node.dtype)
            return drawn[key]

        columns = self._evaluate(self._terms, leaf)
        return [
            # A term that our samples never move, or always make NaN, would let anything pass.
            self._sample(term.dtype) if _is_stuck(column) and _varies(term) else column
            for term, column in zip(self._terms, columns, strict=True)
        ]

    def _parameter(self, node: tree.Expr) -> Column:
        if node not in self._parameters:
            self._parameters[node] = _cast(
                self._integers(0, 1) if node.dtype == BOOL else self._integers(2, 7), node.dtype
            )
        return self._parameters[node]

    def _sample(self, dtype: DType) -> Column:
        """Small values first, which tie often and read well; then larger ones, some near the reducer's constants."""
        if dtype == BOOL:
            return self._integers(0, 1).astype(bool)
        scales = np.array([20.0, 200.0, *self._landmarks])
        large = scales[self._integers(0, len(scales) - 1)] * self._integers(-80, 80) / 64
        small = self._integers(-3, 3)
        values = np.choose(np.arange(_TRIALS) // 64 % 4, [small, self._integers(-40, 40) / 8, large, large])
        return _cast(abs(values) if dtype.kind == "unsigned" else values, dtype)

    def _integers(self, low: int, high: int) -> Column:
        return self._random.randint(low, high + 1, _TRIALS, np.int64)

    def _evaluate(self, roots: Sequence[tree.Expr], leaf: Callable[[tree.Expr], Column]) -> State:
        columns: dict[tree.Expr, Column] = {}
        for node in post_order(roots):
            match node:
                case tree.Constant(number):
                    columns[node] = _cast(np.full(_TRIALS, number), node.dtype)
                case tree.Apply(operation, operands):
                    columns[node] = _OPERATIONS[operation](*(columns[operand] for operand in operands))
                case tree.Cast(operand):
                    columns[node] = _cast(columns[operand], node.dtype)
                case tree.Conditional(condition, then, otherwise):
                    columns[node] = np.where(columns[condition], columns[then], columns[otherwise])
                case _:
                    columns[node] = leaf(node)
        return [columns[root] for root in roots]


def _check_commutative(trials: _Trials, a: State, b: State, at: ast.expr) -> None:
    one, other = trials.combine(a, b), trials.combine(b, a)
    if (trial := trials.counterexample(one, other, (a, b))) is not None:
        x, y, first, second = (_show(state, trial) for state in (a, b, one, other))
        raise error(
            at,
            f"the lambda of `reduce` is not commutative: f({x}, {y}) is {first} but f({y}, {x}) is {second}, "
            f"{_ADVICE}; treat both arguments alike, and break ties by an index",
        )


def _check_associative(trials: _Trials, a: State, b: State, c: State, at: ast.expr) -> None:
    left, right = trials.combine(a, b), trials.combine(b, c)
    one, other = trials.combine(left, c), trials.combine(a, right)
    if (trial := trials.counterexample(one, other, (a, b, c, left, right))) is not None:
        x, y, z, first, second = (_show(state, trial) for state in (a, b, c, one, other))
        raise error(
            at,
            f"the lambda of `reduce` is not associative: f(f({x}, {y}), {z}) is {first} but f({x}, f({y}, {z})) is "
            f"{second}, {_ADVICE}; move what is not associative into the terms or after the reduction, or rule such "
            "values out in the terms, as in `max(x, 0)`",
        )


def _check_identity(trials: _Trials, a: State, at: ast.expr) -> None:
    """A schedule starts each partial result from the identity, so using it twice must equal using it once.

    That is all that is needed, and admits 0 for `(a + b) % 7`. One that never leaves a value alone is still a mistake.
    """
    once = trials.combine(trials.identity, a)
    telling = trials.regular(a) & _differ(a, trials.identity, ())
    if telling.any() and _differ(a, once, ())[telling].all():
        raise _not_an_identity(trials, a, once, int(telling.argmax()), at)
    _check_neutral(trials, once, at)


def _check_neutral(trials: _Trials, partial: State, at: ast.expr) -> None:
    merged = trials.combine(trials.identity, partial)
    if (trial := trials.counterexample(partial, merged, ())) is not None:
        raise _not_an_identity(trials, partial, merged, trial, at)


def _not_an_identity(trials: _Trials, before: State, after: State, trial: int, at: ast.expr) -> OperatorError:
    neutral, x, result = (_show(state, trial) for state in (trials.identity, before, after))
    return error(
        at,
        f"{neutral} is not an identity of this `reduce`: f({neutral}, {x}) is {result}; "
        "give a value that changes nothing, and pass a starting value as `init=`",
    )


def _keeping_identity(reducer: tree.Reducer) -> tree.Reducer:
    """Two empty partial results must merge into an empty one, where a running mean or softmax would give NaN."""
    empty: tree.Expr = tree.Constant(True, BOOL)
    for side in (0, 1):
        for item, neutral in enumerate(reducer.identity):
            same = tree.Apply("eq", (tree.Operand(side, item, neutral.dtype), neutral), BOOL)
            empty = tree.Apply("and", (empty, same), BOOL) if side or item else same
    pairs = zip(reducer.identity, reducer.combine, strict=True)
    return replace(reducer, combine=tuple(tree.Conditional(empty, kept, new, new.dtype) for kept, new in pairs))


def _differ(one: State, other: State, sources: Sequence[State]) -> Column:
    differ = np.zeros(_TRIALS, bool)
    for left, right, *inputs in zip(one, other, *sources, strict=True):
        close = left == right
        if left.dtype.kind == "f":
            scale = np.nan_to_num(np.abs([left, right, *inputs]), posinf=0).max(axis=0, initial=1)
            close |= abs(left - right) <= _TOLERANCE * scale
        differ |= ~close
    return differ


def _is_stuck(column: Column) -> bool:
    return len(np.unique(column[np.isfinite(column)])) < 2


def _varies(term: tree.Expr) -> bool:
    return any(isinstance(node, tree.Read | tree.Variable) for node in post_order([term]))


def _cast(column: Column, dtype: DType) -> Column:
    if dtype.is_float:
        return column.astype(np.float64)
    if column.dtype.kind == "f" and dtype.is_integer:
        column = np.clip(np.nan_to_num(column), dtype.lowest, min(dtype.highest, math.nextafter(2.0**63, 0)))
    return column.astype(dtype.numpy)


def _show(state: State, trial: int) -> str:
    items = [f"{column[trial]:.7g}" if column.dtype.kind == "f" else str(column[trial]) for column in state]
    return items[0] if len(items) == 1 else f"({', '.join(items)})"
