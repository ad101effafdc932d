import os
import re
import subprocess
from collections import Counter

import pytest

from loopwright_runtime.artifact import Artifact
from loopwright_runtime.cuda.device import Device
from loopwright_runtime.host import device_target, resolve_target
from tests.compiler.codegen.gpu.support import Built, artifact_of, entries, report_of_ptxas
from tests.compiler.products import CASES, MMA, PIPELINED, RAGGED, Matmul
from tests.compiler.support import assert_same
from tests.gpu import mock
from tests.runtime.cuda.support import run_script

LARGE = {"M": 4096, "N": 4096, "K": 4096}
SMALL_WGMMA = Matmul("wgmma_m64n16k16", (64, 16, 16), teams=1)

CALL_FROM_C = """
#include <stdio.h>
#include "kernel.h"
int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuMemAlloc_v2(void **, size_t);
int main(void) {
    void *context, *memory;
    if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
    if (cuMemAlloc_v2(&memory, 1 << 20)) return 1;
    lw_value arguments[] = {{.input = memory}, {.input = memory}, {.result = (char *)memory + (1 << 19)}};
    puts(KERNEL_explain(KERNEL_run(arguments, NULL, NULL, NULL)));
}
"""


def built(matmul, schedule=None, sizes=None):
    if matmul.instruction != MMA and resolve_target("cuda").isa.capability != 90:
        pytest.skip("only sm_90 has wgmma")
    return Built(matmul.source, schedule or matmul.schedule, sizes)


@pytest.mark.parametrize("name", CASES)
def test_results(gpu, name):
    arguments, expected = CASES[name].case(**RAGGED)
    assert_same(built(CASES[name], sizes=RAGGED)(*arguments), expected)


@pytest.mark.parametrize("way", ["mma from global memory", "wgmma with its left factor in registers"])
def test_any_sizes_with_a_thread_s_own_loads(gpu, way):
    matmul = Matmul(MMA, (32, 16, 16), dtype="bf16") if "global" in way else SMALL_WGMMA
    dropped = ("AS", "BS") if "global" in way else ("AS",)
    kernel = built(matmul, "\n".join([s for s in matmul.schedule.splitlines() if not any(n in s for n in dropped)]))
    for sizes in (RAGGED, {"M": 3, "N": 5, "K": 17}):
        arguments, expected = matmul.case(**sizes)
        assert_same(kernel(*arguments), expected)


def test_products_run_on_across_any_number_of_steps(gpu, tmp_path):
    matmul = Matmul("wgmma_m64n16k16", (64, 16, 16), teams=1, storage=PIPELINED)
    kernel = built(matmul, sizes={"M": 64, "N": 16})
    assert "wgmma.wait_group.sync.aligned 1;" in kernel.artifact.ptx
    for terms in (0, 16, 72, 37):
        arguments, expected = matmul.case(M=64, N=16, K=terms)
        assert_same(kernel(*arguments), expected)
    assert "C75" not in report_of_ptxas(kernel.artifact, tmp_path)


def counted(text):
    return Counter(re.findall(r"^\t(?:@!?%p\d+ )?([a-z][\w.:]*)", text, re.MULTILINE))


@pytest.mark.parametrize(
    ("instruction", "tile", "dtype", "expected"),
    [
        (MMA, (128, 64, 32), "f16", {"mma": 64, "ldmatrix": 16}),
        ("wgmma_m64n256k16", (128, 256, 64), "bf16", {"wgmma.mma_async": 4, "wgmma.fence": 1, "ldmatrix": 0}),
    ],
)
def test_a_large_product_keeps_everything_in_registers(tmp_path, instruction, tile, dtype, expected):
    matmul = Matmul(instruction, tile, dtype=dtype, result=dtype, storage=PIPELINED)
    artifact = artifact_of(matmul.source, matmul.schedule, LARGE)
    usual = entries(artifact)["0"]
    counts = counted(usual)
    assert {kind: sum([n for name, n in counts.items() if name.startswith(kind)]) for kind in expected} == expected
    assert not re.search(r"\b(prmt|mov\.b16|ld\.shared|ld\.local)", usual)
    # A thread's 128 results are rounded and stored in pairs.
    assert counts[f"cvt.rn.{dtype}x2.f32"] == sum([n for name, n in counts.items() if name.startswith("st.")]) == 64
    report = report_of_ptxas(artifact, tmp_path)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}
    assert "C75" not in report


def test_only_a_kernel_with_wgmma_is_tied_to_its_architecture():
    mma, wgmma = [artifact_of(m.source, m.schedule, RAGGED) for m in (Matmul(MMA, (32, 8, 16)), SMALL_WGMMA)]
    assert ".target sm_90\n" in mma.ptx
    assert b"architecture_specific" not in mma.to_bytes()
    assert ".target sm_90a\n" in wgmma.ptx
    assert ".align 1024" in wgmma.ptx
    assert Artifact.from_bytes(wgmma.to_bytes()).manifest.architecture_specific
    assert "cuda:sm_90 and no newer GPU" in wgmma.header


@pytest.mark.parametrize(("capability", "is_newer"), [(90, False), (100, True)])
def test_a_target_knows_when_it_is_tuned_on_a_newer_gpu(capability, is_newer):
    device = Device(0, 0, "chip", capability, 1, 1, 227 << 10)
    assert device_target(device, resolve_target("cuda:sm_90").isa).is_newer_than_isa == is_newer


def test_a_newer_gpu_refuses_wgmma_in_python_and_in_c(tmp_path):
    artifact = artifact_of(SMALL_WGMMA.source, SMALL_WGMMA.schedule, RAGGED)
    artifact.save(tmp_path / "product.lwk")
    environment = os.environ | mock.machine(devices=(100,))
    script = f"""
        try:
            lw.load("{tmp_path}/product.lwk")
        except lw.ArtifactError as error:
            print(error)
    """
    assert "wgmma instructions, which GPU 0 (NVIDIA Mock 100, sm_100) lacks" in run_script(script, environment)

    (tmp_path / "kernel.h").write_text(artifact.header)
    (tmp_path / "kernel.o").write_bytes(artifact.object_code)
    (tmp_path / "main.c").write_text(CALL_FROM_C.replace("KERNEL", artifact.manifest.symbol))
    subprocess.run(["cc", "main.c", "kernel.o", f"-L{mock.library_folder()}", "-lcuda"], cwd=tmp_path, check=True)
    done = subprocess.run([tmp_path / "a.out"], env=environment, capture_output=True, text=True, check=True)
    assert "runs on cuda:sm_90 and no other GPU" in done.stdout
