"""PyTorch's tensors in the host's memory, which kernels for either device take."""

from functools import cache

import numpy as np
import pytest

import loopwright as lw
from loopwright_runtime.arguments import as_array
from loopwright_runtime.capsules import open_capsule
from loopwright_runtime.dtypes import DTYPES
from loopwright_runtime.tensors import long_name
from tests.runtime.cuda.support import PAIR, SCALE, scale, scale_inputs, scale_kernel

torch = pytest.importorskip("torch")

X, W = map(torch.from_numpy, scale_inputs())
EXPECTED = torch.from_numpy(scale(*scale_inputs()))


@cache
def cpu_kernel():
    return lw.build(SCALE, constant=["W"])


@pytest.fixture(params=["cpu", "cuda"])
def kernel(request):
    if request.param == "cpu":
        return cpu_kernel()
    request.getfixturevalue("gpu")
    return scale_kernel()


def assert_same(actual, expected):
    assert type(actual) is torch.Tensor
    assert (actual.dtype, actual.shape, actual.tolist()) == (expected.dtype, expected.shape, expected.tolist())


def misaligned(tensor):
    copy = torch.frombuffer(bytearray(tensor.nbytes + 1), dtype=tensor.dtype, offset=1).view(tensor.shape)
    return copy.copy_(tensor)


@pytest.mark.parametrize("name", DTYPES)
def test_every_element_type_goes_in_and_out(name):
    kernel, dtype = lw.build(PAIR.replace("TYPE", name), ""), getattr(torch, long_name(DTYPES[name]))
    for length in (0, 5, 5000):  # The last has recycled memory.
        values = torch.arange(length) % 7
        x, backward = values.to(dtype), values.flip(0).to(dtype)
        strided, out = torch.stack([x, x], 1)[:, 0], (torch.empty_like(x), torch.empty_like(x))
        for same, flipped in (kernel(x), kernel(strided), kernel.bind(X=x)(), kernel(x, out=out)):
            assert (same.dtype, flipped.dtype) == (dtype, dtype)
            assert torch.equal(same, x) and torch.equal(flipped, backward)


def test_nothing_is_copied(monkeypatch):
    from loopwright_runtime.native import SizedNativeProgram

    seen, run = [], SizedNativeProgram.run
    monkeypatch.setattr(SizedNativeProgram, "run", lambda *call: seen.append(call[1][1:]) or run(*call))
    for rows in (3, 50_000):
        x = torch.ones(rows + 1, 5)[1:]
        result = lw.build(SCALE, "")(x, W)
        assert list(seen.pop()) == [x.data_ptr(), W.data_ptr(), result.data_ptr()]


def test_a_large_result_is_kept_while_any_view_of_it_lives():
    x = torch.ones(50_000, 5)
    rows = [cpu_kernel()(x, W, float(alpha)).detach().T[:, -1] for alpha in range(12)]
    assert_same(torch.stack(rows), torch.stack([alpha * 2 * W + 5 for alpha in range(12)]))


@pytest.mark.parametrize(
    "disguise",
    [
        misaligned,
        lambda t: t.repeat_interleave(2, -1)[..., ::2],
        lambda t: torch._neg_view(-t),
        lambda t: torch.nn.Parameter(t, requires_grad=False),
    ],
)
def test_any_layout_of_tensor_works(kernel, disguise):
    assert_same(kernel(disguise(X), disguise(W)), EXPECTED)
    assert_same(kernel.bind(W=disguise(W))(X), EXPECTED)


def test_results_are_tensors_if_any_input_passed_is(kernel):
    assert_same(kernel(X.numpy(), W), EXPECTED)
    assert_same(kernel(W=W.numpy(), X=X), EXPECTED)
    assert_same(kernel.bind(X=X).bind(W=W.numpy())(), EXPECTED)
    assert type(kernel.bind(W=W)(X.numpy())) is np.ndarray
    with torch.device("meta"):
        assert_same(kernel(X, W), EXPECTED)


def test_out_may_be_of_either_library(kernel):
    tensor, array = torch.zeros_like(X), np.zeros_like(X.numpy())
    assert kernel(X.numpy(), W.numpy(), out=tensor) is tensor
    assert kernel(X, W, out=array) is array
    assert_same(tensor, EXPECTED)
    assert_same(torch.from_numpy(array), EXPECTED)
    with torch.inference_mode():
        assert_same(kernel(X, W, out=torch.zeros_like(X)), EXPECTED)


