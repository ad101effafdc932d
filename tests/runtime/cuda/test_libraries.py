"""PyTorch and CuPy: one contract, for their stand-ins and, on a real GPU, for themselves."""

import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from tests.runtime.cuda.stand_ins import Cupy, Torch, installed
from tests.runtime.cuda.support import assert_same, pair_kernel, scale, scale_inputs, scale_kernel

pytestmark = pytest.mark.usefixtures("gpu")


class Contract:
    def test_arrays_stay_on_the_device(self, library):
        x, w = scale_inputs()
        assert_same(library.get(scale_kernel()(library.put(x), library.put(w))), scale(x, w))
        assert_same(library.get(scale_kernel()(alpha=3, W=library.put(w), X=library.put(x))), scale(x, w, 3))

    @pytest.mark.parametrize(("name", "dtype"), [("bool", bool), ("u8", np.uint8), ("i64", np.int64), ("f16", "e")])
    def test_element_types_and_tuples(self, library, name, dtype):
        x = np.array([0, 1, 1, 7, 0, 3]).astype(dtype)
        same, backwards = pair_kernel(name)(library.put(x))
        assert_same(library.get(same), x)
        assert_same(library.get(backwards), x[::-1])

    def test_work_goes_on_the_current_stream(self, library):
        x, w = scale_inputs()
        with library.side_stream():
            assert_same(library.get(scale_kernel()(library.put(x), library.put(w))), scale(x, w))

    def test_strided_and_offset_inputs(self, library):
        x, w = scale_inputs(6, 10)
        with library.side_stream():
            result = scale_kernel()(library.put(x.T).T[1::2, 2:7], library.put(w)[1:6])
            assert_same(library.get(result), scale(x[1::2, 2:7], w[1:6]))

    @pytest.mark.parametrize(("m", "n"), [(0, 4), (4, 0)])
    def test_empty_tensors(self, library, m, n):
        x, w = scale_inputs(m, n)
        assert_same(library.get(scale_kernel()(library.put(x), library.put(w))), scale(x, w))

    def test_out(self, library):
        x, w = scale_inputs()
        both = library.put(np.stack([x, x]))
        out = both[1]
        assert scale_kernel()(both[0], library.put(w), out=out) is out
        assert_same(library.get(both), np.stack([x, scale(x, w)]))

    def test_out_may_lie_in_the_gaps_of_an_input(self, library):
        rows = library.put(np.arange(16, dtype=np.float32))
        pair_kernel()(rows[::5], out=(rows[1:5], rows[6:10]))
        assert library.get(rows)[:11].tolist() == [0, 0, 5, 10, 15, 5, 15, 10, 5, 0, 10]

    def test_unusable_out_is_refused(self, library):
        values = np.arange(16, dtype=np.float32)
        row, spare = library.put(values), library.put(values[:4])
        for x, out, error, message in [
            (row[:4], (row[3:7], spare), ValueError, "Same overlaps X"),
            (row[::4], (spare, row[1:5]), ValueError, "Reversed overlaps X"),
            (spare, (row[:4], row[3:7]), ValueError, "Reversed overlaps Same"),
            (spare, (row[:4], row[8::2]), ValueError, "C-contiguous"),
            (spare, (row[:4], row[4:9]), ValueError, r"shape \(4,\), not \(5,\)"),
            (spare, (row[:4], library.put(np.zeros(4))), TypeError, "must be float32"),
            (spare, (row[:4], values[:4]), TypeError, "out for Reversed must be an array on cuda:0"),
            (spare, row[:4], TypeError, "a tuple of 2"),
        ]:
            with pytest.raises(error, match=message):
                pair_kernel()(x, out=out)
        assert_same(library.get(row), values)

    def test_wrong_inputs_are_refused(self, library):
        x, w = scale_inputs()
        for arrays, error, message in [
            ((library.put(x), w), TypeError, "W must be an array on cuda:0, as X is"),
            ((x, library.put(w)), TypeError, "X must be an array on cuda:0, as W is"),
            ((library.put(x), library.put(w.astype(np.int32))), TypeError, "W must be float32, not int32"),
            ((library.put(x), library.put(w[:4])), ValueError, r"W, of shape \(4,\), gives N=4"),
        ]:
            with pytest.raises(error, match=message):
                scale_kernel()(*arrays)

    def test_bound_inputs_are_copies_that_any_stream_can_use(self, library):
        x, w = scale_inputs()
        with library.side_stream():
            weights = library.put(np.repeat(w, 2))
            layer = scale_kernel().bind(W=weights[::2])
            library.assign(weights, np.zeros(10, np.float32))
            library.get(weights)
        with library.side_stream():
            assert_same(library.get(layer(library.put(x))), scale(x, w))
            assert_same(library.get(layer.bind(X=library.put(x))(alpha=2)), scale(x, w, 2))
        assert_same(pickle.loads(pickle.dumps(scale_kernel().bind(W=w)))(x), scale(x, w))

    def test_enqueued_work_outlives_its_kernel(self, library):
        x, w = scale_inputs()
        with library.side_stream():
            result = scale_kernel().bind(W=w)(library.put(x))
            gc.collect()
            assert_same(library.get(result), scale(x, w))

    def test_threads_with_no_context_call_at_once_on_their_own_streams(self, library):
        layer = scale_kernel().bind(W=scale_inputs()[1])

        def work(seed):
            with library.side_stream():
                inputs = [scale_inputs(seed=10 * seed + call)[0] for call in range(5)]
                results = [layer(library.put(x)) for x in inputs]
                for x, result in zip(inputs, results, strict=True):
                    assert_same(library.get(result), scale(x, scale_inputs()[1]))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))

    @pytest.mark.parametrize("binds", [False, True])
    def test_a_graph_outlives_the_kernel_and_its_temporaries(self, library, binds):
        (x, w), (later, _) = scale_inputs(), scale_inputs(seed=1)
        with library.side_stream():
            static, weights = library.put(x), library.put(w)
            kernel, rest = (scale_kernel().bind(W=weights), ()) if binds else (scale_kernel(), (weights,))
            with library.graph() as replay:
                result = kernel(static, *rest)
            del kernel
            gc.collect()
            newcomers = [library.put(np.full(100, 7, np.float32)) for _ in range(20)]
            library.assign(static, later)
            replay()
            assert_same(library.get(result), scale(later, w))
            assert all((library.get(array) == 7).all() for array in newcomers)


