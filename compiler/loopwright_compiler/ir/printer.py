"""Expressions and loop nests as text, in Python's syntax."""

from collections.abc import Iterator
from typing import Final, assert_never

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, TRUE, ZERO, Const, Expr, Fold, Load, Op, Sum, Var
from loopwright_compiler.ir.intrinsic import Intrinsic
from loopwright_compiler.ir.stmt import (
    Allocate,
    AllReduce,
    Barrier,
    Block,
    Commit,
    Copy,
    For,
    If,
    Lanes,
    Launch,
    Let,
    Prefetch,
    Produce,
    Region,
    Stmt,
    Store,
    Wait,
    is_nothing,
)
from loopwright_runtime.dtypes import BOOL, F32

_CONDITIONAL, _OR, _AND, _NOT, _COMPARISON, _ADDITIVE, _MULTIPLICATIVE, _UNARY, _ATOM = 0, 1, 2, 3, 4, 9, 10, 11, 12

_INFIX: Final = {
    "lt": ("<", _COMPARISON), "le": ("<=", _COMPARISON), "eq": ("==", _COMPARISON),
    "or": ("|", 5), "xor": ("^", 6), "and": ("&", 7), "shl": ("<<", 8), "shr": (">>", 8),
    "add": ("+", _ADDITIVE), "sub": ("-", _ADDITIVE),
    "mul": ("*", _MULTIPLICATIVE), "div": ("/", _MULTIPLICATIVE),
    "floordiv": ("//", _MULTIPLICATIVE), "mod": ("%", _MULTIPLICATIVE),
}  # fmt: skip

# Shared nodes are written out at each use, which could otherwise be exponential.
_LONGEST_EXPRESSION: Final = 4000


def show(expr: Expr) -> str:
    return _Printer().text(expr)


def show_nest(statement: Stmt) -> str:
    return "".join(f"{line}\n" for line in _Printer().lines(statement, 0))


