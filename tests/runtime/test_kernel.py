import gc
import inspect
import pickle
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from loopwright_runtime.arguments import scalar_encoder
from loopwright_runtime.dtypes import BF16, BOOL, F16, F32, F64, I8, I64, U32
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.kernel import Kernel, caller_of, load
from loopwright_runtime.manifest import FreeSize, Scalar
from loopwright_runtime.native import SizedNativeProgram
from tests.runtime.handwritten import scale, scale_artifact, scale_inputs

X, W, IDS = scale_inputs()


@pytest.fixture
def kernel():
    return Kernel(scale_artifact())


@pytest.fixture
def preparations(monkeypatch):
    calls = []
    prepare = SizedNativeProgram.prepare
    monkeypatch.setattr(SizedNativeProgram, "prepare", lambda *arguments: calls.append(1) or prepare(*arguments))
    return calls


def variant(**fields):
    return Kernel(replace(scale_artifact(), manifest=replace(scale_artifact().manifest, **fields)))


def misaligned(array):
    copy = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    copy[...] = array
    return copy


def read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def test_arguments_go_by_position_or_by_name(kernel):
    for _ in range(2):
        assert_array_equal(kernel(X, W, IDS), scale(X, W, IDS), strict=True)
        assert_array_equal(kernel(X, W, IDS, 3), scale(X, W, IDS, 3))
        assert_array_equal(kernel(Ids=IDS, alpha=0.5, W=W, X=X), scale(X, W, IDS, 0.5))
        assert_array_equal(kernel(X, Ids=IDS, W=W, S=2, M=np.int8(5)), scale(X, W, IDS))


@pytest.mark.parametrize("shape", [(1, 1), (0, 4), (4, 0), (0, 0), (127, 251)])
def test_sizes_come_from_the_inputs(kernel, shape):
    inputs = scale_inputs(*shape)
    result = kernel(*inputs)
    assert result.shape == shape
    if result.size:
        assert_array_equal(result, scale(*inputs))
        assert result.nbytes < 4096 or result.ctypes.data % 64 == 0


def test_empty_results_check_sizes_but_run_nothing(kernel):
    x, w, ids = scale_inputs(3, 0)
    assert kernel(x, w, ids + 99).shape == (3, 0)
    with pytest.raises(OperatorError):
        kernel(*scale_inputs(0, 13))


def test_a_size_that_no_input_shows_is_passed_by_name():
    kernel = variant(free_sizes=(FreeSize("M", ()), scale_artifact().manifest.free_sizes[1]))
    assert_array_equal(kernel(X, W, IDS, M=5), scale(X, W, IDS))
    assert_array_equal(kernel.bind(M=5)(X, W, IDS), scale(X, W, IDS))
    with pytest.raises(TypeError, match="missing M"):
        kernel(X, W, IDS)
    with pytest.raises(ValueError, match=r"with M=6, N=7, X: f32\[M, N\] must have shape \(6, 7\)"):
        kernel(X, W, IDS, M=6)