def test_a_gradient_is_never_silently_lost(kernel):
    weight = torch.nn.Parameter(W)
    with pytest.raises(ValueError, match="W requires grad"):
        kernel(X, weight)
    with pytest.raises(ValueError, match="out for Y requires grad"):
        kernel(X, W, out=X.clone().requires_grad_())
    with torch.no_grad():
        assert_same(kernel(X, weight), EXPECTED)
    assert_same(kernel.bind(W=weight)(X), EXPECTED)

    saved = X.clone()
    loss = (weight * saved).sum()
    kernel(X, W, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def freed(tensor, bytes_left=0):
    """As sharded training leaves its parameters."""
    tensor.untyped_storage().resize_(bytes_left)
    return tensor


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_does_not_take_a_result_for_a_constant():
    import loopwright.torch

    layer = cpu_kernel().bind(W=W)
    layer(X)
    with pytest.raises(TypeError, match=r"call loopwright\.torch\.op"):
        torch.jit.trace(lambda x: layer(x) + x, X)
    operator = loopwright.torch.op(layer)
    assert_same(torch.jit.trace(lambda x: operator(x) + x, -X)(X), EXPECTED + X)


def fake(tensor):
    return torch._subclasses.FakeTensorMode().from_tensor(tensor)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda k: k(X.double(), W), TypeError, r"X must be float32, not float64; convert it with .to\(torch.float32"),
        (lambda k: k(X.bfloat16(), W), TypeError, "X must be float32, not bfloat16"),
        (lambda k: k(X.to(torch.float8_e5m2), W), TypeError, "cannot read X, a Tensor of torch.float8_e5m2"),
        (lambda k: k(X.to("meta"), W), TypeError, "X is on meta, and must be on the CPU"),
        (lambda k: k(X.to_sparse(), W), TypeError, "X must be an ordinary, dense tensor"),
        (lambda k: k(X.to_sparse_csr(), W), TypeError, "X must be an ordinary, dense tensor"),
        (lambda k: k(torch.nested.nested_tensor([W, W]), W), TypeError, "X must be an ordinary, dense tensor"),
        (lambda k: k(fake(X), W), TypeError, "cannot read X, a FakeTensor"),
        (lambda k: k(fake(X[1:]), W), TypeError, "cannot read X, a FakeTensor"),
        (lambda k: k(freed(X.clone()), W), TypeError, "no memory of its own"),
        (lambda k: k(freed(torch.ones(5, 3).T), W), TypeError, "no memory of its own"),
        (lambda k: k(freed(torch._neg_view(X.clone())), W), TypeError, "no memory of its own"),
        (lambda k: k(freed(X.clone(), 56), W), TypeError, "less than its shape needs"),
        (lambda k: k(freed(torch.ones(4, 5)[1:], 60), W), TypeError, "less than its shape needs"),
        (lambda k: k(freed(torch.ones(3, 10)[:, ::2], 112), W), TypeError, "less than its shape needs"),
        (lambda k: k(X, W, out=freed(X.clone(), 56)), TypeError, "less than its shape needs"),
        (lambda k: k.bind(W=freed(W.clone(), 4)), TypeError, "less than its shape needs"),
        (lambda k: torch.vmap(lambda x: k(x, W))(X[None]), TypeError, "cannot read X"),
        (lambda k: k(X[0], W), ValueError, r"X has shape \(5,\)"),
        (lambda k: k(X, W, out=X), ValueError, "overlaps X"),
        (lambda k: k(X.numpy(), W, out=X), ValueError, "overlaps X"),
        (lambda k: k(X, W, out=X.numpy()), ValueError, "overlaps X"),
        (lambda k: k(X.view(5, 3).T, W, out=X), ValueError, "overlaps X"),
        (lambda k: k(X, W, out=X.double()), TypeError, "out for Y must be float32"),
        (lambda k: k(X, W, out=torch.empty(5, 3)), ValueError, r"must have shape \(3, 5\)"),
        (lambda k: k(X, W, out=torch.empty(5, 3).T), ValueError, "C-contiguous"),
        (lambda k: k(X, W, out=torch._neg_view(X.clone())), ValueError, "read-only"),
    ],
)
def test_a_bad_tensor_is_refused_with_the_cause(kernel, call, error, message):
    with pytest.raises(error, match=message):
        call(kernel)


class Foreign:
    """Another library's array, whose `__array__` would copy."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__

    def __array__(self, *_, **__):
        raise AssertionError


class OldForeign:
    def __init__(self, tensor):
        self.__dlpack__ = lambda stream=None: tensor.__dlpack__()


@pytest.mark.parametrize("foreign", [Foreign, OldForeign])
def test_any_array_with_dlpack_is_taken(kernel, foreign):
    for x in (X, X.T.contiguous().T):
        np.testing.assert_array_equal(kernel(foreign(x), foreign(W)), EXPECTED.numpy(), strict=True)
    np.testing.assert_array_equal(kernel.bind(W=foreign(W))(foreign(X)), EXPECTED.numpy(), strict=True)
    with pytest.raises(TypeError, match="X must be an array of float32, not one of bfloat16"):
        kernel(foreign(X.bfloat16()), W)
    with pytest.raises(TypeError, match=f"cannot read X, a {foreign.__name__}"):
        kernel(foreign(X.to(torch.float8_e5m2)), W)


def test_another_library_s_bf16_is_read_where_it_lies():
    x = torch.arange(6).bfloat16()
    array = as_array("X", Foreign(x))
    assert (array.ctypes.data, array.dtype, array.tolist()) == (x.data_ptr(), DTYPES["bf16"].numpy, x.tolist())


def test_another_library_s_array_on_a_device_is_not_fetched_for_the_cpu():
    capsule = X.__dlpack__()
    open_capsule("X", capsule)[0].device_type = 2
    (on_device := Foreign(X)).__dlpack__ = lambda **_: capsule
    with pytest.raises(TypeError, match="X is on a device, and must be on the CPU"):
        cpu_kernel()(on_device, W)
