"""Decides whether a result needed a read that went out of bounds.

A stage is computed over a box, and a schedule may widen that, so a kernel can meet a bad index that no result depends
on. It then reads 0 and sets a flag. Only if the flag is set does the audit run: a second pipeline, which gives each
value a shadow holding the number of a fault that evaluating it meets, and so is the same under every schedule.
"""

from dataclasses import replace

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FAULT_FLAG, Buffer, Const, Expr, Fold, Load, Op, Reduction
from loopwright_compiler.ir.walk import rewriter, substituter
from loopwright_compiler.pipeline.reducers import simple_reducer
from loopwright_compiler.pipeline.stage import Numbering, Pipeline, Stage, Tensor
from loopwright_runtime.dtypes import I32

_NO_FAULT = Const(0, I32)


def audit_pipeline(pipeline: Pipeline) -> Pipeline | None:
    """A pipeline whose one result is FAULT_FLAG, or None if the operator cannot fault."""
    if not any(FAULT_FLAG in stage.reads for stage in pipeline.stages):
        return None
    auditor = _Auditor(Numbering(pipeline.next_id))
    stages: list[Stage] = []
    verdicts: list[Expr] = []
    for stage in pipeline.stages:
        stages.append(auditor.copy(stage))
        if shadow := auditor.shadow(stage):
            stages.append(shadow)
            verdicts += [auditor.anywhere(shadow, item) for item, _ in stage.results]
    stages.append(Stage("fault", (), (FAULT_FLAG,), (_worst(verdicts),), results=((0, FAULT_FLAG),)))
    return replace(pipeline, stages=tuple(stages), results=(Tensor(FAULT_FLAG, ()),), next_id=auditor.numbering.next_id)


def _worst(faults: list[Expr]) -> Expr:
    result: Expr = _NO_FAULT
    for fault in dict.fromkeys(faults):
        if fault is not _NO_FAULT:
            result = fault if result is _NO_FAULT else build.apply("max", result, fault)
    return result


def _branch(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return then if then is otherwise else build.select(condition, then, otherwise)


class _Auditor:
    def __init__(self, numbering: Numbering) -> None:
        self.numbering = numbering
        self._copies: dict[Buffer, Buffer] = {}
        self._shadows: dict[Buffer, Buffer] = {}
        self._faults: dict[Expr, Expr] = {}
        self._quiet = rewriter(self._quieted, lambda expr: expr.buffers)
        self._largest = replace(simple_reducer("max", I32, numbering), identity=(_NO_FAULT,))

    def _quieted(self, node: Expr) -> Expr:
        if build.is_op(node, "fault"):
            return build.constant(0, node.dtype)
        if isinstance(node, Load) and node.buffer in self._copies:
            return Load(self._copies[node.buffer], node.children)
        return node

    def copy(self, stage: Stage) -> Stage:
        """The stage again, in buffers of its own, since faults may depend on its values."""
        self._copies.update({buffer: self.numbering.buffer(buffer.name, buffer.dtype) for buffer in stage.buffers})
        return replace(
            stage.rewritten(self._quiet), buffers=tuple(map(self._copies.__getitem__, stage.buffers)), results=()
        )

    def shadow(self, stage: Stage) -> Stage | None:
        shared = [self._in_reduction(stage.reduction)] if stage.reduction else []
        # With `init`, whether a read is reached may depend on the reduction's outcome.
        state = enumerate(stage.reduction.reducer.left) if stage.reduction else ()
        outcome = substituter({variable: Fold(stage.reduction, n) for n, variable in state if stage.reduction})
        values = tuple([self._quiet(_worst([*shared, outcome(self._fault(value))])) for value in stage.values])
        if all(value is _NO_FAULT for value in values):
            return None
        buffers = tuple([self.numbering.buffer(f"{buffer.name}.fault", I32) for buffer in stage.buffers])
        self._shadows.update(zip(stage.buffers, buffers, strict=True))
        return Stage(f"{stage.name}.fault", stage.axes, buffers, values, domain=stage.domain, live=stage.live)

    def anywhere(self, shadow: Stage, item: int) -> Expr:
        variables = tuple([self.numbering.variable(axis.label) for axis in shadow.axes])
        fault: Expr = Load(shadow.buffers[item], variables)
        for variable, span in zip(variables[::-1], shadow.domain[::-1], strict=True):
            fault = Fold(Reduction((variable,), (span.extent,), (), (fault,), self._largest), 0)
        return fault

    def _fault(self, expr: Expr) -> Expr:
        if not expr.buffers:
            return _NO_FAULT
        if expr not in self._faults:
            self._faults[expr] = self._new_fault(expr)
        return self._faults[expr]

    def _new_fault(self, expr: Expr) -> Expr:
        match expr:
            case Op("fault", (Const(number),)):
                return Const(number, I32)
            case Op("select", (condition, then, otherwise)):
                return _worst([self._fault(condition), _branch(condition, self._fault(then), self._fault(otherwise))])
            case Fold(reduction):
                return self._in_reduction(reduction)
        own = (
            [Load(self._shadows[expr.buffer], expr.children)]
            if isinstance(expr, Load) and expr.buffer in self._shadows
            else []
        )
        return _worst([*[self._fault(child) for child in expr.children], *own])

    def _in_reduction(self, reduction: Reduction) -> Expr:
        fault = _worst([self._fault(term) for term in reduction.terms])
        for condition in reversed(reduction.conditions):
            fault = _worst([self._fault(condition), _branch(condition, fault, _NO_FAULT)])
        for variable, extent in zip(reduction.variables[::-1], reduction.extents[::-1], strict=True):
            if fault is not _NO_FAULT:
                fault = Fold(Reduction((variable,), (extent,), (), (fault,), self._largest), 0)
            fault = _worst([self._fault(extent), fault])
        return fault
