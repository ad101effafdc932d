"""Python's expressions to typed ones."""

import ast
import re
from itertools import pairwise
from typing import Final, TypeAlias

from loopwright_compiler.language import effort, tree
from loopwright_compiler.language.arithmetic import FLOAT_FUNCTIONS, ROUNDINGS, Arithmetic
from loopwright_compiler.language.boundaries import BOUNDARIES
from loopwright_compiler.language.limits import MAX_NESTING, MAX_VALUES, Budget
from loopwright_compiler.language.messages import count, error, position, suggest
from loopwright_compiler.language.numbers import fits
from loopwright_compiler.language.promotion import Value, literal
from loopwright_compiler.language.reductions import REDUCTIONS, read_reduction
from loopwright_compiler.language.scope import Readable, Scope
from loopwright_compiler.language.tree import INDEX, Operation
from loopwright_runtime.dtypes import DTYPES

Values: TypeAlias = Value | tuple[Value, ...]

_BINARY: Final[dict[type[ast.operator], Operation]] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "shr",
}  # fmt: skip
_COMPARISONS: Final[dict[type[ast.cmpop], Operation]] = {
    ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_UNARY_OPERATIONS: Final[tuple[Operation, ...]] = ("abs", "isnan", *ROUNDINGS, *FLOAT_FUNCTIONS)
_UNARY_FUNCTIONS: Final[dict[str, Operation]] = {operation: operation for operation in _UNARY_OPERATIONS}
_FUNCTIONS: Final = (*_UNARY_FUNCTIONS, "clamp", *REDUCTIONS, *DTYPES, *BOUNDARIES)

# What to write instead of functions that people know from elsewhere.
_FOREIGN_FUNCTIONS: Final = {
    "float": "write `f32(x)` or `f64(x)`",
    "int": "write `i32(x)` or `i64(x)`",
    "len": "use the size's name from the input's shape",
    "mean": "divide a `sum` by the number of its terms",
    "pow": "write `a ** b`",
    "range": "`range` belongs in a reduction, as in `sum(A[k] for k in range(N))`",
    "relu": "write `max(x, 0)`",
    "where": "write `a if condition else b`",
    "maximum": "write `max(a, b)`",
    "minimum": "write `min(a, b)`",
    "clip": "write `clamp(x, low, high)`",
}
_FOREIGN_SYNTAX: Final[dict[type[ast.expr], str]] = {
    ast.Attribute: "there are no attributes or modules; write functions and sizes by name, as in `exp(x)` and `N`",
    ast.GeneratorExp: "a generator must be the argument of a reduction, as in `sum(A[k] for k in range(N))`",
    ast.Lambda: "a lambda must be the first argument of `reduce`",
    ast.List: "there are no lists; write a tuple, or pass the values as an input",
    ast.ListComp: "there are no lists; drop the square brackets, as in `sum(A[k] for k in range(N))`",
    ast.NamedExpr: "`:=` is not supported; give the value a stage of its own",
    ast.Slice: "there are no slices; read one element, as in `A[i + 1]`",
}


def subscripts(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


class Expressions:
    """Reads the expressions of one operator, in a scope that grows as its statements are read."""

    def __init__(self, lines: list[str]) -> None:
        self.scope = Scope()
        self.arithmetic = Arithmetic()
        self.budget = Budget()
        self._lines = lines
        self._nesting = 0

    def text(self, node: ast.expr) -> str:
        """A valid expression as it was written, on one line."""
        lines = self._lines[node.lineno - 1 : node.end_lineno]
        lines[-1] = lines[-1][: node.end_col_offset]
        lines[0] = lines[0][node.col_offset :]
        return " ".join(re.sub(r"#.*|\\", "", "\n".join(lines)).split())

    def value(self, node: ast.expr) -> Value:
        values = self.values(node)
        if isinstance(values, tuple):
            raise error(node, f"expected one value, not a tuple of {len(values)}; pick one with `[0]`")
        return values

    def condition(self, node: ast.expr) -> Value:
        return self.arithmetic.truth(self.value(node))

    def index(self, node: ast.expr, role: str) -> tree.Expr:
        return self.arithmetic.index(self.value(node), role, position(node))

    def items(self, node: ast.expr) -> tuple[Value, ...]:
        values = self.values(node)
        return values if isinstance(values, tuple) else (values,)

    def values(self, node: ast.expr) -> Values:
        effort.check()
        self._nesting += 1
        if self._nesting > MAX_NESTING:
            raise error(node, f"expressions are nested over {MAX_NESTING} deep here; move a part into its own stage")
        values: Values
        match node:
            case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant(int())):
                values = _literal(node)
            case ast.Name():
                values = self._name(node)
            case ast.Subscript():
                values = self._subscript(node)
            case ast.BinOp():
                values = self._binary(node)
            case ast.UnaryOp():
                values = self._unary(node)
            case ast.Compare():
                values = self._compare(node)
            case ast.BoolOp(operator, operands):
                join = self.arithmetic.all_of if isinstance(operator, ast.And) else self.arithmetic.any_of
                values = join([self.condition(operand) for operand in operands])
            case ast.IfExp():
                values = self._conditional(node)
            case ast.Call():
                values = self._call(node)
            case ast.Tuple(elements):
                if not 1 <= len(elements) <= MAX_VALUES:
                    raise error(node, f"a tuple holds 1 to {MAX_VALUES} values; for more, give the stage another index")
                values = tuple(self.value(element) for element in elements)
            case _:
                advice = "this is not part of the language; use numbers, names, reads, arithmetic and functions"
                raise error(node, _FOREIGN_SYNTAX.get(type(node), advice))
        self._nesting -= 1
        return values

    def _name(self, node: ast.Name) -> Values:
        meaning = self.scope.look_up(node).meaning
        return self._read(node, node.id, meaning, []) if isinstance(meaning, Readable) else meaning

    def _subscript(self, node: ast.Subscript) -> Value:
        indices = subscripts(node)
        if isinstance(node.value, ast.Name):
            name, binding = node.value.id, self.scope.look_up(node.value)
            if isinstance(binding.meaning, Readable):
                return self._read(node, name, binding.meaning, indices)
            if isinstance(binding.meaning, Value):
                if binding.kind == "a named size" and not indices:
                    return binding.meaning
                raise error(node, f"`{name}` is {binding.kind} with one value, and takes no index; write `{name}`")
        if isinstance(node.value, ast.Subscript):
            raise error(node, "all indices go in one pair of brackets; write `A[i, j]`, not `A[i][j]`")
        items = self.values(node.value)
        if not isinstance(items, tuple):
            raise error(node, "only inputs, stages and tuples can be indexed; make this value a stage, and read that")
        item = self.value(node.slice).literal
        if type(item) is not int or not -len(items) <= item < len(items):
            raise error(node.slice, f"this tuple's index must be a constant from 0 to {len(items) - 1}")
        return items[item]

    def _read(self, node: ast.expr, name: str, tensor: Readable, indices: list[ast.expr]) -> Value:
        if len(indices) != tensor.rank:
            example = f"{name}[{', '.join(f'i{axis}' for axis in range(tensor.rank))}]" if tensor.rank else name
            cause = f"`{name}` has {count(tensor.rank, 'dimension')}"
            raise error(node, f"{cause} but is read with {count(len(indices), 'index', 'indices')}; write `{example}`")
        exprs = tuple(self.index(index, f"an index of `{name}`") for index in indices)
        return Value(tree.Read(name, exprs, tensor.dtype, position(node), self.text(node)), wraps=tensor.wraps)

    def _binary(self, node: ast.BinOp) -> Value:
        # A written-out sum leans to the left, further than recursion could follow.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.value(chain[-1].left)
        for link in reversed(chain):
            if isinstance(link.op, ast.MatMult):
                raise error(link, "`@` is not supported; write `sum(A[i, k] * B[k, j] for k in range(K))`")
            value = self.arithmetic.apply(_BINARY[type(link.op)], (value, self.value(link.right)), position(link))
        return value

    def _unary(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return self.arithmetic.apply("invert", (self.condition(node.operand),), position(node))
        operand = self.value(node.operand)
        if isinstance(node.op, ast.UAdd):
            return operand
        return self.arithmetic.apply("neg" if isinstance(node.op, ast.USub) else "invert", (operand,), position(node))

    def _compare(self, node: ast.Compare) -> Value:
        if not all(type(operator) in _COMPARISONS for operator in node.ops):
            raise error(node, "`is` and `in` are not supported; compare with `==`, `!=`, `<`, `<=`, `>` or `>=`")
        operands = [self.value(operand) for operand in (node.left, *node.comparators)]
        links = zip(node.ops, pairwise(operands), strict=True)
        return self.arithmetic.all_of([self.arithmetic.compare(_COMPARISONS[type(op)], *pair) for op, pair in links])

    def _conditional(self, node: ast.IfExp) -> Values:
        chain = [node]
        while isinstance(chain[-1].orelse, ast.IfExp):
            chain.append(chain[-1].orelse)
        branches = [(link, self.values(link.body), self.condition(link.test)) for link in chain]
        chosen = self.values(chain[-1].orelse)
        for link, then, condition in reversed(branches):
            at = position(link)
            if isinstance(then, Value) and isinstance(chosen, Value):
                chosen = self.arithmetic.choose(condition, then, chosen, at)
            elif isinstance(then, tuple) and isinstance(chosen, tuple) and len(then) == len(chosen):
                chosen = tuple(self.arithmetic.choose(condition, *pair, at) for pair in zip(then, chosen, strict=True))
            else:
                raise error(link, "the two branches differ in their number of values; give both the same number")
        return chosen

    def _call(self, node: ast.Call) -> Values:
        name = self._function_name(node.func)
        at = position(node)
        over_generator = any(isinstance(argument, ast.GeneratorExp | ast.ListComp) for argument in node.args)
        if name in REDUCTIONS and (over_generator or name not in ("min", "max")):
            return read_reduction(self, REDUCTIONS[name], node)
        if node.keywords:
            raise error(node.keywords[0], f"`{name}` takes no named arguments; pass them by position")
        if name in ("min", "max"):
            if len(node.args) < 2:
                forms = f"`{name}(a, b)` or `{name}(A[k] for k in range(N))`"
                raise error(node, f"`{name}` takes several values or a generator; write {forms}")
            value, *others = (self.value(argument) for argument in node.args)
            for other in others:
                value = self.arithmetic.apply("min" if name == "min" else "max", (value, other), at)
            return value
        if name == "clamp":
            if len(node.args) != 3:
                raise error(node, f"`clamp` takes 3 arguments, not {len(node.args)}; write `clamp(x, low, high)`")
            value, low, high = (self.value(argument) for argument in node.args)
            return self.arithmetic.apply("min", (self.arithmetic.apply("max", (value, low), at), high), at)
        if len(node.args) != 1:
            raise error(node, f"`{name}` takes 1 argument, not {len(node.args)}; write `{name}(x)`")
        operand = self.value(node.args[0])
        if name in DTYPES:
            return self.arithmetic.cast(operand, DTYPES[name])
        return self.arithmetic.apply(_UNARY_FUNCTIONS[name], (operand,), at)

    def _function_name(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute):
            raise error(node, _FOREIGN_SYNTAX[ast.Attribute])
        if not isinstance(node, ast.Name):
            raise error(node, "only the built-in functions can be called; for a product, write `*`")
        name = node.id
        if name in BOUNDARIES:
            raise error(node, f"`{name}` makes a stage of its own; write `E = {BOUNDARIES[name]}` and read `E[...]`")
        if name in _FUNCTIONS:
            return name
        if binding := self.scope.bindings.get(name):
            advice = f"read it as `{name}[...]`" if isinstance(binding.meaning, Readable) else "to multiply, write `*`"
            raise error(node, f"`{name}` is {binding.kind}, not a function; {advice}")
        advice = _FOREIGN_FUNCTIONS.get(name) or suggest(name, _FUNCTIONS, f"there are {', '.join(_FUNCTIONS)}")
        raise error(node, f"there is no function `{name}`; {advice}")


def _literal(node: ast.expr) -> Value:
    """The sign is read with an integer, because the lowest one has no positive counterpart."""
    match node:
        case ast.UnaryOp(_, ast.Constant(int() as magnitude)):
            return literal(-magnitude)
        case ast.Constant(int() as number) if not fits(number, INDEX):
            raise error(node, "this integer does not fit in 64 bits; write a smaller one, or a float")
        case ast.Constant(int() | float() as number):
            return literal(number)
        case _:
            raise error(node, "a literal must be an integer, a float, `True` or `False`")
