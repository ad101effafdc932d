"""An operator as a typed tree: what the text says, with every conversion spelled out and nothing optimised.

Both the compiler and the reference evaluator start here, and share nothing after it. Nodes compare by identity and
may be shared, so a walk should remember the nodes that it has seen.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Final, Literal, TypeAlias

from loopwright_runtime.dtypes import DType
from loopwright_runtime.manifest import SizeSource

INDEX: Final = DType("index", "signed", 64)
"""The type of sizes, loop variables, integer literals and arithmetic among them, which is taken never to overflow."""

DATA_LOOP_LIMIT: Final = 1 << 24
"""The most steps that one run of a loop may take when its bounds come from tensor values."""

Operation: TypeAlias = Literal[
    # Operands and result share one type, which is never f16 or bf16.
    "add", "sub", "mul", "neg", "abs", "min", "max", "pow", "floordiv", "mod",
    # Integers, and for the first four bool. A shift count outside [0, bits) shifts every bit out.
    "and", "or", "xor", "invert", "shl", "shr",
    # f32 and f64.
    "div", "floor", "ceil", "round", "sqrt", "rsqrt", "exp", "log", "log1p", "tanh", "erf", "sigmoid", "sin", "cos",
    # These give bool.
    "lt", "le", "gt", "ge", "eq", "ne", "isnan",
]  # fmt: skip

ReductionKind: TypeAlias = Literal["sum", "prod", "max", "min", "any", "all", "argmax", "argmin", "reduce"]


@dataclass(frozen=True, slots=True)
class Position:
    """A place in the text, counted from 1."""

    line: int
    column: int


@dataclass(frozen=True, slots=True, eq=False)
class Constant:
    """A value that its type holds exactly."""

    value: int | float | bool
    dtype: DType


@dataclass(frozen=True, slots=True, eq=False)
class Size:
    name: str
    dtype: DType = INDEX


@dataclass(frozen=True, slots=True, eq=False)
class Scalar:
    """A parameter that the caller gives at run time."""

    name: str
    dtype: DType
    default: int | float | bool | None


@dataclass(frozen=True, slots=True, eq=False)
class Variable:
    """An index variable of a stage, or a loop variable of a reduction. Each is one object, wherever it is used."""

    name: str
    dtype: DType = INDEX


@dataclass(frozen=True, slots=True, eq=False)
class Read:
    """An element of an input, or of a value of an earlier stage. Every index has the type INDEX."""

    tensor: str
    indices: tuple[Expr, ...]
    dtype: DType
    position: Position
    text: str


@dataclass(frozen=True, slots=True, eq=False)
class Apply:
    """An operation that evaluates all its operands. On bool, the only arithmetic is and, or, xor and invert."""

    operation: Operation
    operands: tuple[Expr, ...]
    dtype: DType


@dataclass(frozen=True, slots=True, eq=False)
class Cast:
    """A conversion, written or implied. A written one is always kept: `i64(k)` wraps where `k` would not."""

    operand: Expr
    dtype: DType


@dataclass(frozen=True, slots=True, eq=False)
class Conditional:
    """Evaluates one branch only. `a and b` is `b if a else False`, and `a or b` is `True if a else b`."""

    condition: Expr
    then: Expr
    otherwise: Expr
    dtype: DType


@dataclass(frozen=True, slots=True, eq=False)
class Operand:
    """In a custom reducer, value `item` of its first (`side` 0) or second (`side` 1) argument."""

    side: int
    item: int
    dtype: DType


@dataclass(frozen=True, slots=True, eq=False)
class Reduce:
    """Value `item` of a reduction. The values of a tuple reduction share one `Reduction` object."""

    reduction: Reduction
    item: int
    dtype: DType


Expr: TypeAlias = Constant | Size | Scalar | Variable | Read | Apply | Cast | Conditional | Operand | Reduce


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """`for variable in range(start, stop, step) if condition`. The condition also guards the bounds of later loops."""

    variable: Variable
    start: Expr
    stop: Expr
    step: int
    condition: Expr | None
    position: Position


@dataclass(frozen=True, slots=True, eq=False)
class Reducer:
    """The parts of `reduce(...)`, an expression per value. `combine` and `identity` read no tensor and no variable."""

    combine: tuple[Expr, ...]
    identity: tuple[Expr, ...]
    init: tuple[Expr, ...] | None


@dataclass(frozen=True, slots=True, eq=False)
class Reduction:
    """Terms are already in the type that accumulates them: never INDEX, f16 or bf16, and bool for `any` and `all`."""

    kind: ReductionKind
    loops: tuple[Loop, ...]
    terms: tuple[Expr, ...]
    reducer: Reducer | None
    position: Position


@dataclass(frozen=True, slots=True, eq=False)
class Stage:
    """`names[0][variables], names[1][variables], ... = values`. No value has the type INDEX.

    `pad`, `repeat_edge` and `mirror` arrive here as ordinary stages.
    """

    names: tuple[str, ...]
    variables: tuple[Variable, ...]
    values: tuple[Expr, ...]
    position: Position


@dataclass(frozen=True, slots=True, eq=False)
class Tensor:
    """An input; or a result, which is the stage value `name` converted to `dtype`. Dimensions hold only sizes."""

    name: str
    dtype: DType
    shape: tuple[Expr, ...]
    position: Position


@dataclass(frozen=True, slots=True, eq=False)
class SizeParameter:
    """A size, with the dimensions that show it. One with a default is fixed at build."""

    size: Size
    sources: tuple[SizeSource, ...]
    default: int | None
    position: Position


@dataclass(frozen=True, slots=True, eq=False)
class Assertion:
    condition: Expr
    position: Position
    text: str
    message: str | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Operator:
    """Named sizes (`n = H * W`) are replaced by their expressions. Stages are in the order written."""

    name: str
    id: str
    source: str
    docstring: str | None
    parameters: tuple[str, ...]
    inputs: tuple[Tensor, ...]
    scalars: tuple[Scalar, ...]
    sizes: tuple[SizeParameter, ...]
    assertions: tuple[Assertion, ...]
    stages: tuple[Stage, ...]
    results: tuple[Tensor, ...]
    returns_tuple: bool
    warnings: tuple[tuple[Position, str], ...]
