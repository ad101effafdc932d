"""Stages, and the pipeline that they form."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Final

from loopwright_compiler.ir.expr import TRUE, Buffer, Expr, Reduction, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.interval import Box
from loopwright_runtime.dtypes import DType
from loopwright_runtime.manifest import Fault

# Facts are strongest when ids grow inward. Parameters come first, then the loops of a lowered program, and last the
# variables of stages, which are ranged over inside those loops.
FIRST_LOOP_ID: Final = 1 << 16
FIRST_STAGE_ID: Final = 1 << 24


class Numbering:
    """Hands out variables and buffers with rising ids."""

    def __init__(self, next_id: int) -> None:
        self.next_id = next_id

    def variable(self, label: str, *dtype: DType) -> Var:
        self.next_id += 1
        return Var(self.next_id - 1, label, *dtype)

    def buffer(self, name: str, dtype: DType) -> Buffer:
        self.next_id += 1
        return Buffer(self.next_id - 1, name, dtype)


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    buffer: Buffer
    shape: tuple[Expr, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Stage:
    """`buffers[n][axes] = values[n]`. With a reduction, the values are functions of its state, `reducer.left`.

    Every point of `domain` is safe to compute whenever `live` holds, and no reader needs another. No schedule computes
    a point outside it, which is how one proof of bounds serves them all.
    """

    name: str
    axes: tuple[Var, ...]
    buffers: tuple[Buffer, ...]
    values: tuple[Expr, ...]
    reduction: Reduction | None = None
    results: tuple[tuple[int, Buffer], ...] = ()
    """Which value goes to which of the operator's results. That may be the value's own buffer."""
    domain: Box = ()
    live: Expr = TRUE

    @property
    def reduction_variables(self) -> tuple[Var, ...]:
        return self.reduction.variables if self.reduction else ()

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.reduction.parts, *self.values) if self.reduction else self.values

    @property
    def reads(self) -> frozenset[Buffer]:
        return frozenset[Buffer]().union(*[expr.buffers for expr in self.expressions])

    def uses(self, variable: Var) -> bool:
        """Anywhere in its definition, its reducer included."""
        reducer = self.reduction and self.reduction.reducer
        exprs = (*self.expressions, *((*reducer.combine, *reducer.identity) if reducer else ()))
        return any(variable in expr.variables for expr in exprs)

    def rewritten(self, rewrite: Callable[[Expr], Expr]) -> Stage:
        """The stage with every part of its definition rewritten: values, terms, conditions and loop bounds."""
        reduction = self.reduction and self.reduction.with_parts(tuple(map(rewrite, self.reduction.parts)))
        return replace(self, values=tuple(map(rewrite, self.values)), reduction=reduction)


@dataclass(frozen=True, slots=True)
class Requirement:
    """A condition on sizes that a call must meet. A bounds proof names the `buffer` that it is about."""

    condition: Expr
    fault: int
    details: tuple[Expr, ...] = ()
    buffer: Buffer | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Pipeline:
    """Stages come after those they read. Fault number `n` is `faults[n - 1]`.

    `has_work` says that some result has an element; without it nothing runs and no proof applies. `facts` are those
    that hold once a call has work and has met its requirements.
    """

    sizes: tuple[Var, ...]
    scalars: tuple[Var, ...]
    inputs: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    constants: frozenset[Buffer]
    stages: tuple[Stage, ...]
    at_their_reads: frozenset[str]
    """The stages that are read only at indices from data. They are computed at each such read, and have no loops."""
    has_work: Expr
    facts: Facts
    requirements: tuple[Requirement, ...]
    faults: tuple[Fault, ...]
    next_id: int
    has_fixed_numerics: bool = False
    typical: Mapping[Var, int] = field(default_factory=dict)
    """For each size that has a range, the value to plan for. Only the choice of a schedule may rest on it."""

    @property
    def sizes_of_constants(self) -> frozenset[Var]:
        """Those in the shapes of the constant inputs."""
        shapes = [tensor.shape for tensor in self.inputs if tensor.buffer in self.constants]
        return frozenset[Var]().union(*[extent.variables for shape in shapes for extent in shape])
