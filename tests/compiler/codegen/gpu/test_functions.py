"""The math functions that have a shorter form on a GPU."""

import numpy as np
import pytest

from loopwright_compiler import compile_kernel, specialize
from loopwright_compiler.codegen.gpu.functions import DEFINITIONS
from loopwright_runtime.dtypes import BF16, F16, F32
from loopwright_runtime.host import host_target, resolve_target
from loopwright_runtime.kernel import Kernel
from tests.compiler.codegen.test_math import REFERENCES, any_bits, arguments, assert_same, assert_within, special_values
from tests.compiler.support import parsed

ON_THREADS = 'io, ii = Y.split(i, 128)\nY.bind(io, "blockIdx.x")\nY.bind(ii, "threadIdx.x")'
VALUES = np.concatenate([special_values(F32), arguments(F32)[::19]])


def artifact_of(name, numerics, schedule=ON_THREADS, target=None):
    operator = parsed(f"def f(A: f32[N]) -> f32[N]:\n    Y[i] = {name}(A[i])\n    return Y\n")
    return compile_kernel(specialize(operator, {}, (), numerics), schedule, target or resolve_target("cuda"))


@pytest.mark.parametrize("name", DEFINITIONS)
def test_it_is_as_accurate_and_does_not_divide(gpu, name):
    artifact = artifact_of(name, "default")
    assert ".approx." in artifact.ptx
    assert "div.rn" not in artifact.ptx
    results = Kernel(artifact)(VALUES)
    with np.errstate(all="ignore"):
        assert_within(4, lambda *_: results, name, REFERENCES[name], VALUES)
    assert name == "exp" or np.nanmax(np.abs(results)) == 1


@pytest.mark.parametrize("name", DEFINITIONS)
def test_fixed_numerics_keep_the_bits_of_a_cpu(gpu, name):
    on_cpu = Kernel(artifact_of(name, "fixed", "", host_target(threads=1)))
    assert_same(Kernel(artifact_of(name, "fixed"))(VALUES), on_cpu(VALUES))


@pytest.mark.parametrize("half", [F16, BF16], ids=str)
def test_a_quotient_in_16_bits_is_exact_and_in_f16_needs_no_branch(gpu, half):
    source = f"def f(A: f32[N], B: f32[N]) -> {half}[N]:\n    Y[i] = A[i] / B[i]\n    return Y\n"
    artifact = compile_kernel(specialize(parsed(source), {}), ON_THREADS, resolve_target("cuda"))
    assert ("div.rn" in artifact.ptx) == (half == BF16)
    specials = [grid.ravel() for grid in np.meshgrid(special_values(F32), special_values(F32))]
    a, b = [np.concatenate([special, any_bits(F32, seed, 8000)]) for seed, special in enumerate(specials)]
    with np.errstate(all="ignore"):
        # Some quotients are of ordinary size, whatever the size of their operands.
        a, b = np.concatenate([a, b * np.random.default_rng(0).normal(size=b.size).astype(np.float32)]), np.tile(b, 2)
        # Others lie half way between two results, where the last bit of the f32 decides.
        below = np.random.default_rng(1).integers(0, 0x7BFF, b.size, np.uint16)
        ties = sum((below + step).view(half.numpy).astype(np.float32) / 2 for step in (0, 1))
        a, b = np.concatenate([a, b * ties]), np.tile(b, 2)
        assert_same(Kernel(artifact)(a, b), (a / b).astype(half.numpy))
