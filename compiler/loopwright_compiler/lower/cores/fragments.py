"""A local stage that is dealt out to a team: each thread stores only the elements that it holds.

Its located indices start with the lanes that hold the element. Those are proved to be the reader's own, and dropped.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from loopwright_compiler.ir.expr import ZERO, Buffer, Expr, Load, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Box, Interval
from loopwright_compiler.ir.matrix import ROW, TERM, Product
from loopwright_compiler.ir.simplify import simplify
from loopwright_compiler.ir.stmt import Let, Stmt, Store, expressions
from loopwright_compiler.ir.walk import nodes, substituter
from loopwright_compiler.lower.cores.teams import MEMBER, digits
from loopwright_compiler.lower.storage import Indices, relocated
from loopwright_compiler.lower.tidy import facts_inside, map_inside
from loopwright_compiler.schedule.state import Fuse, Layout, Plan, Relation, Split, refusal
from loopwright_runtime.errors import ScheduleError


@dataclass(frozen=True, slots=True)
class Fragment:
    """The first loops of `layout` tell threads apart. `lanes` are the values that they have in a thread."""

    plan: Plan
    layout: Layout
    lanes: tuple[Expr, ...]

    @staticmethod
    def of(plan: Plan, threads: int) -> "Fragment":
        at = plan.marks[plan.roles["rows"]].at
        if plan.layout:
            raise refusal(f"the team's threads hold {plan.name} as the hardware deals it out; remove its layout", at)
        kept, relations, lanes = list(plan.stage.axes), list[Relation](), dict[Var, Expr]()
        for role, loop in plan.roles.items():
            if loop in plan.reducing:
                continue
            if (whole := _axis_of(loop, plan)) not in kept:
                raise refusal(f"the rows and columns of the local {plan.name} must come from two of its axes", at)
            for digit in digits(role, threads):
                outer, inner = [Var(-n - 2 * len(relations), digit.label) for n in (1, 2)]
                relations.append(Split(whole, outer, inner, digit.radix, False, at))
                place = kept.index(whole)
                kept[place : place + 1] = [outer, inner] if digit.lane is None else [outer]
                lanes |= {} if digit.lane is None else {inner: digit.lane}
                whole = outer
        return Fragment(plan, Layout((*lanes, *kept), tuple(relations)), tuple(lanes.values()))


def from_origin(limits: Box, facts: Facts) -> Box:
    """A fragment starts where its readers' tiles do, even if its first rows or columns are never needed."""
    return tuple([Interval(ZERO, span.last) if facts.at_most(ZERO, span.first) else span for span in limits])


def _axis_of(loop: Var, plan: Plan) -> Var:
    for relation in reversed(plan.relations):
        if loop in relation.products and relation.sources:
            loop = relation.parts[-1] if isinstance(relation, Fuse) else relation.whole
    return loop


def own_elements(launch: Stmt, fragments: Mapping[Buffer, Fragment], facts: Facts) -> Stmt:
    def check(statement: Stmt, facts: Facts, named: dict[Var, Expr]) -> Stmt:
        if isinstance(statement, Product):
            inside = facts_inside(statement, facts)
            # The left operand is dealt out as the totals are, with its terms for their columns.
            holder = ROW // 16 * 32 + ROW % 8 * 4 + TERM // 2 % 4
            _require_own(_loads((statement.left,)), fragments, named, inside, holder)
            for load in _loads((statement.right,)):
                if load.buffer in fragments:
                    raise _elsewhere(fragments[load.buffer].plan, "only a product's rows can come from registers")
        else:
            writes = statement.writes if isinstance(statement, Store) else ()
            loads = [*_loads(expressions(statement)), *[Load(write.buffer, write.indices) for write in writes]]
            _require_own(loads, fragments, named, facts, MEMBER)
        if isinstance(statement, Let) and statement.value.variables == {MEMBER}:
            named = {**named, statement.variable: statement.value}
        return map_inside(statement, facts, lambda child, inner: check(child, inner, named))

    def stripped(buffer: Buffer, indices: Indices) -> Indices:
        return indices[len(fragments[buffer].lanes) :] if buffer in fragments else indices

    return relocated(check(launch, facts, {}), stripped) if fragments else launch


def _loads(exprs: tuple[Expr, ...]) -> list[Load]:
    return [node for node in nodes(exprs) if isinstance(node, Load)]


def _require_own(
    loads: list[Load], fragments: Mapping[Buffer, Fragment], named: Mapping[Var, Expr], facts: Facts, thread: Expr
) -> None:
    in_thread = substituter({MEMBER: thread})
    spelled = substituter(named)
    for load in loads:
        if fragment := fragments.get(load.buffer):
            for index, lane in zip(load.children, fragment.lanes, strict=False):
                place, own = simplify(index, facts), in_thread(lane)
                # A guard that leaves one lane turns its name into a constant, which says nothing of the thread's index.
                gaps = [spelled(place) - own, *[place - name for name, value in named.items() if value is own]]
                if all(simplify(gap, facts) is not ZERO for gap in gaps):
                    raise _elsewhere(fragment.plan, "a thread needs elements that another one holds")


def _elsewhere(plan: Plan, cause: str) -> ScheduleError:
    return refusal(
        f"{plan.name} lives in the registers of a team, and {cause}; distribute it and its readers over the same rows"
        f' and columns, in tiles that start at multiples of the instruction\'s, or use {plan.name}.store_in("shared")',
        plan.marks[plan.roles["rows"]].at,
    )
