"""Finds attention by its structure: a weighted sum that can take its softmax online, and the stages of its scores."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from loopwright_compiler.ir.build import is_op
from loopwright_compiler.ir.expr import Load, Var
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.schedule.softmax import Softmax, softmax_in
from loopwright_compiler.schedule.state import Schedule
from loopwright_tuner.rehearsal import Rehearsal
from loopwright_tuner.structure import Access, Graph, Profile


@dataclass(frozen=True, slots=True)
class Member:
    """A stage that is computed for each block of keys, with its loops over queries and keys."""

    profile: Profile
    query: Var
    key: Var

    @property
    def name(self) -> str:
        return self.profile.stage.name

    @property
    def others(self) -> list[Var]:
        return [axis for axis in self.profile.stage.axes if axis is not self.query and axis is not self.key]

    @property
    def is_product(self) -> bool:
        """Whether it reduces over something other than the keys."""
        return bool(self.profile.lengths) and self.key not in self.profile.lengths


@dataclass(frozen=True, slots=True, eq=False)
class Attention:
    """The `steps` fuse each sum with what follows it. `graph` has the stages once the softmax is online too.

    The host's `column` is the axis that only the values have. `members` come after their readers.
    """

    steps: tuple[str, ...]
    graph: Graph
    softmax: Softmax
    host: Member
    column: Var | None
    members: tuple[Member, ...]

    @property
    def batch(self) -> list[Var]:
        return [axis for axis in self.host.others if axis is not self.column]

    @property
    def products(self) -> list[Member]:
        return [member for member in self.members if member.is_product]

    @property
    def stages(self) -> set[str]:
        return {self.host.name, *self.softmax.inlined, *[member.name for member in self.members]}

    @property
    def is_constant(self) -> bool:
        return self.host.profile.stage.buffers[0] in self.graph.constants

    def can_copy(self, member: Member, access: Access) -> bool:
        """Whether this is a product's plain read of the queries, the keys or the values, and its only one."""
        maker, profile = self.graph.makers.get(access.buffer), member.profile
        if maker and (maker.stage.name in self.stages or len(maker.stage.buffers) > 1):
            return False
        sides = {member.query, member.key, self.column} - {*profile.lengths}
        moving = [index.expr for index in access.indices if not index.expr.variables.isdisjoint(sides)]
        is_alone = sum(other.buffer is access.buffer for other in profile.accesses) == 1
        is_factor = access.variables >= {*profile.lengths} and len(moving) == 1 and moving[0] in sides
        return (
            is_alone and is_factor and not access.is_gathered and (member is not self.host or moving == [self.column])
        )

    @property
    def is_ragged(self) -> bool:
        """Whether a query may see only some of the blocks."""
        reduction = self.host.profile.stage.reduction
        assert reduction is not None
        bounds = [*reduction.extents, *[condition for condition in reduction.conditions if not condition.from_data]]
        return any(self.host.query in bound.variables for bound in bounds)


def attention_ending_in(schedule: Schedule, name: str) -> Attention | None:
    """`name` is the weighted sum."""
    if name not in schedule.plans or not _follows_exp(schedule, name):
        return None
    rehearsal = Rehearsal(schedule)
    host = rehearsal.absorb(name)
    if (softmax := softmax_in(rehearsal.schedule, rehearsal.schedule.plans[host])) is None:
        return None
    if (found := _around(rehearsal, softmax)) is None:
        return None
    for product in found.products:
        if product.name in rehearsal.schedule.plans:
            rehearsal.absorb(product.name)
    softmax = softmax_in(rehearsal.schedule, rehearsal.schedule.plans[host])
    return _around(rehearsal, softmax) if softmax else None


def _follows_exp(schedule: Schedule, name: str) -> bool:
    """A quick test, which spares most sums the rehearsal."""
    stage = schedule.plans[name].stage
    terms = [*stage.reduction.terms] if stage.reduction else []
    for plan in reversed(list(schedule.plans.values())):
        if not plan.stage.reduction and any(not term.buffers.isdisjoint(plan.stage.buffers) for term in terms):
            terms += plan.stage.values
    return any(is_op(node, "exp") for node in nodes(terms))


def _around(rehearsal: Rehearsal, softmax: Softmax) -> Attention | None:
    if (graph := rehearsal.online(softmax.host, softmax.top)) is None:
        return None
    profile = graph.profiles[softmax.host]
    (key,), axes = profile.lengths, profile.stage.axes
    columns = [axis for axis in axes if all(axis not in row.variables for row in softmax.rows)]
    if len(columns) > 1 or profile.lengths[key].from_data:
        return None
    for query in sorted([axis for axis in axes if axis in softmax.rows], key=lambda axis: -profile.extents[axis]):
        host = Member(profile, query, key)
        found = Attention(
            tuple(rehearsal.steps), graph, softmax, host, next(iter(columns), None), (*_members(graph, host, softmax),)
        )
        if {softmax.top, *softmax.sums, *softmax.weights} <= found.stages and _shares_keys(found):
            return found
    return None


def _members(graph: Graph, host: Member, softmax: Softmax) -> Iterator[Member]:
    """The stages that others among them alone read, each at its own query and key."""
    members = {host.name: host}
    for name, profile in graph.profiles.items():
        readers = [members.get(reader.stage.name) for reader in graph.readers(profile)]
        if name == host.name or profile.stage.results or not all(readers):
            continue
        places = {
            tuple([(n, index is reader.query) for n, index in enumerate(load.children) if index in moving])
            if all(index in moving or index.variables.isdisjoint(moving) for index in load.children)
            else ()
            for reader in filter(None, readers)
            for moving in [(reader.query, reader.key)]
            for load in nodes(reader.profile.stage.expressions)
            if isinstance(load, Load) and load.buffer in profile.stage.buffers
        }
        axes = [(profile.stage.axes[n], is_query) for n, is_query in places.pop()] if len(places) == 1 else []
        queries, keys = [[axis for axis, is_query in axes if is_query is wanted] for wanted in (True, False)]
        keys += profile.lengths if name == softmax.top or name in softmax.sums else ()
        if len(queries) == len(keys) == 1:
            yield members.setdefault(name, Member(profile, queries[0], keys[0]))


def _shares_keys(attention: Attention) -> bool:
    """Blocks pay if the scores are a product, and neighbouring queries use the same keys and values."""
    made = {buffer for member in attention.members for buffer in member.profile.stage.buffers}
    return bool(attention.products) and all(
        member.query not in access.variables
        for member in (attention.host, *attention.products)
        for access in member.profile.accesses
        if access.buffer not in made and access.variables >= {member.key, *member.profile.lengths}
        if member is not attention.host or attention.column in access.variables
    )
