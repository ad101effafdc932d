"""All that differs between a run on the CPU and one on a GPU."""

import ctypes
import statistics
import time
from abc import ABC, abstractmethod
from functools import partial
from typing import Any, Final

import numpy as np
import torch
from torch import Tensor

import loopwright as lw
from benchmarks.suite import BenchmarkError
from benchmarks.timing import Call, host_turn, wait_for_quiet
from loopwright_runtime.host import host_target

_LARGE_MATRIX: Final = 8192

_TINY: Final = """
def add(A: f32[8], B: f32[8]) -> f32[8]:
    C[i] = A[i] + B[i]
    return C
"""

_MULTIPLY_ADDS: Final = """
def multiply_adds(X: f32[T, I, J], R: size, a: f32) -> f32[T, I, J]:
    Y[t, i, j] = sum(X[t, i, j] * a for r in range(R))
    return Y
"""

_STREAM: Final = """
def stream(X: f32[T, R, J]) -> f32[T, J]:
    Y[t, j] = sum(X[t, r, j] for r in range(R))
    return Y
"""


class Device(ABC):
    target: str
    name: str

    def __init__(self) -> None:
        self.threads = host_target().threads

    @abstractmethod
    def argument(self, tensor: Tensor) -> Any:
        """The same memory, as a user passes it to a kernel."""

    @abstractmethod
    def turn(self, call: Call) -> float:
        """The seconds that a call takes once it is warm."""

    @abstractmethod
    def multiply_adds(self) -> tuple[Call, int]:
        """A kernel that does nothing but f32 multiply-adds in registers, and its count of operations."""

    def half_products(self) -> tuple[Call, int]:
        """The limit for products of 16-bit floats, and its count of operations."""
        return self.multiply_adds()

    @abstractmethod
    def stream(self, read: int, written: int) -> tuple[Call, int]:
        """What only moves memory, as the limit for a kernel with this traffic, and the bytes that it moves."""

    def call_seconds(self) -> float:
        """The host's time for a whole call of a kernel that adds eight numbers, its result's allocation included."""
        kernel, ones, times = lw.build(_TINY, target=self.target), self._ones(8), []
        wait_for_quiet()
        for _ in range(200):
            start = time.perf_counter()
            for _ in range(100):
                kernel(ones, ones)
            times.append((time.perf_counter() - start) / 100)
            torch.get_device_module(self.target).synchronize()
        return statistics.median(times)

    def _ones(self, *shape: int) -> Any:
        return self.argument(torch.ones(shape, device=self.target))

    def _multiply_adds(self, schedule: str, **sizes: int) -> tuple[Call, int]:
        kernel = lw.build(_MULTIPLY_ADDS, schedule, sizes, self.target)
        call = partial(kernel, self._ones(sizes["T"], sizes["I"], sizes["J"]), a=0.5)
        return call, 2 * int(np.prod(list(sizes.values())))


class Cpu(Device):
    target = "cpu"

    def __init__(self) -> None:
        super().__init__()
        self.name = host_target().chip
        # Our results reuse their memory. The peers' would take a page fault for each 4 KiB whenever malloc had given
        # theirs back, which a careful user prevents.
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)

    def argument(self, tensor: Tensor) -> Any:
        return tensor.numpy()

    def turn(self, call: Call) -> float:
        return host_turn(call)

    def multiply_adds(self) -> tuple[Call, int]:
        schedule = "Y.reorder(t, r, i, j)\nY.parallel(t)\nY.unroll(i)\nY.vectorize(j)"
        return self._multiply_adds(schedule, T=16 * self.threads, R=40_000, I=12, J=host_target().isa.vector_bytes // 4)

    def stream(self, read: int, written: int) -> tuple[Call, int]:
        """It has the same footprint and share of writes, so it meets the same caches."""
        rows, width = min(max(round(read / written), 1), 64), 64
        steps = max((read + written) // (4 * width * (rows + 1)), 1)
        schedule = "jo, ji = Y.split(j, 16)\nY.reorder(t, r, jo, ji)\nY.parallel(t)\nY.unroll(jo)\nY.vectorize(ji)"
        kernel = lw.build(_STREAM, schedule, {"T": steps, "R": rows, "J": width})
        return partial(kernel, self._ones(steps, rows, width)), 4 * steps * width * (rows + 1)


class Gpu(Device):
    target = "cuda"

    def __init__(self) -> None:
        super().__init__()
        if not torch.cuda.is_available():
            raise BenchmarkError("PyTorch finds no GPU; this run needs one, its driver, and a PyTorch built for CUDA")
        self.name = torch.cuda.get_device_name()

    def argument(self, tensor: Tensor) -> Any:
        return tensor

    def turn(self, call: Call) -> float:
        """Calls run back to back between two events, and the cache is not flushed."""
        count = max(3, round(0.02 / self._between_events(call, 3)))
        self._between_events(call, count)
        return self._between_events(call, count)

    def multiply_adds(self) -> tuple[Call, int]:
        schedule = 'Y.reorder(t, j, r, i)\nY.bind(t, "blockIdx.x")\nY.bind(j, "threadIdx.x")\nY.unroll(i)'
        blocks = 64 * torch.cuda.get_device_properties().multi_processor_count
        return self._multiply_adds(schedule, T=blocks, R=1000, I=64, J=128)

    def half_products(self) -> tuple[Call, int]:
        """The vendor's own product of large matrices, on tensor cores."""
        matrix = torch.randn(_LARGE_MATRIX, _LARGE_MATRIX, dtype=torch.float16, device=self.target)
        return partial(torch.matmul, matrix, matrix), 2 * _LARGE_MATRIX**3

    def stream(self, read: int, written: int) -> tuple[Call, int]:
        """The device's own copy, of far more than its cache holds."""
        source = self._ones(1 << 27)
        return partial(torch.empty_like(source).copy_, source), 2 * source.nbytes

    def _between_events(self, call: Call, count: int) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(count):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3 / count
