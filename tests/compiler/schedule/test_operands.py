"""cache_operand and absorb, without tensor cores."""

import numpy as np
import pytest

from loopwright_compiler import translate_schedule
from loopwright_compiler.ir.stmt import Allocate, Copy, Store
from loopwright_compiler.language import canonical_source
from loopwright_runtime.errors import ScheduleError
from tests.compiler.lower.tiles import PRODUCT, TILES, Lowered, found
from tests.compiler.support import assert_same, either_way, lowered, native, parsed, simulated, whole_numbers

HALF = PRODUCT.replace("A: i32", "A: f16").replace("B: i32", "B: f16").replace("-> i32", "-> f32")
CONVOLUTION = """def convolution(X: f16[N, H, W, C], F: f16[R, S, C, K]) -> f32[N, H, W, K]:
    P[n, h, w, c] = X[n, h - 1, w - 1, c] if 1 <= h <= H and 1 <= w <= W else 0
    Sums[n, h, w, k] = sum(P[n, h + r, w + s, c] * F[r, s, c, k] for r in range(R) for s in range(S) for c in range(C))
    Y[n, h, w, k] = max(Sums[n, h, w, k], 0)
    return Y
"""
IMPLICIT = """
P.inline()
Y.absorb(Sums)
i = Y.fuse(n, h, w)
terms = Y.fuse(r, s, c)
AS = Y.cache_operand(X, i, terms)
BS = Y.cache_operand(F, terms, k)
"""


def tiled(stage="C", rows="i", columns="j", terms="k", vector=8):
    return f"""
io, ii = {stage}.split({rows}, 8)
jo, ji = {stage}.split({columns}, 8)
ko, ki = {stage}.split({terms}, 16)
{stage}.reorder(io, jo, ii, ji, ko, ki)
block = {stage}.fuse(io, jo)
{stage}.bind(block, "blockIdx.x")
{stage}.bind(ii, "threadIdx.x")
{stage}.unroll(ji)
{stage}.reorder(ko, ji)
AS.compute_at({stage}, ko)
a = AS.fuse({rows}, {terms})
AS.cooperate(a, vector={vector})
AS.pipeline(2)
BS.compute_at({stage}, ko)
b = BS.fuse({terms}, {columns})
BS.cooperate(b, vector={vector})
BS.pipeline(2)
"""


OPERANDS = "AS = C.cache_operand(A, i, k)\nBS = C.cache_operand(B, k, j)\n"


def halves(*shapes):
    return [whole_numbers(shape, np.float16, -4, 5, seed) for seed, shape in enumerate(shapes)]


def tiles_of(product):
    shared = [allocation for allocation in found(product.body, Allocate) if allocation.scope == "shared"]
    return {each.buffer.name: (each.buffer.dtype.name, *[n.value for n in each.shape]) for each in shared}