class _Printer:
    def __init__(self) -> None:
        self._done: dict[Expr, tuple[str, int]] = {}

    def text(self, expr: Expr, tightness: int = _CONDITIONAL) -> str:
        if expr not in self._done:
            text, own = self._node(expr)
            self._done[expr] = (text, own) if len(text) <= _LONGEST_EXPRESSION else (f"{text[:200]} ...", _CONDITIONAL)
        text, own = self._done[expr]
        return f"({text})" if own < tightness else text

    def _list(self, exprs: tuple[Expr, ...]) -> str:
        return ", ".join([self.text(expr) for expr in exprs])

    def _node(self, expr: Expr) -> tuple[str, int]:
        match expr:
            case Const(value):
                text = str(F32.numpy.type(value)) if expr.dtype is F32 else str(value)
                return text, _UNARY if text.startswith("-") else _ATOM
            case Var():
                return expr.label, _ATOM
            case Sum():
                return self._sum(expr), _ADDITIVE
            case Load(buffer, indices):
                return f"{buffer.name}[{self._list(indices) or '()'}]", _ATOM
            case Fold(reduction, item):
                pairs = zip(reduction.variables, reduction.extents, strict=True)
                loops = "".join([f" for {variable.label} in range({self.text(extent)})" for variable, extent in pairs])
                tests = "".join([f" if {self.text(condition, _OR)}" for condition in reduction.conditions])
                combine = self.text(reduction.reducer.combine[item])
                return f"reduce({combine}, {self.text(reduction.terms[item], _OR)}{loops}{tests})", _ATOM
            case Op():
                return self._operation(expr)
        raise TypeError(type(expr))

    def _sum(self, expr: Sum) -> str:
        parts = [
            (c < 0, self.text(atom, _MULTIPLICATIVE) if c == 1 else self._scaled(atom, abs(c)))
            for atom, c in expr.terms
        ]
        parts += [(expr.constant < 0, str(abs(expr.constant)))] if expr.constant else []
        parts.sort(key=lambda part: part[0])
        (negative, first), *rest = parts
        return "-" * negative + first + "".join([f" {'-' if minus else '+'} {text}" for minus, text in rest])

    def _scaled(self, atom: Expr, factor: int) -> str:
        return self.text(atom, _UNARY) if factor == 1 else f"{factor} * {self.text(atom, _UNARY)}"

    def _operation(self, expr: Op) -> tuple[str, int]:
        match expr:
            case Op("select", (first, second, otherwise)) if otherwise is FALSE:
                return f"{self.text(first, _AND)} and {self.text(second, _AND)}", _AND
            case Op("select", (first, then, second)) if then is TRUE:
                return f"{self.text(first, _OR)} or {self.text(second, _OR)}", _OR
            case Op("select", (condition, then, otherwise)):
                return f"{self.text(then, _OR)} if {self.text(condition, _OR)} else {self.text(otherwise)}", 0
            case Op("nonneg", (operand,)):
                return self._inequality(operand), _COMPARISON
            case Op("within", (position, extent)):
                return f"0 <= {self.text(position, _ADDITIVE)} < {self.text(extent, _ADDITIVE)}", _COMPARISON
            case Op("and" | "or" as name, operands) if expr.dtype is BOOL:
                own = _AND if name == "and" else _OR
                return f" {name} ".join([self.text(operand, own) for operand in operands]), own
            case Op("invert", (operand,)) if expr.dtype is BOOL:
                return f"not {self.text(operand, _NOT)}", _NOT
            case Op("invert" | "neg" as name, (operand,)):
                return f"{'~' if name == 'invert' else '-'}{self.text(operand, _UNARY)}", _UNARY
            case Op(name, (first, *rest)) if name in _INFIX:
                symbol, own = _INFIX[name]
                texts = [self.text(first, own + (own == _COMPARISON)), *[self.text(other, own + 1) for other in rest]]
                return f" {symbol} ".join(texts), own
        return f"{expr.dtype.name if expr.name == 'cast' else expr.name}({self._list(expr.children)})", _ATOM

    def _inequality(self, expr: Expr) -> str:
        """`expr >= 0`, with the innermost variable on the left."""
        terms = build.linear_parts(expr)[0]
        if terms[-1][1] > 0:
            left = build.from_parts(tuple([term for term in terms if term[1] > 0]))
            return f"{self.text(left, _ADDITIVE)} >= {self.text(left - expr, _ADDITIVE)}"
        left = -build.from_parts(tuple([term for term in terms if term[1] < 0]))
        return f"{self.text(left, _ADDITIVE)} < {self.text(expr + left + 1, _ADDITIVE)}"

    def _region(self, region: Region) -> str:
        first = self.text(Load(region.buffer, region.indices))
        return first if region.length == 1 else f"{first[:-1]} :+ {region.length}]"

    def lines(self, statement: Stmt, depth: int) -> Iterator[str]:
        indent = "  " * depth
        match statement:
            case Store(writes):
                targets = ", ".join([self.text(Load(write.buffer, write.indices)) for write in writes])
                yield f"{indent}{targets} = {self._list(tuple([write.value for write in writes]))}"
            case Prefetch(buffer, indices):
                yield f"{indent}prefetch {self.text(Load(buffer, indices))}"
            case Block(parts):
                for part in parts:
                    yield from self.lines(part, depth)
            case If(condition, then, otherwise):
                yield f"{indent}if {self.text(condition)}:"
                yield from [f"{indent}  pass"] if is_nothing(then) else self.lines(then, depth + 1)
                if not is_nothing(otherwise):
                    yield f"{indent}else:"
                    yield from self.lines(otherwise, depth + 1)
            case For(variable, start, stop, body, kind):
                span = self._list((stop,) if start is ZERO else (start, stop))
                yield f"{indent}{'' if kind == 'serial' else kind + ' '}for {variable.label} in range({span}):"
                yield from self.lines(body, depth + 1)
            case Lanes(variable, width, count, body):
                yield f"{indent}vectorized for {variable.label} in range({self.text(count)}):  # {width} lanes"
                yield from self.lines(body, depth + 1)
            case Let(variable, value, _, body):
                yield f"{indent}{variable.label} = {self.text(value)}"
                yield from self.lines(body, depth)
            case Allocate(buffer, shape, scope, body):
                yield f"{indent}allocate {buffer.name}: {buffer.dtype.name}[{self._list(shape) or '()'}] in {scope}"
                yield from self.lines(body, depth)
            case Produce(stage, body, timing):
                manner = {"now": "", "apart": " apart"}.get(timing, " ahead")
                yield f"{indent}produce {stage}{manner}:"
                yield from self.lines(body, depth + 1)
            case Launch(grid, threads, body):
                yield f"{indent}launch ({self._list(grid)}) blocks of ({self._list(threads)}) threads:"
                yield from self.lines(body, depth + 1)
            case Barrier():
                yield f"{indent}barrier"
            case AllReduce(buffers, indices, _, axes, width):
                elements = self._list(tuple([Load(buffer, indices) for buffer in buffers]))
                yield f"{indent}reduce {elements} across {self._list(axes)}{f' in runs of {width}' if width else ''}"
            case Copy(target, source, condition):
                zeros = "" if condition is TRUE else f" if {self.text(condition, _OR)} else 0"
                yield f"{indent}async {self._region(target)} = {self._region(source)}{zeros}"
            case Commit():
                yield f"{indent}commit"
            case Wait(pending):
                yield f"{indent}wait({pending})"
            case Intrinsic():
                yield indent + statement.describe(self.text)
            case _:
                assert_never(statement)
