"""Runs kernels on the device, and compares their results with the reference.

python -m tests.gpu.checking FOLDER    checks each `<case>.lwk` there, in a process that a sanitizer can watch
"""

import math
import sys
from ctypes import c_void_p
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np

import loopwright as lw
from benchmarks.suite import all_cases
from loopwright_compiler.reference import find_mismatch, size_value
from loopwright_runtime.artifact import Artifact
from tests.gpu.bare import Bare

CASES = all_cases("cuda")


def shrunk(case, points, *, odd):
    """With sizes whose product is about `points`, or less if a point is much work: all odd, or powers of two."""
    sizes = {name: 1 << size.bit_length() - 1 for name, size in case.sizes.items()}
    while math.prod(sizes.values()) > points or replace(case, sizes=sizes).problem.operations > 32 * points:
        sizes[max(sizes, key=sizes.get)] //= 2
    if odd:
        sizes = {
            name: (size - number) | 1 if size > 8 else size | 1 for number, (name, size) in enumerate(sizes.items())
        }
    return replace(case, sizes=sizes)


def chooser(seed):
    """Departs from the model at most knobs, but for the seed 0, which gives the default schedule."""
    random = Random(seed)
    return lambda knob: random.randrange(knob.count) if seed and random.random() < 0.6 else 0


class ExactArray:
    """A copy on the device that ends where its allocation does, so that a step past its end faults."""

    def __init__(self, cuda, array, skipped_elements):
        self._cuda, self._like = cuda, array
        self._allocation = cuda.upload(np.concatenate([np.zeros(skipped_elements, array.dtype), array.ravel()]))
        self._address = self._allocation.value + skipped_elements * array.itemsize
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (self._address if array.size else 0, False),
        }

    def take(self):
        """Frees the memory."""
        array = self._cuda.download(c_void_p(self._address), self._like)
        self._cuda.MemFree_v2(self._allocation)
        return array


def run_on_device(cuda, kernel, operator, sizes, arguments, *, bound=(), misaligned=False):
    """Results start as NaN or -1. A misaligned array starts one element into its allocation."""
    named = {
        name: ExactArray(cuda, value, int(misaligned)) if isinstance(value, np.ndarray) else value
        for name, value in arguments.items()
    }
    inputs = [array for array in named.values() if isinstance(array, ExactArray)]
    results = []
    for result in operator.results:
        blank = np.empty([size_value(extent, sizes) for extent in result.shape], result.dtype.numpy)
        blank.reshape(-1).view(np.uint8)[:] = 0xFF
        results.append(ExactArray(cuda, blank, int(misaligned)))
    if bound:
        kernel = kernel.bind(**{name: named.pop(name) for name in bound})
    kernel(**named, out=tuple(results))
    cuda.CtxSynchronize()
    for array in inputs:
        array.take()
    arrays = [result.take() for result in results]
    kernel.check()
    return arrays


def mismatch(cuda, kernel, case, variant=0, **sizes):
    """What is wrong with a kernel's results, if anything. Variants differ in values, alignment and binding."""
    operator = case.problem.operator
    inputs = {name: np.roll(array, variant) for name, array in case.inputs().items()}
    options = {"bound": case.constant if variant % 3 == 0 else (), "misaligned": variant % 4 == 3}
    results = run_on_device(cuda, kernel, operator, case.sizes, inputs | sizes, **options)
    return find_mismatch(operator, case.sizes, inputs, results)


def check_folder(folder):
    with Bare() as cuda:
        for path in sorted(folder.glob("*.lwk")):
            case = replace(CASES[path.stem], sizes=Artifact.load(path).manifest.fixed_sizes)
            print(f"{path.stem}: {mismatch(cuda, lw.load(path), case) or 'right'}", flush=True)


if __name__ == "__main__":
    check_folder(Path(sys.argv[1]))
