"""Bad indices from tensor values: calls on device arrays do not wait, and `check` raises."""

import gc
import pickle
import re
from functools import cache

import numpy as np
import pytest

import loopwright as lw
from loopwright_runtime.cuda.device import devices
from loopwright_runtime.cuda.driver import driver
from loopwright_runtime.header import c_header
from tests.runtime.cuda.stand_ins import Cupy, Interfaced, Torch, installed
from tests.runtime.cuda.support import own_context, run_script, scale_inputs, scale_kernel

pytestmark = pytest.mark.usefixtures("gpu")

# No result needs what is found at odd places.
LOOKUP = """def lookup(Table: f32[V], Ids: i32[N], Others: i32[N]) -> f32[N]:
    Found[i] = Table[Ids[i]]
    Y[i] = Found[i] + Table[Others[i]] if i % 2 == 0 else 7
    return Y
"""
TABLE = np.float32([0, 10, 20])
GOOD, BAD, UNNEEDED, ZEROS = np.int32([[1, 0, 2], [1, 0, 3], [1, 3, 2], [0, 0, 0]])


@cache
def built():
    return lw.build(LOOKUP, 'Found.bind(i, "threadIdx.x")', target="cuda:sm_75")


@pytest.fixture
def kernel():
    """With a record of its own."""
    return pickle.loads(pickle.dumps(built()))


@pytest.fixture(params=[Torch, Cupy])
def library(request):
    return installed(request.param)


def on_device(library, ids, others=ZEROS, ordinal=0):
    return [library.put(array, ordinal) for array in (TABLE, ids, others)]


def assert_raised_once(kernel, line=2):
    with pytest.raises(IndexError, match=f"line {line}"):
        kernel.check()
    assert kernel.check() is None


def test_check_raises_what_a_cpu_raises_at_once(kernel, library):
    on_cpu = lw.build(LOOKUP, "")
    with pytest.raises(IndexError) as expected:
        on_cpu(TABLE, BAD, ZEROS)
    assert on_cpu.check() is kernel.check() is None
    with library.side_stream():
        result = kernel(*on_device(library, BAD))
        with pytest.raises(IndexError, match=re.escape(str(expected.value))):
            kernel.check()
        assert kernel.check() is None
        assert library.get(result).tolist() == [10, 7, 0]


def test_a_read_that_no_result_needs_is_no_fault(kernel, library):
    assert library.get(kernel(*on_device(library, UNNEEDED))).tolist() == [10, 7, 20]
    assert kernel.check() is None


def test_the_first_fault_outlasts_later_calls(kernel, library):
    for ids, others in [(BAD, ZEROS), (GOOD, BAD), (UNNEEDED, ZEROS), (GOOD, ZEROS)]:
        kernel(*on_device(library, ids, others))
    assert_raised_once(kernel)
    table, _, others = on_device(library, GOOD, BAD)
    kernel(table, library.put(np.repeat(GOOD, 2))[::2], others)
    assert_raised_once(kernel, line=3)


def test_a_call_never_waits(mock_gpu, kernel, library):
    waits = ["cuStreamSynchronize", "cuCtxSynchronize", "cuEventSynchronize", "cuMemcpyDtoHAsync_v2", "cuMemAlloc_v2"]
    with library.side_stream():
        arrays = on_device(library, BAD)
        built()(*on_device(library, GOOD))  # The context's first record comes with a page of them.
        before = list(map(mock_gpu.calls, waits))
        kernel(*arrays)
        assert list(map(mock_gpu.calls, waits)) == before
    assert_raised_once(kernel)


def test_each_replay_of_a_graph_can_fault(kernel, library):
    with library.side_stream():
        arrays = on_device(library, GOOD)
        with library.graph() as replay:
            _result = kernel(*arrays)
        for ids in (BAD, GOOD, UNNEEDED, BAD):
            library.assign(arrays[1], ids)
            replay()
            if ids is BAD:
                assert_raised_once(kernel)
            assert kernel.check() is None


def test_a_graph_that_outlives_its_kernel_blames_no_other(kernel, library):
    with library.side_stream():
        arrays, dropped = on_device(library, BAD), pickle.loads(pickle.dumps(kernel))
        with library.graph() as replay:
            result = dropped(*arrays)
        del dropped
        gc.collect()
        kernel(*on_device(library, GOOD))
        replay()
        assert kernel.check() is None
        assert library.get(result).tolist() == [10, 7, 0]


def test_bound_kernels_share_a_record_and_pickled_ones_do_not(kernel, library):
    layer, sibling = kernel.bind(Table=TABLE), kernel.bind(Others=ZEROS)
    for asked in (layer, kernel, sibling):
        layer(*on_device(library, BAD)[1:])
        assert pickle.loads(pickle.dumps(layer)).check() is None
        assert_raised_once(asked)


def test_constants_are_prepared_for_a_kernel_with_a_record(library):
    source = """def shift(W: f32[N], X: f32[V], Ids: i32[N]) -> f32[N]:
        P[i] = 2 * W[i]
        Y[i] = P[i] + X[Ids[i]]
        return Y
    """
    layer = lw.build(source, "P.precompute()", target="cuda:sm_75", constant=["W"]).bind(W=TABLE)
    assert library.get(layer(*on_device(library, BAD)[:2])).tolist() == [10, 20, 40]
    assert_raised_once(layer, line=3)


def test_a_call_with_numpy_arrays_answers_only_for_itself(kernel, library):
    with pytest.raises(IndexError, match="line 2"):
        kernel(TABLE, BAD, ZEROS)
    assert kernel.check() is None
    library.get(kernel(*on_device(library, BAD)))
    assert kernel(TABLE, GOOD, ZEROS).tolist() == [10, 7, 20]
    assert_raised_once(kernel)


def test_a_devices_first_record_can_be_made_in_a_capture_and_check_covers_every_device(mock_gpu):
    mock_gpu.configure(devices=(90, 90))
    script = """
        from tests.runtime.cuda.test_faults import Torch, BAD, GOOD, assert_raised_once, built, installed, on_device
        library = installed(Torch)
        with library.side_stream(), library.side_stream(1):
            arrays = on_device(library, GOOD)
            with library.graph() as replay:
                result = built()(*arrays)
            replay()
            assert built().check() is None
            assert library.get(result).tolist() == [10, 7, 20]
            built()(*on_device(library, BAD, ordinal=1))
        assert_raised_once(built())
    """
    run_script(script, None)


def test_each_context_has_a_record_which_goes_with_it(kernel):
    with own_context():
        library = Interfaced()
        with library.side_stream():
            arrays, out = on_device(library, BAD), library.put(TABLE)
            kernel(*arrays, out=out)
            assert_raised_once(kernel)
            kernel(*arrays, out=out)
            with driver().inside(devices()[0].primary_context):
                assert_raised_once(kernel)
            kernel(*arrays, out=out)
    assert kernel.check() is None


def test_check_tells_of_the_devices_error_for_any_kernel(mock_gpu, library):
    scale_kernel()(*map(library.put, scale_inputs()))
    mock_gpu.fail_next("cuCtxSynchronize", 700)
    with pytest.raises(lw.DeviceError, match="illegal memory access"):
        scale_kernel().check()


def test_only_a_kernel_that_can_fault_has_the_slot():
    header = c_header(built()._artifact.manifest)
    assert re.search(r"arguments\[6\].result +the fault record", header)
    assert "_SLOTS = 7," in header
    assert "fault record" not in c_header(scale_kernel()._artifact.manifest)
