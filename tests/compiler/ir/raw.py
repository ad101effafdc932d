"""Index expressions as written, a plain interpreter for them, and a seeded source of random ones.

A raw expression is an integer, a variable's name, or a tuple of an operation and its operands.
"""

import ast
import inspect
import math
import operator
import sys
from contextlib import contextmanager
from functools import cache

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Buffer, Const, Load, Op, Sum, Var
from loopwright_compiler.language.tree import INDEX
from loopwright_runtime.dtypes import BOOL, I32

VARIABLES = {name: Var(number, name) for number, name in enumerate(["n", "d", "x", "y", "z"])}
TABLE = Buffer(100, "Table", I32)

_SYNTAX = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "shl",
    ast.RShift: "shr",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.USub: "neg",
    ast.Invert: "invert",
    ast.Not: "invert",
}

_MEANINGS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")},
    "mul": lambda *factors: math.prod(factors),
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "pow": lambda a, b: a**b if b >= 0 else a**-b if abs(a) == 1 else 0,
    "min": min,
    "max": max,
    "and": lambda a, *rest: a & _MEANINGS["and"](*rest) if rest else a,
    "or": lambda a, *rest: a | _MEANINGS["or"](*rest) if rest else a,
    "xor": operator.xor,
    "invert": lambda a: not a if isinstance(a, bool) else ~a,
    "shl": lambda a, b: a << b if 0 <= b < 64 else 0,
    "shr": lambda a, b: a >> (b if 0 <= b < 64 else 1000),
    "nonneg": lambda a: a >= 0,
    "within": lambda a, b: 0 <= a < b,
    "int": int,
    "bool": bool,
}


