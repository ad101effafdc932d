"""The operator language: text in, the typed tree of `tree` out."""

from loopwright_compiler.language.limits import MAX_DEPTH
from loopwright_compiler.language.parser import canonical_source, parse_operator

__all__ = ["MAX_DEPTH", "canonical_source", "parse_operator"]
