"""Tiles that are dealt out to a team of threads, in the simulator."""

import ml_dtypes
import numpy as np
import pytest

from loopwright_compiler import lower_to_text, specialize
from loopwright_compiler.ir.matrix import Product
from loopwright_compiler.ir.stmt import Allocate, statements
from loopwright_compiler.reference import find_mismatch
from loopwright_compiler.simulator import lower_for_simulator
from loopwright_runtime.errors import ScheduleError
from loopwright_runtime.host import resolve_target
from tests.compiler.support import assert_same, example, native, parsed, problem_of, simulated, whole_numbers
from tests.fuzz.contractions import attention_schedule, attention_source

MMA = "mma_m16n8k16"


def product(term="A[i, k] * B[k, j]", loop="range(K)", dtype="f16"):
    return f"""
def product(A: {dtype}[M, K], B: {dtype}[K, N]) -> f32[M, N]:
    C[i, j] = sum({term} for k in {loop})
    return C
"""


def tiles(order="ko, km, im, jm", chunk=32, instruction=MMA):
    return f"""
io, i1 = C.split(i, 64)
iw, i2 = C.split(i1, 32)
im, ii = C.split(i2, 16)
jo, j1 = C.split(j, 16)
jm, ji = C.split(j1, 8)
ko, k1 = C.split(k, {chunk})
km, ki = C.split(k1, 16)
C.reorder(io, jo, iw, {order}, ii, ji, ki)
block = C.fuse(io, jo)
C.bind(block, "blockIdx.x")
C.bind(iw, "threadIdx.y")
C.unroll(im)
C.tensorize(ii, "{instruction}")
"""


TILES = tiles() + "C.unroll(jm)\n"
STAGED = """
AS = A.cache_read("shared")
AS.compute_at(C, ko)
e = AS.fuse(i0, i1)
AS.cooperate(e, vector=8)
AS.pipeline(2)
"""
CACHED = "BS = C.cache_operand(B, k, j)", "\nBS.compute_at(C, ko)\ne = BS.fuse(k, j)\nBS.cooperate(e)"


def operands(rows, terms, columns, dtype=np.float16):
    return whole_numbers((rows, terms), dtype, -5, 5), whole_numbers((terms, columns), dtype, -5, 5, seed=1)


def multiplied(a, b):
    return a.astype(np.float32) @ b.astype(np.float32)


@pytest.mark.parametrize(
    "schedule",
    [TILES, TILES + STAGED, tiles("ko, jm, km, im"), tiles(chunk=24) + "C.unroll(km)"],
    ids=["from global memory", "staged", "totals that wait in memory", "steps of 24 terms"],
)
def test_any_sizes(schedule):
    kernel = simulated(product(), schedule)
    for sizes in [(70, 50, 19), (3, 1, 1), (16, 0, 8)]:
        a, b = operands(*sizes)
        assert_same(kernel(a, b), multiplied(a, b))


@pytest.mark.parametrize(("rows", "terms", "columns"), [(5, 3, 2), (64, 32, 16), (33, 40, 17)])
def test_fixed_sizes_in_bf16_with_the_factors_the_other_way_round(rows, terms, columns):
    sizes = {"M": rows, "K": terms, "N": columns}
    a, b = operands(rows, terms, columns, ml_dtypes.bfloat16)
    kernel = simulated(product("B[k, j] * A[i, k]", dtype="bf16"), TILES + STAGED, sizes)
    assert_same(kernel(a, b), multiplied(a, b))


@pytest.mark.parametrize(
    ("term", "loop"),
    [
        ("A[i, k] * B[k, j]", "range(min(i + 1, K))"),
        ("A[i, k] * B[k, j]", "range(K) if k <= i and k > i - 20"),
        ("A[i, k] * B[k, j]", "range(K) if k % 3"),
        ("A[i, k] * B[k, j]", "range(K) if B[k, 0] > 0"),
        ("max(A[i, k], 0) * (-B[k, j] if j % 2 else 0.5)", "range(K)"),
    ],
)
@pytest.mark.parametrize("cached", [False, True])
def test_a_term_that_is_left_out_may_be_infinite(term, loop, cached):
    source, (a, b) = product(term, loop), operands(70, 50, 19)
    schedule = CACHED[0] * cached + TILES + "C.unroll(km)" + CACHED[1] * cached
    a[3, 9] = a[40, 45] = b[30, 3] = np.inf
    b[20, 5] = np.nan
    got = simulated(source, schedule)(a, b)
    assert_same(got, native(source)(a, b))
    assert np.isfinite(got).mean() > 0.5


def attention(rows=16, scores=MMA, mix=MMA):
    """All the keys in one tile, so that no sum is rescaled."""
    columns = {name: int(name.partition("n")[2].partition("k")[0]) for name in (scores, mix)}
    placed = "\n".join(f'{name}.compute_at(O, iw)\n{name}.store_in("local")' for name in ("S_0", "Top", "E", "Total"))
    return f"""
S.inline()
io, i1 = O.split(i, {2 * rows})
iw, ii = O.split(i1, {rows})
O.bind(b, "blockIdx.y")
O.bind(io, "blockIdx.x")
O.bind(iw, "threadIdx.y")
O.distribute(ii, d)
{placed}
O_0.compute_at(O, iw)
jm, ji = S_0.split(j, {columns[scores]})
km, ki = S_0.split(d, 16)
S_0.reorder(km, jm, i, ji, ki)
S_0.unroll(jm)
S_0.tensorize(i, "{scores}")
Top.distribute(i, k)
E.distribute(i, j)
Total.distribute(i, k)
dm, di = O_0.split(d, {columns[mix]})
km, ki = O_0.split(k, 16)
O_0.reorder(km, dm, i, di, ki)
O_0.unroll(km)
O_0.unroll(dm)
O_0.tensorize(i, "{mix}")
"""


