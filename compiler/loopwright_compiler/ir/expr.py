"""Expressions. Nodes are immutable and interned, so equal expressions are one object and `is` compares them.

Make them with the functions of `build` or with Python's operators, which keep index arithmetic in a normal form.
"""

from __future__ import annotations

import threading
import zlib
from dataclasses import dataclass
from functools import cache
from math import inf
from typing import Any, Final, Self, TypeAlias
from weakref import WeakValueDictionary

from loopwright_compiler.language.tree import INDEX, Position
from loopwright_runtime.dtypes import BOOL, I32, DType
from loopwright_runtime.errors import OperatorError

Terms: TypeAlias = "tuple[tuple[Expr, int], ...]"
"""A linear combination: atoms with their coefficients, sorted by `Expr.order`."""


@dataclass(frozen=True, slots=True, eq=False)
class Buffer:
    """A tensor. Its shape and its place in memory are settled by lowering.

    A widened copy `holds` only values of a narrower type. A cached operand is 0 wherever an index has reached its entry
    in `zero_from`, and its regions may run on past those.
    """

    id: int
    name: str
    dtype: DType
    holds: DType | None = None
    zero_from: tuple[Expr, ...] | None = None


FAULT_FLAG: Final = Buffer(-1, "fault", I32)
"""Set by the operation `fault`."""


@dataclass(frozen=True, slots=True)
class Origin:
    """The read in the operator's text that a load came from."""

    text: str
    position: Position


_NODES: Final[WeakValueDictionary[tuple[Any, ...], Any]] = WeakValueDictionary()
_NODES_LOCK: Final = threading.RLock()
_NOTHING: Final[frozenset[Any]] = frozenset()
_BITWISE: Final = frozenset({"and", "or", "xor"})
_UNBOUNDED: Final = frozenset({"cast", "pow", "shl", "shr", "fault"})
_VAST: Final = 1 << 1000

VAST_ARITHMETIC: Final = "arithmetic on sizes and indices goes far past 64 bits; use smaller factors, or fewer"


@cache
def _text_hash(text: str) -> int:
    return zlib.crc32(text.encode())


def refuse_vast(*numbers: float) -> None:
    """Bounds are exact at any size, but a chain of stages can square one until no float or message can hold it."""
    for number in numbers:
        if _VAST < abs(number) < inf:
            raise OperatorError(VAST_ARITHMETIC)


