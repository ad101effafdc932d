"""Holds the emulator's tensor cores against NVIDIA's own layouts. It is collected only with `--cutlass`."""

import ctypes
import re
import subprocess
from ctypes import c_uint32, c_uint64, c_void_p
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

SWIZZLES = (0, 32, 64, 128)
KERNELS = ["mma_f16", "mma_bf16", "registers_bf16"]
KERNELS += [f"{way}_{swizzle}" for way in ("along", "across", "bulk") for swizzle in SWIZZLES]
MOST_DYNAMIC_SHARED_BYTES, FLOAT16, SHARED_BYTES = 8, 6, 49 << 10


@pytest.fixture(scope="module")
def text(pytestconfig):
    if not (headers := pytestconfig.getoption("cutlass")):
        pytest.fail("give CUTLASS's include folder as --cutlass")
    options = ["-std=c++17", "-arch=sm_90a", "-ptx", "-DNDEBUG", "--expt-relaxed-constexpr", "-o", "/dev/stdout"]
    source = Path(__file__).with_name("cute_kernels.cu")
    compiled = subprocess.check_output(["nvcc", *options, "-I", headers, source], text=True)
    # The headers leave empty objects that no kernel uses.
    return re.sub(r"(?m)^\.global .*$", "", compiled)


def tensor_map(cuda, address, rows, swizzle):
    room = np.zeros(256, np.uint8)
    encoded = room[-room.ctypes.data % 128 :]
    layout = (c_uint64 * 2)(128, rows), (c_uint64 * 1)(256), (c_uint32 * 2)(swizzle // 2 or 8, rows)
    options = (c_uint32 * 2)(1, 1), 0, SWIZZLES.index(swizzle), 0, 0
    cuda.TensorMapEncodeTiled(c_void_p(encoded.ctypes.data), FLOAT16, 2, c_void_p(address), *layout, *options)
    return (ctypes.c_char * 128).from_buffer(encoded)


@pytest.mark.parametrize("name", KERNELS)
def test_a_product_laid_out_by_cute(cuda, text, name):
    lines = np.random.default_rng(0).integers(-8, 9, (64 + 128, 128))
    expected = np.float32(lines[:64] @ lines[64:].T)
    given = cuda.upload(lines.astype(ml_dtypes.bfloat16 if "bf16" in name else np.float16))
    arguments, threads = [given, cuda.upload(np.zeros_like(expected))], 128
    if name.startswith("bulk"):
        swizzle, threads = int(name.removeprefix("bulk_")), 256
        arguments[:1] = tensor_map(cuda, given.value, 64, swizzle), tensor_map(cuda, given.value + 16384, 128, swizzle)
    kernel = cuda.new("LibraryGetKernel", cuda.library(text), name.encode())
    cuda.KernelSetAttribute(MOST_DYNAMIC_SHARED_BYTES, SHARED_BYTES, kernel, 0)
    pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
    cuda.LaunchKernel(kernel, 1, 1, 1, threads, 1, 1, SHARED_BYTES, None, pointers, None)
    assert (cuda.download(arguments[-1], expected) == expected).all()
