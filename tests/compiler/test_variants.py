"""Ranges of sizes, and schedules with a variant for each part of them."""

import ctypes
import itertools
import random
import re
import struct

import numpy as np
import pytest

import loopwright as lw
from loopwright_compiler import compile_kernel, translate_schedule
from loopwright_compiler.language import canonical_source
from loopwright_compiler.schedule.variants import holds, share_out
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.host import host_target
from loopwright_runtime.native import NativeProgram
from tests.client.support import code_blocks
from tests.compiler.support import (
    assert_same,
    either_way,
    native,
    nest,
    parsed,
    problem_of,
    whole_numbers,
)

PRODUCT = """
def product(X: f32[M, K], W: f32[N, K], scale: f32 = 2) -> f32[M, N]:
    S[i, j] = sum(X[i, k] * W[j, k] for k in range(K))
    Y[i, j] = scale * S[i, j]
    return Y
"""


def packed(width, name="P", rows=1):
    return f"""
    io, ii = S.split(i, {rows})
    {name} = W.cache_read("global", readers=[S])
    {name}.precompute()
    {name}_panel, lane = {name}.split(i0, {width})
    {name}.layout({name}_panel, i1, lane)
"""


THREE = f"if M == 1:{packed(4)}elif M <= 6:{packed(8)}else:{packed(4, 'Other', rows=3)}"
SIZES = {"M": (1, 12), "N": 16, "K": 5}


def program_of(source, schedule, sizes, constant=()):
    return NativeProgram(compile_kernel(problem_of(source, sizes, constant), schedule, host_target(threads=1)))


@either_way
@pytest.mark.parametrize("sizes", [SIZES, {"M": (0, 12)}, {}])
def test_one_bound_kernel_is_right_at_every_size(build, sizes):
    w = whole_numbers((16, 5), np.float32)
    layer = build(PRODUCT, THREE, sizes, ["W"]).bind(W=w)
    for rows in (1, 12, 2, 6, 7, 8, *([] if sizes is SIZES else [0])):
        x = whole_numbers((rows, 5), np.float32, seed=rows)
        assert_same(layer(x, 3), 3 * (x @ w.T))


def test_each_call_runs_its_own_variant():
    """Only the variant with a stage at the root needs a workspace."""
    schedule = "if 3 <= M < 6 and K > 2:\n    pass\nelse:\n    S.compute_at(Y, j)"
    program = program_of(PRODUCT, schedule, {"M": (1, 9), "K": (1, 4), "N": 4096})
    needing = {
        point for point in itertools.product(range(1, 10), range(1, 5)) if program.with_sizes(point).workspace_bytes
    }
    assert needing == set(itertools.product((3, 4, 5), (3, 4)))


@pytest.mark.parametrize("schedule", ["", THREE])
@pytest.mark.parametrize("rows", [0, 13, -1, 2**40])
def test_a_call_outside_the_range_gives_a_status_and_touches_nothing(schedule, rows):
    program = program_of(PRODUCT, schedule, SIZES, ["W"])
    arguments, details = struct.pack("5q", rows, 0, 0, 0, 0), (ctypes.c_int64 * 3)()  # Every pointer is null.
    status = program.shapes(arguments, None, details)
    assert f"M is {rows}, but this kernel serves M from 1 to 12" in str(program.error(status, list(details)))
    assert program.run(arguments, None, None, None) == status


def test_a_call_outside_the_range_is_a_clear_error_in_python():
    with pytest.raises(ValueError, match=r"M.13, but this kernel serves M from 1 to 12"):
        native(PRODUCT, THREE, SIZES, ["W"])(np.ones((13, 5), np.float32), np.ones((16, 5), np.float32))


def test_variants_that_pack_alike_share_the_copy_whatever_they_call_it():
    program = program_of(PRODUCT, THREE, SIZES, ["W"])
    assert program.manifest.prepare_sizes == ()
    assert {program.prepared_bytes(struct.pack("q", rows)) for rows in (0, 1, 12)} == {2 * 16 * 5 * 4}


def test_a_variant_shares_one_constant_and_keeps_its_own_of_another():
    source = """
def two(X: f32[M], A: f32[16, 16], B: f32[16, 16]) -> f32[M, 16, 16]:
    Both[j, k] = A[j, k] + 1
    Next[j, k] = Both[j, k] * B[j, k]
    Y[i, j, k] = X[i] * Next[j, k] + Both[k, j]
    return Y
"""
    both = "\n    Both.precompute()\n    Next.precompute()\n"
    schedule = f"if M < 3:{both}elif M < 5:{both}    Next.layout(k, j)\nelse:{both}    Both.layout(k, j)"
    assert program_of(source, schedule, {"M": (1, 6)}, ["A", "B"]).prepared_bytes(b"\0" * 8) == 5 * 16 * 16 * 4
    a, b = (whole_numbers((16, 16), np.float32, seed=seed) for seed in (1, 2))
    layer = native(source, schedule, {"M": (1, 6)}, ["A", "B"]).bind(A=a, B=b)
    for x in (whole_numbers(count, np.float32) for count in range(1, 7)):
        assert_same(layer(x), x[:, None, None] * ((a + 1) * b) + (a + 1).T)