@pytest.mark.parametrize(
    "disguise",
    [np.asfortranarray, misaligned, read_only, memoryview, lambda a: np.repeat(a, 2, -1)[..., ::2], np.ma.array],
)
def test_any_layout_of_input_works(kernel, disguise):
    assert_array_equal(kernel(*map(disguise, (X, W, IDS))), scale(X, W, IDS))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda k: k(X.astype("f8"), W, IDS), TypeError, "X must be float32, not float64"),
        (lambda k: k(X.astype(">f4"), W, IDS), TypeError, "X must be float32, not >f4"),
        (lambda k: k(None, W, IDS), TypeError, "X must be an array of float32, not NoneType"),
        (lambda k: k([[1], [1, 2]], W, IDS), TypeError, "X must be an array of float32, not list"),
        (lambda k: k(X, W), TypeError, r"missing Ids; it takes \(X: f32\[M, N\]"),
        (lambda k: k(X, W, IDS, 1.0, 2), TypeError, "got 5 arguments"),
        (lambda k: k(X, W, IDS, W=W), TypeError, "multiple values for argument .W."),
        (lambda k: k(X, W, IDS, beta=1), TypeError, "no parameter 'beta'"),
        (lambda k: k(X, W, IDS, "1"), TypeError, "alpha must be a number"),
        (lambda k: k(X, W, IDS, None), TypeError, "alpha must be a number"),
        (lambda k: k(X, W, IDS, M=None), TypeError, "M must be an integer"),
        (lambda k: k(X, W, IDS, M=5.0), TypeError, "M must be an integer"),
        (lambda k: k(X, W, IDS, M=-5), ValueError, "M must be from 0"),
        (lambda k: k(X, W, IDS, M=4), ValueError, "gives M=5, but the call gives M=4"),
        (lambda k: k(X, W, IDS, S=3), ValueError, "built for S=2, not S=3"),
        (lambda k: k(X[0], W, IDS), ValueError, r"X has shape \(7,\), but this kernel takes X: f32\[M, N\]"),
        (lambda k: k(X, W[1:], IDS), ValueError, r"W, of shape \(6,\), gives N=6, but X, of shape \(5, 7\), gives N=7"),
        (lambda k: k(X, W, IDS[:0]), ValueError, "M=-1, but a size is at least 0"),
        (lambda k: k(*scale_inputs(2, 13)), OperatorError, "line 2, column 5: N != 13 fails for N = 13"),
        (lambda k: k(X, W, IDS + 5), IndexError, r"line 3, column 23: X\[Ids\[i\], j\] is out of bounds"),
        (lambda k: k(X, W, IDS, out=[]), TypeError, "out must be one array"),
        (lambda k: k(X, W, IDS, out=3), TypeError, "must be a NumPy array"),
        (lambda k: k(X, W, IDS, out=np.empty((5, 7))), TypeError, "must be float32, not float64"),
        (lambda k: k(X, W, IDS, out=np.empty((7, 5), "f4")), ValueError, r"must have shape \(5, 7\)"),
        (lambda k: k(X, W, IDS, out=read_only(X)), ValueError, "read-only"),
        (lambda k: k(X, W, IDS, out=np.asfortranarray(X)), ValueError, "C-contiguous"),
        (lambda k: k(X, W, IDS, out=misaligned(X)), ValueError, "aligned"),
        (lambda k: k(X, W, IDS, out=X), ValueError, "overlaps X"),
        (lambda k: k(X[::-1], W, IDS, out=X), ValueError, "overlaps X"),
        (lambda k: k(X.copy(), X[4], IDS, out=X), ValueError, "overlaps W"),
        (lambda k: k.bind(V=W), TypeError, "no parameter 'V'"),
        (lambda k: k.bind(W=IDS), TypeError, "W must be float32"),
        (lambda k: k.bind(W=X), ValueError, "W has shape"),
        (lambda k: k.bind(W=W[1:], X=X), ValueError, "gives N=6"),
        (lambda k: k.bind(alpha=None), TypeError, "alpha must be a number"),
        (lambda k: k.bind(W=W)(X, IDS, W=W), TypeError, "W bound already"),
        (lambda k: k.bind(W=W)(X[:, 1:], IDS), ValueError, "gives N=6"),
    ],
)
def test_a_bad_call_says_why_and_leaves_the_kernel_usable(kernel, call, error, message):
    expected = scale(X, W, IDS)
    assert_array_equal(kernel(X, W, IDS, M=5), expected)
    with pytest.raises(error, match=message):
        call(kernel)
    assert_array_equal(kernel(X, W, IDS), expected)


def test_out_may_touch_an_input_without_overlapping(kernel):
    both = np.stack([X, X])
    out = both[1]
    assert kernel(both[0], W, IDS, out=out) is out
    assert_array_equal(both, [X, scale(X, W, IDS)])


def test_a_tuple_of_one_result_stays_a_tuple():
    out = np.empty_like(X)
    (result,) = variant(returns_tuple=True)(X, W, IDS, out=(out,))
    assert result is out


def test_a_parameter_may_be_called_out():
    kernel = variant(parameters=("X", "W", "Ids", "out"), scalars=(Scalar("out", F32, None),))
    assert_array_equal(kernel(X, W, IDS, out=3.0), scale(X, W, IDS, 3))


@pytest.mark.parametrize("name", ["key", "plan", "others", "value0", "slot1", "ndarray", "self", "x = 1\n)"])
def test_a_parameters_name_is_only_data(name):
    kernel = variant(parameters=("X", "W", "Ids", name), scalars=(Scalar(name, F32, 1.0),))
    assert_array_equal(kernel(X, W, IDS, **{name: 3.0}), scale(X, W, IDS, 3))
    assert_array_equal(kernel(X, W, IDS, M=5, **{name: 3.0}), scale(X, W, IDS, 3))


def test_a_size_may_be_called_out():
    kernel = variant(fixed_sizes={"out": 2})
    assert_array_equal(kernel(X, W, IDS, out=2), kernel(X, W, IDS, M=5, out=2))
    assert_array_equal(kernel(X, W, IDS, M=5), scale(X, W, IDS))
    with pytest.raises(ValueError, match="built for out=2"):
        kernel(X, W, IDS, out=3)