class TorchContract(Contract):
    def test_bfloat16(self, library):
        x = np.array([1.5, -2, 3e30], ml_dtypes.bfloat16)
        assert_same(library.get(pair_kernel("bf16")(library.put(x))[1]), x[::-1])

    def test_tensors_that_require_grad(self, library):
        x, w = scale_inputs()
        weights = library.put(w)
        weights.requires_grad = True
        with pytest.raises(ValueError, match="W requires grad"):
            scale_kernel()(library.put(x), weights)
        with library.no_grad():
            assert_same(library.get(scale_kernel()(library.put(x), weights)), scale(x, w))
        assert_same(scale_kernel().bind(W=weights)(x), scale(x, w))

    def test_autograd_learns_of_writes(self, library):
        x, w = scale_inputs()
        out = library.put(x)
        for inputs in (library.put(x), library.put(x.T).T):
            before = out._version
            scale_kernel()(inputs, library.put(w), out=out)
            assert out._version > before


class TestTorchStandIn(TorchContract):
    @pytest.fixture
    def library(self):
        return installed(Torch)


class TestCupyStandIn(Contract):
    @pytest.fixture
    def library(self):
        return installed(Cupy)


class RealTorch:
    def __init__(self, torch):
        self.torch, self.no_grad = torch, torch.no_grad

    def put(self, values):
        if values.dtype == ml_dtypes.bfloat16:
            return self.put(values.view(np.int16)).view(self.torch.bfloat16)
        return self.torch.from_numpy(values.copy()).cuda()

    def assign(self, tensor, values):
        tensor.copy_(self.put(values))

    def get(self, tensor):
        assert tensor.is_cuda
        if tensor.dtype == self.torch.bfloat16:
            return self.get(tensor.view(self.torch.int16)).view(ml_dtypes.bfloat16)
        return tensor.cpu().numpy()

    def side_stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    @contextmanager
    def graph(self):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            yield graph.replay


class RealCupy:
    def __init__(self, cupy):
        self.cupy = cupy

    def put(self, values):
        return self.cupy.asarray(values.copy())

    def assign(self, array, values):
        array[...] = self.put(values)

    def get(self, array):
        return array.get()

    def side_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    @contextmanager
    def graph(self):
        stream = self.cupy.cuda.get_current_stream()
        stream.begin_capture()
        try:
            yield lambda: graph.launch(stream)
        finally:
            graph = stream.end_capture()


