"""Limits on the typed tree, so that a short text cannot make a later pass run out of stack, time or memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from loopwright_compiler.language import tree
from loopwright_compiler.language.messages import Located, error
from loopwright_compiler.language.walk import children, post_order
from loopwright_runtime.dtypes import BOOL

MAX_DEPTH: Final = 1000
"""The most nodes on a path down from a stage's value, a dimension or an assertion, with named sizes written out."""

MAX_NODES: Final = 200_000
"""The most nodes in an operator, counting a shared one each time that it is used."""

MAX_DEGREE: Final = 64
"""The most sizes and variables in one product. Past that, a value of 2 already overflows."""

MAX_NESTING: Final = 100
"""The most expressions inside one another. The links of a chain (`a + b + c`, `a if p else b if q else c`) are free."""

MAX_RANK: Final = 32
"""The most dimensions of a tensor, and the most variables that are in scope at once."""

MAX_STAGES: Final = 256
"""The most statements that define a stage."""

MAX_PARAMETERS: Final = 256
"""The most parameters and sizes together."""

MAX_VALUES: Final = 64
"""The most values in a tuple."""


@dataclass(frozen=True, slots=True)
class _Measure:
    depth: int
    nodes: int
    degree: int
    only_sizes: bool


class Budget:
    """Measures the expressions of one operator as they are made."""

    def __init__(self) -> None:
        self._measures: dict[tree.Expr, _Measure] = {}
        self._nodes = 0

    def measure(self, roots: Sequence[tree.Expr], at: Located) -> None:
        """Checks the limits on single expressions."""
        for node in post_order(roots, skip=self._measures):
            measure = self._measures[node] = _measure(node, [self._measures[child] for child in children(node)])
            if measure.depth > MAX_DEPTH:
                raise error(at, f"this expression is over {MAX_DEPTH} operations deep; split it into several stages")
            if measure.degree > MAX_DEGREE:
                cause = f"this multiplies over {MAX_DEGREE} sizes or variables together, which cannot fit in 64 bits"
                raise error(at, f"{cause}; use a lower power, or cast to a float first")

    def admit(self, roots: Sequence[tree.Expr], at: Located) -> None:
        """Measures expressions, and counts them toward the limit on the whole operator."""
        self.measure(roots, at)
        self._nodes += sum(self._measures[root].nodes for root in roots)
        if self._nodes > MAX_NODES:
            cause = f"with its named sizes written out, the operator has over {MAX_NODES:,} operations"
            raise error(at, f"{cause}; simplify it, or pass a size as a parameter")

    def holds_only_sizes(self, measured: tree.Expr) -> bool:
        """Whether an expression is made of nothing but sizes, integers and conditions on them."""
        return self._measures[measured].only_sizes


def _measure(node: tree.Expr, parts: list[_Measure]) -> _Measure:
    return _Measure(
        depth=1 + max((part.depth for part in parts), default=0),
        nodes=1 + sum(part.nodes for part in parts),
        degree=_degree(node, [part.degree for part in parts]),
        only_sizes=node.dtype in (tree.INDEX, BOOL)
        and isinstance(node, tree.Constant | tree.Size | tree.Apply | tree.Cast | tree.Conditional)
        and all(part.only_sizes for part in parts),
    )


def _degree(node: tree.Expr, degrees: list[int]) -> int:
    if node.dtype != tree.INDEX:
        return 0
    match node:
        case tree.Constant():
            return 0
        case tree.Apply("mul"):
            return sum(degrees)
        case tree.Apply("pow", (_, tree.Constant(exponent))):
            return degrees[0] * int(exponent)
        case _:
            return max([1, *degrees])
