"""Turns the stores of an asynchronous fill into copies, each as long as neighbouring lanes allow."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Final, NamedTuple

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, TRUE, Const, Expr, Load, Op
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.stmt import (
    Copy,
    If,
    Lanes,
    Produce,
    Region,
    Stmt,
    Store,
    Write,
    block,
    children,
    statements,
    when,
)
from loopwright_compiler.ir.walk import substitute
from loopwright_compiler.lower.tidy import map_inside, tidy_at

_COPY_BYTES: Final = (16, 8, 4)


class _Element(NamedTuple):
    """The copy of one element, which happens if `guard` holds."""

    guard: Expr
    copy: Copy


def make_copies(root: Stmt, facts: Facts) -> Stmt:
    has_fills = any(map(_is_asynchronous, statements(root)))
    return _make_copies(root, facts) if has_fills else root


def _is_asynchronous(statement: Stmt) -> bool:
    return isinstance(statement, Produce) and statement.timing == "asynchronous"


def _make_copies(root: Stmt, facts: Facts) -> Stmt:
    return _as_copies(root, facts) if _is_asynchronous(root) else map_inside(root, facts, _make_copies)


def can_be_copies(fill: Stmt, lanes: Lanes | None = None) -> bool:
    """Whether all its stores move values unchanged, and enough bytes at a time where tiles are whole."""
    if not isinstance(fill, Store):
        return all(can_be_copies(child, fill if isinstance(fill, Lanes) else lanes) for child in children(fill))
    for write in fill.writes:
        copy, fewest = _as_copy(write), -(-min(_COPY_BYTES) // write.buffer.dtype.bytes)
        if copy is None or fewest > (lanes.width if lanes else 1):
            return False
        for region in (copy.target, copy.source) if lanes else ():
            assert lanes is not None
            run = [tuple([substitute(i, {lanes.variable: Const(n)}) for i in region.indices]) for n in range(fewest)]
            if not _follow_each_other(run):
                return False
    return True


def _as_copies(fill: Stmt, facts: Facts) -> Stmt:
    """`fill` reads only global memory, and writes only shared memory. What no copy can do stays a store."""
    if not isinstance(fill, Store | Lanes):
        return map_inside(fill, facts, _as_copies)
    elements: list[_Element] = []
    for guard, write in _writes(fill, TRUE, facts):
        if (copy := _as_copy(write)) is None:
            return fill
        elements.append(_Element(guard, copy))
    elements.sort(key=lambda element: element.copy.target.buffer.id)
    parts: list[Stmt] = []
    while elements:
        guard, first = elements[0]
        lengths = [size // first.target.buffer.dtype.bytes for size in _COPY_BYTES]
        length = next((n for n in lengths if 0 < n <= len(elements) and _are_adjacent(elements[:n])), None)
        if length is None:
            return fill
        target, source = [replace(region, length=length) for region in (first.target, first.source)]
        parts.append(when(guard, Copy(target, source, first.condition)))
        del elements[:length]
    return block(parts)


def _writes(statement: Stmt, guard: Expr, facts: Facts) -> Iterator[tuple[Expr, Write]]:
    """Each write of each lane, with the condition under which it happens."""
    match statement:
        case Store(writes):
            yield from [(guard, write) for write in writes]
        case Lanes(lane, width, count, body):
            for step in map(Const, range(width)):
                yield from _writes(tidy_at(when(step < count, body), {lane: step}, facts), guard, facts)
        case If(condition, then, otherwise):
            yield from _writes(then, build.select(guard, condition, FALSE), facts)
            yield from _writes(otherwise, build.select(guard, ~condition, FALSE), facts)
        case _:
            for child in children(statement):
                yield from _writes(child, guard, facts)


def load_or_zero(value: Expr) -> tuple[Load | None, Expr]:
    """If the value is a load where some condition holds and 0 elsewhere, those two."""
    zero = build.constant(0, value.dtype)
    conditions: list[Expr] = []
    while isinstance(value, Op) and value.name == "select" and zero in value.children[1:]:
        test, then, otherwise = value.children
        value, condition = (then, test) if otherwise is zero else (otherwise, ~test)
        conditions.append(condition)
    return value if isinstance(value, Load) else None, build.in_turn(conditions)


def _as_copy(write: Write) -> Copy | None:
    load, condition = load_or_zero(write.value)
    if load is None:
        return None
    return Copy(Region(write.buffer, write.indices, 1), Region(load.buffer, load.children, 1), condition)


def _are_adjacent(elements: list[_Element]) -> bool:
    kinds = {(guard, copy.condition, copy.target.buffer, copy.source.buffer) for guard, copy in elements}
    return (
        len(kinds) == 1
        and _follow_each_other([element.copy.target.indices for element in elements])
        and _follow_each_other([element.copy.source.indices for element in elements])
    )


def _follow_each_other(places: list[tuple[Expr, ...]]) -> bool:
    first, *rest = places
    return all(first and place == (*first[:-1], first[-1] + step) for step, place in enumerate(rest, 1))
