"""An operator's text to its typed tree."""

import ast
from typing import Final

from loopwright_compiler.language import effort, tree
from loopwright_compiler.language.canonical import canonical_names, renamed_text, structural_id
from loopwright_compiler.language.expressions import Expressions
from loopwright_compiler.language.messages import error
from loopwright_compiler.language.signature import read_signature
from loopwright_compiler.language.statements import Body, assigned_names
from loopwright_compiler.language.syntax import MAX_TEXT_BYTES, parse_text, split_lines
from loopwright_runtime.errors import OperatorError

_FORM: Final = "an operator is one plain function, as in `def copy(A: f32[N]) -> f32[N]:`"


def parse_operator(source: str) -> tree.Operator:
    """Reads and types an operator, or raises `OperatorError`."""
    return parse_and_rename(source)[0]


def canonical_source(source: str) -> str:
    """The same operator, with the same id, under names of stages and loops that depend only on that id."""
    return parse_and_rename(source)[1]


@effort.limited(effort.LOCAL_SECONDS)
def parse_and_rename(source: str) -> tuple[tree.Operator, str]:
    """Both of those, for the price of one."""
    function = _only_function(parse_text(source, OperatorError))
    try:
        return _read(source, function)
    except RecursionError:
        # The limit on nesting assumes that the caller has left most of the stack.
        raise error(function, "expressions are nested too deeply; move a part into its own stage") from None


def _only_function(module: ast.Module) -> ast.FunctionDef:
    statements = module.body[ast.get_docstring(module, clean=False) is not None :]
    if not statements:
        raise OperatorError(f"the text holds no `def`; {_FORM}", 1, 1)
    function, *rest = statements
    if not isinstance(function, ast.FunctionDef):
        raise error(function, f"expected `def`, with no import or other statement before it; {_FORM}")
    if rest:
        raise error(
            rest[0], "a text holds one `def` and nothing after it; indent this line, or move it to its own file"
        )
    if extras := [*function.decorator_list, *getattr(function, "type_params", [])]:
        raise error(extras[0], f"decorators and type parameters are not supported; {_FORM}")
    return function


def _read(source: str, function: ast.FunctionDef) -> tuple[tree.Operator, str]:
    docstring = ast.get_docstring(function)
    statements = function.body[docstring is not None :]
    if not statements:
        raise error(function, f"`{function.name}` has no stages; write `Y[i] = ...` and `return Y`")
    lines = split_lines(source)
    reader = Expressions(lines)
    reader.scope.assigned = assigned_names(statements)
    signature = read_signature(reader, function)
    body = Body(reader, signature)
    for statement in statements[:-1]:
        body.read(statement)
        effort.finish_stage()
    results = body.read_return(statements[-1])

    taken = [*signature.parameters, *(size.size.name for size in signature.sizes)]
    names = canonical_names(reader.scope.mentions, statements, taken)
    canonical = renamed_text(lines, names)
    if len(canonical.encode()) > MAX_TEXT_BYTES:
        cause = f"with its stages and loops numbered, as it is stored, the text is over {MAX_TEXT_BYTES // 1024} KiB"
        raise error(function, f"{cause}; shorten it")
    operator = tree.Operator(
        name=function.name,
        id=structural_id(function, statements, names),
        source=source,
        # An escape in a docstring can spell a NUL or half of a surrogate pair, which no database or file would take.
        docstring=docstring and docstring.replace("\0", "?").encode(errors="replace").decode(),
        parameters=signature.parameters,
        inputs=signature.inputs,
        scalars=signature.scalars,
        sizes=signature.sizes,
        assertions=tuple(body.assertions),
        stages=tuple(body.stages),
        results=results,
        returns_tuple=signature.returns_tuple,
        warnings=tuple(sorted(reader.arithmetic.warnings.items(), key=lambda item: (item[0].line, item[0].column))),
    )
    return operator, canonical
