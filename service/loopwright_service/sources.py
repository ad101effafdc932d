"""Operator texts, read once each: the same few come back in request after request."""

from functools import lru_cache

from loopwright_compiler import Problem, specialize, translate_schedule
from loopwright_compiler.language import canonical_source, parse_operator
from loopwright_compiler.language.tree import Operator
from loopwright_store import Operator as StoredOperator


@lru_cache(maxsize=256)
def parse(source: str) -> Operator:
    return parse_operator(source)


@lru_cache(maxsize=256)
def stored(source: str) -> StoredOperator:
    operator = parse(source)
    return StoredOperator(operator.id, operator.name, source, canonical_source(source))


@lru_cache(maxsize=256)
def specialized(source: str, sizes: tuple[tuple[str, int], ...], constant: frozenset[str]) -> Problem:
    problem = specialize(parse(source), dict(sizes), sorted(constant))
    problem.require_all_sizes()
    return problem


@lru_cache(maxsize=1024)
def in_names_of(source: str, schedule: str) -> str:
    """A stored schedule, with the names that this text gives to its stages and loops."""
    return translate_schedule(schedule, parse(stored(source).canonical_source), parse(source))
