"""The emulator's tensor cores: how they round, and that it notices when an instruction is taken out of a kernel."""

import re
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from loopwright_runtime.errors import DeviceError
from loopwright_runtime.kernel import Kernel
from tests.compiler.codegen.gpu.support import Built, artifact_of
from tests.compiler.products import MMA, Matmul
from tests.compiler.simulator.test_mutations import PROGRAMS
from tests.compiler.support import parsed
from tests.gpu.bare import StatusError
from tests.gpu.checking import run_on_device

ULP = 2.0**-23
ONE_WARP = Matmul(MMA, (16, 8, 16), teams=1)


@pytest.mark.parametrize(
    ("capability", "terms", "expected"),
    [
        (90, [1, 0.75 * ULP], 1),
        (90, [-1, -0.75 * ULP], -1),
        (90, [1, *[ULP / 4] * 4], 1 + ULP),
        (90, [1, *[ULP / 8] * 15], 1),
        (90, [1, *[0] * 6, *[ULP / 2] * 2], 1 + ULP),
        (80, [1, *[ULP / 2] * 2], 1 + ULP),
        (80, [1, *[ULP / 4] * 4], 1),
        (80, [1, *[0] * 6, *[ULP / 2] * 2], 1),
    ],
)
def test_sums_are_cut_short_as_the_published_models_say(mock_gpu, capability, terms, expected):
    mock_gpu.configure(devices=(capability,))
    a, b = np.zeros((16, 16), np.float16), np.full((16, 8), 2**-12, np.float16)
    a[0, : len(terms)] = np.array(terms) * 2**12
    assert for_ampere()(a, b)[0, 0] == np.float32(expected)


@cache
def for_ampere():
    return Built(ONE_WARP.source, ONE_WARP.loops, {"M": 16, "N": 8}, target="cuda:sm_80")


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("length", [2, 16, 300, 20_000])
def test_long_positive_sums_stay_within_the_reference_s_bound(cuda, mock_gpu, capability, length):
    """Each row and column but the last few is constant, so that every cut loses about as much as the one before."""
    mock_gpu.configure(devices=(capability,))
    random = np.random.default_rng(length)
    a, b = random.uniform(0.25, 1, (16, length)), random.uniform(0.25, 1, (length, 8))
    a[:12], b[:, :6] = a[:12, :1], b[:1, :6]
    for_ampere().check(cuda, {"M": 16, "N": 8, "K": length}, A=a.astype(np.float16), B=b.astype(np.float16))


@cache
def compiled(name):
    return artifact_of(*PROGRAMS[name])


def multiplied(cuda, name, pattern=None, replacement=""):
    """The object code's copy of the PTX is edited, and must keep its length."""
    artifact, sizes = compiled(name), PROGRAMS[name][2]
    if pattern:
        code, changes = re.subn(
            pattern.encode(), lambda old: old.expand(replacement.encode()).ljust(len(old[0])), artifact.object_code
        )
        assert changes
        assert len(code) == len(artifact.object_code)
        artifact = replace(artifact, object_code=code)
    random = np.random.default_rng(0)
    a, b = random.integers(-4, 5, (sizes["M"], sizes["K"])), random.integers(-4, 5, (sizes["K"], sizes["N"]))
    arguments = {"A": a.astype(np.float16), "B": b.astype(np.float16)}
    return run_on_device(cuda, Kernel(artifact), parsed(artifact.operator), sizes, arguments)[0], a @ b


COPIED, PRODUCED = "wgmma matmul", "wgmma matmul with a producer"
LOADED = "mma matmul with a producer"


@pytest.mark.parametrize("name", ["mma matmul", COPIED, PRODUCED, LOADED])
def test_the_kernels_are_right_as_they_are(cuda, mock_gpu, name):
    assert np.array_equal(*multiplied(cuda, name))


@pytest.mark.parametrize(
    ("name", "pattern", "replacement", "complaint"),
    [
        ("mma matmul", r"cp\.async\.wait_group.*?;", "", "nothing has waited for the cp.async"),
        (COPIED, r"fence\.proxy.*?;", "", "no proxy fence"),
        (COPIED, r"wgmma\.fence.*?;", "", "no wgmma.fence"),
        (COPIED, r"wgmma\.commit_group.*?;", "", "nothing has waited for a wgmma"),
        (COPIED, r"wgmma\.wait_group.*?;", "", "nothing has waited for a wgmma"),
        (COPIED, r"(\.target sm_90)a", r"\1", "needs sm_90a"),
        (LOADED, r"fence\.proxy.*?;", "", "no proxy fence orders the read"),
        (PRODUCED, r"mbarrier\.init.*?;", "", "no mbarrier is initialised"),
        (PRODUCED, r"mbarrier\.try_wait\S+\s+([%\w]+).*?;", r"setp.eq.u32 \1, 0, 0;", "shared byte"),
        (PRODUCED, r"mbarrier\.arrive\.shared.*?;", "", "a deadlock"),
        (PRODUCED, r"cp\.async\.bulk\.tensor.*?;", "", "a deadlock"),
    ],
)
def test_a_missing_instruction_is_a_fault(cuda, mock_gpu, name, pattern, replacement, complaint):
    with pytest.raises((StatusError, DeviceError)):
        multiplied(cuda, name, pattern, replacement)
    assert complaint in mock_gpu.complaint


ZEROS_TIMES_ZEROS = """
st.shared.b32 [%mine], 0; fence.proxy.async; bar.sync 0;
mov.b32 %r0, 0f40400000; mov.b32 %r4, 0; mov.b64 %d0, 64; wgmma.fence.sync.aligned;
wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3}, {%r4, %r4, %r4, %r4}, %d0, 1, 1, 1, 0;
wgmma.commit_group.sync.aligned;
"""
WAIT, STORE = "wgmma.wait_group.sync.aligned 0;", "st.global.b32 [%out], %r0;"


def test_a_total_holds_no_number_until_its_wait(cuda, mock_gpu):
    rows = np.zeros(128, np.float32)
    assert (cuda.run(ZEROS_TIMES_ZEROS + WAIT + STORE, rows, "sm_90a") == 3).all()
    assert np.isnan(cuda.run(ZEROS_TIMES_ZEROS + STORE + WAIT, rows, "sm_90a")).all()


@pytest.mark.parametrize(
    ("ending", "complaint"),
    [
        (f"mov.b32 %r4, 1; {WAIT}", "overwritten while a wgmma was reading it"),
        (f"{WAIT} setp.lt.u32 %p1, %thread, 64; @%p1 wgmma.fence.sync.aligned;", "a divergent group"),
        (f"{WAIT} setmaxnreg.inc.sync.aligned.u32 232;", "a deadlock"),
        (f"{WAIT} setmaxnreg.dec.sync.aligned.u32 232;", "cannot go there from 64"),
    ],
)
def test_a_group_of_warps_breaks_a_rule(cuda, mock_gpu, ending, complaint):
    with pytest.raises(StatusError, match="LAUNCH_FAILED"):
        cuda.run(ZEROS_TIMES_ZEROS + ending, np.zeros(128, np.float32), "sm_90a")
    assert complaint in mock_gpu.complaint
