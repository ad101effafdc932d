"""TVM's MetaSchedule, given as long to tune as we had. The operators come from TVM's own library of definitions."""

import logging
import os
import platform
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any, Final
from unittest.mock import patch

import numpy as np
import tvm
from tvm import te, topi
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule
from tvm.s_tir.meta_schedule.measure_callback import MeasureCallback, PyMeasureCallback

from benchmarks.suite import Arrays, BenchmarkError, Case
from benchmarks.timing import Call

_OUT_OF_TIME: Final = "the budget is spent"

_BATCH: Final = 16
"""The budget is only looked at between batches of trials. TVM's usual 64 can take longer than all of it."""


def _convolution(x: Any, f: Any, bias: Any, stride: int, padding: int) -> Any:
    return topi.nn.relu(topi.nn.conv2d_nchw(x, f, stride, padding, 1) + topi.expand_dims(bias, 1, 2))


def _dense_gelu(x: Any, w: Any, bias: Any) -> Any:
    z = topi.nn.dense(x, w, bias)
    return te.compute(z.shape, lambda i, j: 0.5 * z[i, j] * (1 + te.erf(z[i, j] * 0.5**0.5)))


def _attention(q: Any, k: Any, v: Any) -> Any:
    weights = topi.nn.softmax(topi.nn.batch_matmul(q, k) * int(q.shape[2]) ** -0.5)
    return topi.nn.batch_matmul(weights, v, transpose_b=False)


_DEFINITIONS: Final[Mapping[str, Callable[..., Any]]] = {
    "matmul": topi.nn.matmul,
    "dense_gelu": _dense_gelu,
    "conv_relu": lambda x, f, bias: _convolution(x, f, bias, 1, 1),
    "depthwise": lambda x, f: topi.nn.depthwise_conv2d_nchw(x, topi.expand_dims(f, 1), 1, 1, 1),
    "softmax": topi.nn.softmax,
    "layernorm": lambda x, gain, bias: topi.nn.layer_norm(x, gain, bias, [1]),
    "attention": _attention,
    "argmax": lambda a: topi.argmax(a, 0),
    "conv_strided": lambda x, f, bias: _convolution(x, f, bias, 2, 1),
    "conv_1x1": lambda x, f, bias: _convolution(x, topi.expand_dims(f, 2, 2), bias, 1, 0),
    "max_pool": lambda x: topi.nn.pool2d(x, (3, 3), (2, 2), (1, 1), (1, 1, 1, 1), "max"),
    "transpose": topi.transpose,
}


def tune_with_tvm(case: Case, inputs: Arrays, threads: int, budget: float) -> Call:
    """The batch that is under way when the budget ends is finished, and counts. The result is allocated beforehand."""
    if case.operator not in _DEFINITIONS:
        raise BenchmarkError("the benchmark has no definition of this operator for TVM")
    placeholders = [te.placeholder(array.shape, array.dtype.name, name) for name, array in inputs.items()]
    result = _DEFINITIONS[case.operator](*placeholders)
    # Left free, a weight is repacked by the model around the kernel, and there is none here.
    function = te.create_prim_func([*placeholders, result]).without_attr("layout_free_buffers")
    os.environ |= {"TVM_NUM_THREADS": str(threads), "TVM_BIND_THREADS": "0"}  # Binding would outlast TVM's turn.
    target = tvm.target.Target({"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu(), "num-cores": threads})
    with _without_torch():
        kernel = tvm.compile(_search(function, target, threads, budget), target).jit().main

    output = tvm.runtime.tensor(np.zeros([int(extent) for extent in result.shape], str(result.dtype)))
    arguments, view = [*map(tvm.runtime.tensor, inputs.values()), output], np.from_dlpack(output)

    def call() -> object:
        kernel(*arguments)
        return view

    return call


def _search(function: Any, target: Any, threads: int, budget: float) -> Any:
    _import_intrinsics()
    # TVM's own builder imports the tensor intrinsics anew for each batch, and times out on a small machine. A lambda is
    # sent to its workers whole, so they do not import this module either.
    builder = meta_schedule.builder.LocalBuilder(f_build=lambda module, target, _: tvm.build(module, target=target))
    runner = meta_schedule.runner.LocalRunner()
    database, deadline = meta_schedule.database.MemoryDatabase(), time.monotonic() + budget

    @derived_object
    class Deadline(PyMeasureCallback):  # type: ignore[misc]
        def apply(self, *batch: object) -> None:
            if time.monotonic() > deadline:
                raise RuntimeError(_OUT_OF_TIME)  # MetaSchedule counts trials, and has no other way to stop.

    logging.disable(logging.INFO)  # It would print a table for each batch, among the results.
    with tempfile.TemporaryDirectory() as logs:
        try:
            meta_schedule.tune_tir(
                function,
                target,
                logs,
                max_trials_global=1_000_000,
                num_trials_per_iter=_BATCH,
                builder=builder,
                runner=runner,
                database=database,
                measure_callbacks=[*MeasureCallback.create("default"), Deadline()],
                num_tuning_cores=threads,
            )
        except RuntimeError as error:
            if _OUT_OF_TIME not in str(error):  # An exception's class does not survive the trip through C++.
                raise
        finally:
            runner.pool.shutdown()
    if (schedule := meta_schedule.tir_integration.compile_tir(database, function, target)) is None:
        raise BenchmarkError("MetaSchedule found no valid schedule")
    return schedule.mod


def _import_intrinsics() -> None:
    """Only this processor's, and before the budget starts. MetaSchedule would import them all, which takes minutes."""
    package = "tvm.s_tir.tensor_intrin"
    for device in ("cuda", "hexagon", "riscv_cpu", "rocm", "x86" if platform.machine() == "aarch64" else "arm_cpu"):
        sys.modules.setdefault(f"{package}.{device}", ModuleType(device))
    import_module(package)


@contextmanager
def _without_torch() -> Iterator[None]:
    """TVM starts new workers for each batch. Each would spend seconds of the budget importing our other peer."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, PYTHONPATH=folder):
        Path(folder, "torch.py").write_text("raise ImportError")
        yield
