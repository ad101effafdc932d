"""Where elements lie in memory, and how an index varies across vector lanes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from loopwright_compiler.codegen.memory import Mask
from loopwright_compiler.codegen.text import Value
from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Expr, Var
from loopwright_compiler.ir.numeric import evaluate_index
from loopwright_compiler.ir.positions import position_in


@dataclass(frozen=True, slots=True)
class Storage:
    """Accumulators are `in_registers`: whole vectors of them may be read, and their lanes past a count written."""

    pointer: Value
    shape: tuple[Expr, ...]
    in_registers: bool = False

    def position(self, indices: tuple[Expr, ...]) -> Expr:
        return position_in(indices, self.shape)


@dataclass(frozen=True, slots=True)
class Vector:
    """The lanes that code is being emitted for. `is_counted` says that no condition has switched any off."""

    variable: Var
    mask: Mask
    is_counted: bool = True
    wider: Vector | None = None
    """The lanes that these were picked from. What was emitted for those serves these too."""

    @property
    def width(self) -> int:
        return len(self.mask.possible)

    def constants(self, expr: Expr) -> tuple[int, ...] | None:
        """The value in each lane, if the lane alone decides it."""
        if expr.from_data or not expr.variables <= {self.variable}:
            return None
        return _in_lanes(expr, self.variable, self.width)

    def separate(self, index: Expr) -> tuple[Expr, tuple[int, ...], Expr]:
        """An index as the sum of three parts: the same in all lanes, known for each lane, and neither."""
        terms, offset = build.linear_parts(index)
        same = tuple([term for term in terms if self.variable not in term[0].variables])
        known = tuple([term for term in terms if term[0].variables == {self.variable} and not term[0].from_data])
        rest = tuple([term for term in terms if term not in same and term not in known])
        lanes = _in_lanes(build.from_parts(known), self.variable, self.width)
        return build.from_parts(same), tuple([lane + offset for lane in lanes]), build.from_parts(rest)


@lru_cache(maxsize=1024)
def _in_lanes(expr: Expr, lane: Var, width: int) -> tuple[int, ...]:
    return tuple(np.broadcast_to(evaluate_index(expr, {lane: np.arange(width)}), width).tolist())