class Expr:
    """The base of all nodes.

    `variables` are the free ones, and `buffers` those that evaluating it may touch. `from_data` says that its value
    is beyond index arithmetic: it comes from tensors, scalars, floats or operations that have no useful bounds.
    `order` sorts nodes alike in every process: by their latest variable, then by depth, then by structure.
    """

    __slots__ = ("__weakref__", "buffers", "children", "dtype", "from_data", "order", "variables")
    dtype: DType
    children: tuple[Expr, ...]
    variables: frozenset[Var]
    buffers: frozenset[Buffer]
    from_data: bool
    order: tuple[int, int, int]

    @classmethod
    def _blank(cls, dtype: DType, children: tuple[Expr, ...], tag: int) -> Self:
        node = object.__new__(cls)
        variables = buffers = _NOTHING
        from_data = dtype is not INDEX and dtype is not BOOL
        latest, depth, digest = -1, 0, hash((tag, _text_hash(dtype.name)))
        for child in children:
            if not child.variables <= variables:
                variables = variables | child.variables if variables else child.variables
            if not child.buffers <= buffers:
                buffers = buffers | child.buffers if buffers else child.buffers
            from_data |= child.from_data
            child_latest, child_depth, child_digest = child.order
            latest, depth, digest = max(latest, child_latest), max(depth, child_depth), hash((digest, child_digest))
        node.dtype, node.children, node.variables, node.buffers = dtype, children, variables, buffers
        node.from_data, node.order = from_data, (latest, depth + 1, digest)
        return node

    def _interned(self, key: tuple[Any, ...]) -> Any:
        with _NODES_LOCK:
            return _NODES.setdefault(key, self)

    @property
    def depth(self) -> int:
        return self.order[1]

    def __repr__(self) -> str:
        from loopwright_compiler.ir.printer import show

        return show(self)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; compare it with `is TRUE`")

    def __add__(self, other: Expr | float) -> Expr:
        return build.apply("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return build.apply("add", other, self)

    def __sub__(self, other: Expr | float) -> Expr:
        return build.apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return build.apply("sub", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return build.apply("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return build.apply("mul", other, self)

    def __truediv__(self, other: Expr | float) -> Expr:
        return build.apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return build.apply("div", other, self)

    def __floordiv__(self, other: Expr | int) -> Expr:
        return build.apply("floordiv", self, other)

    def __mod__(self, other: Expr | int) -> Expr:
        return build.apply("mod", self, other)

    def __neg__(self) -> Expr:
        return build.apply("neg", self)

    def __and__(self, other: Expr | int) -> Expr:
        return build.apply("and", self, other)

    def __or__(self, other: Expr | int) -> Expr:
        return build.apply("or", self, other)

    def __xor__(self, other: Expr | int) -> Expr:
        return build.apply("xor", self, other)

    def __invert__(self) -> Expr:
        return build.apply("invert", self)

    def __lshift__(self, other: Expr | int) -> Expr:
        return build.apply("shl", self, other)

    def __rshift__(self, other: Expr | int) -> Expr:
        return build.apply("shr", self, other)

    def __lt__(self, other: Expr | float) -> Expr:
        return build.apply("lt", self, other)

    def __le__(self, other: Expr | float) -> Expr:
        return build.apply("le", self, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return build.apply("gt", self, other)

    def __ge__(self, other: Expr | float) -> Expr:
        return build.apply("ge", self, other)


class Const(Expr):
    __slots__ = ("value",)
    __match_args__ = ("value",)
    value: Any

    def __new__(cls, value: Any, dtype: DType = INDEX) -> Const:
        # The text of a float tells -0.0 from 0.0, and makes NaN equal to itself.
        key = (cls, dtype.name, repr(value) if dtype.kind == "float" else value)
        node: Const | None = _NODES.get(key)
        if node is None:
            if type(value) is int:
                refuse_vast(value)
            node = cls._blank(dtype, (), _text_hash(repr(value)))
            node.value = value
            node = node._interned(key)
        return node


class Var(Expr):
    """A size, a scalar, a loop variable or a reducer's argument. Ids are numbered within one program."""

    __slots__ = ("id", "label")
    id: int
    label: str

    def __new__(cls, id: int, label: str, dtype: DType = INDEX) -> Var:
        key = (cls, id, label, dtype.name)
        node: Var | None = _NODES.get(key)
        if node is None:
            node = cls._blank(dtype, (), id)
            node.id, node.label, node.variables = id, label, frozenset((node,))
            node.from_data, node.order = dtype is not INDEX, (id, *node.order[1:])
            node = node._interned(key)
        return node


class Sum(Expr):
    """A linear combination of index atoms, plus a constant. An atom is any index expression but a Sum or a Const."""

    __slots__ = ("constant", "terms")
    __match_args__ = ("terms", "constant")
    terms: Terms
    constant: int

    def __new__(cls, terms: Terms, constant: int) -> Sum:
        key = (cls, terms, constant)
        node: Sum | None = _NODES.get(key)
        if node is None:
            numbers = (constant, *[coefficient for _, coefficient in terms])
            refuse_vast(*numbers)
            node = cls._blank(INDEX, tuple([atom for atom, _ in terms]), hash(numbers))
            node.terms, node.constant = terms, constant
            node = node._interned(key)
        return node


class Op(Expr):
    """An operation of the language (`tree.Operation`, with `gt`, `ge` and `ne` rewritten), or one of these:

    select(c, a, b)   evaluates only the branch that it takes
    after(a, b, ...)  a, but evaluates the others first, whether or not `a` needs them
    cast(a)           converts to the node's type;  bitcast(a) keeps the bits
    fma(a, b, c)      a * b + c, rounded once
    dot(a, b, c, d)   a * b + c * d in i32, for operands that fit in i16
    nonneg(i)         i >= 0: the one form of an inequality between indices
    within(i, n)      0 <= i < n, for an index that comes from data and may be anything
    fault(number)     gives 0, and sets FAULT_FLAG

    On indices `min`, `max` and `mul` take any number of operands, and so do `and` and `or` on bool.
    """

    __slots__ = ("name",)
    __match_args__ = ("name", "children")
    name: str

    def __new__(cls, name: str, operands: tuple[Expr, ...], dtype: DType) -> Op:
        key = (cls, name, operands, dtype.name)
        node: Op | None = _NODES.get(key)
        if node is None:
            node = cls._blank(dtype, operands, _text_hash(name))
            node.name = name
            if name == "fault":
                node.buffers = frozenset((FAULT_FLAG,))
            if name in _UNBOUNDED or (dtype is INDEX and name in _BITWISE and not isinstance(operands[1], Const)):
                node.from_data = True
            node = node._interned(key)
        return node


class Load(Expr):
    __slots__ = ("buffer", "origin")
    __match_args__ = ("buffer", "children")
    buffer: Buffer
    origin: Origin | None

    def __new__(cls, buffer: Buffer, indices: tuple[Expr, ...], origin: Origin | None = None) -> Load:
        key = (cls, buffer, indices, origin)
        node: Load | None = _NODES.get(key)
        if node is None:
            node = cls._blank(buffer.dtype, indices, buffer.id)
            node.buffer, node.origin, node.buffers, node.from_data = buffer, origin, node.buffers | {buffer}, True
            node = node._interned(key)
        return node


@dataclass(frozen=True, slots=True)
class Reducer:
    """How two states become one. `combine` is over `left` and `right`, and may be applied in any order.

    `advance` is a cheaper equivalent for when `right` is one term, later in the reduction than all of `left`.

    Under fixed numerics, one that `is_ordered` must meet its terms one by one, in the order of the text. A sum that
    `is_fused` has a product for its term, and adds it without rounding it first.
    """

    left: tuple[Var, ...]
    right: tuple[Var, ...]
    combine: tuple[Expr, ...]
    advance: tuple[Expr, ...]
    identity: tuple[Expr, ...]
    is_ordered: bool = False
    is_fused: bool = False


@dataclass(frozen=True, slots=True)
class Reduction:
    """Combines `terms` at each point where all `conditions` hold, which are tried in order.

    Each variable runs from 0 up to its extent. An extent may use earlier variables, and may be negative.
    """

    variables: tuple[Var, ...]
    extents: tuple[Expr, ...]
    conditions: tuple[Expr, ...]
    terms: tuple[Expr, ...]
    reducer: Reducer

    @property
    def parts(self) -> tuple[Expr, ...]:
        return (*self.extents, *self.conditions, *self.terms)

    def with_parts(self, parts: tuple[Expr, ...]) -> Reduction:
        first, last = len(self.extents), len(parts) - len(self.terms)
        return Reduction(self.variables, parts[:first], parts[first:last], parts[last:], self.reducer)


class Fold(Expr):
    """One value of a reduction that runs in place, inside an expression. No schedule reaches its loops."""

    __slots__ = ("item", "reduction")
    __match_args__ = ("reduction", "item")
    reduction: Reduction
    item: int

    def __new__(cls, reduction: Reduction, item: int) -> Fold:
        key = (cls, reduction, item)
        node: Fold | None = _NODES.get(key)
        if node is None:
            node = cls._blank(reduction.terms[item].dtype, reduction.parts, item)
            node.reduction, node.item, node.from_data = reduction, item, True
            used = node.variables.union(*[part.variables for part in reduction.reducer.combine])
            used = used.union(*[part.variables for part in reduction.reducer.identity])
            node.variables = used.difference(reduction.variables, reduction.reducer.left, reduction.reducer.right)
            node = node._interned(key)
        return node


ZERO: Final = Const(0)
ONE: Final = Const(1)
TRUE: Final = Const(True, BOOL)
FALSE: Final = Const(False, BOOL)

from loopwright_compiler.ir import build  # noqa: E402
