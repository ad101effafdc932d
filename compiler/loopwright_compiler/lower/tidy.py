"""Simplifies a nest with what is known at each statement, and unrolls its loops."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import ZERO, Const, Expr, Op, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.intrinsic import Intrinsic
from loopwright_compiler.ir.simplify import pinned, simplify
from loopwright_compiler.ir.stmt import (
    BLOCK_INDICES,
    NOTHING,
    THREAD_INDICES,
    For,
    If,
    Lanes,
    Launch,
    Let,
    Stmt,
    block,
    is_nothing,
    map_children,
    map_expressions,
    when,
)
from loopwright_compiler.ir.walk import rewriter, substituter


def facts_inside(statement: Stmt, facts: Facts) -> Facts:
    """What holds in an intrinsic, or in the body of any statement but an `If`."""
    match statement:
        case For(variable, start, stop):
            return facts.inside(variable, start, stop)
        case Lanes(variable, width, count):
            return facts.inside(variable, ZERO, count if isinstance(count, Const) else build.minimum(count, width))
        case Let(variable, _, stop):
            return facts.inside(variable, ZERO, stop)
        case Launch(grid, threads):
            for index, extent in zip((*BLOCK_INDICES, *THREAD_INDICES), (*grid, *threads), strict=True):
                facts = facts.inside(index, ZERO, extent)
        case Intrinsic():
            for variable, steps in statement.own_variables.items():
                facts = facts.inside(variable, ZERO, Const(steps))
    return facts


def map_inside(statement: Stmt, facts: Facts, change: Callable[[Stmt, Facts], Stmt]) -> Stmt:
    """Changes each child, given what holds there."""
    if isinstance(statement, If):
        condition, otherwise = statement.condition, statement.otherwise
        skipped = otherwise if is_nothing(otherwise) else change(otherwise, facts.assume(~condition))
        return when(condition, change(statement.then, facts.assume(condition)), skipped)
    inner = facts_inside(statement, facts)
    return map_children(statement, lambda child: change(child, inner))


def rewritten(root: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    return map_children(map_expressions(root, change), lambda child: rewritten(child, change))


def tidy(root: Stmt, facts: Facts) -> Stmt:
    return _Tidying({}, unrolls=False).visit(root, facts)


def tidy_at(root: Stmt, values: Mapping[Var, Expr], facts: Facts) -> Stmt:
    return _Tidying(dict(values), unrolls=False).visit(root, facts)


def unroll(root: Stmt, facts: Facts) -> Stmt:
    return _Tidying({}, unrolls=True).visit(root, facts)


class _Tidying:
    def __init__(self, values: dict[Var, Expr], *, unrolls: bool) -> None:
        self._values, self._unrolls = values, unrolls
        self._substitute = substituter(values)

    def _with(self, variable: Var, value: Expr) -> "_Tidying":
        return _Tidying({**self._values, variable: value}, unrolls=self._unrolls)

    def visit(self, statement: Stmt, facts: Facts) -> Stmt:
        if isinstance(statement, Intrinsic):
            facts = facts_inside(statement, facts)
        statement = map_expressions(statement, lambda expr: simplify(self._substitute(expr), facts))
        match statement:
            case If(Const(value), then, otherwise):
                return self.visit(then if value else otherwise, facts)
            case For(variable, start, stop, body, kind):
                start, stop = pinned(start, facts), pinned(stop, facts)
                longest = min(facts.upper(stop - start), statement.most_steps)
                if longest <= 1 or (kind == "unrolled" and self._unrolls):
                    steps = [start + step for step in range(int(max(longest, 0)))]
                    return block([self._step(variable, step, stop, body, facts) for step in steps])
                statement = replace(statement, start=start, stop=stop)
            case Lanes(variable, width, count, body):
                if facts.upper(count) <= 0:
                    return NOTHING
                statement = Lanes(variable, width, pinned(count, facts), body)
            case Let(variable, value, _, body):
                if isinstance(value, Const) or (
                    isinstance(value, Var) and value not in (*BLOCK_INDICES, *THREAD_INDICES)
                ):
                    return self._with(variable, value).visit(body, facts)
        return map_inside(statement, facts, self.visit)

    def _step(self, variable: Var, step: Expr, stop: Expr, body: Stmt, facts: Facts) -> Stmt:
        happens = simplify(step < stop, facts)
        return when(happens, self._with(variable, step).visit(body, facts.assume(happens)))


def fuse_multiply_adds(root: Stmt, facts: Facts) -> Stmt:
    """Done here, and not left to LLVM, so that the simulator and every target round alike."""

    def fuse(node: Expr) -> Expr:
        match node:
            case Op("add", (addend, Op("mul", factors)) | (Op("mul", factors), addend)) if node.dtype.is_float:
                return build.apply("fma", *factors, addend)
            case Op("sub", (addend, Op("mul", (left, right)))) if node.dtype.is_float:
                return build.apply("fma", -left, right, addend)
            case Op("sub", (Op("mul", factors), subtrahend)) if node.dtype.is_float:
                return build.apply("fma", *factors, -subtrahend)
        return node

    return rewritten(root, rewriter(fuse, lambda expr: expr.from_data))
