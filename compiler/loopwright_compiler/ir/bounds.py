"""Symbolic bounds: the least and greatest value of an index over a set of iterations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from loopwright_compiler.ir import build
from loopwright_compiler.ir.build import cofactor, linear_parts, maximum, minimum
from loopwright_compiler.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Op, Sum, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Ends, Interval, narrowed
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.walk import substituter


class Iterations:
    """The points of nested ranges, outermost first, at which some conditions hold.

    Bounds are in terms of the other variables, about which `facts` speaks. They hold wherever there is a point at all.
    `nonempty` lists conditions on those variables that are necessary for that.
    """

    def __init__(self, ranges: Mapping[Var, Interval], facts: Facts, conditions: Iterable[Expr] = ()) -> None:
        self._given, self._outer = dict(ranges), facts
        self._conditions = [part for whole in conditions for part in build.clauses(whole) if not part.from_data]
        self._ranges = dict(ranges)
        self._inner_facts: Facts | None = None
        pending = [part for whole in self._conditions for part in build.conjuncts(whole)]
        for variable in reversed(self._given):
            own = [condition for condition in pending if variable in condition.variables]
            pending = [condition for condition in pending if variable not in condition.variables]
            span = self._ranges[variable] = narrowed(ranges[variable], variable, own)
            exists = span.first <= span.last
            if not exists.from_data:
                pending += [*build.conjuncts(exists)]
        self.nonempty = tuple(pending)

    @property
    def facts(self) -> Facts:
        """What holds at every point."""
        if self._inner_facts is None:
            spans = [(v >= span.first) & (v <= span.last) for v, span in self._given.items()]
            self._inner_facts = self._outer.assume(build.all_of([*spans, *self._conditions]))
        return self._inner_facts

    def bounds(self, expr: Expr, *, keep_data: bool = False) -> Ends:
        """Tensor values count as unbounded, unless `keep_data` lets those stay that are the same at every point."""
        return self._bound(expr, False, keep_data), self._bound(expr, True, keep_data)

    def highest(self, expr: Expr, *, keep_data: bool = False) -> Expr | None:
        return self._bound(expr, True, keep_data)

    def _bound(self, expr: Expr, upward: bool, keep_data: bool) -> Expr | None:
        if len(self._conditions) < 16 and (cases := self._by_cases(expr, upward, keep_data)):
            return self._simplified(_loosest(cases, upward))
        candidates = [self._eliminated(expr, upward, keep_data), self._by_digits(expr, upward, keep_data)]
        for condition in self._conditions:
            # A condition on the expression, or on some of its terms, bounds them outright. Going a variable at a time
            # may miss that.
            if build.is_op(condition, "nonneg"):
                shifted = expr + condition.children[0] if upward else expr - condition.children[0]
                if shifted.variables.isdisjoint(self._ranges) and not shifted.from_data:
                    candidates.append(shifted)
                elif self._operations(shifted) < self._operations(expr):
                    candidates.append(self._eliminated(shifted, upward, keep_data))
        return self._simplified(_tightest(candidates, upward))

    def _operations(self, expr: Expr) -> set[Expr]:
        """The terms that vary and are not plain variables."""
        atoms = [atom for atom, _ in linear_parts(expr)[0] if not isinstance(atom, Var)]
        return {atom for atom in atoms if not atom.variables.isdisjoint(self._ranges)}

    def _simplified(self, expr: Expr | None) -> Expr | None:
        return None if expr is None else simplify(expr, self._outer)

    def _by_cases(self, expr: Expr, upward: bool, keep_data: bool) -> list[Expr | None]:
        for atom, coefficient in linear_parts(expr)[0]:
            match atom:
                case Op("select", (test, then, otherwise)) if not test.variables.isdisjoint(self._ranges):
                    # A branch that no point takes has bounds too, which may lie anywhere.
                    known = simplify(test, self.facts)
                    return [
                        Iterations(self._given, self._outer, [*self._conditions, taken])._bound(
                            expr + (branch - atom) * coefficient, upward, keep_data
                        )
                        for branch, taken, never in ((then, test, FALSE), (otherwise, build.negate(test), TRUE))
                        if known is not never
                    ]
        return []

    def _by_digits(self, expr: Expr, upward: bool, keep_data: bool) -> Expr | None:
        """In `i + 1 - 2 * (i % 2)` the terms move together. Writing `i` as a quotient and a remainder shows how."""
        atoms = build.factors_in(expr)
        for atom in atoms:
            match atom:
                case Op("floordiv" | "mod", (Var() as whole, base)) if whole in atoms and whole in self._ranges:
                    if not base.variables.isdisjoint(self._ranges) or base.from_data or self.facts.lower(base) < 1:
                        continue
                    latest = max(variable.id for variable in self._ranges)
                    high, low = Var(latest + 1, "high"), Var(latest + 2, "low")
                    digits, span = substituter({whole: high * base + low}), self._ranges[whole]
                    ranges: dict[Var, Interval] = {}
                    for variable, other in self._ranges.items():
                        if variable is whole:
                            ranges[high] = Interval(span.first // base, span.last // base)
                            ranges[low] = Interval.of_extent(base)
                        else:
                            ranges[variable] = Interval(digits(other.first), digits(other.last))
                    space = Iterations(ranges, self._outer)
                    return space._eliminated(simplify(digits(expr), space.facts), upward, keep_data)
        return None

    def _eliminated(self, expr: Expr, upward: bool, keep_data: bool) -> Expr | None:
        result: Expr | None = expr
        for variable in reversed(self._ranges):
            if result is not None and variable in result.variables:
                result = _Elimination(self, variable, self._ranges[variable]).bound(result, upward)
        if result is not None and result.from_data and not keep_data:
            return _Elimination(self, None, None).bound(result, upward)
        return result


def _tightest(bounds: Iterable[Expr | None], upward: bool) -> Expr | None:
    known = [bound for bound in bounds if bound is not None]
    return (minimum if upward else maximum)(*known) if known else None


def _loosest(bounds: Sequence[Expr | None], upward: bool) -> Expr | None:
    known = [bound for bound in bounds if bound is not None]
    return (maximum if upward else minimum)(*known) if len(known) == len(bounds) else None


class _Elimination:
    """Bounds an expression over one variable's range or, with no variable, over all tensor values."""

    def __init__(self, iterations: Iterations, variable: Var | None, span: Interval | None) -> None:
        self._iterations, self._variable, self._span = iterations, variable, span
        self._done: dict[tuple[Expr, bool], Expr | None] = {}

    def _varies(self, expr: Expr) -> bool:
        return expr.from_data if self._variable is None else self._variable in expr.variables

    def _is_natural(self, expr: Expr) -> bool:
        return expr.value >= 0 if isinstance(expr, Const) else self._iterations.facts.lower(expr) >= 0

    def bound(self, expr: Expr, upward: bool) -> Expr | None:
        if not self._varies(expr):
            return expr
        if (expr, upward) not in self._done:
            self._done[expr, upward] = self._bound(expr, upward)
        return self._done[expr, upward]

    def _through(self, expr: Expr, upward: bool, rising: Callable[[Expr], Expr]) -> Expr | None:
        bound = self.bound(expr, upward)
        return None if bound is None else rising(bound)

    def _bound(self, expr: Expr, upward: bool) -> Expr | None:
        match expr:
            case Var() if self._span is not None:
                return self._span.last if upward else self._span.first
            case Sum():
                return self._sum(expr, upward)
            case Op("min" | "max" as name, operands):
                join = _tightest if (name == "min") == upward else _loosest
                return join([self.bound(operand, upward) for operand in operands], upward)
            case Op("select", (_, then, otherwise)):
                return _loosest([self.bound(then, upward), self.bound(otherwise, upward)], upward)
            case Op("mul", factors):
                return self._product(factors, upward)
            case Op("floordiv", (dividend, divisor)):
                return self._quotient(dividend, divisor, upward)
            case Op("mod", (dividend, divisor)):
                return self._remainder(dividend, divisor, upward)
            case Op("and", (_, Const(mask))) if mask >= 0:
                return Const(mask if upward else 0)
            case Op("and" | "or" | "xor" as name, (operand, Const(mask))):
                if name != "and" and mask < 0:
                    return self._flipped(name, operand, mask, upward)
                # Only the low bits change, so the value stays in its block.
                block = 1 << (~mask if mask < 0 else mask).bit_length()
                return self._through(operand, upward, lambda end: end // block * block + (block - 1) * upward)
            case Op("fault"):
                return ZERO
        return None

    def _flipped(self, name: str, operand: Expr, mask: int, upward: bool) -> Expr | None:
        return self.bound(~(~operand & ~mask) if name == "or" else ~(operand ^ ~mask), upward)

    def _sum(self, expr: Sum, upward: bool) -> Expr | None:
        varying = [(atom, coefficient) for atom, coefficient in expr.terms if self._varies(atom)]
        if len(varying) > 1 and (exact := self._factored(expr, varying, upward)) is not None:
            return exact
        extremes = [term for term in varying if build.is_op(term[0], "min") or build.is_op(term[0], "max")]
        if len(varying) > 1 and 0 < len(extremes) <= 4:
            # In `x + min(4, N - x)` the two ends of x cancel only inside the min.
            # Cases that must all be covered go first, so that each may then choose its own tightest bound.
            joins = {term: (build.is_op(term[0], "min") == (term[1] > 0)) == upward for term in reversed(extremes)}
            atom, coefficient = term = min(joins, key=joins.__getitem__)
            join = _tightest if joins[term] else _loosest
            return join([self.bound(expr + (case - atom) * coefficient, upward) for case in atom.children], upward)
        # Terms that all move one way reach their ends together.
        if len(varying) == 1 or self._variable is None or self._all_rise_or_all_fall(varying):
            return self._term_by_term(expr, upward)
        return _tightest([self._term_by_term(expr, upward), self._without_rounding(expr, varying, upward)], upward)

    def _all_rise_or_all_fall(self, varying: list[tuple[Expr, int]]) -> bool:
        assert self._variable is not None
        inner = [(atom.children[0] if build.is_op(atom, "floordiv") else atom, c) for atom, c in varying]
        slopes = [build.coefficient_of(expr, self._variable) * coefficient for expr, coefficient in inner]
        return all(slope > 0 for slope in slopes) or all(slope < 0 for slope in slopes)

    def _term_by_term(self, expr: Sum, upward: bool) -> Expr | None:
        parts: list[tuple[Expr, int]] = []
        for atom, coefficient in expr.terms:
            bound = self.bound(atom, upward == (coefficient > 0))
            if bound is None:
                return None
            parts.append((bound, coefficient))
        return build.linear(parts, expr.constant)

    def _factored(self, expr: Sum, varying: list[tuple[Expr, int]], upward: bool) -> Expr | None:
        """In `x * N - x` the terms pull apart, though the whole moves one way."""
        atom = varying[0][0]
        moving = next(filter(self._varies, atom.children)) if build.is_op(atom, "mul") else atom
        cofactors = [(cofactor(other, moving), coefficient) for other, coefficient in varying]
        fixed = [(factor, c) for factor, c in cofactors if factor is not None and not self._varies(factor)]
        if len(fixed) < len(varying) or self._variable is None:
            return None
        first, last = self.bound(moving, False), self.bound(moving, True)
        if first is None or last is None:
            return None
        slope, rest = build.linear(fixed), expr - build.linear(varying)
        if self._is_natural(slope) or self._is_natural(-slope):
            return rest + slope * (last if upward == self._is_natural(slope) else first)
        return _loosest([rest + slope * first, rest + slope * last], upward)

    def _without_rounding(self, expr: Sum, varying: list[tuple[Expr, int]], upward: bool) -> Expr | None:
        """In `x + 3 * ((N - x) // 3)`, the last value of a loop with a step, x cancels if the division is exact."""
        for atom, coefficient in reversed(varying):
            match atom:
                case Op("floordiv", (dividend, Const(divisor))) if not expr.from_data:
                    exact = dividend if upward == (coefficient > 0) else dividend - (divisor - 1)
                    scaled = self.bound((expr - atom * coefficient) * divisor + exact * coefficient, upward)
                    return None if scaled is None else (scaled + (0 if upward else divisor - 1)) // int(divisor)
        return None

    def _product(self, factors: tuple[Expr, ...], upward: bool) -> Expr | None:
        if all(self._is_natural(factor) for factor in factors):
            ends = [self.bound(factor, upward) for factor in factors]
            known = [end if upward else maximum(end, 0) for end in ends if end is not None]
            return build.product(known) if len(known) == len(ends) else None if upward else ZERO
        fixed = build.product([factor for factor in factors if not self._varies(factor)])
        corners = [fixed]
        for factor in filter(self._varies, factors):
            first, last = self.bound(factor, False), self.bound(factor, True)
            if first is None or last is None or len(corners) > 8:
                return None
            corners = [corner * end for corner in corners for end in (first, last)]
        return _loosest(corners, upward)

    def _quotient(self, dividend: Expr, divisor: Expr, upward: bool) -> Expr | None:
        if not self._varies(divisor) and self._is_natural(divisor):
            return self._through(dividend, upward, lambda end: end // divisor)
        first, last = self.bound(dividend, False), self.bound(dividend, True)
        if first is None or last is None:
            return None
        if not self._varies(divisor):
            return _loosest([first // divisor, last // divisor], upward)
        if self._is_natural(divisor):
            return maximum(last, 0) if upward else minimum(first, 0)
        return maximum(last, -first) if upward else minimum(first, -last)

    def _remainder(self, dividend: Expr, divisor: Expr, upward: bool) -> Expr | None:
        first, last = self.bound(dividend, False), self.bound(dividend, True)
        if self._is_natural(divisor):
            facts = self._iterations.facts
            known = first is not None and last is not None and not self._varies(divisor)
            if known and first is not None and last is not None:
                if simplify(first // divisor, facts) is simplify(last // divisor, facts):
                    return (last if upward else first) % divisor
                if upward and self._is_natural(dividend):
                    return minimum(last, maximum(divisor - 1, 0))
            if not upward:
                return ZERO
        return self._through(divisor, upward, lambda end: maximum(end - 1, 0) if upward else minimum(end + 1, 0))
