"""Times Loopwright's own share of a GPU call, on a machine that needs no GPU: `python tools/gpu_call_cost.py`.

The driver is a library whose functions return at once. The tensors are PyTorch's, on the CPU, dressed as CUDA's. So
the times leave out the driver's launch, and include the CPU's allocator in place of the GPU's.
"""

import ctypes
import subprocess
import tempfile
import timeit
from pathlib import Path

import torch

import loopwright as lw

ANSWERS = """
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGetAttribute(int *value, int name) { *value = name == 75 ? 9 : name == 76 ? 0 : 1 << 20; return 0; }
int cuMemAlloc_v2(long *address) { *address = 256; return 0; }
int cuLibraryLoadData(long *library) { *library = 1; return 0; }
int cuLibraryGetKernel(long *kernel) { *kernel = 1; return 0; }
"""
SILENT = """
    cuInit cuDeviceGet cuDeviceGetName cuCtxGetDevice cuLaunchKernel cuLibraryUnload cuKernelSetAttribute cuMemFree_v2
    cuMemcpyHtoDAsync_v2 cuMemcpyDtoHAsync_v2 cuStreamIsCapturing cuStreamSynchronize cuThreadExchangeStreamCaptureMode
    cuCtxGetId cuCtxPushCurrent_v2 cuCtxPopCurrent_v2 cuPointerGetAttribute
"""
SOURCE = """
def scale(X: f32[M, N], W: f32[N]) -> f32[M, N]:
    Y[i, j] = X[i, j] * W[j]
    return Y
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        text = ANSWERS + "".join(f"int {name}() {{ return 0; }}\n" for name in SILENT.split())
        path = Path(folder) / "libcuda.so.1"
        flags = ["-O2", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c"]
        subprocess.run(["cc", *flags, "-", "-o", path], input=text, text=True, check=True)
        ctypes.CDLL(str(path))
    # Native functions of about the same cost stand in for those that differ.
    torch.Tensor.is_cuda, torch.Tensor.get_device = torch.Tensor.is_cpu, torch.Tensor.storage_offset
    torch._C._cuda_getCurrentRawStream = (64).__add__
    cpu = torch.device("cpu")
    torch.device = lambda *_: cpu

    kernel = lw.build(SOURCE, 'Y.bind(i, "blockIdx.x")', target="cuda")
    x, w, y = (torch.ones(shape) for shape in [(8, 8), (8,), (8, 8)])
    names = {"kernel": kernel, "bound": kernel.bind(W=w.numpy()), "x": x, "w": w, "y": y, "torch": torch}
    calls = ["kernel(x, w)", "kernel(X=x, W=w)", "kernel(x, w, out=y)", "bound(x)", "torch.mul(x, w)"]
    timers = {call: timeit.Timer(call, globals=names) for call in calls}
    rounds = [{call: timer.timeit(1000) for call, timer in timers.items()} for _ in range(60)]
    for call in calls:
        print(f"{call:<24}{min(times[call] for times in rounds) * 1000:5.1f} µs")


if __name__ == "__main__":
    main()
