"""Puts an operator's pipeline together for some sizes, refusing sizes that it cannot serve."""

from collections.abc import Iterable, Mapping, Sequence
from math import sqrt
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import FALSE, TRUE, Buffer, Const, Expr, Var
from loopwright_compiler.ir.facts import Facts
from loopwright_compiler.ir.walk import nodes
from loopwright_compiler.language import effort, tree
from loopwright_compiler.pipeline.domains import Obligation, infer_domains
from loopwright_compiler.pipeline.extract import extract_reductions
from loopwright_compiler.pipeline.naming import own_reduction, stage_names
from loopwright_compiler.pipeline.needed import NeededPoints, with_guards
from loopwright_compiler.pipeline.overflow import Magnitudes, count_is_at_most
from loopwright_compiler.pipeline.stage import Pipeline, Requirement, Stage, Tensor
from loopwright_compiler.pipeline.translate import Translator
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.manifest import Fault
from loopwright_runtime.program import fault_error
from loopwright_runtime.sizes import Size, SizeRange, ends

MOST_ELEMENTS: Final = 1 << 48
"""The largest tensor, stage or loop. Offsets in bytes, and sums of a great many of them, then fit in 64 bits."""


def assemble(
    operator: tree.Operator,
    sizes: Mapping[str, Size],
    constant: Iterable[str],
    has_fixed_numerics: bool = False,
    *,
    variant_of: Sequence[Fault] | None = None,
) -> Pipeline:
    """A variant takes its ranges on trust, and numbers its faults after those of the kernel that it is part of."""
    ranges = {name: size for name, size in sizes.items() if isinstance(size, SizeRange)}
    fixed = {name: size for name, size in sizes.items() if isinstance(size, int)}
    translator = Translator(operator, fixed, has_fixed_numerics)
    for fault in variant_of or ():
        translator.fault_number(fault)
    checks = _Checks(translator)
    checks.sizes(operator, ranges if variant_of is None else {})
    limits = [lies_in(translator.sizes[name], span) for name, span in ranges.items()]
    each_has_work = [build.conjuncts(build.all_of([n > 0 for n in result.shape])) for result in translator.results]
    has_work = build.any_of([build.all_of(conditions) for conditions in each_has_work])
    shared = [c for c in each_has_work[0] if c is not FALSE and all(c in others for others in each_has_work)]
    facts = translator.facts = Facts().assume(*limits, *[need.condition for need in checks.requirements], *shared)
    stages, obligations = infer_domains(
        _stages(operator, translator), translator.shapes, frozenset(translator.data_bound), facts
    )
    checks.domains(operator, stages, facts)
    needed = NeededPoints(stages, facts)
    open_obligations = [obligation for obligation in obligations if obligation.condition(facts) is not TRUE]
    guarded = [obligation for obligation in open_obligations if needed.meet(obligation)]
    for obligation in open_obligations:
        if obligation not in guarded:
            checks.bounds(obligation, facts)
    symbolic = tuple([size for size in translator.sizes.values() if isinstance(size, Var)])
    return Pipeline(
        sizes=symbolic,
        scalars=tuple(translator.scalars.values()),
        inputs=translator.inputs,
        results=translator.results,
        constants=frozenset([tensor.buffer for tensor in translator.inputs if tensor.buffer.name in constant]),
        stages=tuple([with_guards(stage, guarded) for stage in stages]),
        at_their_reads=_unread_copies(stages, translator.expanded),
        has_work=has_work,
        facts=facts,
        requirements=tuple(checks.requirements),
        faults=tuple(translator.faults),
        next_id=translator.numbering.next_id,
        has_fixed_numerics=has_fixed_numerics,
        typical={size: _typical(ranges[size.label]) for size in symbolic if size.label in ranges},
    )


def lies_in(value: Expr, size: Size) -> Expr:
    """A limit that every size meets is left out, or sums of it would seem to overflow."""
    low, high = ends(size)
    return (value >= low) & (value <= high) if high < 2**63 - 1 else value >= low