class TestTorch(TorchContract):
    @pytest.fixture
    def library(self, real_gpu):
        torch = pytest.importorskip("torch")
        if not torch.cuda.is_available():
            pytest.skip("this PyTorch was built without CUDA")
        return RealTorch(torch)

    def test_tensors_whose_memory_is_not_their_values(self, library):
        x = library.put(np.arange(4, dtype=np.float32))
        assert library.get(pair_kernel()(library.torch._neg_view(x))[0]).tolist() == [0, -1, -2, -3]
        with pytest.raises(TypeError, match="sparse"):
            pair_kernel()(x.to_sparse())


class TestCupy(Contract):
    @pytest.fixture
    def library(self, real_gpu):
        return RealCupy(pytest.importorskip("cupy"))


@pytest.mark.parametrize("kind", [Torch, Cupy])
@pytest.mark.parametrize("binds", [False, True])
def test_a_call_only_launches(mock_gpu, kind, binds):
    library, (x, w) = installed(kind), scale_inputs()
    costly = ["cuMemAlloc_v2", "cuMemFree_v2", "cuStreamSynchronize", "cuMemcpyHtoDAsync_v2", "cuMemcpyDtoHAsync_v2"]
    with library.side_stream():
        arrays = [library.put(x), library.put(w)]
        kernel = scale_kernel().bind(W=arrays.pop()) if binds else scale_kernel()
        before = [mock_gpu.calls(name) for name in ["cuLaunchKernel", *costly]]
        kernel(*arrays)
        with library.graph():
            kernel(*arrays)
    added = [mock_gpu.calls(name) - count for name, count in zip(["cuLaunchKernel", *costly], before, strict=True)]
    assert added == [4 if binds else 6, 0, 0, 0, 0, 0]


def test_a_graph_prepares_for_itself_when_it_must(mock_gpu):
    source = "def ramp(W: f32[1], X: f32[N]) -> f32[N]:\n    P[i] = W[0] * i\n    Y[i] = P[i] + X[i]\n    return Y"
    library, ones = installed(Torch), np.ones(4, np.float32)
    kernel = lw.build(source, "P.precompute()", target="cuda:sm_75", constant=["W"]).bind(W=3 * ones[:1])
    with library.side_stream():
        x, allocations = library.put(ones), mock_gpu.calls("cuMemAlloc_v2")
        with library.graph() as replay:
            result = kernel(x)
        assert mock_gpu.calls("cuMemAlloc_v2") == allocations
        replay()
        assert library.get(result).tolist() == library.get(kernel(x)).tolist() == [1, 4, 7, 10]
        launches = mock_gpu.calls("cuLaunchKernel")
        kernel(x)
        assert mock_gpu.calls("cuLaunchKernel") == launches + 1


def test_what_a_graph_cannot_capture_is_refused_without_spoiling_it():
    library, (x, w) = installed(Torch), scale_inputs()
    unpickled, dropped = pickle.loads(pickle.dumps(scale_kernel().bind(W=w))), scale_kernel().bind(W=w)
    with library.side_stream():
        inputs, weights = library.put(x), library.put(w)
        with library.graph() as replay:
            with pytest.raises(lw.DeviceError, match="once before the capture"):
                unpickled(inputs)
            with pytest.raises(lw.DeviceError, match="bind before the capture"):
                scale_kernel().bind(W=weights)
            del dropped
            gc.collect()
            assert_same(scale_kernel()(x, w), scale(x, w))
            result = scale_kernel()(inputs, weights)
        replay()
        assert_same(library.get(result), scale(x, w))


def test_two_libraries_on_two_streams_are_kept_in_order():
    torch, cupy, (x, w) = installed(Torch), installed(Cupy), scale_inputs()
    with torch.side_stream(), cupy.side_stream():
        weights, out = cupy.put(w), cupy.put(x)
        result = scale_kernel()(torch.put(x), weights)
        cupy.assign(weights, -w)
        cupy.get(weights)
        assert_same(torch.get(result), scale(x, w))
        assert_same(cupy.get(scale_kernel()(torch.put(x), weights, out=out)), scale(x, -w))
