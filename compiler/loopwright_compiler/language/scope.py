"""What each name means at a place in an operator."""

import ast
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Final, Literal

from loopwright_compiler.language import tree
from loopwright_compiler.language.limits import MAX_RANK
from loopwright_compiler.language.messages import Located, error, suggest
from loopwright_compiler.language.promotion import Value, literal
from loopwright_runtime.dtypes import DType

CONSTANTS: Final = {"inf": math.inf, "nan": math.nan, "pi": math.pi}


@dataclass(frozen=True, slots=True)
class Readable:
    """An input, or a value of a stage."""

    dtype: DType
    rank: int
    wraps: tree.Position | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Binding:
    kind: Literal["a constant", "an input", "a scalar", "a size", "a named size", "a stage", "a variable", "an operand"]
    meaning: Readable | Value | tuple[Value, ...]


class Scope:
    """Functions are looked up apart from these names, so a size may be called `pad` and a stage `sum`."""

    def __init__(self) -> None:
        self.bindings = {name: Binding("a constant", literal(number)) for name, number in CONSTANTS.items()}
        self.assigned: dict[str, ast.stmt] = {}
        """The first statement that assigns each name, whether it has been reached or not."""
        self.statement: ast.stmt | None = None
        self.mentions: dict[ast.Name | ast.arg, Binding] = {}
        """What each name in the text refers to."""
        self._variables = 0

    def define(self, name: str, binding: Binding, at: Located) -> None:
        if taken := self.bindings.get(name):
            rule = "each name is defined once, so " if taken.kind == binding.kind == "a stage" else ""
            raise error(at, f"`{name}` is already {taken.kind}; {rule}choose another name")
        self.bindings[name] = binding
        if isinstance(at, ast.Name):
            self.mentions[at] = binding

    def look_up(self, node: ast.Name) -> Binding:
        name = node.id
        if binding := self.bindings.get(name):
            self.mentions[node] = binding
            return binding
        if (statement := self.assigned.get(name)) is None:
            advice = "make it a parameter, an index on the left of `=`, or the variable of a `for`"
            raise error(node, f"`{name}` is not defined; {suggest(name, self.bindings, advice)}")
        if statement is self.statement:
            raise error(node, f"`{name}` is used in its own definition; to accumulate, use a reduction such as `sum`")
        raise error(node, f"`{name}` is not defined until line {statement.lineno}; move that line above this one")

    def define_variable(self, node: ast.Name) -> tree.Variable:
        """Must be called inside `nested`."""
        self._variables += 1
        if self._variables > MAX_RANK:
            raise error(node, f"over {MAX_RANK} variables are in use here; merge some loops")
        variable = tree.Variable(node.id)
        self.define(node.id, Binding("a variable", Value(variable, weak=True)), node)
        return variable

    def define_operand(self, node: ast.arg, meaning: Value | tuple[Value, ...]) -> None:
        """A reducer's parameters hide other names, as in Python. Must be called inside `nested`."""
        self.bindings[node.arg] = self.mentions[node] = Binding("an operand", meaning)

    @contextmanager
    def nested(self) -> Iterator[None]:
        outer = self.bindings, self._variables
        self.bindings = dict(self.bindings)
        yield
        self.bindings, self._variables = outer