POSITIONS = (
    "def add(X: f32[L], Table: f32[{}]) -> f32[L]:\n    T[i] = 2 * Table[i]\n    Y[i] = X[i] + T[i]\n    return Y"
)
PRECOMPUTED = "if L == 2:\n    T.precompute()\nelif L < 6:\n    T.precompute()\nelse:\n    T.precompute()"


@either_way
@pytest.mark.parametrize("schedule", [PRECOMPUTED, "T.precompute()"])
def test_preparing_depends_on_a_ranged_size_only_if_a_constants_shape_does(build, schedule):
    table = whole_numbers(9, np.float32)
    whole, cut = (build(POSITIONS.format(length), schedule, {"L": (1, 9)}, ["Table"]) for length in ("9", "L"))
    layer = whole.bind(Table=table)
    for length in (2, 9, 1, 5):
        x = whole_numbers(length, np.float32, seed=1)
        assert_same(layer(x), x + 2 * table[:length])
        assert_same(cut.bind(Table=table[:length])(x), x + 2 * table[:length])
    for length, needed in (("9", ()), ("L", ("L",))):
        assert program_of(POSITIONS.format(length), schedule, {"L": (1, 9)}, ["Table"]).manifest.prepare_sizes == needed


def test_a_variant_that_no_call_could_use_does_not_keep_the_others_from_being_prepared():
    source = PRODUCT.replace("    S[", "    assert K >= M\n    S[", 1)
    w, x = whole_numbers((16, 3), np.float32), whole_numbers((1, 3), np.float32)
    schedule = f"if M == 1:{packed(4)}else:{packed(8)}"
    assert_same(native(source, schedule, {"M": (1, 2)}, ["W"]).bind(W=w[:, :1])(x[:, :1]), 2 * x[:, :1] @ w[:, :1].T)


def test_a_variants_bounds_are_facts():
    schedule = "if M == 3:\n    Y.unroll(i)\nelif M <= 4:\n    Y.unroll(i)\nelse:\n    pass"
    assert "unrolled for i in range(3)" in nest(PRODUCT, schedule, SIZES)
    with pytest.raises(lw.ScheduleError):
        nest(PRODUCT, "Y.unroll(i)")
    table = POSITIONS.format(9)
    proofs = [[need for need in problem_of(table, s).pipeline.requirements if need.buffer] for s in ({"L": (1, 9)}, {})]
    assert list(map(len, proofs)) == [0, 1]


@either_way
def test_sizes_that_break_an_assertion_fail_as_they_would_without_a_range(build):
    source = PRODUCT.replace("    S[", "    assert M % 4 == 0\n    S[", 1)
    kernel, w = build(source, THREE, {**SIZES, "M": (1, 11)}, ["W"]), whole_numbers((16, 5), np.float32)
    for rows in (1, 2, 4, 7, 8):
        x = whole_numbers((rows, 5), np.float32)
        if rows % 4:
            with pytest.raises(lw.OperatorError, match=f"M % 4 == 0 fails for M = {rows}"):
                kernel.bind(W=w)(x)
        else:
            assert_same(kernel.bind(W=w)(x), 2 * x @ w.T)
    assert problem_of(source, {**SIZES, "M": (1, 11)}).largest.sizes["M"] == 8
    with pytest.raises(lw.OperatorError, match="M % 4 == 0 fails"):
        _ = problem_of(source, {**SIZES, "M": (5, 7)}).largest


@either_way
def test_a_bad_index_names_its_read_in_every_variant(build):
    source = """
def pick(Ids: i32[M], A: f32[M], B: f32[3]) -> f32[M]:
    Y[i] = A[Ids[i]] + B[Ids[i]]
    return Y
"""
    kernel = build(source, "if M == 2:\n    pass\nelse:\n    Y.vectorize(i)", {"M": (1, 8)})
    for count, index, read in ((2, 2, "A"), (8, 5, "B"), (1, 1, "A")):
        with pytest.raises(IndexError, match=rf"{read}\[Ids\[i\]\]"):
            kernel(np.full(count, index, np.int32), np.ones(count, np.float32), np.ones(3, np.float32))


