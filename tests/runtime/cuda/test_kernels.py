"""GPU kernels on NumPy's arrays, their artifacts, and the driver's failures."""

import gc
import os
import pickle
import platform
import subprocess
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import loopwright as lw
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.program import GpuProgram
from loopwright_runtime.host import resolve_target
from tests.client.support import LOOPWRIGHT, MATMUL, code_blocks
from tests.gpu import mock
from tests.runtime.cuda.support import (
    assert_same,
    own_context,
    pair_kernel,
    run_script,
    scale,
    scale_inputs,
    scale_kernel,
)

pytestmark = pytest.mark.usefixtures("gpu")


def test_numpy_arrays_go_there_and_back():
    x, w = scale_inputs(6, 5)
    out = np.empty((3, 5), np.float32)
    assert_same(scale_kernel()(x, w, 2), scale(x, w, 2))
    assert scale_kernel()(x[::-2], w, out=out) is out
    assert_same(out, scale(x[::-2], w))
    assert_same(scale_kernel()(x[:0], w), x[:0])
    assert_same(scale_kernel().bind(X=x, W=w)(), scale(x, w))
    with pytest.raises(ValueError, match="Y overlaps X"):
        scale_kernel()(x, w, out=x)
    with pytest.raises(TypeError, match="must be an array of float32, not list"):
        scale_kernel()(x, list(w))


def test_an_empty_input_may_have_a_result():
    source = "def total(X: f32[N]) -> f32[()]:\n    Y[()] = 1 + sum(X[i] for i in range(N))\n    return Y"
    assert_same(lw.build(source, target="cuda")(np.zeros(0, np.float32)), np.array(1, np.float32))


def test_a_bad_index_is_an_index_error():
    source = "def take(X: f32[N], I: i32[M]) -> f32[M]:\n    Y[i] = X[I[i]]\n    return Y"
    kernel, x = lw.build(source, target="cuda"), np.arange(3, dtype=np.float32)
    with pytest.raises(IndexError, match="line 2"):
        kernel(x, np.array([0, 3], np.int32))
    assert kernel(x, np.array([2, 0], np.int32)).tolist() == [2, 0]


def test_artifacts_hold_their_ptx_and_load_again(tmp_path):
    x, w = scale_inputs()
    scale_kernel().save(tmp_path / "scale.lwk")
    artifact = Artifact.load(tmp_path / "scale.lwk")
    assert ".target sm_75" in artifact.ptx
    assert zipfile.ZipFile(tmp_path / "scale.lwk").read("kernel.ptx").decode() == artifact.ptx
    assert replace(artifact).sha256 == artifact.sha256
    for kernel in (lw.load(tmp_path / "scale.lwk"), pickle.loads(pickle.dumps(scale_kernel()))):
        assert isinstance(kernel, lw.Kernel)
        assert repr(kernel).endswith("-> f32[M, N] for cuda:sm_75>")
        assert_same(kernel(x, w), scale(x, w))


@pytest.mark.parametrize(
    ("fields", "cause"), [({"isa": "cuda:sm_990"}, "upgrade Loopwright"), ({"features": ("warp9",)}, "lacks warp9")]
)
def test_artifacts_for_other_machines_are_refused(fields, cause):
    artifact = scale_kernel()._artifact
    with pytest.raises(lw.ArtifactError, match=cause):
        lw.load(replace(artifact, manifest=replace(artifact.manifest, **fields)).to_bytes())


def test_hosts_of_two_kinds_keep_their_kernels_apart(monkeypatch):
    saved, here = scale_kernel()._artifact, resolve_target("cuda")
    other = "x86_64" if platform.machine() == "aarch64" else "aarch64"
    monkeypatch.setattr(platform, "machine", lambda: other)
    assert resolve_target("cuda").chip != here.chip
    with pytest.raises(lw.ArtifactError, match=f"host code for {here.launcher.name}, .* {other}; .* same schedule"):
        GpuProgram(saved)


def test_memory_is_used_only_in_the_context_that_it_came_from():
    x, w = scale_inputs()
    layer = scale_kernel().bind(W=w)
    assert_same(layer(x), scale(x, w))
    for _ in range(2):
        with own_context():
            assert_same(layer(x), scale(x, w))
            stray = scale_kernel().bind(W=-w)
        assert_same(stray(x), scale(x, -w))
        assert_same(layer(x), scale(x, w))