def _typical(span: SizeRange) -> int:
    """Near the middle, as ratios go, and round, so that no odd tile looks good just because it fits exactly."""
    middle = min((span.min + span.max + 1) / 2, 1.25 * sqrt(max(span.min, 1) * span.max))
    grain = 24 if middle >= 48 else 12 if middle >= 10 else 4
    return min(max(round(middle / grain) * grain, span.min), span.max)


def _stages(operator: tree.Operator, translator: Translator) -> list[Stage]:
    names = {entry.reduction: entry.name for entry in stage_names(operator)}
    stages: list[Stage] = []
    for source in operator.stages:
        translator.origins.clear()
        own = own_reduction(source)
        stage = translator.stage(source, own)
        inner = {variable: names[origin] for variable, origin in translator.origins.items() if origin is not own}
        stages += extract_reductions(stage, inner, translator.data_bound, translator.numbering)
        effort.finish_stage()
    return stages


def _unread_copies(stages: Sequence[Stage], expanded: set[str]) -> frozenset[str]:
    """The expanded stages that no result reads as a stage, with the reductions that were taken out of them."""
    read, behind, unread = set[Buffer](), set[Buffer](), set[str]()
    for stage in reversed(stages):
        if stage.results or not read.isdisjoint(stage.buffers):
            read |= stage.reads
        elif stage.name in expanded or not behind.isdisjoint(stage.buffers):
            behind |= stage.reads
            unread.add(stage.name)
    return frozenset(unread)


def _literal(text: str) -> str:
    return text.replace("$", "$$")


