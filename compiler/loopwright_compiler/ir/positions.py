"""Where an element lies in row-major storage."""

from functools import lru_cache

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Const, Expr


@lru_cache(maxsize=4096)
def position_in(indices: tuple[Expr, ...], shape: tuple[Expr, ...]) -> Expr:
    terms: list[tuple[Expr, int]] = []
    symbolic, constant = list[Expr](), 1
    for index, extent in zip(indices[::-1], shape[::-1], strict=True):
        terms.append((build.product([index, *symbolic]) if symbolic else index, constant))
        if isinstance(extent, Const):
            constant *= extent.value
        else:
            symbolic.append(extent)
    return build.linear(terms)
