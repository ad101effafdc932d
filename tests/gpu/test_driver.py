"""The mock refuses what the real driver refuses, and shows a missing wait."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_size_t

import numpy as np
import pytest

from tests.gpu import mock
from tests.gpu.bare import StatusError, kernel_text

INCREMENT = kernel_text("ld.global.b32 %r1, [%in]; add.s32 %r1, %r1, 1; st.global.b32 [%out], %r1;")
ZERO = np.zeros(1, np.int32)
NON_BLOCKING = 1


def refused(status):
    return pytest.raises(StatusError, match=f"^{status}$")


@pytest.fixture
def counter(cuda):
    return cuda.upload(ZERO)


@pytest.fixture
def increment(cuda, counter):
    kernel = cuda.kernel(INCREMENT)
    return lambda **options: cuda.launch(kernel, counter, counter, **options)


def captured(cuda, enqueue):
    stream = cuda.new("StreamCreate", NON_BLOCKING)
    cuda.StreamBeginCapture_v2(stream, 0)
    enqueue(stream=stream)
    graph = type(stream)()
    cuda.StreamEndCapture(stream, byref(graph))
    return cuda.new("GraphInstantiateWithFlags", graph, c_size_t(0))


def test_each_thread_needs_its_own_current_context(cuda, increment):
    with ThreadPoolExecutor(1) as pool, refused("INVALID_CONTEXT"):
        pool.submit(increment).result()


@pytest.mark.parametrize(
    "shape",
    [{"grid": (0, 1, 1)}, {"grid": (1, 65536, 1)}, {"block": (1, 1, 65)}, {"block": (64, 32, 1)}, {"shared": 49153}],
    ids=str,
)
def test_launch_limits(increment, shape):
    with refused("INVALID_VALUE"):
        increment(**shape)


def test_more_shared_memory_is_had_by_asking(cuda, counter):
    kernel = cuda.kernel(INCREMENT)
    with refused("INVALID_VALUE"):
        cuda.KernelSetAttribute(8, 1 << 20, kernel, 0)
    cuda.KernelSetAttribute(8, 60_000, kernel, 0)
    cuda.launch(kernel, counter, counter, shared=60_000)
    assert cuda.download(counter, ZERO) == 1


def test_a_graph_runs_at_each_replay_and_not_at_capture(cuda, counter, increment):
    graph = captured(cuda, increment)
    for _ in range(3):
        cuda.GraphLaunch(graph, None)
    assert cuda.download(counter, ZERO) == 3


def test_code_can_be_too_new(cuda, counter, mock_gpu):
    kernel = cuda.kernel(kernel_text("", target="sm_90"))
    mock_gpu.configure(devices=[86], version=12000)
    with refused("NO_BINARY_FOR_GPU"):
        cuda.launch(kernel, counter, counter)
    with refused("UNSUPPORTED_PTX_VERSION"):
        cuda.library(INCREMENT.replace("8.0", "8.1"))


def test_work_runs_only_when_something_waits_for_it(cuda, counter, increment, mock_gpu):
    increment(stream=cuda.new("StreamCreate", 0))
    assert cuda.download(counter, ZERO) == 1  # The legacy stream waits for blocking ones.
    stream, event = cuda.new("StreamCreate", NON_BLOCKING), cuda.new("EventCreate", 0)
    increment(stream=stream)
    cuda.EventRecord(event, stream)
    increment(stream=stream)
    assert cuda.download(counter, ZERO) == 1
    cuda.StreamWaitEvent(None, event, 0)
    assert cuda.download(counter, ZERO) == 2


def test_event_times_follow_the_work(cuda, counter, mock_gpu):
    kernel = cuda.kernel(kernel_text(""))

    def milliseconds(blocks):
        start, end, elapsed = cuda.new("EventCreate", 0), cuda.new("EventCreate", 0), c_float()
        cuda.EventRecord(start, None)
        cuda.launch(kernel, counter, counter, grid=(blocks, 1, 1))
        cuda.EventRecord(end, None)
        with refused("NOT_READY"):
            cuda.EventElapsedTime(byref(elapsed), start, end)
        cuda.EventSynchronize(end)
        cuda.EventElapsedTime(byref(elapsed), start, end)
        return elapsed.value

    assert 0 < milliseconds(1) < milliseconds(100) == milliseconds(100)


@pytest.mark.parametrize("mistake", ["allocate", "wait"])
def test_a_forbidden_call_spoils_a_capture(cuda, mock_gpu, mistake):
    def enqueue(stream):
        with refused("STREAM_CAPTURE_UNSUPPORTED"):
            cuda.upload(ZERO) if mistake == "allocate" else cuda.StreamSynchronize(stream)

    with refused("STREAM_CAPTURE_INVALIDATED"):
        captured(cuda, enqueue)


def test_a_use_after_free_faults_and_the_error_sticks(cuda, counter, increment, mock_gpu):
    cuda.MemFree_v2(counter)
    increment()
    for call in (cuda.CtxSynchronize, increment, lambda: cuda.upload(ZERO)):
        with refused("ILLEGAL_ADDRESS"):
            call()


def test_blocks_that_share_a_global_word_race(cuda, increment, mock_gpu):
    increment(grid=(2, 1, 1))
    with refused("LAUNCH_FAILED"):
        cuda.CtxSynchronize()
    assert "another block wrote" in mock_gpu.complaint


def test_an_unloaded_library_cannot_run(cuda, counter, mock_gpu):
    library = cuda.library(INCREMENT)
    kernel = cuda.new("LibraryGetKernel", library, b"test")
    cuda.launch(kernel, counter, counter)
    cuda.LibraryUnload(library)
    with refused("INVALID_HANDLE"):
        cuda.launch(kernel, counter, counter)
    with refused("LAUNCH_FAILED"):
        cuda.CtxSynchronize()


def test_a_child_process_has_the_mock_and_cannot_read_its_memory():
    program = """import ctypes as c
cuda, handle = c.CDLL("libcuda.so.1"), c.c_void_p()
cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(c.byref(handle), 1), cuda.cuCtxSetCurrent(handle)
print(cuda.cuMemAlloc_v2(c.byref(handle), c.c_size_t(4)), flush=True)
c.string_at(handle, 4)"""
    environment = os.environ | mock.machine(devices=[75, 90])
    child = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert (child.stdout, child.returncode) == ("0\n", -11)
