import pickle

import numpy as np
import pytest

from loopwright_compiler import specialize
from loopwright_compiler.language import parse_operator
from loopwright_compiler.simulator import simulate
from loopwright_runtime.errors import ArtifactError, OperatorError
from tests.compiler.simulator.support import EXAMPLES, assert_right, example

SIZES = {
    "adaptive_pool": {"BC": 3, "H": 37, "W": 23, "OH": 18, "OW": 7},
    "argmax": {"R": 5, "Z": 6, "Y": 3, "X": 9},
    "matmul": {"M": 13, "N": 131, "K": 19},
    "resample": {"H": 9, "W": 7, "OH": 3, "OW": 4},
    "softmax": {"M": 3, "N": 77},
}

ON_THREADS = 'o, t = Y.split(i, 4)\nY.bind(o, "blockIdx.x")\nY.bind(t, "threadIdx.x")\n'
ACROSS_LANES = [
    "",
    "Y.vectorize(i)",
    "Y.parallel(i)",
    ON_THREADS,
    ON_THREADS.replace("4", "8").replace("Y.bind(t,", "u, v = Y.split(t, 3)\nY.vectorize(v, 4)\nY.bind(u,"),
]


def kernel_of(source, schedule="", constant=()):
    return simulate(specialize(parse_operator(source), {}, constant), schedule)


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize("schedule", sorted(p.name for p in EXAMPLES.glob("*.schedule") if "f16" not in p.name))
def test_example_schedules(schedule, fixed):
    name = schedule.partition(".")[0]
    assert_right(example(f"{name}.op"), example(schedule), SIZES[name], fixed=fixed)


@pytest.mark.parametrize("schedule", ACROSS_LANES)
@pytest.mark.parametrize(
    ("result", "value"),
    [
        ("f32", "A[i - 1] if i > 0 else A[i] * 2"),
        ("f32", "A[B[i] % N] if A[i] > 0 else exp(A[i])"),
        ("f16", "sqrt(abs(A[i])) + i"),
        ("bf16", "min(A[i], 0.5)"),
        ("bool", "not (A[i] > 0 and i % 3 == 1)"),
        ("i64", "i64(B[i]) * 6364136223846793005 + i"),
        ("i32", "B[i] * 2147483647 // (i - 2) + (B[i] << i)"),
        ("i64", "N // (i - 3) + N % (i - 3)"),
        ("u8", "u8(A[i] * 200)"),
    ],
)
def test_expressions(result, value, schedule):
    source = f"def f(A: f32[N], B: i32[N]) -> {result}[N]:\n    Y[i] = {value}\n    return Y"
    assert_right(source, schedule, {"N": 11})


@pytest.mark.parametrize("schedule", ACROSS_LANES)
def test_reductions_inside_expressions_with_a_bound_for_each_lane(schedule):
    source = """
def f(A: f32[N]) -> f32[N]:
    Y[i] = sum(A[k] * argmax(A[j] for j in range(k)) for k in range(i)) if A[i] > 0 else A[i]
    return Y
"""
    assert_right(source, schedule, {"N": 11})


@pytest.mark.parametrize("width", [1, 5, 32])
@pytest.mark.parametrize(("result", "reduction"), [("f32", "sum"), ("i64", "argmax")])
def test_reductions_across_threads(result, reduction, width):
    source = f"def f(A: f32[M, N]) -> {result}[M]:\n    Y[i] = {reduction}(A[i, k] for k in range(N))\n    return Y"
    schedule = ON_THREADS + f'ko, ki = Y.split(k, {width})\nY.bind(ki, "threadIdx.y")'
    assert_right(source, schedule, {"M": 6, "N": 21})


def test_more_blocks_than_run_at_once():
    source = "def f(A: f32[N + 1]) -> f32[N]:\n    Y[i] = A[i] + A[i + 1]\n    return Y"
    assert_right(source, ON_THREADS + 'S = A.cache_read("shared")\nS.compute_at(Y, o)', {"N": 20_001})


def test_a_store_reads_before_it_writes():
    source = """
def f(A: i32[N]) -> (i32[()], i32[()]):
    P, Q = reduce(lambda a, b: (a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]), (1, 0),
                  ((A[k], A[k] + 1) for k in range(N)))
    return P, Q
"""
    assert_right(source, "", {"N": 4})


def test_scalars_out_and_bound_constants():
    source = """
def f(A: f32[M, N], W: f32[N], scale: f32 = 2) -> f32[M, N]:
    Y[i, j] = A[i, j] * W[j] * scale
    return Y
"""
    kernel = kernel_of(source, 'P = W.cache_read("global")\nP.precompute()', ["W"])
    a, w = np.arange(6, dtype=np.float32).reshape(2, 3), np.array([1, 2, 3], np.float32)
    out = np.zeros_like(a)
    assert kernel.bind(W=w)(a, out=out) is out
    np.testing.assert_array_equal(out, a * w * 2)
    np.testing.assert_array_equal(kernel(a, w, scale=3), a * w * 3)
    assert kernel(a[:0], w).shape == (0, 3)


@pytest.mark.parametrize("schedule", ACROSS_LANES)
def test_a_bad_index_from_data_is_an_index_error(schedule):
    kernel = kernel_of("def f(T: f32[V], I: i32[N]) -> f32[N]:\n    Y[i] = T[I[i]]\n    return Y", schedule)
    table = np.arange(3, dtype=np.float32)
    assert kernel(table, np.array([2, 0], np.int32)).tolist() == [2, 0]
    with pytest.raises(IndexError, match="line 2"):
        kernel(table, np.array([2, 3], np.int32))


def test_sizes_are_checked_at_the_call():
    kernel = kernel_of("def f(A: f32[N], M: size) -> f32[M]:\n    Y[i] = A[i + 1]\n    return Y")
    assert kernel(np.zeros(0, np.float32), M=0).shape == (0,)
    with pytest.raises(OperatorError, match=r"A\[i \+ 1\]"):
        kernel(np.zeros(3, np.float32), M=3)


def test_a_simulated_kernel_cannot_be_saved(tmp_path):
    kernel = kernel_of(example("matmul.op"))
    assert kernel.target == "sim"
    with pytest.raises(ArtifactError, match="no machine code"):
        kernel.bind().save(tmp_path / "kernel.lwk")
    with pytest.raises(ArtifactError, match="no machine code"):
        pickle.dumps(kernel)
    assert not list(tmp_path.iterdir())
