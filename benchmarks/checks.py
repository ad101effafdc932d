"""No time counts unless its result is right: ours by the reference, and a peer's by ours."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from benchmarks.suite import Arrays, BenchmarkError, Case
from loopwright_compiler.reference import Reference, describe_mismatch, slabs

_SAMPLED_POINTS: Final = 256

_TOLERANCES: Final = {"float32": 1e-3, "float16": 5e-2}
"""For the worst element, as a share of a typical one. Sums in any order pass; an f32 product done in TF32 does not."""


def check_ours(case: Case, inputs: Arrays, results: Mapping[str, NDArray[Any]], whole: bool) -> None:
    """Hold several kernels' results against one evaluation of the reference, everywhere or at random points."""
    reference = Reference(case.problem.operator, case.sizes, inputs)
    [tensor], [shape] = case.problem.operator.results, reference.result_shapes
    random = np.random.default_rng(0)
    sample = tuple(np.append(random.integers(extent, size=_SAMPLED_POINTS), [0, extent - 1]) for extent in shape)
    parts: Iterable[tuple[NDArray[Any], ...]] = slabs(shape) if whole else [sample]
    for points in parts:
        expected = reference.at(0, points)
        for name, result in results.items():
            if fault := describe_mismatch(tensor.name, points, expected, np.asarray(result[points])):
                raise BenchmarkError(f"{case.name}: the {name} kernel is wrong: {fault}")


def objection(ours: NDArray[Any], theirs: NDArray[Any], slack: int = 0) -> str | None:
    """Why a peer has not done the same job, if it has not."""
    if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
        return f"its result is {theirs.dtype} of shape {theirs.shape}, not {ours.dtype} of shape {ours.shape}"
    if not theirs.flags.c_contiguous:
        return "its result is not in row-major order"
    wide = ours.astype(np.float64)
    allowed = _TOLERANCES[ours.dtype.name] * np.sqrt(np.mean(wide**2)) if ours.dtype.kind == "f" else slack
    worst = np.abs(theirs - wide).max()
    return None if worst <= allowed else f"its result is off by {worst:.3g}, and {allowed:.3g} is allowed"
