"""What the PTX is made of, and that each version of a kernel is right."""

import re

import numpy as np
import pytest

from loopwright_runtime.cuda.target import ARCHITECTURES
from tests.compiler.codegen.gpu.support import Built, artifact_of, entries, instructions, report_of_ptxas
from tests.compiler.support import example, whole_numbers

MATMUL, TILED = example("matmul.op"), example("matmul.cuda.schedule")

SCALE = """def scale(X: {0}[M, N]) -> {0}[M, N]:
    Y[i, j] = X[i, j] + X[i, j]
    return Y
"""
VECTORS = """
    jo, ji = Y.split(j, {})
    Y.bind(i, "blockIdx.x")
    Y.bind(jo, "threadIdx.x")
    Y.vectorize(ji)
"""

STAGED = """
    io, ii = C.split(i, 8)
    jo, ji = C.split(j, 8)
    ko, ki = C.split(k, 8)
    C.reorder(io, jo, ii, ji, ko, ki)
    C.bind(io, "blockIdx.y")
    C.bind(jo, "blockIdx.x")
    C.bind(ii, "threadIdx.y")
    C.bind(ji, "threadIdx.x")
    AS = A.cache_read("shared")
    AS.compute_at(C, ko)
    ar, ac = AS.axes
    af = AS.fuse(ar, ac)
    AS.cooperate(af, vector=4)
    AS.pipeline(3)
"""


def memory_accesses(entry):
    return {name for name in instructions(entry) if re.match(r"(ld|st)\.(?!param)", name)}


def test_a_tiled_matmul_moves_16_bytes_at_a_time_with_32_bit_indices(tmp_path):
    artifact = artifact_of(MATMUL, TILED, {"M": 4096, "N": 4096, "K": 4096})
    usual = entries(artifact)["0"]
    transposing = "st.shared.b32"
    wide = {"ld.global.nc.v4.b32", "ld.shared.v4.b32", "st.global.v4.b32", "st.shared.v4.b32"}
    assert memory_accesses(usual) == {transposing, *wide}
    assert not {name for name in instructions(usual) if re.fullmatch(r"(mul.lo|div|rem)\..64", name)}
    assert (usual.count("fma.rn.f32"), ".maxntid 16, 16, 1" in usual) == (8 * 8 * 8, True)
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report_of_ptxas(artifact, tmp_path))) == {"0"}


def test_adaptive_pool_stays_in_registers_and_divides_in_32_bits(tmp_path):
    artifact = artifact_of(example("adaptive_pool.op"), example("adaptive_pool.cuda.schedule"))
    assert {name for name in instructions(entries(artifact)["0"]) if name.startswith("div")} == {"div.u32"}
    assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report_of_ptxas(artifact, tmp_path))) == {"0"}


@pytest.mark.parametrize(
    ("target", "version"), [*zip(ARCHITECTURES, ["6.3", "7.0", "7.1", "7.4", "7.8", "8.0", "8.6", "8.7"], strict=True)]
)
def test_each_architecture_gets_its_oldest_ptx(tmp_path, target, version):
    source = """def mixed(X: f16[N], Z: bf16[N]) -> bf16[N]:
        Y[i] = bf16(max(f32(X[i]), f32(Z[i])) + sum(f32(f16(f32(Z[k]))) for k in range(N)))
        return Y
    """
    artifact = artifact_of(source, 'Y.bind(i, "blockIdx.x")\nY_0.bind(k, "threadIdx.x")', {"N": 64}, target=target)
    assert f"\n.version {version}\n" in artifact.ptx
    report_of_ptxas(artifact, tmp_path)


def test_every_rounding_is_as_written():
    source = """def rounded(X: f32[N]) -> f32[N]:
        Square[i] = X[i] * X[i]
        Y[i] = sqrt(Square[i] + X[i]) / sigmoid(X[i])
        return Y
    """
    ptx = entries(artifact_of(source, 'Y.bind(i, "threadIdx.x")\nSquare.compute_at(Y, i)', {"N": 8}))["0"]
    arithmetic = {name for name in instructions(ptx) if re.fullmatch(r"(add|sub|mul|div|sqrt|fma|ex2|rcp).*f32", name)}
    assert arithmetic == {f"{name}.rn.f32" for name in ("add", "sub", "mul", "div", "sqrt", "fma")}