def test_the_largest_problem_is_the_one_that_costs_most():
    source = "def thin(X: f32[N], S: size) -> f32[N // S]:\n    assert S > 0\n    Y[i] = X[i * S]\n    return Y"
    assert problem_of(source, {"N": (8, 99), "S": (0, 8)}).largest.sizes == {"N": 99, "S": 1}
    with pytest.raises(lw.OperatorError, match=r"2\*\*48"):
        _ = problem_of(PRODUCT, {**SIZES, "M": (1, 10**15)}).largest


def test_a_schedule_with_variants_serves_fixed_sizes_with_the_code_of_its_branch():
    fixed = problem_of(PRODUCT, {**SIZES, "M": 5}, ["W"])
    objects = [compile_kernel(fixed, text, host_target()).object_code for text in (THREE, packed(8))]
    assert objects[0] == objects[1]


def test_the_schedule_reproduces_the_artifact_in_other_names_too():
    origin, canonical = parsed(PRODUCT), parsed(canonical_source(PRODUCT))
    theirs = translate_schedule(THREE, origin, canonical)
    assert "S." not in theirs
    first = compile_kernel(problem_of(PRODUCT, SIZES, ["W"]), THREE, host_target())
    for source, text in ((canonical.source, theirs), (PRODUCT, translate_schedule(theirs, canonical, origin))):
        assert compile_kernel(problem_of(source, SIZES, ["W"]), text, host_target()).object_code == first.object_code
    assert Artifact.from_bytes(first.to_bytes()).manifest == first.manifest
    assert (first.manifest.size_ranges, first.manifest.fixed_sizes) == ({"M": (1, 12)}, {"K": 5, "N": 16})


def test_a_stray_pass_does_not_change_a_translation():
    origin, canonical = parsed(PRODUCT), parsed(canonical_source(PRODUCT))
    steps = ["if M == 1:", '    C = S.cache_write("local")', "    C.unroll(j)", "else:", "    pass", ""]
    plain, padded = (
        translate_schedule("\n".join(lines), origin, canonical)
        for lines in (steps, [*steps[:2], "    pass", *steps[2:]])
    )
    assert padded.replace("    pass\n", "", 1) == plain


@pytest.mark.parametrize(
    ("schedule", "line", "words"),
    [
        ("if M == 1:\n    pass", 1, "no variant serves 2 <= M <= 12; end the schedule with an else"),
        ("if Q == 1:\n    pass\nelse:\n    pass", 1, "no size Q; its sizes are: M, K, N"),
        ("if M != 1:\n    pass", 1, "compares sizes with whole numbers"),
        ("if M < 2 or M > 4:\n    pass", 1, "compares sizes with whole numbers"),
        ("if M < N:\n    pass", 1, "compares sizes with whole numbers"),
        ("Y.parallel(i)\nif M < 2:\n    pass", 2, "one chain"),
        ("if M < 2:\n    if N < 2:\n        pass", 2, "cannot be nested"),
        ("if M < 2:\n    pass\nelse:\n    Y.parallel(q)", 4, "no loop q"),
        ("el".join(f"if M == {n}:\n    pass\n" for n in range(17)), 33, "at most 16 variants"),
    ],
)
def test_a_bad_chain_is_refused_at_its_line(schedule, line, words):
    with pytest.raises(lw.ScheduleError, match=re.escape(words)) as raised:
        nest(PRODUCT, schedule, SIZES)
    assert raised.value.line == line


def test_a_chain_reads_the_same_however_the_file_was_saved():
    saved = "\ufeff" + THREE.replace("    ", "\t").replace("\n", " \r\n")
    assert nest(PRODUCT, saved, SIZES, ["W"]) == nest(PRODUCT, THREE, SIZES, ["W"])


def test_too_many_ranges_are_refused():
    with pytest.raises(lw.OperatorError, match="the limit is 4"):
        problem_of(
            "def f(X: f32[A, B, C, D, E]) -> f32[A]:\n    Y[i] = 1.0\n    return Y", dict.fromkeys("ABCDE", "1..2")
        )


def test_narrowed_bounds_send_every_size_where_the_conditions_do():
    draw, whole = random.Random(0), {"A": (1, 6), "B": (0, 5)}
    for _ in range(200):
        conditions = [
            {n: (draw.randint(0, 4), draw.randint(2, 7)) for n in whole if draw.random() < 0.7} for _ in "123"
        ]
        shares, left = share_out(whole, conditions)
        for a, b in itertools.product(range(1, 7), range(6)):
            point = {"A": a, "B": b}
            wanted = next((place for place, bounds in enumerate(conditions) if holds(bounds, point)), None)
            assert next((place for place, box in enumerate(shares) if box and holds(box, point)), None) == wanted
            assert sum(holds(box, point) for box in left) == (wanted is None)


def test_the_samples_in_the_manual_run(capsys):
    exec("".join(code_blocks("docs/ranges.md", "python")), {})
    assert "if M == 1:" in capsys.readouterr().out