class _Checks:
    """Raises for a requirement that the fixed sizes break, and keeps those that only a call can settle."""

    def __init__(self, translator: Translator) -> None:
        self._translator = translator
        self.requirements: list[Requirement] = []

    def _require(
        self, condition: Expr, message: str, at: tree.Position, *details: Expr, buffer: Buffer | None = None
    ) -> None:
        if condition is TRUE or any(condition is known.condition and not known.buffer for known in self.requirements):
            return
        fault = Fault("sizes", message, at.line, at.column)
        if condition is FALSE and all(isinstance(detail, Const) for detail in details):
            raise fault_error(fault, [detail.value for detail in details if isinstance(detail, Const)])
        number = self._translator.fault_number(fault)
        self.requirements.append(Requirement(condition, number, details, buffer))

    def sizes(self, operator: tree.Operator, ranges: Mapping[str, SizeRange]) -> None:
        translator = self._translator
        for parameter in operator.sizes:
            name, at = parameter.size.name, parameter.position
            size = translator.sizes[name]
            if span := ranges.get(name):
                message = f"{name} is $0, but this kernel serves {name} from {span.min} to {span.max}"
                self._require(lies_in(size, span), f"{message}; use one that is built for a wider range", at, size)
            self._require(size >= 0, f"{name} is $0, but a size is at least 0", at, size)
        for assertion in operator.assertions:
            condition = translator.of_sizes(assertion.condition)
            shown = sorted(condition.variables, key=lambda size: size.id)[:3]
            values = [f"{size.label} = ${n}" for n, size in enumerate(shown)]
            values += [f"{name} = {size}" for name, size in translator.sizes.items() if isinstance(size, Const)]
            message = f"the assertion {_literal(assertion.text)} fails for {', '.join(values) or 'any sizes'}"
            message += f": {_literal(assertion.message)}" if assertion.message else ""
            self._exact(Magnitudes(), [condition], "an assertion", assertion.position)
            self._require(condition, message, assertion.position, *shown)
        tensors = zip((*operator.inputs, *operator.results), (*translator.inputs, *translator.results), strict=True)
        for source, tensor in tensors:
            for axis, extent in enumerate(tensor.shape):
                if extent.from_data:
                    raise OperatorError(
                        f"dimension {axis + 1} of {source.name} is {extent}, which passes 64 bits or has a power,"
                        " shift or bit operation of sizes that are not fixed; give those sizes at build",
                        source.position.line,
                        source.position.column,
                    )
                message = f"dimension {axis + 1} of {source.name} comes to $0, but a dimension is at least 0"
                self._require(extent >= 0, message, source.position, extent)
            self._exact(Magnitudes(), tensor.shape, source.name, source.position)
            self._fits(tensor.shape, source.name, source.position)
        self._results_agree(operator)

    def _results_agree(self, operator: tree.Operator) -> None:
        stage_of = {name: stage for stage in operator.stages for name in stage.names}
        firsts: dict[tree.Stage, Tensor] = {}
        for source, result in zip(operator.results, self._translator.results, strict=True):
            first = firsts.setdefault(stage_of[source.name], result)
            for axis, (one, other) in enumerate(zip(first.shape, result.shape, strict=True)):
                message = (
                    f"{first.buffer.name} and {source.name} come from one stage, so their shapes must agree, but"
                    f" dimension {axis + 1} is $0 and $1; copy one of them into a stage of its own"
                )
                self._require(build.apply("eq", one, other), message, source.position, one, other)

    def _exact(self, magnitudes: Magnitudes, exprs: Sequence[Expr], name: str, at: tree.Position) -> None:
        condition = magnitudes.all_fit(exprs)
        if condition is not None and condition.variables:
            self._require(condition, f"with these sizes, the arithmetic on indices in {name} passes 64 bits", at)

    def _fits(self, extents: Sequence[Expr], name: str, at: tree.Position) -> None:
        if any(extent.variables for extent in extents):
            message = f"with these sizes, {name} would have more elements than the limit of 2**48"
            self._require(count_is_at_most(extents, MOST_ELEMENTS), message, at)
        count = build.product([build.maximum(extent, 1) for extent in extents if isinstance(extent, Const)])
        message = f"{name} would have at least $0 elements, and the limit is 2**48"
        self._require(count <= MOST_ELEMENTS, message, at, count)

    def bounds(self, obligation: Obligation, facts: Facts) -> None:
        origin, reached, buffer = obligation.load.origin, obligation.reached, obligation.load.buffer
        assert origin is not None
        condition = obligation.condition(facts)
        message = (
            f"{_literal(origin.text)} reads outside {buffer.name}: index {obligation.axis + 1} reaches from $0 to $1,"
            " and the dimension is $2; guard the read with a condition, or read through pad, repeat_edge or mirror"
        )
        self._require(
            condition, message, origin.position, reached.first, reached.last, obligation.extent, buffer=buffer
        )

    def domains(self, operator: tree.Operator, stages: Iterable[Stage], facts: Facts) -> None:
        positions = {stage.names[0]: stage.position for stage in operator.stages}
        at = operator.stages[-1].position
        for stage in reversed(list(stages)):
            effort.finish_stage()
            at = positions.get(stage.name, at)
            if stage.live is FALSE:
                continue
            limits = [end for span in stage.domain for end in (span.first, span.last)]
            self._exact(Magnitudes(stage), [*limits, *stage.expressions], stage.name, at)
            self._fits([span.extent for span in stage.domain], stage.name, at)
            inner = facts
            for variable, span in zip(stage.axes, stage.domain, strict=True):
                inner = inner.inside(variable, span.first, span.last + 1)
            for variable, extent in zip(stage.reduction_variables, stage.expressions, strict=False):
                inner = inner.inside(variable, Const(0), extent)
            for node in nodes(stage.expressions):
                if node.dtype is tree.INDEX and not node.from_data:
                    reach = max(inner.upper(node), -1 - inner.lower(node))
                    if isinstance(reach, int) and reach >= 2**63:
                        message = f"arithmetic on sizes and indices in {stage.name} reaches {reach}, past 64 bits"
                        raise OperatorError(
                            f"{message}; cast an operand with i64(...) to let it wrap", at.line, at.column
                        )
