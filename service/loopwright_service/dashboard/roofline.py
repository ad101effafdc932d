"""What a kernel has to do, beside what its machine can."""

from typing import Any

from loopwright_compiler import Problem
from loopwright_store import Hardware, Key, Store


def place(store: Store, key: Key, problem: Problem) -> dict[str, Any] | None:
    """None for a range of sizes, whose time is a mean over different amounts of work."""
    if problem.ranges:
        return None
    footprint = problem.bytes_moved
    peak = store.peaks.get(Hardware(key.isa, key.chip or "", key.threads or 1))
    return {
        "operations": problem.operations,
        "bytes": footprint,
        "is_f32": all(tensor.dtype.name == "f32" for tensor in problem.operator.inputs),
        "peak": peak
        and {
            "basis": peak.basis,
            "operations_per_second": peak.operations_per_second,
            "bytes_per_second": peak.bytes_per_second(footprint),
        },
    }
