"""Unrolls two kinds of loops that the schedule left.

An array gets registers only if its every index is constant, so the loops that index a thread's small arrays go. So do
short innermost loops: ptxas leaves those with long bodies, and then cannot load for one step while it computes another.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from math import inf
from typing import Final

from loopwright_compiler.codegen.gpu.accesses import accesses, all_nodes
from loopwright_compiler.ir import build, stmt
from loopwright_compiler.ir.expr import Buffer, Const, Fold, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.stmt import Allocate, AllReduce, Barrier, For, Lanes, Let, Stmt
from loopwright_compiler.lower.partition import weight
from loopwright_compiler.lower.tidy import facts_inside, map_inside, unroll
from loopwright_runtime.cuda.target import MOST_REGISTERS_PER_THREAD

_MOST_ADDED_OPERATIONS: Final = 8000
_MOST_SHORT_STEPS: Final = 16
_MOST_SHORT_OPERATIONS: Final = 3000


def unroll_further(root: Stmt, facts: Facts) -> Stmt:
    needed, limit = _marked(root, _indexing_loops(root, facts)), weight(root, facts) + _MOST_ADDED_OPERATIONS
    for wanted in (_with_short_loops(needed, facts), needed):
        if weight(wanted, facts) <= limit:
            return _unrolled(wanted, facts)
    return root


def _unrolled(statement: Stmt, facts: Facts) -> Stmt:
    """Leaves the other statements alone, which lowering has simplified already."""
    is_marked = isinstance(statement, For) and statement.kind == "unrolled"
    return unroll(statement, facts) if is_marked else map_inside(statement, facts, _unrolled)


def _marked(statement: Stmt, loops: Mapping[Var, float]) -> Stmt:
    statement = stmt.map_children(statement, lambda child: _marked(child, loops))
    if isinstance(statement, For) and statement.variable in loops:
        return replace(statement, kind="unrolled", most_steps=loops[statement.variable])
    return statement


def _with_short_loops(statement: Stmt, facts: Facts) -> Stmt:
    statement = map_inside(statement, facts, _with_short_loops)
    if not isinstance(statement, For) or not isinstance(steps := statement.stop - statement.start, Const):
        return statement
    marked = replace(statement, kind="unrolled", most_steps=steps.value)
    is_short = _steps(marked) <= _MOST_SHORT_STEPS and weight(marked, facts) <= _MOST_SHORT_OPERATIONS
    return marked if is_short and not any(isinstance(node, Fold) for node in all_nodes(marked)) else statement


def _steps(statement: Stmt) -> float:
    """How often its innermost statements run. Infinite if it has a loop that stays, or if threads meet in it."""
    inner = max(map(_steps, stmt.children(statement)), default=1)
    if isinstance(statement, For):
        return inner * statement.most_steps if statement.kind == "unrolled" else inf
    return inf if isinstance(statement, Barrier | AllReduce) else inner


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
