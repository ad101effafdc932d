"""A schedule as a chain of `if`, `elif` and `else` on sizes, and the part of the sizes that each branch serves."""

import ast
import itertools
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Final, TypeAlias

from loopwright_compiler.language.syntax import parse_text
from loopwright_compiler.language.tree import Position
from loopwright_compiler.schedule.state import refusal
from loopwright_compiler.schedule.syntax import Statement, position_of, statements_of
from loopwright_runtime.errors import ScheduleError

MOST_VARIANTS: Final = 16
ANY_SIZE: Final = (0, 2**63 - 1)

Box: TypeAlias = Mapping[str, tuple[int, int]]
"""The lowest and highest value of some sizes."""

_SWAPPED: Final = {ast.Lt: ast.Gt, ast.LtE: ast.GtE, ast.Gt: ast.Lt, ast.GtE: ast.LtE, ast.Eq: ast.Eq}
_CONDITION: Final = "a condition compares sizes with whole numbers, as in `M == 1` or `9 <= M <= 32 and L < 64`"


@dataclass(frozen=True, slots=True)
class Branch:
    """An `else`, or a schedule without variants, has no `bounds`."""

    bounds: Box
    steps: Sequence[Statement]
    at: Position

    @property
    def text(self) -> str:
        return "".join([f"{step}\n" for step in self.steps])


def parse_branches(text: str) -> list[Branch]:
    body = parse_text(text, ScheduleError).body
    branches: list[Branch] = []
    at = Position(1, 1)
    while chains := [node for node in body if isinstance(node, ast.If)]:
        chain, *others = chains
        if others or statements_of([node for node in body if node is not chain]):
            cause = "a schedule with variants is one chain of if, elif and else, with every step inside a branch"
            raise refusal(cause, position_of((others or chains)[0]))
        branches.append(Branch(_bounds(chain.test), statements_of(chain.body), position_of(chain.test)))
        body = chain.orelse
        if len(branches) + bool(body) > MOST_VARIANTS:
            raise refusal(f"a schedule may have at most {MOST_VARIANTS} variants; merge some", position_of(body[0]))
        if not body:
            return branches
        at = position_of(body[0])
    return [*branches, Branch({}, statements_of(body), at)]


def write_branches(branches: Iterable[tuple[Box, str]]) -> str:
    """One schedule from those of its variants. The first without bounds is the `else`, and ends it."""
    lines: list[str] = []
    for bounds, steps in branches:
        if not bounds and not lines:
            return steps
        head = f"{'elif' if lines else 'if'} {condition_text(bounds)}" if bounds else "else"
        lines += [f"{head}:\n", textwrap.indent(steps or "pass\n", "    ")]
        if not bounds:
            break
    return "".join(lines)


def condition_text(bounds: Box) -> str:
    def comparison(name: str, low: int, high: int) -> str:
        if low == high:
            return f"{name} == {low}"
        return f"{name} >= {low}" if high >= ANY_SIZE[1] else f"{low} <= {name} <= {high}"

    return " and ".join([comparison(name, *ends) for name, ends in bounds.items()])


def share_out(whole: Box, conditions: Iterable[Box]) -> tuple[list[Box | None], list[Box]]:
    """For each condition, the least box around the sizes that reach it and meet it, if any do; and those left over."""
    shares: list[Box | None] = []
    left = [whole]
    for bounds in conditions:
        taken = [part for box in left if (part := _overlap(box, bounds)) is not None]
        shares.append(hull(taken) if taken else None)
        left = [part for box in left for part in _without(box, bounds)]
    return shares, left


def hull(boxes: Sequence[Box]) -> Box:
    return {name: (min(box[name][0] for box in boxes), max(box[name][1] for box in boxes)) for name in boxes[0]}


def holds(bounds: Box, point: Mapping[str, int]) -> bool:
    return all(low <= point[name] <= high for name, (low, high) in bounds.items())


def _overlap(box: Box, bounds: Box) -> Box | None:
    both = {**box, **{name: (max(low, box[name][0]), min(high, box[name][1])) for name, (low, high) in bounds.items()}}
    return both if all(low <= high for low, high in both.values()) else None


def _without(box: Box, bounds: Box) -> Iterator[Box]:
    if (inside := _overlap(box, bounds)) is None:
        yield box
        return
    for name in bounds:
        for low, high in ((box[name][0], inside[name][0] - 1), (inside[name][1] + 1, box[name][1])):
            if low <= high:
                yield {**box, name: (low, high)}
        box = {**box, name: inside[name]}


def _bounds(test: ast.expr) -> Box:
    bounds: dict[str, tuple[int, int]] = {}
    for part in test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]:
        if not isinstance(part, ast.Compare):
            raise refusal(_CONDITION, position_of(part))
        for sides, relation in zip(itertools.pairwise([part.left, *part.comparators]), part.ops, strict=True):
            name, low, high = _limits(sides, type(relation))
            before = bounds.get(name, ANY_SIZE)
            bounds[name] = max(before[0], low), min(before[1], high)
    return bounds


def _limits(sides: tuple[ast.expr, ast.expr], relation: type[ast.cmpop]) -> tuple[str, int, int]:
    match sides:
        case ast.Constant(), ast.Name() if relation in _SWAPPED:
            return _limits(sides[::-1], _SWAPPED[relation])
        case ast.Name(name), ast.Constant(int() as number) if relation in _SWAPPED and not isinstance(number, bool):
            low = ANY_SIZE[0] if relation in (ast.Lt, ast.LtE) else number + (relation is ast.Gt)
            high = ANY_SIZE[1] if relation in (ast.Gt, ast.GtE) else number - (relation is ast.Lt)
            return name, low, high
    raise refusal(_CONDITION, position_of(sides[0]))
