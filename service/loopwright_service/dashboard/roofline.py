"""What a kernel has to do, beside what its machine can."""

from typing import Any, Final

from loopwright_compiler import Problem
from loopwright_runtime.cuda.target import ARCHITECTURES
from loopwright_store import Hardware, Key, Store

_TENSOR_CORE_FACTORS: Final = {75: 8, 80: 16, 87: 8, 90: 16, 100: 16}
"""By capability: the products of 16-bit floats that our instructions can do in the time of one in f32."""
_DESKTOP_FACTOR: Final = 4


def place(store: Store, key: Key, problem: Problem, schedule: str) -> dict[str, Any] | None:
    """None for a range of sizes, whose time is a mean over different amounts of work."""
    if problem.ranges:
        return None
    footprint, factor = problem.bytes_moved, _tensor_core_factor(key.isa, schedule)
    peak = store.peaks.get(Hardware(key.isa, key.chip or "", key.threads or 1))
    return {
        "operations": problem.operations,
        "bytes": footprint,
        "is_f32": all(tensor.dtype.name == "f32" for tensor in problem.operator.inputs),
        "uses_tensor_cores": factor is not None,
        "peak": peak
        and {
            "basis": peak.basis,
            "operations_per_second": peak.operations_per_second * (factor or 1),
            "bytes_per_second": peak.bytes_per_second(footprint),
        },
    }


def _tensor_core_factor(isa: str, schedule: str) -> int | None:
    if isa not in ARCHITECTURES or ".tensorize(" not in schedule:
        return None
    return _TENSOR_CORE_FACTORS.get(ARCHITECTURES[isa].capability, _DESKTOP_FACTOR)