@pytest.mark.parametrize(("dtype", "count"), [("float32", 4), ("float16", 8), ("uint8", 16), ("float64", 2)])
def test_wide_accesses_have_a_fallback_for_odd_addresses_and_rows(cuda, dtype, count):
    kernel = Built(SCALE.format(f"{dtype[0]}{128 // count}"), VECTORS.format(count))
    versions = entries(kernel.artifact)
    assert {"ld.global.nc", "st.global"} == {
        found[1] for name in instructions(versions["0"]) if (found := re.fullmatch(r"(.*)\.(v4.b32|v2.b64)", name))
    }
    assert not any(".v" in name for name in memory_accesses(versions["0_general"]))
    for columns, misaligned in [(3 * count, False), (3 * count, True), (3 * count + 1, False), (count * 3 // 2, False)]:
        x = whole_numbers((3, columns), dtype, low=0)
        kernel.check(cuda, {"M": 3, "N": columns}, misaligned=misaligned, X=x)


def test_a_wide_load_does_not_reach_past_a_tensor(cuda):
    source = "def double(X: f32[N]) -> f32[N]:\n    Y[j] = X[j] + X[j]\n    return Y"
    kernel = Built(source, 'jo, ji = Y.split(j, 4)\nY.bind(jo, "threadIdx.x")\nY.vectorize(ji)')
    kernel.check(cuda, {"N": 7}, X=whole_numbers(7, np.float32))


def test_the_general_version_is_not_loaded_until_a_call_needs_it(cuda, mock_gpu):
    sizes, x = {"M": 2, "N": 20}, whole_numbers((2, 20))
    kernel = Built(SCALE.format("i32"), VECTORS.format(4), sizes)
    for misaligned, loads in [(False, 1), (True, 2), (True, 2)]:
        kernel.check(cuda, sizes, misaligned=misaligned, X=x)
        assert mock_gpu.calls("cuLibraryLoadData") == loads


@pytest.mark.parametrize("is_fixed", [False, True])
def test_indices_past_32_bits(cuda, is_fixed):
    source = """def spread(X: i32[N], S: size) -> i32[N]:
        Y[i] = X[(i * S + 5) // 7 % N] + (1 if i * S > 2**31 else 0) + i32(min(i * S, 3) + i * 2654435761 % 11)
        return Y
    """
    x = whole_numbers(13)
    for step in (1, 2**28 + 1, 2**40 + 3):
        fixed, named = ({"N": 13, "S": step}, {}) if is_fixed else ({}, {"S": step})
        expected = [
            x[(i * step + 5) // 7 % 13] + (i * step > 2**31) + min(i * step, 3) + i * 2654435761 % 11 for i in range(13)
        ]
        assert Built(source, 'Y.bind(i, "threadIdx.x")', fixed)(x, **named).tolist() == expected


def test_a_tensor_past_32_bits_is_addressed_in_64():
    schedule = 'Y.bind(i, "blockIdx.x")\nY.bind(j, "threadIdx.x")'
    small, large = [artifact_of(SCALE.format("u8"), schedule, {"M": rows, "N": 1000}) for rows in (2**19, 2**23)]
    assert "mad.lo.s32" in instructions(entries(small)["0"])
    assert not {"mad.lo.s32", "mul.lo.s32"} & instructions(entries(large)["0"])


def test_a_tiled_matmul_at_its_edges(cuda):
    kernel = Built(MATMUL, TILED)
    for m, n, k in [(130, 132, 12), (9, 7, 11)]:
        a, b = whole_numbers((m, k), np.float32), whole_numbers((k, n), np.float32)
        np.testing.assert_array_equal(kernel.check(cuda, {"M": m, "N": n, "K": k}, A=a, B=b)[0], a @ b)


@pytest.mark.parametrize(
    ("target", "dtype", "copies"),
    [
        ("cuda:sm_75", np.float32, (set(), set())),
        ("cuda", np.float32, ({"cg"}, {"ca"})),
        ("cuda", np.float16, ({"ca"}, set())),
    ],
)
def test_a_pipeline_copies_as_much_at_once_as_is_aligned(cuda, target, dtype, copies):
    source = example("matmul_f16.op") if dtype is np.float16 else MATMUL
    sizes = {"M": 16, "N": 8, "K": 40}
    kernel = Built(source, STAGED, sizes, target=target)
    if kernel.artifact.manifest.isa != "cuda:sm_75" or target != "cuda":
        assert (
            tuple({*re.findall(r"cp\.async\.(c.)\.shared", ptx)} for ptx in entries(kernel.artifact).values()) == copies
        )
    for misaligned in (False, True):
        a, b = whole_numbers((16, 40), dtype, -4, 4), whole_numbers((40, 8), dtype, -4, 4)
        kernel.check(cuda, sizes, misaligned=misaligned, A=a, B=b)


def test_a_dead_shared_stage_lends_its_bytes(cuda, mock_gpu):
    source = """def thrice(X: i32[M, N]) -> i32[M, N]:
        A[i, j] = X[i, j] + 1
        B[i, j] = A[i, N - 1 - j] * 2
        C[i, j] = B[i, N - 1 - j] - B[i, j]
        Y[i, j] = C[i, N - 1 - j]
        return Y
    """
    steps = ["jo, ji = Y.split(j, 64)", 'Y.bind(ji, "threadIdx.x")']
    steps += [f"{stage}.compute_at(Y, i)\n{stage}.cooperate(j)" for stage in "CBA"]
    # Three rows would pass the 48 KiB that a kernel may use without asking.
    sizes = {"M": 2, "N": 5000}
    Built(source, "\n".join(steps), sizes).check(cuda, sizes, X=whole_numbers((2, 5000)))
    assert mock_gpu.calls("cuKernelSetAttribute") == 0


def test_an_index_from_a_stage_is_read_again_once_that_has_changed(cuda):
    source = """def lookup(Table: i32[256], Ids: i32[N]) -> i32[N]:
        Low[i] = u8(Ids[i])
        Y[i] = Table[Low[i]]
        return Y
    """
    schedule = """
        io, ii = Y.split(i, 4)
        Y.bind(io, "threadIdx.x")
        Y.unroll(ii)
        Low.compute_at(Y, ii)
    """
    ids = np.arange(12, dtype=np.int32) * 50
    Built(source, schedule, {"N": 12}).check(cuda, {"N": 12}, Table=np.arange(256, dtype=np.int32), Ids=ids)


def test_lanes_that_hold_a_reduction_over_padded_reads(cuda):
    source = """def windows(X: i32[N], Ids: u8[N]) -> i32[N]:
        Window[i] = sum(X[i + k] if i + k < N else 0 for k in range(3))
        Y[i] = Window[clamp(Ids[i], 0, N - 1)] + sum(X[k - 1] if k > 0 else 7 for k in range(2))
        return Y
    """
    kernel = Built(source, 'io, ii = Y.split(i, 4)\nY.bind(io, "threadIdx.x")\nY.vectorize(ii)')
    kernel.check(cuda, {"N": 10}, X=whole_numbers(10), Ids=whole_numbers(10, np.uint8, 0, 12))
