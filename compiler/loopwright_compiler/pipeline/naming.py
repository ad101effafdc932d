"""The names by which a schedule knows an operator's stages and loops."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from loopwright_compiler.language import tree


@dataclass(frozen=True, slots=True)
class StageName:
    """A stage as written, or a reduction inside one. `loops` are the variables in scope there."""

    name: str
    loops: tuple[str, ...]
    reduction: tree.Reduction | None


def unused_name(wanted: str, taken: Iterable[str]) -> str:
    used = set(taken)
    while wanted in used:
        wanted += "_"
    return wanted


def own_reduction(stage: tree.Stage) -> tree.Reduction | None:
    """The reduction that is the whole of the stage, if there is one."""
    reductions = {value.reduction if isinstance(value, tree.Reduce) else None for value in stage.values}
    return reductions.pop() if len(reductions) == 1 else None


def stage_names(operator: tree.Operator) -> list[StageName]:
    """In the same order for all operators of one id."""
    taken = {*operator.parameters, *[name for stage in operator.stages for name in stage.names]}
    names: list[StageName] = []
    for stage in operator.stages:
        axes = tuple([variable.name for variable in stage.variables])
        scopes = dict(_reductions(stage.values, axes, set()))
        own = own_reduction(stage)
        names.append(StageName(stage.names[0], scopes.pop(own) if own else axes, own))
        in_text_order = sorted(scopes, key=lambda reduction: (reduction.position.line, reduction.position.column))
        for number, reduction in enumerate(in_text_order):
            name = unused_name(f"{stage.names[0]}_{number}", taken)
            taken.add(name)
            names.append(StageName(name, scopes[reduction], reduction))
    return names


def _reductions(
    roots: Iterable[tree.Expr], scope: tuple[str, ...], seen: set[object]
) -> Iterator[tuple[tree.Reduction, tuple[str, ...]]]:
    pending = list(roots)
    while pending:
        expr = pending.pop()
        key = expr.reduction if isinstance(expr, tree.Reduce) else expr
        if key in seen:
            continue
        seen.add(key)
        match expr:
            case tree.Read(indices=operands) | tree.Apply(operands=operands):
                pending += operands
            case tree.Cast(operand):
                pending.append(operand)
            case tree.Conditional(condition, then, otherwise):
                pending += (condition, then, otherwise)
            case tree.Reduce(reduction):
                inner = (*scope, *[loop.variable.name for loop in reduction.loops])
                yield reduction, inner
                headers = [part for loop in reduction.loops for part in (loop.start, loop.stop, loop.condition) if part]
                yield from _reductions([*headers, *reduction.terms], inner, seen)
                pending += (reduction.reducer and reduction.reducer.init) or ()
