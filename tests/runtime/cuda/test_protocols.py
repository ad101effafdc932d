"""Arrays of libraries that the runtime knows only by the CUDA array interface or DLPack."""

import ctypes
import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import loopwright as lw
from tests.runtime.cuda.stand_ins import Capsuled, Interfaced, Torch, installed, read_interface
from tests.runtime.cuda.support import assert_same, pair_kernel, scale, scale_inputs, scale_kernel

pytestmark = pytest.mark.usefixtures("gpu")


def test_the_interface_names_the_stream_and_the_result_is_finished():
    library, (x, w) = Interfaced(), scale_inputs()
    with library.side_stream():
        result = scale_kernel()(library.put(x), library.put(w))
    assert (result.shape, result.dtype, repr(result)) == ((3, 5), np.float32, "<DeviceArray f32[3, 5] on cuda:0>")
    assert_same(read_interface(result), scale(x, w))
    assert_same(read_interface(scale_kernel().bind(W=w)(result)), scale(scale(x, w), w))


@pytest.mark.parametrize("is_old", [False, True])
def test_capsules_are_ordered_and_results_return_to_their_library(is_old):
    library, (x, w) = Capsuled(is_old), scale_inputs(4, 5)
    with library.side_stream():
        result = scale_kernel()(library.put(x)[1:], library.put(w))
        assert_same(library.get(result), scale(x[1:], w))


@pytest.mark.parametrize("kind", [Interfaced, Capsuled])
def test_strided_inputs_and_out(kind):
    library, (x, w) = kind(), scale_inputs(6, 5)
    with library.side_stream():
        out = library.put(x[:3])
        assert scale_kernel()(library.put(x)[::-2], library.put(w)[::-1], out=out) is out
        assert_same(library.get(out), scale(x[::-2], w[::-1]))


def test_a_misaligned_input_is_copied():
    library, x = Interfaced(), np.arange(4, dtype=np.float32)
    memory = library.put(np.concatenate([np.zeros(1, np.uint8), x.view(np.uint8)]))
    library.overrides.update(data=(memory.address + 1, False), shape=(4,), typestr="<f4", strides=None)
    assert_same(read_interface(pair_kernel()(memory)[0]), x)


def test_empty_arrays_have_no_device():
    library, (x, w) = Interfaced(), scale_inputs(0, 5)
    result = scale_kernel()(library.put(x), library.put(w))
    assert (result.shape, result.__cuda_array_interface__["data"][0]) == ((0, 5), 0)


def test_bfloat16_passes_through_both_protocols():
    x, reader = np.array([1.5, -2, 3e30], ml_dtypes.bfloat16), Capsuled()
    _, backwards = pair_kernel("bf16")(Interfaced().put(x))
    assert_same(reader.get(reader.from_dlpack(backwards)), x[::-1])


@pytest.mark.parametrize("kind", [Interfaced, Capsuled])
def test_a_guest_may_change_as_soon_as_the_call_returns(kind):
    torch, guest, (x, w) = installed(Torch), kind(), scale_inputs()
    with torch.side_stream(), guest.side_stream():
        inputs = guest.put(x)
        result = scale_kernel()(inputs, torch.put(w))
        guest.assign(inputs, -x)
        guest.get(inputs)
        assert_same(torch.get(result), scale(x, w))


def test_only_a_call_that_needs_no_memory_can_be_captured():
    library, x = Interfaced(), np.arange(4, dtype=np.float32)
    with library.side_stream():
        inputs, out = library.put(x), (library.put(0 * x), library.put(0 * x))
        with library.graph() as replay:
            with pytest.raises(lw.DeviceError, match="cannot capture"):
                pair_kernel()(inputs)
            pair_kernel()(inputs, out=out)
        replay()
        assert_same(library.get(out[1]), x[::-1])


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"stream": 0}, ValueError, "forbids"),
        ({"mask": object()}, TypeError, "has a mask"),
        ({"typestr": ">f4"}, TypeError, "must be float32"),
        ({"data": (0, False)}, TypeError, "no memory"),
    ],
)
def test_bad_interfaces_are_refused(overrides, error, message):
    with pytest.raises(error, match=message):
        pair_kernel()(Interfaced(**overrides).put(np.zeros(4, np.float32)))


def test_read_only_arrays_are_not_written():
    x, library = np.zeros(4, np.float32), Capsuled()
    frozen = library.put(x)
    frozen.model.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        pair_kernel()(library.put(x), out=(frozen, library.put(x)))


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_results_capsule_reads_right_in_numpy_and_keeps_the_memory(max_version):
    """NumPy is the only real consumer at hand. It takes the capsule once that claims to be on the host."""
    x, w = scale_inputs()
    result = scale_kernel()(Interfaced().put(x), Interfaced().put(w))
    address, memory = result.__cuda_array_interface__["data"][0], weakref.ref(result._view.owner)
    capsule = result.__dlpack__(max_version=max_version)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    start = pointer(capsule, b"dltensor_versioned") + 32 if max_version else pointer(capsule, b"dltensor")
    device = (ctypes.c_int32 * 2).from_address(start + 8)
    assert list(device) == [2, 0]
    device[0] = 1
    taken = [np.from_dlpack(type("Relay", (), {"__dlpack__": lambda *_, **__: capsule})())]
    layout = taken[0].ctypes.data, taken[0].shape, taken[0].strides, taken[0].dtype
    del result
    gc.collect()
    is_kept = memory() is not None
    taken.clear()
    assert (layout, is_kept, memory()) == ((address, (3, 5), (20, 4), np.float32), True, None)
