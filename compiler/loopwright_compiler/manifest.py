"""Describes a lowered program to its callers."""

from typing import Final

from loopwright_compiler.bundle import Bundle
from loopwright_compiler.ir.expr import Const
from loopwright_compiler.ir.printer import show
from loopwright_compiler.pipeline import stage
from loopwright_compiler.problem import Problem
from loopwright_runtime.manifest import FreeSize, Manifest, Scalar, Tensor

COMPILER_VERSION: Final = "1"
"""Rises whenever the same operator and schedule may compile to other code."""


def describe(
    problem: Problem,
    bundle: Bundle,
    *,
    symbol: str,
    isa: str,
    features: tuple[str, ...],
    threads: int,
    launcher: str | None = None,
    architecture_specific: bool = False,
) -> Manifest:
    operator, pipeline = problem.operator, bundle.pipeline

    def tensor(source: stage.Tensor) -> Tensor:
        shape = tuple([extent.value if isinstance(extent, Const) else show(extent) for extent in source.shape])
        return Tensor(source.buffer.name, source.buffer.dtype, shape, source.buffer in pipeline.constants)

    sources = {parameter.size.name: parameter.sources for parameter in operator.sizes}
    return Manifest(
        name=operator.name,
        operator_id=operator.id,
        symbol=symbol,
        compiler_version=COMPILER_VERSION,
        isa=isa,
        features=features,
        threads=threads,
        parameters=operator.parameters,
        inputs=tuple(map(tensor, pipeline.inputs)),
        results=tuple(map(tensor, pipeline.results)),
        returns_tuple=operator.returns_tuple,
        scalars=tuple([Scalar(scalar.name, scalar.dtype, scalar.default) for scalar in operator.scalars]),
        fixed_sizes=dict(problem.sizes),
        free_sizes=tuple([FreeSize(size.label, sources[size.label]) for size in pipeline.sizes]),
        prepare_sizes=tuple([size.label for size in bundle.prepare_sizes]),
        faults=pipeline.faults,
        launcher=launcher,
        size_ranges={name: (span.min, span.max) for name, span in problem.ranges.items()},
        numerics=problem.numerics,
        architecture_specific=architecture_specific,
    )
