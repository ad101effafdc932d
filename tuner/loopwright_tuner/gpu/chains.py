"""Finds attention: a product of 16-bit matrices, a softmax along its rows, and a second product of the weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final, Literal, TypeAlias

from loopwright_compiler.ir.expr import Load, Var
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.schedule.softmax import softmax_in
from loopwright_compiler.schedule.state import Schedule
from loopwright_tuner.gpu.products import Product, is_rectangular, narrowing_stages, product_over
from loopwright_tuner.gpu.reads import length_of
from loopwright_tuner.rehearsal import Rehearsal
from loopwright_tuner.structure import Graph, Profile

Roles: TypeAlias = dict[Literal["query", "key"], Var]

_FEWEST_QUERIES: Final = 5
_INSTRUCTIONS_OF_A_MASK: Final = 16


@dataclass(frozen=True, slots=True, eq=False)
class Chain:
    """`scores` and `mixing` are the two products, once the `steps` have fused each with what follows it.

    `members` are all the stages from the first up to the second, as `graph` has them once `top` is taken in blocks.
    """

    steps: tuple[str, ...]
    graph: Graph
    scores: Product
    mixing: Product
    top: str
    members: dict[str, Roles]


def chain_ending_in(schedule: Schedule, name: str) -> Chain | None:
    rehearsal = Rehearsal(schedule)
    if not _narrow(rehearsal, name):
        return None
    host = rehearsal.absorb(name)
    if (softmax := softmax_in(rehearsal.schedule, rehearsal.schedule.plans[host])) is None:
        return None
    if (first := _product_behind(rehearsal, softmax.top)) is None or not _narrow(rehearsal, first):
        return None
    first = rehearsal.absorb(first)
    _inline_masks(rehearsal, first, host)
    if (graph := rehearsal.online(host, softmax.top)) is None:
        return None
    mixing = _mixing(graph, graph.profiles[host], softmax.rows)
    between = _between(graph, first, host)
    if mixing is None or any(graph.profiles[name].stage.buffers[0] in mixing.right.value.buffers for name in between):
        return None
    if (members := _roles(graph, mixing, between)) is None or len(members[first]) < 2:
        return None
    scores = product_over(graph, graph.profiles[first], (members[first]["query"],), (members[first]["key"],))
    if scores is None or len(scores.terms) > 1 or not is_rectangular(scores.profile):
        return None
    return Chain(tuple(rehearsal.steps), graph, scores, mixing, softmax.top, members)


def _narrow(rehearsal: Rehearsal, name: str) -> bool:
    graph = rehearsal.graph
    hiding = narrowing_stages(graph, graph.profiles[name])
    for stage in hiding or ():
        rehearsal.apply(f"{stage}.inline()")
    return hiding is not None


def _product_behind(rehearsal: Rehearsal, top: str) -> str | None:
    """The first reduction with as many points as the maximum has terms, looking back through pointwise stages."""
    graph = rehearsal.graph
    waiting, rank = [graph.profiles[top]], len(graph.profiles[top].extents)
    for profile in waiting:
        for maker in [graph.makers[access.buffer] for access in profile.accesses if access.buffer in graph.makers]:
            if maker.lengths and len(maker.stage.axes) == rank:
                return maker.stage.name
            waiting += [] if maker.lengths or maker in waiting else [maker]
    return None


def _between(graph: Graph, first: str, host: str) -> list[str]:
    """The first stage and those that it feeds, short of the host and its readers. Each comes after its own readers."""
    fed, names = set(graph.profiles[first].stage.buffers), [first]
    for name, profile in reversed(graph.profiles.items()):
        if name != host and not fed.isdisjoint(profile.stage.reads):
            fed.update(profile.stage.buffers)
            names.insert(0, name)
    return names


def _inline_masks(rehearsal: Rehearsal, first: str, host: str) -> None:
    """A mask or a bias that is quick to work out would otherwise be stored for every pair of a query and a key."""
    for name in rehearsal.graph.profiles:
        graph = rehearsal.graph
        profile, between = graph.profiles[name], _between(graph, first, host)
        factors = graph.profiles[first].stage.reduction
        assert factors is not None
        is_operand = not factors.terms[0].buffers.isdisjoint(profile.stage.buffers)
        is_light = not (profile.lengths or profile.stage.results) and profile.work <= _INSTRUCTIONS_OF_A_MASK
        is_inside = all(reader.stage.name in between for reader in graph.readers(profile))
        if is_light and is_inside and not is_operand and name not in between:
            rehearsal.apply(f"{name}.inline()")


def _mixing(graph: Graph, host: Profile, rows: tuple[object, ...]) -> Product | None:
    """The queries are the longest of the softmax's axes that the values do not change with."""
    reduction, columns = host.stage.reduction, tuple([axis for axis in host.stage.axes if axis not in rows])
    assert reduction is not None
    if len(columns) != 1 or any(part.from_data for part in (*reduction.extents, *reduction.conditions)):
        return None
    if any(columns[0] in part.variables for part in (*reduction.extents, *reduction.conditions)):
        return None
    queries = sorted([axis for axis in host.stage.axes if axis in rows], key=lambda axis: length_of(host, axis))
    products = [
        product_over(graph, host, (axis,), columns) for axis in queries if length_of(host, axis) >= _FEWEST_QUERIES
    ]
    return next((product for product in reversed(products) if product), None)


def _roles(graph: Graph, mixing: Product, between: list[str]) -> dict[str, Roles] | None:
    """Each stage's loops over queries and keys. None unless every thread would read only what it holds itself."""
    host = mixing.profile.stage.name
    roles: dict[str, Roles] = {host: {"query": mixing.left.side[0], "key": mixing.terms[0]}}
    for name in between:
        profile, found = graph.profiles[name], set[tuple[int, int | None]]()
        readers = [reader.stage for reader in graph.readers(profile)]
        if profile.stage.results or any(reader.name not in roles for reader in readers):
            return None
        for reader in readers:
            own = roles[reader.name]
            for load in nodes(reader.expressions):
                if isinstance(load, Load) and load.buffer in profile.stage.buffers:
                    places = {index: n for n, index in enumerate(load.children) if index.variables & {*own.values()}}
                    if own["query"] not in places or not places.keys() <= {*own.values()}:
                        return None
                    found.add((places[own["query"]], places.get(own["key"]) if "key" in own else None))
        if len(found) != 1:
            return None
        (query, key), axes = found.pop(), profile.stage.axes
        keys = [axes[key]] if key is not None else list(profile.lengths)
        if len(keys) > 1 or (key is not None and profile.lengths and name != between[-1]):
            return None
        roles[name] = {"query": axes[query], "key": keys[0]} if keys else {"query": axes[query]}
    return {name: roles[name] for name in between}