def test_memory_goes_back_to_its_own_context(mock_gpu):
    _, w = scale_inputs()
    gc.collect()
    resting = mock_gpu.allocations
    layer = scale_kernel().bind(W=w)
    with own_context():
        stray = scale_kernel().bind(W=w)
        del layer
        assert mock_gpu.allocations == resting + 2
    frees = mock_gpu.calls("cuMemFree_v2")
    del stray
    assert (mock_gpu.allocations, mock_gpu.calls("cuMemFree_v2")) == (resting, frees)


def test_device_memory_is_reused_and_given_back(mock_gpu):
    x, w = scale_inputs()
    scale_kernel().bind(W=w)(x)
    gc.collect()
    resting = mock_gpu.allocations
    layer = scale_kernel().bind(W=w)
    allocations = mock_gpu.calls("cuMemAlloc_v2")
    layer.bind(alpha=2)(x)
    assert (mock_gpu.calls("cuMemAlloc_v2"), mock_gpu.allocations) == (allocations, resting + 2)
    del layer
    assert mock_gpu.allocations == resting


@pytest.mark.parametrize(
    ("function", "result", "message"),
    [
        ("cuMemAlloc_v2", 2, "cuMemAlloc failed: .*CUDA_ERROR_OUT_OF_MEMORY.*free some"),
        ("cuLaunchKernel", 701, "the kernel 'pair' failed: .*CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"),
        ("cuStreamSynchronize", 700, "CUDA_ERROR_ILLEGAL_ADDRESS.*no longer works in this process"),
        ("cuLaunchKernel", 12345, "error 12345"),
    ],
)
def test_the_drivers_errors_are_explained(mock_gpu, function, result, message):
    x = np.arange(1000, dtype=np.float32)
    mock_gpu.fail_next(function, result)
    with pytest.raises(lw.DeviceError, match=message):
        pair_kernel()(x)
    assert_same(pair_kernel()(x)[1], x[::-1])


def test_a_forked_child_is_told_why_it_has_no_gpu():
    script = """
        import gc, os
        x, w = scale_inputs()
        kernel = scale_kernel()
        if not os.fork():
            os._exit(0 if (kernel(x, w) == scale(x, w)).all() else 1)
        assert os.wait()[1] == 0
        layer = kernel.bind(W=w)
        if not os.fork():
            for attempt in (lambda: layer(x), lambda: lw.build(SCALE, target="cuda")):
                try:
                    attempt()
                except lw.Error as error:
                    print(error, flush=True)
            del layer
            gc.collect()
            os._exit(0)
        assert os.wait()[1] == 0
        assert_same(layer(x), scale(x, w))
    """
    assert run_script(script, os.environ).count("start processes by 'spawn'") == 2


def test_the_manuals_example_runs():
    exec("".join(code_blocks("docs/gpu.md", "python")), {})


@pytest.mark.parametrize("is_shared", [False, True])
def test_the_manuals_c_program_runs(is_shared, tmp_path, pytestconfig):
    lw.build(MATMUL, sizes={"M": 2, "K": 3, "N": 2}, target="cuda", constant=["B"]).save(tmp_path / "matmul.lwk")
    subprocess.run([*LOOPWRIGHT, "export", "matmul.lwk", *["--shared"] * is_shared], cwd=tmp_path, check=True)
    code = ["libmatmul.so", "-Wl,-rpath,$ORIGIN"] if is_shared else ["matmul.o"]
    (program,) = code_blocks("docs/gpu.md", "c")
    (tmp_path / "main.c").write_text(program)
    (tmp_path / "cuda.h").write_text(CUDA_HEADER)
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-I."]
    folder = [] if pytestconfig.getoption("real_gpu") else [f"-L{mock.library_folder()}"]
    subprocess.run(["cc", *flags, "main.c", *code, *folder, "-l:libcuda.so.1"], cwd=tmp_path, check=True)
    assert subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, check=True).stdout == "4 5 10 11\n"


# What that program needs of the toolkit's header, which few machines have.
CUDA_HEADER = """
#include <stddef.h>
typedef int CUresult, CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
#define cuMemAlloc cuMemAlloc_v2
#define cuMemcpyHtoD cuMemcpyHtoD_v2
#define cuMemcpyDtoH cuMemcpyDtoH_v2
CUresult cuInit(unsigned), cuDeviceGet(CUdevice *, int), cuDevicePrimaryCtxRetain(CUcontext *, CUdevice);
CUresult cuCtxSetCurrent(CUcontext), cuMemAlloc(CUdeviceptr *, size_t);
CUresult cuMemcpyHtoD(CUdeviceptr, const void *, size_t), cuMemcpyDtoH(void *, CUdeviceptr, size_t);
"""
