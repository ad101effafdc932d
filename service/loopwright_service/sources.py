"""Operator texts, read once each: the same few come back in request after request."""

from collections.abc import Collection
from functools import lru_cache
from typing import Final, TypeAlias

from loopwright_compiler import Problem, specialize, translate_schedule
from loopwright_compiler.depth import deep_recursion
from loopwright_compiler.ir.expr import TRUE, Const, Expr
from loopwright_compiler.ir.walk import nodes, substitute
from loopwright_compiler.language import tree
from loopwright_compiler.language.parser import parse_and_rename
from loopwright_compiler.language.tree import Operator
from loopwright_compiler.language.walk import post_order
from loopwright_runtime.errors import OperatorError
from loopwright_store import Key, KeySize
from loopwright_store import Operator as StoredOperator
from loopwright_store.key import bounds

_Sizes: TypeAlias = tuple[tuple[str, KeySize], ...]


_read: Final = lru_cache(maxsize=256)(parse_and_rename)


def parse(source: str) -> Operator:
    return _read(source)[0]


def stored(source: str) -> StoredOperator:
    operator, canonical_source = _read(source)
    return StoredOperator(operator.id, operator.name, source, canonical_source)


def specialized(source: str, key: Key) -> Problem:
    """Raises OperatorError unless the key has all the operator's sizes, and some of them are sound."""
    problem = _specialized(source, tuple(key.sizes.items()), key.constant, key.numerics)
    problem.require_all_sizes()
    _ = problem.largest
    return problem


def require_accepted(source: str, key: Key) -> None:
    """As `specialized`, for sizes within a range that was tuned. Sound ones take a small fraction of the time."""
    with_defaults = [each.size.name for each in parse(source).sizes if each.default is not None]
    fixed = tuple((name, key.sizes[name]) for name in with_defaults)
    conditions = None if key.ranged else _conditions(source, fixed)
    if conditions is None or any(_fails(condition, key) for condition in conditions):
        specialized(source, key)


def sizes_in(operator: Operator, inputs: Collection[str]) -> frozenset[str]:
    """The sizes that the shapes of these inputs depend on."""
    extents = (extent for tensor in operator.inputs if tensor.name in inputs for extent in tensor.shape)
    return frozenset(node.name for node in post_order(extents) if isinstance(node, tree.Size))


@lru_cache(maxsize=256)
def _specialized(source: str, sizes: _Sizes, constant: tuple[str, ...], numerics: str) -> Problem:
    return specialize(parse(source), dict(sizes), constant, numerics)


@lru_cache(maxsize=256)
def _conditions(source: str, sizes: _Sizes) -> list[Expr] | None:
    """What the operator demands of the other sizes. None if it cannot say until more are fixed."""
    try:
        pipeline = specialize(parse(source), dict(sizes)).pipeline
    except OperatorError:
        return None
    given = {size >= 0 for size in pipeline.sizes}
    conditions = [need.condition for need in pipeline.requirements if need.condition not in given]
    # Those in floating point guard against overflow, which the top of the range has ruled out.
    return [each for each in conditions if not any(node.dtype.is_float for node in nodes([each]))]


@deep_recursion()
def _fails(condition: Expr, key: Key) -> bool:
    values = {size: Const(bounds(key.sizes[size.label])[0]) for size in condition.variables}
    return substitute(condition, values) is not TRUE


@lru_cache(maxsize=4096)
def in_names_of(source: str, schedule: str) -> str:
    """A stored schedule, with the names that this text gives to its stages and loops."""
    return translate_schedule(schedule, parse(stored(source).canonical_source), parse(source))
