"""The body of an operator: stages, named sizes, assertions and the `return`."""

import ast
from collections.abc import Sequence
from typing import Final

from loopwright_compiler.language import tree
from loopwright_compiler.language.boundaries import BOUNDARIES, boundary_stage
from loopwright_compiler.language.expressions import Expressions, subscripts
from loopwright_compiler.language.limits import MAX_STAGES
from loopwright_compiler.language.messages import count, error, position
from loopwright_compiler.language.promotion import Value
from loopwright_compiler.language.scope import Binding, Readable
from loopwright_compiler.language.signature import Signature, read_tensor
from loopwright_compiler.language.tree import INDEX
from loopwright_compiler.language.walk import post_order

_MESSAGE_CHARACTERS: Final = 200
_STATEMENTS: Final = "the body holds stages (`Y[i] = ...`), named sizes, `assert` and a final `return`"
_FOREIGN_STATEMENTS: Final[dict[type[ast.stmt], str]] = {
    ast.For: "there are no `for` statements; `Y[i] = ...` covers every `i`, and `sum(... for k in range(K))` reduces",
    ast.If: "there are no `if` statements; write `a if condition else b`",
    ast.AugAssign: "a stage cannot be updated in place; accumulate with `sum(... for k in range(K))`",
    ast.AnnAssign: "a stage takes no annotation; to choose its type, cast its value, as in `f32(...)`",
    ast.Return: "`return` must be the last statement; remove what follows it",
}


def assigned_names(body: Sequence[ast.stmt]) -> dict[str, ast.stmt]:
    """The first statement that assigns each name."""
    assigned: dict[str, ast.stmt] = {}
    for statement in body:
        if isinstance(statement, ast.Assign):
            for name, _ in _targets(statement):
                assigned.setdefault(name.id, statement)
    return assigned


