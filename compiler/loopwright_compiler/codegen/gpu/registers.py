"""Unrolls the loops that index a thread's small arrays. Only an array whose every index is constant gets registers."""

from collections import defaultdict
from dataclasses import replace
from math import inf
from typing import Final

from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import Buffer, Const, Expr, Load, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.stmt import Allocate, Copy, For, Lanes, Let, Stmt, Store
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.lower.partition import weight
from loopwright_compiler.lower.tidy import facts_inside, unroll
from loopwright_runtime.cuda.target import MOST_REGISTERS_PER_THREAD

_MOST_ADDED_OPERATIONS: Final = 8000


def accesses(root: Stmt) -> list[tuple[Buffer, tuple[Expr, ...]]]:
    """The elements that `root` reads or writes."""
    parts = list(stmt.statements(root))
    loads = [node for node in nodes([e for part in parts for e in stmt.expressions(part)]) if isinstance(node, Load)]
    writes = [write for part in parts if isinstance(part, Store) for write in part.writes]
    regions = [region for part in parts if isinstance(part, Copy) for region in (part.target, part.source)]
    return [
        *[(load.buffer, load.children) for load in loads],
        *[(write.buffer, write.indices) for write in writes],
        *[(region.buffer, region.element(step)) for region in regions for step in range(region.length)],
    ]


def promote_arrays(root: Stmt, facts: Facts) -> Stmt:
    loops = _indexing_loops(root, facts)
    if not loops:
        return root

    def marked(statement: Stmt) -> Stmt:
        statement = stmt.map_children(statement, marked)
        is_wanted = isinstance(statement, For) and statement.variable in loops
        return replace(statement, kind="unrolled", most_steps=loops[statement.variable]) if is_wanted else statement

    wanted = marked(root)
    return unroll(wanted, facts) if weight(wanted, facts) - weight(root, facts) <= _MOST_ADDED_OPERATIONS else root


def _indexing_loops(root: Stmt, facts: Facts) -> dict[Var, float]:
    """The variables of the loops to unroll, with the most steps that each takes."""
    arrays = {part.buffer for part in stmt.statements(root) if isinstance(part, Allocate) and _could_fit(part)}
    if not arrays:
        return {}
    steps, sources = dict[Var, float](), defaultdict[Var, set[Var]](set)
    _survey(root, facts, steps, sources)
    used = defaultdict[Buffer, set[Var]](set)
    for buffer, indices in accesses(root):
        if buffer in arrays:
            used[buffer].update(*[index.variables for index in indices])
    loops: dict[Var, float] = {}
    for variables in used.values():
        while more := set[Var]().union(*[sources[variable] for variable in variables]) - variables:
            variables |= more
        if all(steps.get(variable, inf) <= MOST_REGISTERS_PER_THREAD for variable in variables):
            loops |= {variable: steps[variable] for variable in variables}
    return loops


def _could_fit(allocate: Allocate) -> bool:
    count = build.product(allocate.shape)
    return allocate.scope == "local" and isinstance(count, Const) and count.value <= MOST_REGISTERS_PER_THREAD


def _survey(statement: Stmt, facts: Facts, steps: dict[Var, float], sources: dict[Var, set[Var]]) -> None:
    """Finds how many values each variable takes, and the variables that must be constant for it to be."""
    match statement:
        case For(variable, start, stop):
            steps[variable] = max(steps.get(variable, 0), min(facts.upper(stop - start), statement.most_steps))
            sources[variable] |= start.variables
        case Let(variable, value):
            steps[variable] = max(steps.get(variable, 0), inf if value.from_data else 1)
            sources[variable] |= value.variables
        case Lanes(variable, width):
            steps[variable] = width
    for child in stmt.children(statement):
        _survey(child, facts_inside(statement, facts), steps, sources)