def assert_multiplies(run, rows, terms, columns):
    a, b = halves((rows, terms), (terms, columns))
    assert_same(run(a, b), a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize("fixed", [True, False])
@pytest.mark.parametrize("sizes", [(8, 5, 2), (9, 35, 17), (8, 0, 8)])
def test_an_operand_is_a_whole_tile_at_any_size(sizes, fixed):
    product = Lowered(HALF, OPERANDS + tiled(), dict(zip("MKN", sizes, strict=True)) if fixed else None)
    assert_multiplies(product, *sizes)
    if sizes[1]:
        assert tiles_of(product) == {"AS": ("f16", 2, 8, 16), "BS": ("f16", 2, 16, 8)}


def test_edges_are_filled_with_zeros_by_copies_of_sixteen_bytes():
    product = Lowered(HALF, OPERANDS + tiled(), {"M": 11, "K": 40, "N": 24})
    assert {copy.target.length for copy in found(product.body, Copy)} == {8}
    stored = [write for store in found(product.body, Store) for write in store.writes]
    assert not [write for write in stored if write.buffer.name in ("AS", "BS") and write.value.buffers]


@pytest.mark.parametrize("fixed", ["NHWCRSK", "CRS", ""])
@pytest.mark.parametrize("images", [1, 2])
def test_a_convolution_is_a_product_of_two_tiles(fixed, images):
    sizes = {"N": images, "H": 3, "W": 5, "C": 8, "R": 3, "S": 3, "K": 8}
    schedule = IMPLICIT + tiled("Y", "i", "k", "terms")
    product = Lowered(CONVOLUTION, schedule, {name: sizes[name] for name in fixed})
    arguments = halves((images, 3, 5, 8), (3, 3, 8, 8))
    assert_same(product(*arguments), native(CONVOLUTION)(*arguments))
    assert tiles_of(product) == {"AS": ("f16", 2, 8, 16), "BS": ("f16", 2, 16, 8)}
    if fixed:
        assert {copy.target.length for copy in found(product.body, Copy) if copy.target.buffer.name == "AS"} == {8}


@either_way
def test_a_cpu_can_pack_its_operands_so(build):
    schedule = IMPLICIT + "io, ii = Y.split(i, 4)\nY.vectorize(k)\nAS.compute_at(Y, io)"
    arguments = halves((2, 3, 5, 3), (3, 3, 3, 5))
    assert_same(build(CONVOLUTION, schedule)(*arguments), native(CONVOLUTION)(*arguments))


def test_a_constant_is_repacked_into_rows_that_copies_can_take():
    repack = 'Packed = C.cache_operand(B, k, j)\nPacked.store_in("global")\nPacked.precompute()\n'
    schedule = repack + OPERANDS.replace("(B,", "(Packed,") + tiled()
    kernel = simulated(HALF, schedule, {"M": 9, "K": 24, "N": 13}, ["B"])
    assert_multiplies(kernel, 9, 24, 13)


def test_the_terms_can_be_shared_among_blocks():
    schedule = OPERANDS + "part, k = C.split(k, 32)\nP = C.rfactor(part)\n" + tiled("P") + 'P.bind(part, "blockIdx.y")'
    product = Lowered(HALF, schedule, {"M": 9, "K": 72, "N": 8})
    assert_multiplies(product, 9, 72, 8)
    assert tiles_of(product) == {"AS": ("f16", 2, 8, 16), "BS": ("f16", 2, 16, 8)}


@either_way
@pytest.mark.parametrize(
    "terms",
    ["A[i, k] * B[k, j] for k in range(min(i + 1, K))", "A[i, k + j] * B[k, j] for k in range(K) if k + j < K"],
)
def test_no_operand_reads_what_the_stage_would_have_skipped(build, terms):
    source = PRODUCT.replace("A[i, k] * B[k, j] for k in range(K)", terms)
    schedule = "AS = C.cache_operand(A, i, j, k)\nBS = C.cache_operand(B, k, j)\n" + "AS.compute_at(C, i)"
    arguments = whole_numbers((6, 4)), whole_numbers((4, 3), seed=1)
    assert_same(build(source, schedule)(*arguments), native(source)(*arguments))


TURNED = """def turned(A: i32[M, K], B: i32[K, N], Bias: i32[N]) -> i32[N, M]:
    S[i, j] = sum(A[i, k] * B[k, j] for k in range(K))
    Y[k, m] = max(S[m, k] + Bias[k], S[m, k])
    return Y
"""


@either_way
def test_an_absorbed_reduction_needs_no_storage(build):
    schedule = "Y.absorb(S)\nAS = Y.cache_operand(A, m, k_)\nouter, inner = Y.split(k_, 3)\nAS.compute_at(Y, outer)\n"
    a, b, bias = whole_numbers((5, 7)), whole_numbers((7, 4), seed=1), whole_numbers(4, seed=2)
    assert_same(build(TURNED, schedule)(a, b, bias), np.maximum(a @ b + bias, a @ b).T.copy())
    canonical = canonical_source(TURNED)
    translated = translate_schedule(schedule, parsed(TURNED), parsed(canonical))
    assert_same(build(canonical, translated)(a, b, bias), np.maximum(a @ b + bias, a @ b).T.copy())
    assert translate_schedule(translated, parsed(canonical), parsed(TURNED)) == schedule


@pytest.mark.parametrize(
    ("source", "schedule", "message"),
    [
        (PRODUCT, "X = C.cache_operand(A, i)", "also changes with k"),
        (PRODUCT, "X = C.cache_operand(A, i, i)", "each once"),
        (PRODUCT, TILES + "X = C.cache_operand(A, io, k)", "io comes from a split"),
        (PRODUCT, "f = C.fuse(i, j)\nX = C.cache_operand(A, f, i, k)", "name the fused loop alone"),
        (TURNED, "X = S.cache_operand(Bias, j)", "no factor of a product"),
        (TURNED, "X = Y.cache_operand(Bias, k)", "no reduction"),
        (TURNED, "S.absorb(Y)", "reduction of its own"),
        (TURNED, "S.unroll(k)\nY.absorb(S)", "absorb it before"),
        (TURNED.replace(", S[m, k])", ", S[0, k])"), "Y.absorb(S)", "only at its own point"),
        (CONVOLUTION, "Y.absorb(P)", "no reduction to take over"),
    ],
)
def test_refusals(source, schedule, message):
    with pytest.raises(ScheduleError, match=message):
        lowered(source, schedule)
