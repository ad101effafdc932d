"""Hand-written PTX. The tests of values run on a real GPU too, which holds the emulator to the hardware."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.gpu.bare import StatusError

REGISTERS = {2: "%h", 4: "%r", 8: "%d"}
FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
COUNTING = np.arange(64, dtype=np.uint32)


def evaluate(cuda, instruction, result_type, *operands):
    """One instruction on each element of its operands."""
    rows = np.zeros((len(operands[0]), 4), np.uint64)
    names, lines = [], []
    for number, operand in enumerate(operands):
        rows[:, number] = operand.view(f"u{operand.itemsize}")
        names.append(f"{REGISTERS[operand.itemsize]}{number + 1}")
        lines.append(f"ld.global.b{8 * operand.itemsize} {names[-1]}, [%in+{8 * number}];")
    size = np.dtype(result_type).itemsize
    lines.append(f"{instruction} {REGISTERS[size]}0, {', '.join(names)};")
    lines.append(f"st.global.b{8 * size} [%out], {REGISTERS[size]}0;")
    target = "sm_90" if "relu" in instruction else "sm_80" if "bf16" in instruction else "sm_75"
    return cuda.run("\n".join(lines), rows, target)[:, 0].astype(f"u{size}").view(result_type)


def nearest(exact, dtype):
    """Rounds a fraction to a float, with ties to even, by no float arithmetic."""
    limits = ml_dtypes.finfo(dtype)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, limits.minexp) - limits.nmant)
    rounded = round(exact / step) * step
    return float(rounded) if abs(rounded) <= float(limits.max) else np.inf if exact > 0 else -np.inf


def finite_floats(dtype, seed, count=512):
    """Half from all over the type's range, and half near 1, where sums round."""
    random, size = np.random.default_rng(seed), np.dtype(dtype).itemsize
    values = np.frombuffer(random.bytes(count * size), dtype).copy()
    values[::2] = random.uniform(-2, 2, count // 2).astype(dtype)
    with np.errstate(invalid="ignore"):
        values[~np.isfinite(values)] = 1
    return values


def fractions(values):
    return [Fraction(float(value)) for value in values]


@pytest.mark.parametrize("name", FLOATS)
def test_fma_rounds_once(cuda, name):
    a, b, c = (finite_floats(FLOATS[name], seed) for seed in range(3))
    # A product halfway between two floats, which a tiny addend must tip.
    digits = ml_dtypes.finfo(a.dtype).nmant
    a[:2], b[:2], c[:2] = 1 + 2.0**-digits, 1.5, ml_dtypes.finfo(a.dtype).smallest_subnormal
    c[1] = -c[1]
    exact = [x * y + z for x, y, z in zip(fractions(a), fractions(b), fractions(c), strict=True)]
    got = evaluate(cuda, f"fma.rn.{name}", a.dtype, a, b, c)
    assert got.astype(float).tolist() == [nearest(value, a.dtype) for value in exact]


@pytest.mark.parametrize(("to", "source"), [("f16", "f32"), ("bf16", "f32"), ("f16", "f64"), ("f32", "f64")])
def test_narrowing_rounds_to_nearest(cuda, to, source):
    values = finite_floats(FLOATS[source], 0)
    values[:6] = 65519.9, 65520, 2.0**-25, 2.0**-25 * 1.001, 1 + 2.0**-11, 1 + 2.0**-11 + 2.0**-40
    got = evaluate(cuda, f"cvt.rn.{to}.{source}", FLOATS[to], values)
    assert got.astype(float).tolist() == [nearest(value, FLOATS[to]) for value in fractions(values)]


@pytest.mark.parametrize(
    ("instruction", "operands", "expected"),
    [
        ("cvt.rzi.s32.f32", [np.float32([np.nan, 3e9, -3e9, -2.9])], np.int32([0, 2**31 - 1, -(2**31), -2])),
        ("cvt.rzi.s64.f32", [np.float32([np.nan, 1e30])], np.int64([-(2**63), 2**63 - 1])),
        ("cvt.rzi.u16.f32", [np.float32([-1, 7e4])], np.uint16([0, 65535])),
        ("cvt.rni.f32.f32", [np.float32([0.5, 1.5, -0.25])], np.float32([0, 2, -0.0])),
        ("cvt.rz.f16.f32", [np.float32([1e9, -1.0009])], np.float16([65504, -1])),
        ("cvt.rn.f32.s64", [np.int64([2**60 + 2**36 + 1])], np.float32([2**60 + 2**37])),
        ("cvt.f32.f16", [np.float16([6e-8, -np.inf])], np.float32([2**-24, -np.inf])),
        ("cvt.s32.s8", [np.int32([0x180])], np.int32([-128])),
        ("min.f32", [np.float32([np.nan, 0, 2]), np.float32([1, -0.0, 3])], np.float32([1, -0.0, 2])),
        ("copysign.f32", [np.float32([-1]), np.float32([5])], np.float32([-5])),
        ("add.rn.f16x2", [np.uint32([0x3C00_4000]), np.uint32([0x3C00_4000])], np.uint32([0x4000_4400])),
        ("mul.hi.s64", [np.int64([-(2**62)]), np.int64([9])], np.int64([-3])),
        ("mul.hi.u64", [np.uint64([2**64 - 1])] * 2, np.uint64([2**64 - 2])),
        ("mul.wide.s32", [np.int32([-(2**31)]), np.int32([3])], np.int64([-3 * 2**31])),
        ("div.s32", [np.int32([-7]), np.int32([2])], np.int32([-3])),
        ("rem.s16", [np.int16([-7]), np.int16([2])], np.int16([-1])),
        ("max.u32", [np.uint32([2**31]), np.uint32([1])], np.uint32([2**31])),
        ("min.relu.s32", [np.int32([-3, 4]), np.int32([2, 7])], np.int32([0, 4])),
        ("shr.s32", [np.int32([-8, -8]), np.uint32([1, 99])], np.int32([-4, -1])),
        ("shl.b64", [np.int64([1, 1]), np.uint32([40, 64])], np.int64([2**40, 0])),
        ("bfe.s32", [np.int32([0xF00]), np.uint32([8]), np.uint32([4])], np.int32([-1])),
        ("prmt.b32", [np.uint32([0x80_02_01_00]), np.uint32([0x0504]), np.uint32([0xB35])], np.uint32([0xFF_80_05])),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corners_of_instructions(cuda, instruction, operands, expected):
    got = evaluate(cuda, instruction, expected.dtype, *operands)
    assert got.tobytes() == expected.tobytes(), got


@pytest.mark.parametrize(
    ("shuffle", "source"),
    [
        ("bfly.b32 %r1, %thread, 5, 31", COUNTING ^ 5),
        ("down.b32 %r1, %thread, 3, 31", np.where(COUNTING % 32 < 29, COUNTING + 3, COUNTING)),
        ("up.b32 %r1, %thread, 2, 0x1800", np.where(COUNTING % 8 >= 2, COUNTING - 2, COUNTING)),
        ("idx.b32 %r1, %thread, 1, 0x181F", COUNTING // 8 * 8 + 1),
    ],
    ids=["butterfly", "down", "up in eights", "indexed in eights"],
)
def test_shuffles(cuda, shuffle, source):
    assert cuda.run(f"shfl.sync.{shuffle}, -1; st.global.b32 [%out], %r1;", COUNTING).tolist() == source.tolist()


def test_a_loop_whose_length_differs_by_thread(cuda):
    body = """mov.u32 %r1, 0; mov.u32 %r2, 0;
    again: add.s32 %r1, %r1, %r2; add.s32 %r2, %r2, 1; setp.gt.u32 %p1, %r2, %thread; @!%p1 bra again;
    st.global.b32 [%out], %r1;"""
    assert cuda.run(body, COUNTING).tolist() == COUNTING.cumsum().tolist()


WRITE_MINE = "st.shared.b32 [%mine], %thread;"
COPY_MINE = "cp.async.ca.shared.global [%mine], [%in], 4; cp.async.commit_group;"
READ_MINE = "ld.shared.b32 %r1, [%mine]; st.global.b32 [%out], %r1;"
READ_MIRROR = "mad.lo.s32 %r2, %thread, -8, %mine; ld.shared.b32 %r1, [%r2+252]; st.global.b32 [%out], %r1;"


@pytest.mark.parametrize("fill", [WRITE_MINE, f"{COPY_MINE} cp.async.commit_group; cp.async.wait_group 1;"])
def test_threads_share_memory_across_a_barrier(cuda, fill):
    target = "sm_80" if "async" in fill else "sm_75"
    assert cuda.run(f"{fill} bar.sync 0; {READ_MIRROR}", COUNTING, target).tolist() == COUNTING[::-1].tolist()


def test_threads_share_memory_across_a_named_barrier(cuda):
    assert cuda.run(f"{WRITE_MINE} bar.sync 3, 64; {READ_MIRROR}", COUNTING).tolist() == COUNTING[::-1].tolist()


def test_an_asynchronous_copy_fills_the_rest_with_zeros(cuda):
    body = f"cp.async.ca.shared.global [%mine], [%in], 4, 1; cp.async.wait_all; {READ_MINE}"
    assert cuda.run(body, COUNTING + 0x700, "sm_80").tolist() == COUNTING.tolist()


def test_shared_memory_starts_as_nan(cuda, mock_gpu):
    assert np.isnan(cuda.run(READ_MINE, np.zeros(4, np.float32))).all()


@pytest.mark.parametrize(
    ("body", "status", "complaint"),
    [
        ("ld.global.b32 %r1, [%in+4];", "ILLEGAL_ADDRESS", "out of bounds, in thread (63, 0, 0)"),
        ("st.global.b32 [%out+-4], 0;", "ILLEGAL_ADDRESS", "a write of 4 bytes at global"),
        ("st.shared.b32 [%mine+4], 0;", "ILLEGAL_ADDRESS", "at shared"),
        (".local .b32 few[2]; st.local.b32 [few+8], 0;", "ILLEGAL_ADDRESS", "at local"),
        ("ld.global.v2.b32 {%r1, %r2}, [%in];", "MISALIGNED_ADDRESS", "thread (1, 0, 0)"),
        ("setp.lt.u32 %p1, %thread, 40; @%p1 bar.sync 0;", "LAUNCH_FAILED", "divergent barrier: thread 40"),
        (
            "setp.eq.u32 %p1, %thread, 7; @%p1 ret; shfl.sync.bfly.b32 %r1, %thread, 1, 31, -1;",
            "LAUNCH_FAILED",
            "lane 7, which is absent",
        ),
        ("shfl.sync.bfly.b32 %r1, %thread, 1, 31, 0xFFFF;", "LAUNCH_FAILED", "not in its own member mask"),
        (
            "setp.eq.u32 %p1, %thread, 7; @%p1 shfl.sync.idx.b32 %r1, %thread, 1, 31, -1; bar.sync 0;",
            "LAUNCH_FAILED",
            "divergent warp",
        ),
        (f"{WRITE_MINE} {READ_MIRROR}", "LAUNCH_FAILED", "a race"),
        (f"{WRITE_MINE} bar.warp.sync -1; {READ_MIRROR}", "LAUNCH_FAILED", "a race"),
        (f"{WRITE_MINE} bar.sync 0; {READ_MIRROR} {WRITE_MINE}", "LAUNCH_FAILED", "a race"),
        (f"{COPY_MINE} cp.async.wait_group 1; {READ_MINE}", "LAUNCH_FAILED", "nothing has waited"),
        (f"{COPY_MINE} bar.sync 0; cp.async.wait_group 0; {READ_MIRROR}", "LAUNCH_FAILED", "shared byte"),
        ("ld.param.u64 %d1, [second]; st.global.b32 [%d1], %thread;", "LAUNCH_FAILED", "a race on global byte 0"),
        ("st.global.b32 [%out], 1; ld.global.nc.b32 %r1, [%out];", "LAUNCH_FAILED", "non-coherent"),
        ("bar.sync 1, 96;", "LAUNCH_FAILED", "a deadlock: too few threads"),
        (f"{WRITE_MINE} bar.sync 1, 32; {READ_MIRROR}", "LAUNCH_FAILED", "a race"),
        (f"{WRITE_MINE} bar.arrive 1, 64; {READ_MIRROR}", "LAUNCH_FAILED", "a race"),
        ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [%mine];", "MISALIGNED_ADDRESS", "thread (1, 0, 0)"),
        (
            "setp.ne.u32 %p1, %thread, 7; @%p1 ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r1}, [dynamic];",
            "LAUNCH_FAILED",
            "all 32 lanes must come here",
        ),
        ("frobnicate.b32 %r1;", "INVALID_PTX", "line 15 of the PTX: the emulator does not know this instruction"),
        ("add.rz.f32 %r1, %r1, %r1;", "INVALID_PTX", "does not know .rz"),
        ("bra nowhere;", "INVALID_PTX", "unknown name nowhere"),
    ],
)
def test_faults_are_reported(cuda, mock_gpu, body, status, complaint):
    with pytest.raises(StatusError, match=status):
        cuda.run(body, COUNTING, "sm_80")
    assert complaint in mock_gpu.complaint