def test_results_that_are_kept_never_change(kernel):
    inputs = scale_inputs(40, 40)  # Large enough to be recycled.
    rows = [kernel(*inputs, float(alpha))[1] for alpha in range(40)]
    assert_array_equal(rows, [scale(*inputs, alpha)[1] for alpha in range(40)])


def test_bind_copies_and_prepares_once(kernel, preparations):
    weights = W.copy()
    layer = kernel.bind(W=weights).bind(alpha=2.0)
    weights[:] = 0
    assert len(preparations) == 1
    for rows in (1, 5, 9):
        x, _, ids = scale_inputs(rows)
        assert_array_equal(layer(x, ids), scale(x, W, ids, 2))
    assert len(preparations) == 1
    assert_array_equal(kernel(X, weights, IDS), np.zeros_like(X))
    assert_array_equal(kernel.bind(W=-W)(X, IDS), scale(X, -W, IDS))


def test_bind_waits_for_the_sizes_that_preparing_needs(preparations):
    layer = variant(prepare_sizes=("M", "N")).bind(W=W)
    assert not preparations
    for rows in (2, 3, 2, 3):
        x, _, ids = scale_inputs(rows)
        assert_array_equal(layer(x, ids), scale(x, W, ids))
    assert len(preparations) == 2


def test_any_subset_can_be_bound(kernel):
    assert_array_equal(kernel.bind(X=X)(W, IDS), scale(X, W, IDS))
    assert_array_equal(kernel.bind(X=X, W=W, Ids=IDS)(), scale(X, W, IDS))


def test_a_kernel_pickles_with_its_bound_values(kernel):
    layer = kernel.bind(W=W, alpha=3.0)
    layer(X, IDS)
    copy = pickle.loads(pickle.dumps(layer))
    assert_array_equal(copy(X, IDS), scale(X, W, IDS, 3))
    assert copy.artifact == kernel.artifact == scale_artifact().sha256


def test_a_kernel_describes_itself(kernel):
    assert "out" in inspect.signature(kernel).parameters
    assert kernel.schedule == "# by hand\n"
    assert repr(kernel.bind(W=W)) == (
        "<Kernel scale(X: f32[M, N], Ids: i32[M + 1], alpha: f32 = 1.0) -> f32[M, N] "
        f"for {kernel.target}, 4 threads, W bound>"
    )


def test_many_threads_share_one_kernel(kernel):
    def work(seed):
        x, w, ids = scale_inputs(40 + seed % 2, 300, seed)
        expected = scale(x, w, ids)
        return all(np.array_equal(kernel(x, w, ids), expected) for _ in range(300))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))


def test_code_is_unloaded_when_its_last_user_goes():
    def is_executable(address):
        regions = (line.split()[:2] for line in Path("/proc/self/maps").read_text().splitlines())
        ranges = ([int(bound, 16) for bound in span.split("-")] for span, access in regions if "x" in access)
        return any(start <= address < end for start, end in ranges)

    gc.collect()
    kernel = load(scale_artifact())
    address = caller_of(kernel).repertoire.general.program()._library.address("lw_scale_run")
    layer = kernel.bind(W=W)
    del kernel
    assert_array_equal(layer(X, IDS), scale(X, W, IDS))
    assert is_executable(address)
    del layer
    assert not is_executable(address)


@pytest.mark.parametrize(
    ("dtype", "value", "expected"),
    [
        (F32, 1e300, struct.pack("f", np.inf)),
        (F32, np.float16(1.5), struct.pack("f", 1.5)),
        (F32, np.array(2), struct.pack("f", 2)),
        (F32, -(10**400), struct.pack("f", -np.inf)),
        (F64, 0.1, struct.pack("d", 0.1)),
        (F16, 1.5, struct.pack("e", 1.5)),
        (BF16, 1.5, struct.pack("f", 1.5)[2:]),
        (BF16, BF16.numpy.type(1.5), struct.pack("f", 1.5)[2:]),
        (I8, -2, b"\xfe"),
        (U32, 2**32 - 1, b"\xff" * 4),
        (I64, np.int16(-1), b"\xff" * 8),
        (BOOL, np.True_, b"\1"),
    ],
)
def test_scalars_are_encoded_in_their_own_type(dtype, value, expected):
    slot = scalar_encoder(Scalar("s", dtype, None))(value)
    assert (len(slot), slot[: dtype.bytes]) == (8, expected)


@pytest.mark.parametrize(
    ("dtype", "value", "error"),
    [(I8, 128, ValueError), (I8, 1.0, TypeError), (BOOL, 2, ValueError), (F32, 1j, TypeError)],
)
def test_scalars_are_never_silently_cut(dtype, value, error):
    with pytest.raises(error, match="s must be"):
        scalar_encoder(Scalar("s", dtype, None))(value)
