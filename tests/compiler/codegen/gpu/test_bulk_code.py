"""Bulk copies and producers on the device, and in the assembler."""

import re

import numpy as np
import pytest

from tests.compiler.codegen.gpu.support import Built, artifact_of, entries, instructions, report_of_ptxas
from tests.compiler.lower.bulk_schedules import (
    FILLS,
    HALVES,
    WARP_TILES,
    attention,
    both_filled,
    filled,
    flash,
    on_tensor_cores,
)
from tests.compiler.lower.test_bulk_loads import SMOOTH, STRIPS
from tests.compiler.lower.tiles import PRODUCT, STAGED
from tests.compiler.simulator.support import arguments_for
from tests.compiler.support import assert_same, parsed, whole_numbers
from tests.runtime.cuda.stand_ins import Interfaced

ENCODE = "cuTensorMapEncodeTiled"
WHOLE = {"M": 16, "N": 16, "K": 200}


def check(cuda, kernel, sizes, **options):
    kernel.check(cuda, sizes, **options, **arguments_for(parsed(kernel.artifact.operator), sizes))


@pytest.mark.parametrize("fill", FILLS)
def test_calls_that_no_map_describes_take_the_general_version(cuda, mock_gpu, fill):
    kernel = Built(PRODUCT, both_filled(fill, (3, 2)))
    for terms, columns, misaligned, maps in [
        (44, 20, False, 2),
        (44, 20, True, 0),
        (43, 20, False, 0),
        (0, 4, False, 0),
    ]:
        before = mock_gpu.calls(ENCODE)
        check(cuda, kernel, {"M": 19, "N": columns, "K": terms}, misaligned=misaligned)
        assert mock_gpu.calls(ENCODE) - before == maps


@pytest.mark.parametrize(("fill", "dtype"), [("bulk", "i8"), ("producer", "i64")])
def test_padding_with_zeros_on_every_side(cuda, fill, dtype):
    kernel = Built(SMOOTH.replace("DTYPE", dtype), STRIPS.format(fill))
    for columns in (144, 131):
        check(cuda, kernel, {"B": 2, "R": 3, "N": columns})


def test_five_dimensions_with_a_fused_batch(cuda):
    source = """def totals(X: f32[P, Q, R, K, N]) -> f32[P, Q, R, N]:
        Y[p, q, r, j] = sum(X[p, q, r, k, j] for k in range(K))
        return Y
    """
    loops = """
jo, ji = Y.split(j, 32)
ko, ki = Y.split(k, 4)
block = Y.fuse(p, q, r, jo)
Y.bind(block, "blockIdx.x")
Y.bind(ji, "threadIdx.x")
"""
    check(cuda, Built(source, loops + filled("X", "producer", host="Y")), {"P": 2, "Q": 3, "R": 2, "K": 14, "N": 36})


def test_a_coordinate_past_32_bits_stays_outside(cuda):
    source = SMOOTH.replace("DTYPE", "i32").replace("d - 2", f"d + {1 << 32}")
    check(cuda, Built(source, STRIPS.format("bulk")), {"B": 1, "R": 3, "N": 32})


def test_a_pipeline_starts_again_and_other_barriers_leave_the_producer_out(cuda):
    far = 'far, near = C.split(ko, 4)\nAS = A.cache_read("shared")\nAS.compute_at(C, far)\nAS.cooperate(i1)'
    kernel = Built(PRODUCT, WARP_TILES + far + filled("B", "producer", 3, "near"))
    for terms, columns in [(75, 20), (40, 7)]:
        check(cuda, kernel, {"M": 17, "N": columns, "K": terms})


@pytest.mark.parametrize(("fill", "columns", "instruction"), [("producer", 128, "wgmma"), ("bulk", 64, "mma")])
def test_on_tensor_cores(cuda, fill, columns, instruction):
    sizes = {"M": 70, "N": 136, "K": 264}
    kernel = Built(HALVES, on_tensor_cores(fill, 3, columns, instruction), sizes)
    check(cuda, kernel, sizes)
    check(cuda, kernel, sizes, misaligned=True)


def test_attention_with_a_producer_that_is_told_to_start_again(cuda):
    source, sizes = attention(is_causal=False), {"B": 1, "L": 70, "D": 32}
    kernel, arguments = Built(source, flash("producer"), sizes), arguments_for(parsed(source), sizes)
    kernel.check(cuda, sizes, **arguments)
    arguments["V"][0, 3, 5] = np.inf
    for misaligned in (False, True):
        kernel.check(cuda, sizes, misaligned=misaligned, **arguments)


def test_a_graph_keeps_its_maps(gpu):
    kernel, library = Built(PRODUCT, both_filled("producer")), Interfaced()
    a, b = whole_numbers((5, 12)), whole_numbers((12, 8), seed=1)
    with library.side_stream():
        left, right, out = library.put(a), library.put(b), library.put(0 * (a @ b))
        with library.graph() as replay:
            kernel(left, right, out=out)
        kernel(library.put(-a), library.put(b + 1))
        replay()
        assert_same(library.get(out), a @ b)


def test_other_kernels_do_not_need_the_drivers_function():
    assert ENCODE.encode() in artifact_of(PRODUCT, both_filled("bulk"), WHOLE).object_code
    assert ENCODE.encode() not in artifact_of(PRODUCT, STAGED + "AS.pipeline(2)", WHOLE).object_code


def test_a_large_tile_takes_the_producers_registers_and_spills_none(tmp_path):
    artifact = artifact_of(HALVES, on_tensor_cores("producer", 4, 256), dict.fromkeys("MNK", 4096))
    usual, report = entries(artifact)["0"], report_of_ptxas(artifact, tmp_path)
    assert not any(name.startswith(("ld.global", "ld.local", "st.shared")) for name in instructions(usual))
    assert usual.count("bar.sync") == 1
    # The groups would wait for ever if they asked for more registers than their block starts with.
    kept, taken = [int(re.search(rf"setmaxnreg\.{way}\S* (\d+)", usual)[1]) for way in ("dec", "inc")]
    start = int(re.search(r"_0'.*?Used (\d+) registers", report, re.DOTALL)[1])
    assert kept + 2 * taken <= 3 * start < 3 * taken
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
    assert "Potential Performance Loss" not in report


@pytest.mark.parametrize("target", ["cuda:sm_90", "cuda:sm_100", "cuda:sm_120"])
def test_it_assembles_from_sm_90_on(tmp_path, target):
    artifact = artifact_of(PRODUCT, both_filled("producer"), WHOLE, target=target)
    assert "0 bytes stack frame" in report_of_ptxas(artifact, tmp_path)
