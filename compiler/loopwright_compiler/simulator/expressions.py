"""Turns expressions into closures over a frame."""

from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Final

import numpy as np
from numpy import ndarray

from loopwright_compiler.ir.expr import FAULT_FLAG, Const, Expr, Fold, Load, Op, Reduction, Sum, Var
from loopwright_compiler.ir.folds import as_statement
from loopwright_compiler.ir.stmt import Stmt
from loopwright_compiler.language.tree import INDEX
from loopwright_compiler.simulator.frame import Evaluate, Execute, Frame, Value
from loopwright_compiler.simulator.memory import Memory
from loopwright_compiler.simulator.operations import function_of, scalar, wrapped

_SLOT: Final = Var(-1, "slot")
"""Which of a fold's accumulators belongs to the lane."""


def evaluator(roots: Sequence[Expr], executor: Callable[[Stmt], Execute]) -> Callable[[Frame], list[Value]]:
    """Evaluates the expressions of one statement, and each node that they share only once."""
    closures = list(map(_Closures(roots, executor).of, roots))

    def evaluate(frame: Frame) -> list[Value]:
        frame.known = {}
        return [closure(frame) for closure in closures]

    return evaluate


class _Closures:
    def __init__(self, roots: Sequence[Expr], executor: Callable[[Stmt], Execute]) -> None:
        self._executor = executor
        self._done: dict[Expr, Evaluate] = {}
        self._folds: dict[Reduction, Evaluate] = {}
        self._uses: Counter[Expr] = Counter()
        pending = list(roots)
        while pending:
            node = pending.pop()
            self._uses[node] += 1
            if self._uses[node] == 1 and not isinstance(node, Fold):
                pending += node.children

    def of(self, node: Expr) -> Evaluate:
        if node not in self._done:
            closure = self._new(node)
            is_shared = node.children and self._uses[node] > 1 and not isinstance(node, Fold)
            self._done[node] = _remembering(node, closure) if is_shared else closure
        return self._done[node]

    def _new(self, node: Expr) -> Evaluate:
        match node:
            case Var():
                return itemgetter(node)
            case Const(value):
                constant = scalar(value, node.dtype)
                return lambda _: constant
            case Sum():
                return self._sum(node)
            case Load():
                return self._load(node)
            case Fold(reduction, item):
                if reduction not in self._folds:
                    self._folds[reduction] = self._fold(reduction)
                fold = self._folds[reduction]
                return _remembering(node, lambda frame: fold(frame)[item])
            case Op("select"):
                return self._select(node)
            case Op("fault"):
                return _fault(scalar(0, node.dtype))
            case Op():
                return self._operation(node)
        raise TypeError(f"{node} is not an expression")

    def _sum(self, node: Sum) -> Evaluate:
        terms, constant = [(self.of(atom), wrapped(factor)) for atom, factor in node.terms], node.constant

        def add(frame: Frame) -> Value:
            uniform, varying = constant, None
            for atom, factor in terms:
                value = atom(frame) if factor == 1 else atom(frame) * factor
                if type(value) is int:
                    uniform += value
                else:
                    varying = value if varying is None else varying + value
            if varying is None:
                return wrapped(uniform)
            return varying + wrapped(uniform) if uniform else varying

        return add

    def _load(self, node: Load) -> Evaluate:
        buffer, indices = node.buffer, list(map(self.of, node.children))

        def load(frame: Frame) -> Value:
            return frame.memories[buffer].load(frame, [index(frame) for index in indices])

        def load_index(frame: Frame) -> Value:
            value = load(frame)
            return value if type(value) is ndarray else int(value)

        return load_index if node.dtype is INDEX else load

    def _operation(self, node: Op) -> Evaluate:
        function, operands = function_of(node), list(map(self.of, node.children))
        first, last = operands[0], operands[-1]
        if len(operands) == 1:
            return lambda frame: function(first(frame))
        if len(operands) == 2:
            return lambda frame: function(first(frame), last(frame))
        return lambda frame: function(*[operand(frame) for operand in operands])

    def _select(self, node: Op) -> Evaluate:
        condition, then, otherwise = map(self.of, node.children)
        is_harmless = not any(branch.buffers for branch in node.children[1:])
        kind = node.dtype.numpy

        def select(frame: Frame) -> Value:
            holds = condition(frame)
            if type(holds) is not ndarray:
                return then(frame) if holds else otherwise(frame)
            count = np.count_nonzero(holds)
            if count in (0, frame.size):
                return then(frame) if count else otherwise(frame)
            if is_harmless:
                return np.where(holds, then(frame), otherwise(frame))
            result = np.empty(frame.size, kind)
            for lanes, branch in ((holds.nonzero()[0], then), ((~holds).nonzero()[0], otherwise)):
                inner = frame.pick(lanes)
                inner.is_branch = True
                result[lanes] = branch(inner)
            return result

        return select

    def _fold(self, reduction: Reduction) -> Evaluate:
        """Gives all the reduction's values, and remembers them for the statement's other uses."""
        statement, buffers = as_statement(reduction, (_SLOT,))
        run, items = self._executor(statement), [Fold(reduction, item) for item in range(len(buffers))]

        def fold(frame: Frame) -> list[Value]:
            inner = Frame(frame.memories, frame.size, frame)
            inner[_SLOT] = np.arange(frame.size) if frame.size > 1 else 0
            frame.memories.update({buffer: Memory.fresh(buffer, (frame.size,)) for buffer in buffers})
            for buffer in buffers if frame.trail else ():
                frame.memories[buffer].marks = np.zeros(frame.size, np.uint64)
            run(inner)
            states = [(frame.memories.pop(buffer).data, buffer.dtype) for buffer in buffers]
            values = [state if frame.size > 1 else scalar(state[0], dtype) for state, dtype in states]
            frame.known.update(zip(items, values, strict=True))
            return values

        return fold


def _remembering(node: Expr, closure: Evaluate) -> Evaluate:
    def remember(frame: Frame) -> Value:
        value = frame.recall(node) if frame.is_branch else frame.known.get(node)
        if value is None:
            value = frame.known[node] = closure(frame)
        return value

    return remember


def _fault(zero: Value) -> Evaluate:
    def fault(frame: Frame) -> Value:
        frame.memories[FAULT_FLAG].data[0] = 1
        return zero

    return fault
