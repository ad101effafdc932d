"""Refuses a launch that asks more of a GPU than it has. What depends on symbolic sizes is left to the call."""

from collections.abc import Iterable
from typing import Final

from loopwright_compiler.ir import build
from loopwright_compiler.ir.expr import Const, Expr
from loopwright_compiler.ir.stmt import Allocate, Launch, statements
from loopwright_compiler.language.tree import Position
from loopwright_compiler.lower.program import Machine
from loopwright_compiler.schedule.state import Plan, refusal
from loopwright_runtime.cuda.target import MOST_THREADS_PER_BLOCK

MOST_THREADS_ALONG_Z: Final = 64
MOST_LOCAL_BYTES: Final = 512 << 10

_SHARED_ALIGNMENT: Final = 16


def require_block_within_limits(x: Expr, y: Expr, z: Expr, at: Position) -> None:
    threads = x * y * z
    if isinstance(threads, Const) and threads.value > MOST_THREADS_PER_BLOCK:
        cause = f"a block would have {threads} threads ({x} by {y} by {z}), and the limit is {MOST_THREADS_PER_BLOCK}"
        raise refusal(f"{cause}; split the loop, and bind the inner one", at)
    if isinstance(z, Const) and z.value > MOST_THREADS_ALONG_Z:
        cause = f"a block would have {z} threads along threadIdx.z, and the limit is {MOST_THREADS_ALONG_Z}"
        raise refusal(f"{cause}; bind the loop to threadIdx.x or threadIdx.y, or split it", at)


def require_memory_within_limits(launch: Launch, plans: Iterable[Plan], machine: Machine) -> None:
    owners = {buffer: plan for plan in plans for buffer in plan.stage.buffers}
    shared: dict[Plan, int] = {}
    for allocation in {s.buffer: s for s in statements(launch) if isinstance(s, Allocate)}.values():
        size, plan = build.product(allocation.shape) * allocation.buffer.dtype.bytes, owners.get(allocation.buffer)
        if plan is None or not isinstance(size, Const):
            continue
        if allocation.scope == "shared":
            shared[plan] = shared.get(plan, 0) + -(-size.value // _SHARED_ALIGNMENT) * _SHARED_ALIGNMENT
        elif size.value > MOST_LOCAL_BYTES:
            cause = f"{plan.name} needs {size.value:,} bytes of a thread's local memory"
            raise refusal(f"{cause}, and the limit is {MOST_LOCAL_BYTES:,}; compute it further in", plan.compute.at)
    if (total := sum(shared.values())) > machine.shared_bytes:
        largest = max(shared, key=shared.__getitem__)
        parts = ", ".join([f"{size:,} for {plan.name}" for plan, size in shared.items()])
        fewer = ", or a pipeline of fewer stages" if any(plan.copies > 1 for plan in shared) else ""
        raise refusal(
            f"a block would need {total:,} bytes of shared memory ({parts}), and the limit on {machine.name} is"
            f" {machine.shared_bytes:,}; use smaller tiles{fewer}",
            largest.pipeline.at if largest.pipeline else largest.compute.at,
        )
