"""Small GPU kernels, and the driver's streams and graphs."""

import ctypes
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from functools import cache

import numpy as np

import loopwright as lw
from loopwright_runtime.cuda.device import devices
from tests.client.support import ROOT

# Two launches, with a workspace between them. The first is done once if W is a bound constant.
SCALE = """
def scale(X: f32[M, N], W: f32[N], alpha: f32 = 1.0) -> f32[M, N]:
    Twice[j] = 2 * W[j]
    Sums[i] = sum(X[i, j] for j in range(N))
    Y[i, j] = alpha * X[i, j] * Twice[j] + Sums[i]
    return Y
"""
SCALE_SCHEDULE = """
Twice.precompute()
Twice.bind(j, "blockIdx.x")
Sums.bind(i, "blockIdx.x")
Y.bind(i, "blockIdx.x")
"""
PAIR = """
def pair(X: TYPE[N]) -> (TYPE[N], TYPE[N]):
    Same[i] = X[i]
    Reversed[i] = X[N - 1 - i]
    return Same, Reversed
"""


@cache
def scale_kernel(target="cuda:sm_75"):
    return lw.build(SCALE, SCALE_SCHEDULE, target=target, constant=["W"])


@cache
def pair_kernel(dtype="f32"):
    return lw.build(PAIR.replace("TYPE", dtype), "", target="cuda:sm_75")


def scale_inputs(m=3, n=5, seed=0):
    """Small integers, so that every order of summing gives the same bits."""
    random = np.random.default_rng(seed)
    return [random.integers(-9, 10, shape).astype(np.float32) for shape in [(m, n), (n,)]]


def scale(x, w, alpha=1.0):
    return alpha * x * 2 * w + x.sum(axis=1, keepdims=True)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def run_script(text, env):
    prelude = "from tests.runtime.cuda.support import *\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(text)]
    finished = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def _call(name, *handles):
    arguments = [ctypes.c_void_p(each) if isinstance(each, int) else each for each in handles]
    assert getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments) == 0, name


def _made(name, before=(), after=()):
    handle = ctypes.c_void_p()
    _call(name, *before, ctypes.byref(handle), *after)
    return handle.value


@contextmanager
def own_context():
    """One that is not the device's primary context, as `pycuda.autoinit` makes. It is destroyed at the end."""
    devices()
    library, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if hasattr(library, "cuCtxCreate_v4"):
        _call("cuCtxCreate_v4", ctypes.byref(handle), 0, 0, 0)
    else:  # A driver from before CUDA 12.5.
        _call("cuCtxCreate_v2", ctypes.byref(handle), 0, 0)
    try:
        yield
    finally:
        _call("cuCtxDestroy_v2", handle)


def new_stream(ordinal=0):
    """It does not wait for the default stream, nor that for it."""
    with devices()[ordinal].current():
        return _made("cuStreamCreate", after=[1])


@contextmanager
def captured(stream):
    """Captures in the strictest mode, and gives a function that replays the graph."""

    def replay():
        with devices()[0].current():
            _call("cuGraphLaunch", _made("cuGraphInstantiateWithFlags", after=[graph, 0]), stream)

    _call("cuStreamBeginCapture_v2", stream, 0)
    try:
        yield replay
    finally:
        graph = _made("cuStreamEndCapture", before=[stream])
