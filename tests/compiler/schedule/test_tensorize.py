"""`tensorize` gives the sums that plain loops give, uses the instruction, and refuses what that cannot compute."""

import re

import numpy as np
import pytest

from loopwright_compiler import lower_to_assembly
from loopwright_runtime.errors import ScheduleError
from loopwright_runtime.target import AARCH64, X86_64_V3, X86_64_V4, Target
from tests.compiler.support import assert_same, either_way, native, nest, problem_of

TYPES = {"i8": np.int8, "u8": np.uint8, "i16": np.int16}

TILE = """
io, ii = C.split(i, 2)
jo, ji = C.split(j, 16)
ko, ki = C.split(k, 2)
C.reorder(io, jo, ko, ii, ji, ki)
C.unroll(ii)
"""
TENSORIZED = TILE + 'C.tensorize(ji, "dot2_i16")\n'
PACKED = """
Packed = B.cache_read("global")
panel, column = Packed.split(i1, 16)
pair, half = Packed.split(i0, 2)
Packed.layout(panel, pair, column, half)
Packed.precompute()
"""
CACHE = 'W = C.cache_write("local")\nW.compute_at(C, jo)\n'


def matmul(left="i8", right="i8", body="sum(i32(A[i, k]) * B[k, j] for k in range(K))", result="i32"):
    return f"""def matmul(A: {left}[M, K], B: {right}[K, N]) -> {result}[M, N]:
        C[i, j] = {body}
        return C
    """


def operands(rows, terms, columns, left="i8", right="i8"):
    """They span their types, so that a wrong extension or a saturated sum shows."""
    random = np.random.default_rng(0)
    return [
        random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
        for dtype, shape in ((TYPES[left], (rows, terms)), (TYPES[right], (terms, columns)))
    ]


def product(a, b):
    return (a.astype(np.int64) @ b.astype(np.int64)).astype(np.int32)


@either_way
@pytest.mark.parametrize(("left", "right"), [("i8", "i8"), ("u8", "i8"), ("u8", "u8"), ("i16", "u8"), ("i16", "i16")])
def test_every_narrow_type_is_widened_with_its_own_sign(build, left, right):
    a, b = operands(3, 7, 19, left, right)
    assert_same(build(matmul(left, right), TENSORIZED, {"M": 3, "K": 7, "N": 19})(a, b), product(a, b))


@either_way
def test_the_one_pair_that_passes_32_bits_wraps(build):
    a, b = np.full((2, 2), -(2**15), np.int16), np.full((2, 16), -(2**15), np.int16)
    kernel = build(matmul("i16", "i16"), TENSORIZED, {"M": 2, "K": 2, "N": 16})
    assert_same(kernel(a, b), np.full((2, 16), -(2**31), np.int32))


@either_way
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 0, 3), (2, 1, 16), (1, 2, 3), (3, 5, 33)])
def test_fixed_sizes_need_not_fill_a_pair_or_a_vector(build, shape):
    a, b = operands(*shape)
    assert_same(build(matmul(), TENSORIZED, dict(zip("MKN", shape, strict=True)))(a, b), product(a, b))


@either_way
@pytest.mark.parametrize(
    "schedule",
    [
        pytest.param(TENSORIZED, id="alone"),
        pytest.param(TENSORIZED + PACKED, id="packed"),
        pytest.param(TENSORIZED + CACHE, id="then cache_write"),
        pytest.param(TILE + CACHE + 'W.tensorize(ji, "dot2_i16")', id="after cache_write"),
        pytest.param(TENSORIZED + "kc, kr = C.split(ko, 2)\nC.reorder(kc, io, jo)", id="in passes"),
        pytest.param(TENSORIZED + "part, kr = C.split(ko, nparts=2)\nP = C.rfactor(part)", id="then rfactor"),
    ],
)
def test_symbolic_sizes_with_other_steps(build, schedule):
    kernel = build(matmul("u8", "i8"), schedule, constant=["B"])
    for shape in [(4, 8, 32), (3, 7, 19), (1, 1, 1), (2, 0, 5)]:
        a, b = operands(*shape, "u8", "i8")
        assert_same(kernel(a, b), product(a, b))


@either_way
@pytest.mark.parametrize(
    ("loop", "counts"),
    [
        ("range(K) if k % 3 != 1", lambda i, k, j, b: k % 3 != 1),
        ("range(K) if B[k, j] > 0", lambda i, k, j, b: b > 0),
        ("range(min(j, K))", lambda i, k, j, b: k < j),
        ("range(i, K, 2)", lambda i, k, j, b: (k >= i) & ((k - i) % 2 == 0)),
    ],
)
def test_a_term_that_does_not_count_leaves_the_other_of_its_pair(build, loop, counts):
    a, b = operands(3, 7, 19)
    terms = a.astype(np.int32)[:, :, None] * b * counts(*np.ogrid[:3, :7, :19], b)
    kernel = build(matmul(body=f"sum(i32(A[i, k]) * B[k, j] for k in {loop})"), TENSORIZED, {"M": 3, "K": 7, "N": 19})
    assert_same(kernel(a, b), terms.sum(axis=1, dtype=np.int32))


@either_way
def test_pairs_may_cross_the_rows_of_a_padded_window(build):
    source = """def filtered(A: u8[H, W], F: i8[3, 3]) -> i32[H, W]:
        P = pad(A, 0)
        C[y, x] = sum(i32(P[y + r - 1, x + s - 1]) * F[r, s] for r in range(3) for s in range(3))
        return C
    """
    schedule = """
        P.inline()
        tap = C.fuse(r, s)
        pair, half = C.split(tap, 2)
        C.reorder(pair, x, half)
        C.tensorize(x, "dot2_i16")
    """
    a, f = operands(4, 11, 1, "u8")[0], operands(3, 3, 1)[0]
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(a.astype(np.int32), 1), (3, 3))
    kernel = build(source, schedule)
    assert_same(kernel(a, f), (windows * f).sum(axis=(2, 3), dtype=np.int32))


