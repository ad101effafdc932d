"""Operator texts, read once each: the same few come back in request after request."""

from collections.abc import Collection
from functools import lru_cache
from typing import TypeAlias

from loopwright_compiler import Problem, specialize, translate_schedule
from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.expr import TRUE, Const
from loopwright_compiler.ir.walk import substituter
from loopwright_compiler.language import canonical_source, parse_operator, tree
from loopwright_compiler.language.tree import Operator
from loopwright_compiler.language.walk import post_order
from loopwright_runtime.errors import OperatorError
from loopwright_store import Key, KeySize
from loopwright_store import Operator as StoredOperator
from loopwright_store.key import bounds

_Sizes: TypeAlias = tuple[tuple[str, KeySize], ...]


@lru_cache(maxsize=256)
def parse(source: str) -> Operator:
    return parse_operator(source)


@lru_cache(maxsize=256)
def stored(source: str) -> StoredOperator:
    operator = parse(source)
    return StoredOperator(operator.id, operator.name, source, canonical_source(source))


def specialized(source: str, key: Key) -> Problem:
    """Raises OperatorError unless the key has all the operator's sizes, and some of them are sound."""
    problem = _specialized(source, tuple(key.sizes.items()), key.constant, key.numerics)
    problem.require_all_sizes()
    _ = problem.largest
    return problem


@deep_recursion()
def require_accepted(source: str, key: Key) -> None:
    """As `specialized`, but sound sizes are known from the operator's general conditions, in a fraction of the time."""
    with_defaults = [each.size.name for each in parse(source).sizes if each.default is not None]
    general = None if key.ranged else _general(source, tuple((name, key.sizes[name]) for name in with_defaults))
    if general is not None:
        there = substituter({size: Const(bounds(key.sizes[size.label])[0]) for size in general.pipeline.sizes})
        if all(there(need.condition) is TRUE for need in general.pipeline.requirements):
            return
    specialized(source, key)


def sizes_in(operator: Operator, inputs: Collection[str]) -> frozenset[str]:
    """The sizes that the shapes of these inputs depend on."""
    extents = (extent for tensor in operator.inputs if tensor.name in inputs for extent in tensor.shape)
    return frozenset(node.name for node in post_order(extents) if isinstance(node, tree.Size))


@lru_cache(maxsize=256)
def _specialized(source: str, sizes: _Sizes, constant: tuple[str, ...], numerics: str) -> Problem:
    return specialize(parse(source), dict(sizes), constant, numerics)


@lru_cache(maxsize=256)
def _general(source: str, sizes: _Sizes) -> Problem | None:
    """With only these sizes fixed. None if the operator needs more to be."""
    try:
        return specialize(parse(source), dict(sizes))
    except OperatorError:
        return None


@lru_cache(maxsize=1024)
def in_names_of(source: str, schedule: str) -> str:
    """A stored schedule, with the names that this text gives to its stages and loops."""
    return translate_schedule(schedule, parse(stored(source).canonical_source), parse(source))
