"""A machine's peak rates, for its roofline. Run as a module, it prints them as a line of JSON.

A processor's are measured with two kernels: one only multiplies and adds in registers, and one only reads. A GPU's are
worked out from what its driver reports.
"""

import json
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np

from loopwright_compiler import compile_kernel, specialize
from loopwright_compiler.language import parse_operator
from loopwright_runtime.cuda.device import numbered_device
from loopwright_runtime.cuda.driver import driver
from loopwright_runtime.cuda.target import GpuTarget
from loopwright_runtime.host import tuning_target
from loopwright_runtime.kernel import Kernel
from loopwright_runtime.target import Target
from loopwright_workers.processes import die_with_parent
from loopwright_workers.trials.cores import Cores

_MULTIPLY_ADDS: Final = """
def multiply_adds(A: f32[T, I], B: f32[T, J], R: size) -> f32[T, I, J]:
    Y[t, i, j] = sum(A[t, i] * B[t, j] for r in range(R))
    return Y
"""
_READS: Final = """
def reads(X: f32[T, N, I, J], R: size) -> f32[T, I, J]:
    Y[t, i, j] = sum(X[t, n, i, j] for r in range(R) for n in range(N))
    return Y
"""

_FOOTPRINTS: Final = tuple(1 << power for power in range(14, 29))
_STEPS_IN_A_CALL: Final = 400_000
"""Each thread's, over all its accumulators: about a millisecond, in which the cost of the call itself is lost."""
_TASKS_FOR_A_THREAD: Final = 16
"""So that the slowest core does not set the pace of the others."""
_SECONDS_FOR_ARITHMETIC: Final = 0.15
_SECONDS_FOR_A_FOOTPRINT: Final = 0.02
_QUIET_SHARE: Final = 0.8

# Values of `CUdevice_attribute`.
_CLOCK_KILOHERTZ: Final = 13
_MEMORY_CLOCK_KILOHERTZ: Final = 36
_MEMORY_BUS_BITS: Final = 37


def measured(target: Target) -> dict[str, Any]:
    """While other programs keep the cores busy, threads wait for one another. Then one stands in for them all."""
    rate, share = _arithmetic(target)
    if share >= _QUIET_SHARE:
        return {"basis": "measured", "operations_per_second": rate, "bandwidths": _bandwidths(target, 1)}
    alone = replace(target, threads=1)
    return {
        "basis": "estimated",
        "operations_per_second": _arithmetic(alone)[0] * target.threads,
        "bandwidths": _bandwidths(alone, target.threads),
    }


def rated(target: GpuTarget) -> dict[str, Any]:
    """Without tensor cores. A multiply-add is two operations, and memory transfers on both edges of its clock."""
    device = numbered_device(target.device or 0)
    clock, memory_clock, bus_bits = (
        driver().get("cuDeviceGetAttribute", attribute, device.handle)
        for attribute in (_CLOCK_KILOHERTZ, _MEMORY_CLOCK_KILOHERTZ, _MEMORY_BUS_BITS)
    )
    lanes = device.multiprocessors * (64 if device.capability <= 80 else 128)
    return {
        "basis": "rated",
        "operations_per_second": 2 * lanes * clock * 1e3,
        "bandwidths": [(0, 2 * memory_clock * 1e3 * bus_bits / 8)],
    }


def _arithmetic(target: Target) -> tuple[float, float]:
    """Operations a second, and the share of the time for which the threads had a core."""
    # Enough independent sums to hide the latency of each. They share their operands, or loads would set the pace.
    rows, lanes = target.isa.vector_registers // 4 + 1, target.isa.vector_bytes // 2
    tasks, steps = _TASKS_FOR_A_THREAD * target.threads, _STEPS_IN_A_CALL // _TASKS_FOR_A_THREAD
    operands = np.ones((tasks, rows), np.float32), np.ones((tasks, lanes), np.float32)
    call = partial(_kernel(_MULTIPLY_ADDS, "r", (tasks, rows, lanes), target), *operands, R=steps)
    call()
    started, used = time.perf_counter(), time.process_time()
    seconds = _fastest(call, _SECONDS_FOR_ARITHMETIC)
    share = (time.process_time() - used) / (time.perf_counter() - started) / target.threads
    return 2 * tasks * rows * lanes * steps / seconds, share


def _bandwidths(target: Target, copies: int) -> list[tuple[int, float]]:
    """For each footprint, the bytes a second of a machine that is so many copies of this target."""
    shape = threads, rows, lanes = target.threads, 8, target.isa.vector_bytes // 4
    kernel, memory = _kernel(_READS, "r, n", shape, target), _aligned_ones(_FOOTPRINTS[-1] // copies // 4)
    bandwidths = []
    for footprint in _FOOTPRINTS:
        if steps := footprint // (4 * copies * threads * rows * lanes):
            part = memory[: threads * steps * rows * lanes].reshape(threads, steps, rows, lanes)
            rounds = max(_STEPS_IN_A_CALL // 4 // steps, 1)
            seconds = _fastest(partial(kernel, part, R=rounds), _SECONDS_FOR_A_FOOTPRINT)
            bandwidths.append((footprint, copies * part.nbytes * rounds / seconds))
    return bandwidths


def _kernel(source: str, reductions: str, shape: tuple[int, int, int], target: Target) -> Kernel:
    schedule = f"Y.reorder(t, {reductions}, i, j)\nY.parallel(t)\nY.unroll(i)\nY.vectorize(j, {shape[2]})"
    sizes = dict(zip("TIJ", shape, strict=True))
    return Kernel(compile_kernel(specialize(parse_operator(source), sizes), schedule, target))


def _aligned_ones(count: int) -> np.ndarray[Any, Any]:
    """A vector that straddles two cache lines takes two reads."""
    ones = np.ones(count + 16, np.float32)
    return ones[-ones.ctypes.data % 64 // 4 :][:count]


def _fastest(call: Callable[[], object], seconds: float) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


def _main(settings: str, lock_folder: str) -> None:
    die_with_parent(signal.SIGKILL)
    target = tuning_target(*json.loads(settings))
    if isinstance(target, GpuTarget):
        print(json.dumps(rated(target)))
    else:
        Cores(Path(lock_folder)).take_turn()  # Until this process ends.
        print(json.dumps(measured(target)))


if __name__ == "__main__":
    _main(*sys.argv[1:])
