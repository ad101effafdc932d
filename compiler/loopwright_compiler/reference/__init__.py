"""The reference evaluator: what an operator's results are, and how far a right kernel may stray from them.

It works in NumPy from the operator's tree, and shares nothing with lowering.
"""

from loopwright_compiler.reference.binding import size_value
from loopwright_compiler.reference.evaluator import Reference
from loopwright_compiler.reference.values import Array, Value, concatenate, distance
from loopwright_compiler.reference.whole import describe_mismatch, evaluate, find_mismatch, slabs

__all__ = [
    "Array",
    "Reference",
    "Value",
    "concatenate",
    "describe_mismatch",
    "distance",
    "evaluate",
    "find_mismatch",
    "size_value",
    "slabs",
]