def test_a_bound_kernel_multiplies_by_its_packed_constant():
    a, b = operands(5, 9, 21)
    kernel = native(matmul(), TENSORIZED + PACKED, {"M": 5, "K": 9, "N": 21}, ["B"])
    assert_same(kernel.bind(B=b)(a), product(a, b))


@pytest.mark.parametrize("schedule", [TENSORIZED, TENSORIZED + PACKED, TENSORIZED + CACHE])
@pytest.mark.parametrize(
    ("isa", "instruction"),
    [(X86_64_V3, r"vpmaddwd\s.*%ymm"), (X86_64_V4, r"(vpmaddwd|vpdpwssd)\s.*%zmm"), (AARCH64, r"\bsm(ull|lal)")],
    ids=lambda value: getattr(value, "name", ""),
)
def test_the_code_has_the_instruction(isa, instruction, schedule):
    problem = problem_of(matmul(), {"M": 4, "K": 64, "N": 32}, ["B"])
    assembly = lower_to_assembly(problem, schedule, Target(isa, threads=1))
    assert re.search(instruction, assembly)
    assert "pmulld" not in assembly


@pytest.mark.parametrize(
    "source",
    [
        matmul("i32", "i8"),
        matmul("f32", "f32", "sum(A[i, k] * B[k, j] for k in range(K))", "f32"),
        matmul(body="sum(A[i, k] * B[k, j] for k in range(K))"),
        matmul(body="sum(i64(A[i, k]) * B[k, j] for k in range(K))", result="i64"),
        matmul(body="sum(i32(u16(A[i, k])) * B[k, j] for k in range(K))"),
        matmul(body="sum(i32(A[i, k]) + B[k, j] for k in range(K))"),
        matmul(body="max(i32(A[i, k]) * B[k, j] for k in range(K))"),
    ],
    ids=["wide operand", "floats", "product that wraps", "wide sum", "u16", "no product", "no sum"],
)
def test_another_computation_is_refused(source):
    with pytest.raises(ScheduleError, match=r"computes sum\(i32\(a\) \* i32\(b\).*use vectorize") as refusal:
        nest(source, TENSORIZED)
    assert refusal.value.line == len(TENSORIZED.splitlines())


PAIRS = "ko, ki = C.split(k, 2); C.reorder(ko, j, ki); "
DOT = 'C.tensorize(j, "dot2_i16")'


@pytest.mark.parametrize(
    ("steps", "line", "cause", "remedy"),
    [
        (PAIRS + 'C.tensorize(j, "dot4")', 3, "there is no instruction 'dot4'", "dot2_i16"),
        (PAIRS + 'C.tensorize(i, "dot2_i16")', 3, "inward are i, ko, j, ki", "reorder"),
        (PAIRS + 'C.tensorize(ki, "dot2_i16")', 3, "a spatial loop around a reduction loop", "reorder"),
        (DOT, 1, "k may have more steps", "split it by 2"),
        ("ko, ki = C.split(k, 3); C.reorder(ko, j, ki); " + DOT, 3, "ki may have more steps", "split it by 2"),
        (PAIRS + "C.vectorize(i); " + DOT, 4, "has one vector loop", "unroll"),
        (PAIRS + DOT + "; C.reorder(j, ko)", 3, "a later step breaks up the loops", "tensorize last"),
        (PAIRS + DOT + "; a, b = C.split(ki, 2)", 4, "line 3 applies tensorize", "before that step"),
        (PAIRS + DOT + '; R = A.cache_read("local"); R.compute_at(C, ki)', 5, "one instruction", "further out"),
    ],
)
def test_other_loops_are_refused(steps, line, cause, remedy):
    with pytest.raises(ScheduleError) as refusal:
        nest(matmul(), steps.replace("; ", "\n"))
    assert refusal.value.line == line
    assert cause in refusal.value.cause
    assert remedy in refusal.value.cause


WIDENED = 'Wide = A.cache_read("global", dtype="i16")\n'


@either_way
@pytest.mark.parametrize("copies", ["", WIDENED, WIDENED + PACKED.replace('"global"', '"global", dtype="i16"')])
def test_zero_points_and_widened_copies_keep_the_instruction(build, copies):
    source = matmul("u8", "i8", "sum((i32(A[i, k]) - 128) * (3 + i32(B[k, j])) for k in range(K))")
    sizes, (a, b) = {"M": 3, "K": 7, "N": 19}, operands(3, 7, 19, "u8", "i8")
    expected = product(a.astype(np.int32) - 128, b.astype(np.int32) + 3)
    assert_same(build(source, copies + TENSORIZED, sizes, ["B"])(a, b), expected)


def test_a_difference_that_may_pass_16_bits_is_refused():
    with pytest.raises(ScheduleError, match="fit in i16"):
        nest(matmul("i16", "i8", "sum((i32(A[i, k]) - 1) * i32(B[k, j]) for k in range(K))"), TENSORIZED)


@pytest.mark.parametrize("dtype", ["i8", "f32", "word"])
def test_a_copy_may_not_lose_values(dtype):
    with pytest.raises(ScheduleError, match='for u8 use "u8", "i16", "u16"'):
        nest(matmul("u8"), f'Wide = A.cache_read("global", dtype="{dtype}")')
