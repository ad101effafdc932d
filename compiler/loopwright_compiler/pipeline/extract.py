"""Gives each reduction inside a larger expression a stage of its own."""

from collections.abc import Mapping

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import TRUE, ZERO, Expr, Fold, Load, Reduction, Var
from loopwright_compiler.ir.interval import solve
from loopwright_compiler.ir.walk import rewriter, substituter
from loopwright_compiler.pipeline.reads import Context, occurrences
from loopwright_compiler.pipeline.stage import FIRST_STAGE_ID, Numbering, Stage


def extract_reductions(
    stage: Stage, names: Mapping[Var, str], data_bound: set[Var], numbering: Numbering
) -> list[Stage]:
    """The new stages, then what is left of `stage`. `names` knows each reduction by its first variable.

    The new stages' variables join `data_bound` where the old ones were in it.
    """
    contexts: dict[Var, list[Context]] = {}
    for node, context in occurrences(stage, lambda expr: expr.from_data) if names else ():
        if isinstance(node, Fold):
            contexts.setdefault(node.reduction.variables[0], []).append(context)
    extracted: dict[Var, tuple[Stage, tuple[Var, ...]]] = {}

    def replace(node: Expr) -> Expr:
        if not isinstance(node, Fold) or (key := node.reduction.variables[0]) not in names or key not in contexts:
            return node
        if key not in extracted:
            in_scope = (*stage.axes, *[variable for variable, _ in contexts[key][0].loops])
            used = tuple([variable for variable in in_scope if variable in node.variables])
            # A loop that is bounded by data gives no region to compute the new stage over.
            if not data_bound.isdisjoint(used):
                return node
            reduction = _guarded(node.reduction, _common_conditions(contexts[key], used))
            extracted[key] = _stage(names[key], reduction, used, numbering), used
            renamed = zip(reduction.variables, extracted[key][0].reduction_variables, strict=True)
            data_bound.update([new for old, new in renamed if old in data_bound])
        new, used = extracted[key]
        return Load(new.buffers[node.item], used)

    rest = stage.rewritten(rewriter(replace, lambda expr: expr.from_data)) if contexts else stage
    return [*[new for new, _ in extracted.values()], rest]


def _common_conditions(contexts: list[Context], used: tuple[Var, ...]) -> list[Expr]:
    """What holds of `used` wherever the reduction is evaluated, and is lost on a box around those places."""

    def conditions(context: Context) -> list[Expr]:
        return [*context.conditions, *[variable < extent for variable, extent in context.loops]]

    def is_kept(condition: Expr) -> bool:
        variables = [variable for variable in condition.variables if variable.id >= FIRST_STAGE_ID]
        if condition.from_data or not variables or not all(variable in used for variable in variables):
            return False
        return len(variables) > 1 or all(end is None for end in solve(condition, variables[0]))

    others = [set(conditions(context)) for context in contexts[1:]]
    return [c for c in conditions(contexts[0]) if is_kept(c) and all(c in other for other in others)]


def _guarded(reduction: Reduction, conditions: list[Expr]) -> Reduction:
    guard = build.all_of(conditions)
    extents = tuple([build.select(guard if extent.buffers else TRUE, extent, ZERO) for extent in reduction.extents])
    return Reduction(
        reduction.variables, extents, (*conditions, *reduction.conditions), reduction.terms, reduction.reducer
    )


def _stage(name: str, reduction: Reduction, used: tuple[Var, ...], numbering: Numbering) -> Stage:
    old = (*used, *reduction.variables)
    new = tuple([numbering.variable(variable.label) for variable in old])
    renamed = reduction.with_parts(tuple(map(substituter(dict(zip(old, new, strict=True))), reduction.parts)))
    state = reduction.reducer.left
    buffers = tuple([numbering.buffer(f"{name}.{v.label}" if len(state) > 1 else name, v.dtype) for v in state])
    own = Reduction(new[len(used) :], renamed.extents, renamed.conditions, renamed.terms, reduction.reducer)
    return Stage(name, new[: len(used)], buffers, state, own)
