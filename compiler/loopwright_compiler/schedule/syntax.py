"""A schedule's text as a list of statements, before any name is looked up."""

import ast
from dataclasses import dataclass
from typing import TypeAlias

from loopwright_compiler.language.syntax import parse_text
from loopwright_compiler.language.tree import Position
from loopwright_compiler.schedule.state import refusal
from loopwright_runtime.errors import ScheduleError


@dataclass(frozen=True, slots=True)
class Name:
    text: str
    at: Position

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class Literal:
    value: int | str
    at: Position

    def __str__(self) -> str:
        return f'"{self.value}"' if isinstance(self.value, str) else str(self.value)


@dataclass(frozen=True, slots=True)
class Names:
    items: tuple[Name, ...]
    at: Position

    def __str__(self) -> str:
        return f"[{', '.join(map(str, self.items))}]"


Argument: TypeAlias = Name | Literal | Names


@dataclass(frozen=True, slots=True)
class Statement:
    """`targets = stage.step(arguments)`. `arguments` is None for a step without parentheses."""

    targets: tuple[str, ...]
    stage: Name
    step: Name
    arguments: tuple[Argument, ...] | None
    keywords: dict[str, Argument]
    at: Position

    def __str__(self) -> str:
        if self.arguments is None:
            targets = ", ".join(self.targets) + "," * (len(self.targets) == 1) or "()"
            return f"{targets} = {self.stage}.{self.step}"
        arguments = [*map(str, self.arguments), *[f"{name}={value}" for name, value in self.keywords.items()]]
        call = f"{self.stage}.{self.step}({', '.join(arguments)})"
        return f"{', '.join(self.targets)} = {call}" if self.targets else call


def parse_schedule(text: str) -> list[Statement]:
    return statements_of(parse_text(text, ScheduleError).body)


def statements_of(body: list[ast.stmt]) -> list[Statement]:
    return [_statement(node) for node in body if not isinstance(node, ast.Pass) and not _is_docstring(node)]


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def position_of(node: ast.expr | ast.stmt | ast.keyword) -> Position:
    return Position(node.lineno, node.col_offset + 1)


def _statement(node: ast.stmt) -> Statement:
    if isinstance(node, ast.If):
        raise refusal("variants cannot be nested; join the conditions with `and`", position_of(node))
    targets: tuple[str, ...] = ()
    value = node.value if isinstance(node, ast.Expr) else None
    if isinstance(node, ast.Assign) and len(node.targets) == 1:
        target, value = node.targets[0], node.value
        targets = tuple(
            [_name(item).text for item in (target.elts if isinstance(target, ast.Tuple | ast.List) else [target])]
        )
        if len(set(targets) - {"_"}) < len(targets) - targets.count("_"):
            raise refusal("each name on the left must be a different one", position_of(target))
    call = value if isinstance(value, ast.Call) else None
    match call.func if call else value:
        case ast.Attribute(ast.Name() as stage, step) as method:
            at = Position(method.end_lineno or 1, (method.end_col_offset or 0) - len(step) + 1)
            arguments = tuple(map(_argument, call.args)) if call else None
            keywords = _keywords(call) if call else {}
            return Statement(targets, _name(stage), Name(step, at), arguments, keywords, position_of(node))
    raise refusal(
        "a line of a schedule is one step, such as `outer, inner = C.split(i, 8)` or `C.parallel(i)`", position_of(node)
    )


def _keywords(call: ast.Call) -> dict[str, Argument]:
    keywords: dict[str, Argument] = {}
    for keyword in call.keywords:
        if keyword.arg is None or keyword.arg in keywords:
            raise refusal("write each keyword argument once, as name=value", position_of(keyword))
        keywords[keyword.arg] = _argument(keyword.value)
    return keywords


def _name(node: ast.expr) -> Name:
    if not isinstance(node, ast.Name):
        raise refusal("a plain name must stand here", position_of(node))
    return Name(node.id, position_of(node))


def _argument(node: ast.expr) -> Argument:
    match node:
        case ast.Name():
            return _name(node)
        case ast.Constant(int() | str() as value) if not isinstance(value, bool):
            return Literal(value, position_of(node))
        case ast.UnaryOp(ast.USub(), ast.Constant(int() as value)):
            return Literal(-value, position_of(node))
        case ast.List(items) | ast.Tuple(items):
            return Names(tuple(map(_name, items)), position_of(node))
    raise refusal("an argument is a name, a whole number, a quoted word or a list of stages", position_of(node))
