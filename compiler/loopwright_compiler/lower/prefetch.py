"""The prefetches that go with each point of a stage, or with each term of its reduction."""

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import ZERO, Expr, Fold, Load
from loopwright_compiler.ir.stmt import Prefetch, Stmt, block, when
from loopwright_compiler.ir.walk import nodes, rewriter, substituter
from loopwright_compiler.lower.loops import StageLoops
from loopwright_compiler.pipeline.stage import Pipeline, Stage
from loopwright_compiler.schedule.state import Lookahead, refusal


def prefetches(loops: StageLoops, pipeline: Pipeline, *, on_gpu: bool) -> Stmt:
    plan, statements = loops.plan, list[Stmt]()
    for lookahead in plan.lookaheads:
        if on_gpu:
            raise refusal("prefetch is for a CPU; on a GPU, use a shared copy and pipeline", lookahead.at)
        ahead = substituter({lookahead.variable: lookahead.variable + lookahead.distance})
        for read in _reads(plan.stage, lookahead, pipeline):
            indices, is_safe = _harmless(tuple(map(ahead, read.children)), lookahead, pipeline)
            statements.append(when(is_safe, Prefetch(read.buffer, tuple(map(loops.lowered, indices)))))
    return block(statements)


def _reads(stage: Stage, lookahead: Lookahead, pipeline: Pipeline) -> list[Load]:
    own = frozenset([*stage.axes, *stage.reduction_variables, *pipeline.sizes, *pipeline.scalars])
    if lookahead.variable not in own:
        raise refusal(f"a later step takes {lookahead.variable.label} from {stage.name}; prefetch last", lookahead.at)
    loads = [node for node in nodes(stage.expressions) if isinstance(node, Load) and node.buffer in lookahead.buffers]
    reads = [load for load in loads if lookahead.variable in load.variables and load.variables <= own]
    if not reads:
        raise refusal(
            f"no read of {lookahead.buffers[0].name} in {stage.name}'s own loops moves with {lookahead.variable.label};"
            " name a tensor that the stage reads, and a variable in its indices",
            lookahead.at,
        )
    return reads


def _harmless(indices: tuple[Expr, ...], lookahead: Lookahead, pipeline: Pipeline) -> tuple[tuple[Expr, ...], Expr]:
    """A prefetch may point anywhere, but the reads in its indices may not. The condition is that they have a place."""
    shapes = {tensor.buffer: tensor.shape for tensor in pipeline.inputs}
    extents: list[Expr] = []

    def confine(node: Expr) -> Expr:
        if build.is_op(node, "fault"):
            return build.cast(ZERO, node.dtype)
        if isinstance(node, Fold) or (isinstance(node, Load) and node.buffer not in shapes):
            raise refusal(
                f"an index of {lookahead.buffers[0].name} comes from another stage, which is not so far ahead;"
                " prefetch only through indices that are read from inputs",
                lookahead.at,
            )
        if not isinstance(node, Load):
            return node
        extents.extend(shapes[node.buffer])
        axes = zip(node.children, shapes[node.buffer], strict=True)
        return Load(node.buffer, tuple([build.maximum(build.minimum(index, extent - 1), 0) for index, extent in axes]))

    confined = tuple(map(rewriter(confine, lambda expr: expr.from_data), indices))
    return confined, build.all_of([extent > 0 for extent in extents])
