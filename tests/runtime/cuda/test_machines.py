"""Machines with other GPUs, several, or none. A process looks for devices once, so each has its own."""

import os
from dataclasses import replace

import pytest

from loopwright_compiler import compile_kernel, specialize
from loopwright_compiler.language import parse_operator
from loopwright_runtime.cuda.device import Device
from loopwright_runtime.errors import TargetError
from loopwright_runtime.host import resolve_target
from loopwright_runtime.target import AARCH64, X86_64_V3
from tests.gpu import mock
from tests.runtime.cuda.support import SCALE, SCALE_SCHEDULE, run_script, scale_kernel


@pytest.mark.parametrize(
    ("capability", "kibibytes", "expected"),
    [(75, 64, 75), (86, 99, 86), (88, 99, 86), (103, 227, 100), (110, 99, 89), (121, 99, 120), (130, 227, 120)],
)
def test_a_device_gets_the_newest_architecture_that_is_safe(capability, kibibytes, expected):
    assert Device(0, 0, "chip", capability, 1, 1, kibibytes << 10).architecture.capability == expected


def test_a_device_may_be_too_old():
    with pytest.raises(TargetError, match=r"GPU 0 \(V100, sm_70\) is too old.*sm_75"):
        Device(0, 0, "V100", 70, 80, 1, 96 << 10).architecture  # noqa: B018


@pytest.mark.parametrize(
    ("machine", "for_target", "for_load"),
    [
        (None, "no NVIDIA driver is installed", "no NVIDIA driver is installed"),
        ({"devices": ()}, "finds no GPU", "finds no GPU"),
        ({"version": 11080}, "too old: it supports CUDA 11.8", "too old: it supports CUDA 11.8"),
        ({"devices": (120,), "version": 12040}, "fine", "too old for its PTX: it supports CUDA 12.4, not 12.8"),
        ({"devices": (86,)}, "fine", "GPU 0 (NVIDIA Mock 86, sm_86) is older"),
    ],
)
def test_the_message_says_what_is_missing(machine, for_target, for_load, tmp_path):
    scale_kernel("cuda:sm_120").save(tmp_path / "scale.lwk")
    (tmp_path / "libcuda.so.1").touch()  # It hides any real one.
    script = f"""
        from loopwright_runtime.host import resolve_target
        for attempt, kind in [(lambda: resolve_target("cuda"), lw.TargetError),
                              (lambda: lw.load("{tmp_path}/scale.lwk"), lw.ArtifactError)]:
            try:
                attempt()
                print("fine")
            except kind as error:
                print(error)
    """
    settings = {"LD_LIBRARY_PATH": str(tmp_path)} if machine is None else mock.machine(**machine)
    first, second = run_script(script, os.environ | settings).splitlines()
    assert for_target in first
    assert for_load in second
    assert "built for cuda:sm_120" in second


def test_calls_follow_their_arrays_among_several_devices():
    script = """
        import pytest
        from loopwright_runtime.cuda.device import current_device
        from loopwright_runtime.host import resolve_target
        from tests.runtime.cuda.stand_ins import *

        x, w = scale_inputs()
        kernel = scale_kernel("cuda:sm_80")
        for library in (installed(Torch), installed(Cupy), Capsuled()):
            layer = kernel.bind(W=library.put(w, 1))
            with devices()[2].current():
                for ordinal in (0, 1):
                    for result in (layer(library.put(x.T, ordinal).T), layer(library.put(x, ordinal))):
                        assert (result.ordinal, current_device().ordinal) == (ordinal, 2)
                        assert_same(library.get(result), scale(x, w))
            with pytest.raises(ValueError, match="W is on cuda:1, but X is on cuda:0"):
                kernel(library.put(x, 0), library.put(w, 1))
            with pytest.raises(lw.ArtifactError, match="GPU 2 .* is older"):
                layer(library.put(x, 2))
        assert not any(device.is_current() for device in devices())
        assert resolve_target("cuda").isa.name == "cuda:sm_90"
        with devices()[1].current():
            assert resolve_target("cuda").isa.name == "cuda:sm_86"
            assert_same(kernel(x, w), scale(x, w))

        source = "def flip(X: f32[N]) -> f32[N]:\\n    Y[i] = X[N - 1 - i]\\n    return Y"
        steps = 'o, t = Y.split(i, 30000); Y.bind(o, "blockIdx.x"); S = X.cache_read("shared"); S.compute_at(Y, o)'
        roomy, row = lw.build(source, steps, {"N": 30000}, "cuda:sm_80"), np.arange(30000, dtype=np.float32)
        assert_same(roomy(row), row[::-1])
        with devices()[1].current(), pytest.raises(lw.ArtifactError, match="GPU 1 .* has less shared memory"):
            roomy(row)
    """
    run_script(script, os.environ | mock.machine(devices=(90, 86, 75)))


def test_a_launcher_can_be_built_for_either_kind_of_host():
    problem, target = specialize(parse_operator(SCALE), {}, ["W"]), resolve_target("cuda:sm_90")
    first, second = (
        compile_kernel(problem, SCALE_SCHEDULE, replace(target, launcher=isa)) for isa in (X86_64_V3, AARCH64)
    )
    assert (first.object_code[18], second.object_code[18]) == (62, 183)  # ELF's numbers for them.
    assert first.ptx == second.ptx


def test_the_newest_devices_add_narrow_floats_to_wide_ones_directly():
    script = """
        import ml_dtypes
        source = "def mixed(H: f16[N], B: bf16[N], X: f32[N]) -> f32[N]:\\n"
        source += "    Y[i] = (f32(H[i]) + X[i]) * (f32(B[i]) - X[i])\\n    return Y"
        kernel = lw.build(source, "", target="cuda")
        assert "add.rn.f32.f16" in kernel._artifact.ptx
        h, b, x = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32)
        h, b = h.astype(np.float16), b.astype(ml_dtypes.bfloat16)
        assert_same(kernel(h, b, x), (h.astype(np.float32) + x) * (b.astype(np.float32) - x))
    """
    run_script(script, os.environ | mock.machine(devices=(120,)))
