import pytest

from loopwright_compiler import specialize
from loopwright_compiler.language import parse_operator
from loopwright_compiler.recomputation import find_recomputation
from loopwright_compiler.simulator import MACHINE
from tests.compiler.simulator.support import EXAMPLES, example

BLUR = """
def blur(A: f32[H + 2, W + 2]) -> f32[H, W]:
    T[a, b] = exp(A[a, b])
    Y[y, x] = sum(T[y + i, x + j] for i in range(3) for j in range(3))
    return Y
"""
SHARES = """
def shares(A: f32[M, N]) -> f32[M, N]:
    Total[r] = sum(A[r, k] for k in range(N))
    Y[i, j] = A[i, j] / Total[i]
    return Y
"""


def found(source, schedule, sizes=None, **options):
    problem = specialize(parse_operator(source), sizes or {})
    return {each.stage: each for each in find_recomputation(problem, schedule, MACHINE, **options)}


def times(source, schedule, sizes):
    return {name: each.times for name, each in found(source, schedule, sizes, threshold=0).items()}


def test_the_warning_says_how_much_at_which_sizes_and_what_would_help():
    warning = found(example("resample.op"), example("resample.cpu.schedule"))["F0"]
    assert warning.times > 100_000
    assert warning.position.line == 6
    assert "times over (at H=256, W=256, OH=256, OW=256); compute it further out than" in warning.message


@pytest.mark.parametrize("name", sorted(p.name for p in EXAMPLES.glob("*.schedule") if "resample" not in p.name))
def test_sound_schedules_compute_each_stage_once(name):
    source = example(f"{name.partition('.')[0]}.op")
    sizes = {"D": 64, "L": 4096} if name.startswith("attention_f16") else {}
    assert not found(source, example(name), sizes)
    counts = times(source, example(name), sizes)
    assert counts == pytest.approx(dict.fromkeys(counts, 1), rel=0.1)
    assert counts


def test_an_operands_tile_is_reported_only_if_filling_it_is_costly():
    source, schedule = example("matmul_f16.op"), example("matmul_f16.cuda.schedule")
    sizes = dict.fromkeys("MNK", 4096)
    assert not found(source, schedule, sizes)
    costly = source.replace("A[i, k]", "f16(exp(A[i, k]))")
    assert list(found(costly, schedule, sizes)) == ["AS"]


@pytest.mark.parametrize(("size", "error"), [(10, 1e-9), (100_000, 0.02)])
@pytest.mark.parametrize(
    ("schedule", "points"),
    [
        ("", lambda n: (n + 2) ** 2),
        ("T.compute_at(Y, y)", lambda n: 3 * n * (n + 2)),
        ("T.compute_at(Y, x)", lambda n: 9 * n * n),
        ("T.compute_at(Y, j)", lambda n: 9 * n * n),
        ("T.inline()", lambda n: 9 * n * n),
        ("T.compute_at(Y, y)\nT.store_root()", lambda n: (n + 2) ** 2),
        ("o, i2 = Y.split(y, 5)\nT.compute_at(Y, o)\nT.vectorize(b)", lambda n: n // 5 * 7 * (n + 2)),
    ],
)
def test_counts(schedule, points, size, error):
    expected = {"T": points(size) / (size + 2) ** 2, "Y": 1}
    assert times(BLUR, schedule, {"H": size, "W": size}) == pytest.approx(expected, rel=error)


def test_threads_that_share_a_reduction_compute_it_once():
    on_gpu = 'Y.bind(i, "blockIdx.x")\nY.bind(j, "threadIdx.x")\n'
    together = on_gpu + 'Total.compute_at(Y, i)\nTotal.store_in("local")\nTotal.bind(k, "threadIdx.x")'
    assert times(SHARES, together, {"M": 9, "N": 64})["Total"] == pytest.approx(1)
    assert "64 times over;" in found(SHARES, on_gpu + "Total.compute_at(Y, j)", {"M": 9, "N": 64})["Total"].message


def test_only_costly_inlined_stages_are_reported():
    assert "inlining repeats it" in found(SHARES, "Total.inline()")["Total"].message
    assert not found(BLUR.replace("exp(A[a, b])", "A[a, b] + 1"), "T.inline()")


def test_assumed_sizes_meet_the_operators_conditions():
    source = SHARES.replace("    Total[r]", "    assert N < M\n    Total[r]")
    warning = found(source, "Total.compute_at(Y, j)")["Total"]
    assert warning.times == pytest.approx(warning.assumed["N"])
    assert warning.assumed["N"] < warning.assumed["M"]


def test_an_empty_result_and_bounds_from_data():
    assert not found(SHARES, "Total.compute_at(Y, j)", {"M": 0, "N": 64})
    source = SHARES.replace("A: f32[M, N]", "A: f32[M, N], L: i32[M]").replace("range(N)", "range(L[r])")
    assert times(source, "Total.compute_at(Y, j)", {"M": 4, "N": 64})["Total"] == pytest.approx(64)