class Body:
    """Reads statements in order."""

    def __init__(self, reader: Expressions, signature: Signature) -> None:
        self.stages: list[tree.Stage] = []
        self.assertions: list[tree.Assertion] = []
        self._reader = reader
        self._scope = reader.scope
        self._signature = signature

    def read(self, statement: ast.stmt) -> None:
        self._scope.statement = statement
        match statement:
            case ast.Assign(_, ast.Call(ast.Name(kind)) as call) if kind in BOUNDARIES:
                self._boundary(statement, kind, call)
            case ast.Assign():
                self._assign(statement)
            case ast.Assert():
                self._assert(statement)
            case _:
                raise error(statement, _FOREIGN_STATEMENTS.get(type(statement), f"this is not allowed; {_STATEMENTS}"))
        if len(self.stages) > MAX_STAGES:
            raise error(statement, f"there are more stages than the limit of {MAX_STAGES}; split the operator in two")

    def read_return(self, statement: ast.stmt) -> tuple[tree.Tensor, ...]:
        if not isinstance(statement, ast.Return):
            self.read(statement)
        if not isinstance(statement, ast.Return) or statement.value is None:
            raise error(statement, "an operator must end by returning its stages; add `return Y`")
        self._scope.statement = statement
        nodes = statement.value.elts if isinstance(statement.value, ast.Tuple) else [statement.value]
        declared = self._signature.results
        if len(nodes) != len(declared):
            cause = f"this returns {count(len(nodes), 'value')} but `->` declares {len(declared)}"
            raise error(statement, f"{cause}; make them agree")
        results: dict[str, tree.Tensor] = {}
        for node, annotation in zip(nodes, declared, strict=True):
            if not isinstance(node, ast.Name):
                raise error(node, "`return` takes the names of stages; write `Y[i] = ...` and then `return Y`")
            if node.id in results:
                raise error(
                    node, f"`{node.id}` is returned twice; copy it with `Copy[i] = {node.id}[i]` and return that"
                )
            results[node.id] = self._result(node, annotation)
        return tuple(results.values())

    def _assign(self, statement: ast.Assign) -> None:
        targets = _targets(statement)
        indices = targets[0][1] or []
        for name, others in targets[1:]:
            if [index.id for index in others or []] != [index.id for index in indices]:
                raise error(name, "the values of one stage share their indices; write `V[i], I[i] = ...`")
        with self._scope.nested():
            variables = tuple(self._scope.define_variable(index) for index in indices)
            for name, others in targets:
                if name.id in (variable.name for variable in variables):
                    raise error(name, f"`{name.id}` names both the stage and its index; rename one")
                for index in others or []:
                    self._scope.look_up(index)
            values = self._reader.items(statement.value)
        if len(values) != len(targets):
            cause = f"there {'is' if len(targets) == 1 else 'are'} {count(len(targets), 'name')} on the left"
            raise error(statement, f"{cause} but {count(len(values), 'value')} on the right; give each value a name")
        exprs = [value.expr for value in values]
        self._reader.budget.measure(exprs, statement)
        names = [name for name, _ in targets]
        bare = all(indices is None for _, indices in targets)
        if bare and all(expr.dtype == INDEX and self._reader.budget.holds_only_sizes(expr) for expr in exprs):
            for name, value in zip(names, values, strict=True):
                self._scope.define(name.id, Binding("a named size", value), name)
            return
        stored = tuple(self._reader.arithmetic.settle(value) for value in values)
        self._reader.budget.admit(stored, statement)
        self.stages.append(tree.Stage(tuple(name.id for name in names), variables, stored, position(statement)))
        for name, value, expr in zip(names, values, stored, strict=True):
            self._scope.define(name.id, Binding("a stage", Readable(expr.dtype, len(variables), value.wraps)), name)

    def _boundary(self, statement: ast.Assign, kind: str, call: ast.Call) -> None:
        form = f"write `E = {BOUNDARIES[kind]}`"
        name = statement.targets[0]
        if not isinstance(name, ast.Name):
            raise error(name, f"`{kind}` defines one stage, with no indices on the left; {form}")
        if call.keywords or len(call.args) != (2 if kind == "pad" else 1) or not isinstance(call.args[0], ast.Name):
            takes = "the name of an input and a value" if kind == "pad" else "the name of an input"
            raise error(call, f"`{kind}` takes {takes}; {form}")
        source = call.args[0]
        if (found := self._scope.look_up(source).kind) != "an input":
            cause = f"`{kind}` extends an input, but `{source.id}` is {found}, which has no edges"
            raise error(source, f"{cause}; guard the read instead, as in `T[i] if 0 <= i < N else 0`")
        tensor = next(tensor for tensor in self._signature.inputs if tensor.name == source.id)
        fill = self._fill(call.args[1], tensor) if kind == "pad" else None
        stage = boundary_stage(name.id, kind, tensor, fill, self._reader.text(call), position(call))
        self._reader.budget.admit(stage.values, statement)
        self.stages.append(stage)
        self._scope.define(name.id, Binding("a stage", Readable(tensor.dtype, len(tensor.shape))), name)

    def _fill(self, node: ast.expr, tensor: tree.Tensor) -> tree.Expr:
        value = self._reader.value(node)
        if any(isinstance(part, tree.Read | tree.Reduce) for part in post_order([value.expr])):
            cause = "the value of `pad` may hold only literals, scalars and sizes"
            raise error(node, f"{cause}; for any other, write `E[i] = {tensor.name}[i] if 0 <= i < N else ...`")
        return self._reader.arithmetic.adopt(value, tensor.dtype, f"the padding of `{tensor.name}`", position(node))

    def _assert(self, statement: ast.Assert) -> None:
        if isinstance(statement.test, ast.Tuple):
            raise error(statement.test, "an assertion is one condition, not a tuple; join conditions with `and`")
        condition = self._reader.condition(statement.test).expr
        self._reader.budget.admit([condition], statement)
        if not self._reader.budget.holds_only_sizes(condition):
            raise error(statement.test, "an assertion may hold only sizes and integers, as in `assert C % G == 0`")
        match statement.msg:
            case None:
                message = None
            case ast.Constant(str(text)):
                message = "".join(char if char.isprintable() else " " for char in text[:_MESSAGE_CHARACTERS])
            case other:
                raise error(other, "the message of an assertion must be a plain string; join conditions with `and`")
        text = self._reader.text(statement.test)
        self.assertions.append(tree.Assertion(condition, position(statement), text, message))

    def _result(self, node: ast.Name, annotation: ast.Subscript) -> tree.Tensor:
        name, binding = node.id, self._scope.look_up(node)
        stage = binding.meaning
        if binding.kind == "a named size" and isinstance(stage, Value):
            value = self._reader.arithmetic.settle(stage)
            self._reader.budget.admit([value], node)
            self.stages.append(tree.Stage((name,), (), (value,), position(self._scope.assigned[name])))
            stage = Readable(value.dtype, 0)
        elif binding.kind != "a stage" or not isinstance(stage, Readable):
            indices = ", ".join(f"i{axis}" for axis in range(stage.rank if isinstance(stage, Readable) else 0))
            copy = f"Y[{indices}] = {name}[{indices}]" if indices else f"Y[()] = {name}"
            raise error(
                node, f"`{name}` is {binding.kind}, and only stages are returned; write `{copy}` and `return Y`"
            )
        result = read_tensor(self._reader, name, annotation)
        if stage.rank != len(result.shape):
            cause = f"`{name}` has {count(stage.rank, 'index', 'indices')}"
            raise error(node, f"{cause} but its result has {count(len(result.shape), 'dimension')}; make them agree")
        if stage.dtype.is_float and result.dtype.is_integer:
            cause = f"`{name}` is {stage.dtype} but its result is {result.dtype}, and that needs a written cast"
            raise error(node, f"{cause}; write `{result.dtype}(...)` around its value, which cuts toward zero")
        self._reader.arithmetic.note_widening(stage.wraps, stage.dtype, result.dtype)
        return result


def _targets(statement: ast.Assign) -> list[tuple[ast.Name, list[ast.Name] | None]]:
    """Each name on the left of `=`, with its indices if it has brackets."""
    target, *chained = statement.targets
    if chained:
        raise error(chained[0], "a statement has one `=`; define each name on its own line")
    targets: list[tuple[ast.Name, list[ast.Name] | None]] = []
    for node in target.elts if isinstance(target, ast.Tuple) and target.elts else [target]:
        match node:
            case ast.Name():
                targets.append((node, None))
            case ast.Subscript(ast.Name() as name):
                targets.append((name, [_index_variable(index) for index in subscripts(node)]))
            case _:
                raise error(node, "the left of `=` must be a name with its indices, as in `Y[i, j]`")
    return targets


def _index_variable(node: ast.expr) -> ast.Name:
    if not isinstance(node, ast.Name):
        cause = "an index on the left of `=` must be a new name, as in `Y[i, j]`"
        raise error(node, f"{cause}; do arithmetic in the reads on the right, and choose with `a if i == 0 else b`")
    return node
