"""Intervals with symbolic ends, and what conditions cut from a variable's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from loopwright_compiler.ir import build
from loopwright_compiler.ir.build import maximum, minimum
from loopwright_compiler.ir.expr import ONE, ZERO, Const, Expr, Op, Var
from loopwright_compiler.ir.walk import nodes


@dataclass(frozen=True, slots=True)
class Interval:
    """From `first` to `last`, both included. It is empty when `last` is the smaller."""

    first: Expr
    last: Expr

    @staticmethod
    def of_extent(extent: Expr) -> Interval:
        return Interval(ZERO, extent - 1)

    @property
    def extent(self) -> Expr:
        return self.last - self.first + 1


Box: TypeAlias = tuple[Interval, ...]
Ends: TypeAlias = tuple[Expr | None, Expr | None]
"""The least and the greatest value. None stands for no bound."""


def solve(condition: Expr, atom: Expr) -> Ends:
    """The bound that a linear inequality puts on `atom`, which must not appear inside another of its terms."""
    match condition:
        case Op("nonneg", (expr,)) if coefficient := build.coefficient_of(expr, atom):
            rest = expr - atom * coefficient
            if not (isinstance(atom, Var) and atom in rest.variables):
                return (-(rest // coefficient), None) if coefficient > 0 else (None, rest // -coefficient)
    return None, None


def narrowed(span: Interval, variable: Var, conditions: Sequence[Expr]) -> Interval:
    first, last = span.first, span.last
    for condition in [part for whole in conditions for part in _as_inequalities(whole)]:
        least, greatest = solve(condition, variable)
        first = first if least is None else maximum(first, least)
        last = last if greatest is None else minimum(last, greatest)
    for condition in conditions:
        match condition:
            case Op("invert", (Op("eq", (left, right)),)) if left.dtype.is_integer:
                excluded = variable - (left - right)
                first, last = first + int(first is excluded), last - int(last is excluded)
        for offset, period, residues in _periodic(condition, variable):
            # An end whose residue is ruled out moves inward to the nearest that is not.
            ahead, behind = (first + offset) % period, (last + offset) % period
            forward = build.select(
                ahead > residues.last, period - ahead + residues.first, maximum(residues.first - ahead, 0)
            )
            back = build.select(
                behind < residues.first, period + behind - residues.last, maximum(behind - residues.last, 0)
            )
            first, last = first + build.select(period > 0, forward, ZERO), last - build.select(period > 0, back, ZERO)
    return Interval(first, last)


def _as_inequalities(condition: Expr) -> tuple[Expr, ...]:
    match condition:
        case Op("eq", (left, right)) if left.dtype.is_integer:
            return left <= right, left >= right
    return (condition,)


def _periodic(condition: Expr, variable: Var) -> Iterator[tuple[Expr, Expr, Interval]]:
    """Offsets, periods and the intervals in which the condition keeps `(variable + offset) % period`, if positive."""
    for atom in nodes([condition]):
        match atom:
            case Op("mod", (dividend, period)) if variable not in period.variables:
                pass
            case _:
                continue
        # A digit further up, as in `i // 4 % 2`, stands for a run of residues.
        run: Expr = ONE
        match dividend:
            case Op("floordiv", (inner, Const(size))):
                dividend, run = inner, Const(size)
        residues = Interval.of_extent(period)
        match condition:
            case Op("invert", (Op("eq", (left, value)),)) if left is atom:
                allowed = Interval(residues.first + int(value is ZERO), residues.last - int(value is residues.last))
            case _:
                ends = [solve(part, atom) for part in _as_inequalities(condition)]
                firsts, lasts = [[limit for end in ends if (limit := end[side]) is not None] for side in (0, 1)]
                allowed = Interval(maximum(residues.first, *firsts), minimum(residues.last, *lasts))
        offset = dividend - variable
        if allowed != residues and all(variable not in e.variables for e in (offset, allowed.first, allowed.last)):
            yield offset, period * run, Interval(allowed.first * run, (allowed.last + 1) * run - 1)
