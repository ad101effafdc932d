"""An operator with the names of its stages and loops taken out: its id, and its canonical text.

Ids and canonical names are stored, so neither may ever change. That is why the id hashes the syntax, in a notation
of our own, and not the typed tree or `ast.dump`, which both may.
"""

import ast
import hashlib
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Final, TypeAlias

from loopwright_compiler.language import effort
from loopwright_compiler.language.scope import Binding

Names: TypeAlias = Mapping[ast.Name | ast.arg, str]

_VERSION: Final = "op1"

# The fields that count, for each kind of node that a valid operator can hold. The others are known by their class.
_FIELDS: Final[dict[type[ast.AST], tuple[str, ...]]] = {
    ast.arguments: ("args", "defaults"),
    ast.arg: ("annotation",),
    ast.Assign: ("targets", "value"),
    ast.Assert: ("test",),
    ast.Return: ("value",),
    ast.BinOp: ("op", "left", "right"),
    ast.UnaryOp: ("op", "operand"),
    ast.BoolOp: ("op", "values"),
    ast.Compare: ("ops", "left", "comparators"),
    ast.IfExp: ("test", "body", "orelse"),
    ast.Call: ("func", "args", "keywords"),
    ast.keyword: ("arg", "value"),
    ast.Subscript: ("value", "slice"),
    ast.Tuple: ("elts",),
    ast.GeneratorExp: ("elt", "generators"),
    ast.comprehension: ("target", "iter", "ifs"),
    ast.Lambda: ("args", "body"),
    ast.Constant: ("value",),
}


def canonical_names(
    mentions: Mapping[ast.Name | ast.arg, Binding], body: Iterable[ast.stmt], taken: Iterable[str]
) -> Names:
    """New names, numbered in order of appearance: `s0`, `n0`, and within each statement `v0` and `a0`."""
    reserved = set(taken)

    def fresh(prefix: str) -> Iterator[str]:
        return (name for number in count() if (name := f"{prefix}{number}") not in reserved)

    supplies = {"a stage": fresh("s"), "a named size": fresh("n")}
    chosen: dict[Binding, str] = {}
    for statement in body:
        supplies |= {"a variable": fresh("v"), "an operand": fresh("a")}
        nodes = [node for node in ast.walk(statement) if isinstance(node, ast.Name | ast.arg) and node in mentions]
        for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)):
            binding = mentions[node]
            if binding.kind in supplies and binding not in chosen:
                chosen[binding] = next(supplies[binding.kind])
        effort.finish_stage()
    return {node: chosen[binding] for node, binding in mentions.items() if binding in chosen}


def structural_id(function: ast.FunctionDef, body: list[ast.stmt], names: Names) -> str:
    words: list[str] = []
    pending: list[object] = [body, function.returns, function.args]
    while pending:
        match item := pending.pop():
            case ast.Name(name) | ast.arg(name):
                words.append(f"name:{names.get(item, name)}")
            case ast.AST():
                words.append(type(item).__name__)
            case list():
                words.append(f"list:{len(item)}")
                pending.extend(reversed(item))
            case float():
                words.append(f"float:{item.hex()}")
            case _:
                words.append(f"{type(item).__name__}:{item}")
        if isinstance(item, ast.AST):
            pending.extend(getattr(item, field) for field in reversed(_FIELDS.get(type(item), ())))
    return f"{_VERSION}-{hashlib.sha256(' '.join(words).encode()).hexdigest()[:32]}"


def renamed_text(lines: list[str], names: Names) -> str:
    """The text with only those names changed, so that every statement stays on its line."""
    renamed = list(lines)
    for node in sorted(names, key=lambda node: node.col_offset, reverse=True):
        line = renamed[node.lineno - 1]
        renamed[node.lineno - 1] = line[: node.col_offset] + names[node] + line[node.end_col_offset :]
    return "\n".join(renamed)