ATTENTION = example("attention_f16.op")


@pytest.mark.parametrize("keys", ["range(L)", "range(i + 1)"])
def test_scores_pass_through_a_softmax_into_the_next_product_in_registers(keys):
    source = ATTENTION.replace("k in range(L)", f"k in {keys}")
    sizes, random = {"B": 2, "L": 43, "D": 20}, np.random.default_rng(0)
    arguments = {name: random.normal(size=(2, 43, 20)).astype(np.float16) for name in "QKV"}
    arguments["V"][0, 37, 2] = np.inf
    assert find_mismatch(parsed(source), sizes, arguments, simulated(source, attention(), sizes)(**arguments)) is None
    body = list(statements(lower_for_simulator(problem_of(source, sizes), attention()).run.body))
    assert {part.scope for part in body if isinstance(part, Allocate)} == {"local", "register"}
    assert {part.total.buffer.name for part in body if isinstance(part, Product)} == {"S_0.acc", "O_0.acc"}


def test_a_tile_in_registers_starts_at_the_origin_though_its_first_row_and_column_are_never_needed():
    source, sizes = attention_source(keys="range(L) if k < i and k % 5"), {"T": 1, "M": 40, "L": 40, "D": 16}
    arrays = np.random.default_rng(0).normal(size=(3, 1, 40, 16)).astype(np.float16)
    got = simulated(source, attention_schedule(16, 16, 32), sizes)(*arrays)
    assert find_mismatch(parsed(source), sizes, dict(zip("QKV", arrays, strict=True)), got) is None


@pytest.mark.parametrize("steps", ["Y.distribute(ii)", "Y.distribute(ii, k)"])
def test_one_of_the_lanes_that_share_a_row_writes_it(steps):
    source = """
def best(A: f32[M, 21]) -> i64[M]:
    Y[i] = argmax(A[i, k] for k in range(21))
    return Y
"""
    a = whole_numbers((45, 21), np.float32, 0, 6)
    kernel = simulated(source, f'io, ii = Y.split(i, 32)\nY.bind(io, "blockIdx.x")\n{steps}')
    assert_same(kernel(a), a.argmax(1))


@pytest.mark.parametrize(
    ("source", "schedule", "cause"),
    [
        (product(dtype="f32"), TILES, "both f16 or both bf16"),
        (product("A[i, k] * B[k, j] * 2"), TILES, "both f16 or both bf16"),
        (product("A[i, k] * A[(i + j) % M, k]"), TILES, "stays the same along"),
        (product(loop="range(min(j + 1, K))"), TILES, "add the same terms"),
        (product(loop="range(K) if A[i, k] > 0"), TILES, "add the same terms"),
        (product(), tiles(instruction="mma_m8n8k4"), "there is no instruction"),
        (product(), f'C.tensorize(i, "{MMA}")', "takes 16 rows"),
        (product(), f'C.tensorize(j, "{MMA}")', "split and reorder"),
        (product(), TILES + "C.reorder(ji, ii)", "tensorize last"),
        (product(), TILES + "P = C.rfactor(ko)", "tensorize last"),
        (product(), tiles() + 'C.bind(jm, "threadIdx.x")', "already gives threadIdx.x"),
        (product(), tiles() + 'C.bind(jm, "vthread")', "no virtual threads"),
        (product(), tiles() + "C.vectorize(jm)", "no vector lanes"),
        (product(), TILES + 'C.bind(ko, "threadIdx.z")', "do not combine"),
        (product(), TILES + 'L = A.cache_read("local")\nL.compute_at(C, ii)', "part of one instruction"),
        (product(), "C.distribute(i, j)", "distribute the inner loop"),
        (product(), "C.distribute(k)", "rows are a spatial loop"),
        (ATTENTION, attention().replace("E.distribute(i, j)", "E.distribute(j, i)"), "another one holds"),
        (ATTENTION, attention().replace("Top.distribute(i, k)", ""), "another one holds"),
        (ATTENTION, attention() + "E.layout(b, j, i)", "remove its layout"),
        (ATTENTION, attention(mix="wgmma_m64n8k16"), "teams of different sizes"),
    ],
)
def test_refusals(source, schedule, cause):
    with pytest.raises(ScheduleError, match=cause) as raised:
        simulated(source, schedule, {"B": 1, "L": 32, "D": 16} if source is ATTENTION else {})
    assert raised.value.line


@pytest.mark.parametrize(
    ("target", "numerics", "instruction", "cause"),
    [
        ("cpu", "default", MMA, "is for GPUs"),
        ("cuda:sm_75", "default", MMA, "needs cuda:sm_80 or later"),
        ("cuda:sm_100", "default", "wgmma_m64n8k16", "needs cuda:sm_90 and no other"),
        ("cuda:sm_90", "fixed", MMA, "fixed numerics"),
    ],
)
def test_a_target_must_have_the_instruction(target, numerics, instruction, cause):
    problem = specialize(parsed(product()), {}, (), numerics)
    with pytest.raises(ScheduleError, match=cause):
        lower_to_text(problem, tiles(instruction=instruction), resolve_target(target))