@cache
def parse(text):
    def convert(node):
        match node:
            case ast.Constant(value) | ast.Name(value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(value)):
                return -value
            case ast.UnaryOp(op, operand):
                return _SYNTAX[type(op)], convert(operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return _SYNTAX[type(op)], convert(left), convert(right)
            case ast.IfExp(test, then, otherwise):
                return "select", convert(test), convert(then), convert(otherwise)
            case ast.Call(ast.Name(name), operands):
                return name, *map(convert, operands)
        raise ValueError(ast.dump(node))

    return convert(ast.parse(text, mode="eval").body)


def _element(position, reads):
    reads.add(position)
    return position * 7 % 11 - 5


def raw_value(raw, point, reads=None):
    """Adds the places of `TABLE` that it reads to `reads`."""
    if not isinstance(raw, tuple):
        return point.get(raw, raw) if isinstance(raw, str) else raw
    if raw[0] == "select":
        return raw_value(raw[2] if raw_value(raw[1], point, reads) else raw[3], point, reads)
    operands = [raw_value(operand, point, reads) for operand in raw[1:]]
    return _element(*operands, set() if reads is None else reads) if raw[0] == "read" else _MEANINGS[raw[0]](*operands)


def built(raw):
    """The expression that the constructors make of a raw one."""
    if not isinstance(raw, tuple):
        return VARIABLES[raw] if isinstance(raw, str) else Const(raw, BOOL if isinstance(raw, bool) else INDEX)
    name, operands = raw[0], [built(operand) for operand in raw[1:]]
    if name == "read":
        return build.cast(Load(TABLE, tuple(operands)), INDEX)
    if name in ("int", "bool"):
        return build.cast(*operands, INDEX if name == "int" else BOOL)
    return build.apply(name, *operands)


def expression(text):
    return built(parse(text))


def as_raw(expr):
    """The nodes of a built expression, one for one."""
    match expr:
        case Const(value):
            return value
        case Var():
            return expr.label
        case Sum(terms, total):
            for atom, coefficient in terms:
                total = ("add", total, ("mul", as_raw(atom), coefficient))
            return total
        case Load(_, (position,)):
            return "read", as_raw(position)
        case Op("cast", (operand,)):
            return as_raw(operand)
        case Op(name, operands):
            return name, *map(as_raw, operands)


# In a pattern, a, b and c are indices, k and m constants, v a variable, and p, q and r conditions.
INDEX_PATTERNS = [
    *["a + b", "a - b", "a + k", "k - a", "a * k", "k * a + b", "a * b", "-a", "~a", "abs(a)", "a ** 2", "k ** 3"],
    *["a // k", "a % k", "a // b", "a % b", "a // v", "a % v", "(a * k + b) // k", "(a * k + b) % k"],
    *["(a * k + m) // (2 * k)", "(a * k + m) % (2 * k)", "(a // k + m) // 3", "a // k * k + a % k"],
    *["m * k * (a // k) + m * (a % k) + b", "(a * v + b) // v", "(a * v + b) % v", "(x * d - y) // d"],
    *["min(a, b)", "max(a, b)", "min(a, a + k)", "max(k * min(a, b), c)", "min(a + min(b, k), c)", "a + min(k, b - a)"],
    *["a & k", "a | k", "a ^ k", "k & a", "a & b", "a ^ b", "a << 2", "a >> 1", "a >> v", "a << v % 4", "k ** (v % 3)"],
    *["a if p else b", "a if p else a", "int(p)", "(n + d + x + y + 1) * (x - y + z - n + a)"],
]
CONDITION_PATTERNS = [
    *["a < b", "a <= b", "a > k", "a >= b", "v < a", "v >= k", "a == b", "a != b", "v == a", "v != k", "k * a == m"],
    *["(v + k) % m == 1", "v % 2 != 0", "a // k < b", "a // k >= b", "v < min(a, b)", "v >= max(a, k)", "bool(a)"],
    *["p & q", "p | q", "not p", "q if p else False", "True if p else q", "q if p else r", "within(a, abs(b))"],
]
_CONSTANTS = [-8, -4, -3, -2, -1, 0, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8]


class Sampler:
    """With `data`, some leaves read `TABLE`."""

    def __init__(self, random, names=tuple(VARIABLES), *, data=False):
        self._random, self._names, self._data = random, names, data

    def index(self, depth):
        if depth > 0 and self._random.random() < 0.8:
            return self.instance(self._random.choice(INDEX_PATTERNS), depth - 1)
        if self._data and self._random.random() < 0.3:
            return "read", self._random.choice(self._names)
        return self._random.choice(self._names if self._random.random() < 0.8 else _CONSTANTS)

    def condition(self, depth):
        return self.instance(self._random.choice(CONDITION_PATTERNS), max(depth - 1, 0))

    def instance(self, pattern, depth):
        holes = {}

        def fill(raw):
            if isinstance(raw, tuple):
                return raw[0], *map(fill, raw[1:])
            if not isinstance(raw, str) or (raw in VARIABLES and raw in self._names):
                return raw
            if raw not in holes:
                holes[raw] = self._hole(raw, depth)
            return holes[raw]

        return fill(parse(pattern))

    def _hole(self, name, depth):
        if name in "abc":
            return self.index(depth)
        if name in "pqr":
            return self.condition(depth) if depth else self.instance(self._random.choice(CONDITION_PATTERNS[:10]), 0)
        return self._random.choice(_CONSTANTS if name in "km" else self._names)


@contextmanager
def returns_not_reached(module):
    """Gives a list which, after the block, names each `return` of the module that never ran. Each is a rule."""
    source, reached, missed = inspect.getsource(module), set(), []

    def trace(frame, event, _):
        if frame.f_code.co_filename != module.__file__:
            return None
        reached.add(frame.f_lineno)
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield missed
    finally:
        sys.settrace(earlier)
    for function in ast.parse(source).body:
        for node in [node for node in ast.walk(function) if isinstance(node, ast.Return)]:
            # One that hands out an inner function runs when the module is imported.
            if ast.unparse(node) != "return rule" and reached.isdisjoint(range(node.lineno, node.end_lineno + 1)):
                missed.append((function.name, ast.unparse(node)))
