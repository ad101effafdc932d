"""The host code of a GPU's artifact: its launches, limits and faults."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from loopwright_runtime.cuda.program import GpuProgram
from loopwright_runtime.errors import DeviceError, OperatorError, ScheduleError
from tests.compiler.codegen.gpu.support import Built, artifact_of
from tests.compiler.support import example, whole_numbers

DOUBLE = """def double(X: i32[M, N]) -> i32[M, N]:
    Y[i, j] = 2 * X[i, j]
    return Y
"""

REVERSE = """def reverse(X: i32[M, N]) -> i32[M, N]:
    Row[i, j] = X[i, j] + 1
    Y[i, j] = Row[i, j] - Row[i, N - 1 - j] * 3
    return Y
"""
ROW_IN_SHARED = """
    jo, ji = Y.split(j, 64)
    Y.bind(i, "blockIdx.x")
    Y.bind(ji, "threadIdx.x")
    Row.compute_at(Y, i)
    Row.cooperate(j)
"""

LOOKUP = """def lookup(Table: f32[V], Ids: i32[N]) -> f32[N]:
    Found[i] = Table[Ids[i]]
    Y[i] = Found[i] if i % 2 == 0 else 1
    return Y
"""
BOTH_BOUND = 'Found.bind(i, "threadIdx.x")\nY.bind(i, "blockIdx.x")'


@pytest.mark.parametrize("schedule", ["", 'E.bind(i, "blockIdx.x")', "E.compute_at(Y, i)"])
def test_stages_that_bind_nothing_run_in_one_thread(cuda, schedule):
    x = np.random.default_rng(0).random((3, 2100), np.float32)
    source = """def softmax(X: f32[M, N], scale: f32, flip: bool) -> f32[M, N]:
        E[i, j] = exp(X[i, j] * (-scale if flip else scale))
        Y[i, j] = E[i, j] / sum(E[i, k] for k in range(N))
        return Y
    """
    schedule += "\nY_0.compute_at(Y, i)" * ("compute_at" in schedule)
    Built(source, schedule).check(cuda, {"M": 3, "N": 2100}, X=x, scale=1.5, flip=True)


def test_a_local_stage_of_symbolic_size_has_its_own_part_of_the_workspace(cuda):
    schedule = 'io, ii = Y.split(i, 3)\nY.bind(io, "blockIdx.y")\nY.bind(ii, "threadIdx.x")\nRow.compute_at(Y, ii)'
    Built(REVERSE, schedule).check(cuda, {"M": 8, "N": 21}, X=whole_numbers((8, 21)))


def test_constants_are_prepared_on_the_device(cuda):
    schedule = 'Row.precompute()\nRow.layout(j, i)\nRow.bind(j, "threadIdx.x")\nY.bind(i, "blockIdx.x")'
    kernel = Built(REVERSE, schedule, constant=("X",))
    kernel.check(cuda, {"M": 4, "N": 9}, bound=("X",), X=whole_numbers((4, 9)))


def test_a_tall_grid_is_launched_in_pieces_and_an_empty_one_not_at_all(cuda, mock_gpu):
    kernel = Built(DOUBLE, 'Y.bind(i, "blockIdx.y")\nY.bind(j, "blockIdx.z")')
    for shape, launches in [((0, 5), 0), ((65_535, 1), 1), ((65_537, 1), 2), ((2, 65_536), 2)]:
        before = mock_gpu.calls("cuLaunchKernel")
        x = whole_numbers(shape)
        np.testing.assert_array_equal(kernel(x), 2 * x)
        assert mock_gpu.calls("cuLaunchKernel") - before == launches


def test_shared_memory_follows_the_sizes_up_to_the_architectures_limit(cuda):
    kernel = Built(REVERSE, ROW_IN_SHARED, target="cuda:sm_75")
    for columns in (5, 13_000, 16_384):
        kernel.check(cuda, {"M": 1, "N": columns}, X=whole_numbers((1, columns)))
    with pytest.raises(OperatorError, match=r"needs 65552 bytes of shared memory \(for Row\).*sm_75 is 65,536"):
        kernel(whole_numbers((1, 16_385)))


def test_the_limit_on_shared_memory_is_raised_once(cuda, mock_gpu):
    kernel = Built(REVERSE, ROW_IN_SHARED, {"M": 1, "N": 12_300})
    for _ in range(2):
        kernel(whole_numbers((1, 12_300)))
    assert mock_gpu.calls("cuKernelSetAttribute") == 1


def test_a_reduction_counts_toward_the_limit_on_shared_memory():
    source = """def center(X: f32[M, N]) -> f32[M]:
        Row[i, j] = X[i, j] * 2
        Y[i] = sum(Row[i, k] for k in range(N))
        return Y
    """
    schedule = """
        ko, ki = Y.split(k, 64)
        Y.bind(i, "blockIdx.x")
        Y.bind(ki, "threadIdx.x")
        Row.compute_at(Y, i)
        Row.cooperate(j)
    """
    # Both are alive in the loop over `turn`.
    repeated = "io, turn = Y.split(i, 2)\n" + schedule.replace("        ", "").replace("(i, ", "(io, ").replace(
        "i)", "io)"
    )
    with pytest.raises(ScheduleError, match=r"needs 65,552 bytes of shared memory .* cuda:sm_75 is 65,536"):
        artifact_of(source, repeated, {"M": 2, "N": 8192}, target="cuda:sm_75")


@pytest.mark.parametrize(("axis", "columns", "limit"), [("x", 1025, "1,024"), ("z", 65, "64")])
def test_a_block_that_the_sizes_make_too_large_is_refused_at_the_call(cuda, axis, columns, limit):
    kernel = Built(DOUBLE, f'Y.bind(j, "threadIdx.{axis}")')
    kernel.check(cuda, {"M": 1, "N": columns - 1}, X=whole_numbers((1, columns - 1)))
    assert kernel(whole_numbers((0, columns))).shape == (0, columns)
    with pytest.raises(OperatorError, match=f"a block of Y needs {columns} threads.* is {limit}; split"):
        kernel(whole_numbers((1, columns)))


def test_only_a_bad_index_that_a_result_needs_raises(cuda):
    kernel, table = Built(LOOKUP, BOTH_BOUND), np.arange(5, dtype=np.float32)
    ids = np.tile(np.int32([4, 99]), 100)
    assert kernel(table, ids).tolist() == [4, 1] * 100
    ids[198] = -1
    with pytest.raises(IndexError, match="Table"):
        kernel(table, ids)
    assert kernel(table, np.int32([1, 2, 3])).tolist() == [1, 1, 3]


def test_the_audit_reaches_points_beyond_its_grid(cuda):
    kernel = Built(LOOKUP, 'Found.bind(i, "blockIdx.x")\nY.bind(i, "blockIdx.x")')
    table, ids = np.ones(1, np.float32), np.zeros(33_001, np.int32)
    ids[-2] = 1
    assert (kernel(table, ids) == 1).all()
    ids[-1] = 1
    with pytest.raises(IndexError, match="Table"):
        kernel(table, ids)


@pytest.mark.parametrize("function", ["cuLibraryLoadData", "cuLibraryGetKernel", "cuLaunchKernel"])
def test_the_drivers_error_is_passed_on_and_the_next_call_works(cuda, mock_gpu, function):
    kernel, x = Built(DOUBLE.replace("double", function), ""), whole_numbers((2, 3))
    mock_gpu.fail_next(function, 2)
    with pytest.raises(DeviceError, match="OUT_OF_MEMORY"):
        kernel(x)
    np.testing.assert_array_equal(kernel(x), 2 * x)


def test_threads_that_load_at_once_leave_one_library(cuda, mock_gpu):
    program = GpuProgram(artifact_of(example("softmax.op"), ""))
    load, unload = [ctypes.CFUNCTYPE(ctypes.c_int32)(program.address(name)) for name in ("load", "unload")]
    for _ in range(3):
        with ThreadPoolExecutor(4) as pool:
            assert set(pool.map(lambda _: load(), range(8))) == {0}
        assert mock_gpu.calls("cuLibraryLoadData") == mock_gpu.calls("cuLibraryUnload") + 1
        assert unload() == unload() == 0
        assert mock_gpu.calls("cuLibraryLoadData") == mock_gpu.calls("cuLibraryUnload")


def test_a_step_for_cpus_is_refused():
    with pytest.raises(ScheduleError, match=r"line 1, .*parallel is for CPUs, and the target is cuda:sm_90; use bind"):
        artifact_of(DOUBLE, "Y.parallel(i)")
