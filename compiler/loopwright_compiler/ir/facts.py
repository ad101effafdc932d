"""What is known about indices at one place in a program, and what follows from it."""

from __future__ import annotations

from collections.abc import Iterable
from math import gcd, inf
from typing import Final

from loopwright_compiler.ir.build import conjuncts, linear_parts, sorted_terms
from loopwright_compiler.ir.expr import VAST_ARITHMETIC, Const, Expr, Op, Terms, Var, refuse_vast
from loopwright_compiler.language import effort
from loopwright_runtime.errors import OperatorError

_STEPS_PER_QUESTION: Final = 400


class Facts:
    """An immutable set of constant limits on linear forms.

    A question is answered by eliminating its atoms from the latest to the earliest, each through the facts in which
    it is the latest atom, or through its own structure. Answers are always sound, and not always the best.
    """

    def __init__(self) -> None:
        # The greatest value of each form, filed under its latest atom and the sign of that atom's coefficient.
        self._ceilings: dict[tuple[Expr, bool], dict[Terms, int]] = {}
        self._answers: dict[Terms, float] = {}
        self._extensions: dict[Expr, Facts] = {}
        self._loops: dict[tuple[Var, Expr, Expr], Facts] = {}
        self._steps = 0
        self.simplified: dict[Expr, Expr] = {}

    def copy(self) -> Facts:
        """The same facts, without the answers and extensions that they have gathered, which take up memory."""
        facts = Facts()
        facts._ceilings = dict(self._ceilings)
        return facts

    def assume(self, *conditions: Expr) -> Facts:
        facts = self
        for condition in conditions:
            if condition not in facts._extensions:
                facts._extensions[condition] = facts._extended(condition)
            facts = facts._extensions[condition]
        return facts

    def inside(self, variable: Var, start: Expr, stop: Expr) -> Facts:
        """The facts within `for variable in range(start, stop)`."""
        key = variable, start, stop
        if key not in self._loops:
            self._loops[key] = self.assume((variable >= start) & (variable < stop))
        return self._loops[key]

    def upper(self, expr: Expr) -> float:
        """An integer that `expr` never exceeds, or infinity."""
        terms, offset = linear_parts(expr)
        self._steps = 0
        return self._ceiling(terms) + offset

    def lower(self, expr: Expr) -> float:
        terms, offset = linear_parts(expr)
        self._steps = 0
        return offset - self._ceiling(_scaled(terms, -1))

    def at_most(self, left: Expr, right: Expr) -> bool:
        return left is right or self.upper(left - right) <= 0

    def _extended(self, condition: Expr) -> Facts:
        facts = self.copy()
        for part in conjuncts(condition):
            for expr in facts._nonnegatives(part):
                terms, offset = linear_parts(expr)
                facts._record(_scaled(terms, -1), offset)
        return self if facts._ceilings == self._ceilings else facts

    def _nonnegatives(self, condition: Expr) -> list[Expr]:
        match condition:
            case Op("nonneg", (expr,)):
                return [expr]
            case Op("eq", (left, right)) if not condition.from_data and left.dtype.is_integer:
                return [left - right, right - left]
            case Op("invert", (Op("eq", (left, right)),)) if not condition.from_data and left.dtype.is_integer:
                return [side - 1 for side in (left - right, right - left) if self.lower(side) >= 0]
        return []

    def _record(self, terms: Terms, ceiling: int) -> None:
        self._answers = {}
        while terms:
            factor = gcd(*[coefficient for _, coefficient in terms])
            terms, ceiling = tuple([(atom, coefficient // factor) for atom, coefficient in terms]), ceiling // factor
            atom, coefficient = terms[-1]
            known = self._ceilings.get((atom, coefficient > 0), {})
            if ceiling >= known.get(terms, inf):
                return
            self._ceilings[atom, coefficient > 0] = known | {terms: ceiling}
            # What this says about the earlier atoms would be out of reach otherwise.
            opposite = ((atom, -1 if coefficient > 0 else 1),)
            slack = self._ceilings.get((atom, coefficient < 0), {}).get(opposite)
            if slack is None:
                return
            terms, ceiling = terms[:-1], ceiling + abs(coefficient) * slack

    def _ceiling(self, terms: Terms) -> float:
        if not terms:
            return 0
        answer = self._answers.get(terms)
        if answer is None:
            effort.check()
            self._steps += 1
            factor = gcd(*[coefficient for _, coefficient in terms])
            try:
                if factor > 1:
                    answer = factor * self._ceiling(tuple([(atom, c // factor) for atom, c in terms]))
                elif self._steps > _STEPS_PER_QUESTION and len(terms) > 1:
                    return sum(self._ceiling((term,)) for term in terms)
                else:
                    answer = self._eliminate(terms)
            except OverflowError:  # An integer that no float can hold has met an infinity.
                raise OperatorError(VAST_ARITHMETIC) from None
            refuse_vast(answer)
            self._answers[terms] = answer
        return answer

    def _eliminate(self, terms: Terms) -> float:
        rest, (atom, coefficient) = terms[:-1], terms[-1]
        best = inf
        for form, ceiling in self._ceilings.get((atom, coefficient > 0), {}).items():
            scale, times = abs(form[-1][1]), abs(coefficient)
            best = min(best, _floor(self._ceiling(_mixed(rest, scale, form[:-1], -times)) + times * ceiling, scale))
        if isinstance(atom, Op):
            best = min(best, self._by_structure(rest, atom, coefficient))
        return best

    def _by_structure(self, rest: Terms, atom: Op, coefficient: int) -> float:
        def replaced(value: Expr, scale: int = 1) -> float:
            terms, offset = linear_parts(value)
            return self._ceiling(_mixed(rest, scale, terms, coefficient)) + coefficient * offset

        match atom:
            case Op("min" | "max" as name, operands):
                pick = min if (name == "min") == (coefficient > 0) else max
                return pick([replaced(operand) for operand in operands])
            case Op("select", (_, then, otherwise)):
                return max(replaced(then), replaced(otherwise))
            case Op("floordiv", (dividend, Const(divisor))):
                relaxed = _floor(replaced(dividend if coefficient > 0 else dividend - (divisor - 1), divisor), divisor)
                return min(relaxed, self._ceiling(rest) + self._ceiling(((atom, coefficient),))) if rest else relaxed
            case Op("mod", (_, divisor)) if coefficient > 0 and self._range(divisor)[0] >= 1:
                return replaced(divisor - 1)
        lowest, highest = self._range_of_operation(atom)
        return self._ceiling(rest) + coefficient * (highest if coefficient > 0 else lowest)

    def _range(self, expr: Expr) -> tuple[float, float]:
        terms, offset = linear_parts(expr)
        return offset - self._ceiling(_scaled(terms, -1)), offset + self._ceiling(terms)

    def _range_of_operation(self, atom: Op) -> tuple[float, float]:
        match atom:
            case Op("mul", factors):
                return _range_of_product([self._range(factor) for factor in factors])
            case Op("floordiv", (dividend, divisor)):
                (lowest, highest), least_divisor = self._range(dividend), self._range(divisor)[0]
                if least_divisor >= 0:
                    scale = int(max(least_divisor, 1))
                    return _floor(min(lowest, 0), scale), _floor(max(highest, 0), scale)
            case Op("mod", (_, divisor)):
                lowest, highest = self._range(divisor)
                return min(lowest + 1, 0), max(highest - 1, 0)
            case Op("and", (_, Const(mask))) if mask >= 0:
                return 0, mask
            case Op("xor", (left, right)):
                return _range_of_xor(self._range(left), self._range(right))
            case Op("cast", (operand,)) if operand.dtype.is_integer and operand.dtype.bits <= 32:
                return operand.dtype.lowest, operand.dtype.highest
            case Op("fault"):
                return 0, 0
        return -inf, inf


def _floor(value: float, divisor: int) -> float:
    return value if value in (inf, -inf) else value // divisor


def _scaled(terms: Terms, factor: int) -> Terms:
    return tuple([(atom, coefficient * factor) for atom, coefficient in terms])


def _mixed(first: Terms, first_factor: int, second: Terms, second_factor: int) -> Terms:
    if not second:
        return first if first_factor == 1 else _scaled(first, first_factor)
    coefficients = {atom: coefficient * first_factor for atom, coefficient in first}
    for atom, coefficient in second:
        coefficients[atom] = coefficients.get(atom, 0) + coefficient * second_factor
    return sorted_terms(coefficients)


def _range_of_xor(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    """The greater operand keeps the bits that the lesser does not reach."""
    lesser, greater = sorted([first[1], second[1]])
    if min(first[0], second[0], lesser) < 0:
        return -inf, inf
    return 0, inf if greater == inf else int(greater) | (1 << int(lesser).bit_length()) - 1


def _range_of_product(ranges: Iterable[tuple[float, float]]) -> tuple[float, float]:
    lowest: float = 1
    highest: float = 1
    for ends in ranges:
        corners = [a * b if a and b else 0 for a in (lowest, highest) for b in ends]
        lowest, highest = min(corners), max(corners)
    return lowest, highest
