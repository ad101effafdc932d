"""Right kernels pass and planted faults are caught. NumPy functions stand in for the kernels."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from loopwright_compiler.language import parse_operator
from loopwright_compiler.reference import evaluate
from loopwright_runtime.errors import TuningError
from loopwright_workers.checking import Checker, Hints, Verdict

EXAMPLES = Path(__file__).parents[3] / "examples"
PASSED = Verdict()
SIZES = {"M": 300, "K": 1024, "N": 400}


def example(name):
    return parse_operator((EXAMPLES / f"{name}.op").read_text())


def operator_of(signature, *lines):
    return parse_operator(f"def f{signature}:\n    " + "\n    ".join(lines) + "\n    return Y")


def judge(check, function, like, skip=None):
    """Run a check on a kernel that computes `function`, and leaves the element `skip` unwritten."""
    output = np.zeros_like(like)

    def run(arguments):
        written = np.ones(output.shape, bool)
        if skip is not None:
            written[skip] = False
        np.copyto(output, function(**arguments), "unsafe", where=written)

    return check(run, [output])


def matmul(A, B):
    return A @ B


def matmul_backwards(A, B):
    return sum(A[:, k : k + 16] @ B[k : k + 16] for k in reversed(range(0, len(B), 16)))


def dropping_a_term_at(i, j):
    def function(A, B):
        product = A @ B
        product[i, j] -= A[i, 500] * B[500, j]
        return product

    return function


PRODUCT = np.zeros((300, 400), np.float32)


@pytest.fixture
def checker():
    return Checker(example("matmul"), SIZES)


def test_right_kernels_pass_in_any_order_of_summation(checker):
    for kernel in (matmul, matmul_backwards, matmul):
        assert judge(checker.check, kernel, PRODUCT) == PASSED
        assert judge(checker.check_winner, kernel, PRODUCT) == PASSED


def test_a_dropped_term_in_any_one_element_is_caught(checker):
    assert judge(checker.check, matmul_backwards, PRODUCT) == PASSED
    for i, j in np.random.default_rng(0).integers(300, size=(8, 2)):
        verdict = judge(checker.check, dropping_a_term_at(i, j), PRODUCT)
        assert verdict.fault.startswith(f"C[{i}, {j}] is ")
        assert verdict.baseline_fault is None


@pytest.mark.parametrize("place", [(0, 0), (299, 399), (slice(None), 217), (151, slice(None))])
def test_the_first_kernel_is_caught_at_a_corner_or_in_any_line(checker, place):
    assert judge(checker.check, dropping_a_term_at(*place), PRODUCT).fault


def test_the_first_kernel_is_caught_in_any_one_element():
    checker = Checker(example("matmul"), SIZES, sweep_seconds=60)
    for i, j in np.random.default_rng(1).integers(300, size=(4, 2)):
        assert judge(checker.check, dropping_a_term_at(i, j), PRODUCT).fault.startswith(f"C[{i}, {j}] is ")


@pytest.fixture
def sampling_checker():
    """As for a result too large to sweep."""
    return Checker(example("matmul"), SIZES, sweep_seconds=0)


def test_a_wrong_baseline_is_exposed_by_a_right_kernel(sampling_checker):
    checker = sampling_checker
    wrong = dropping_a_term_at(123, 234)
    assert judge(checker.check, wrong, PRODUCT) == PASSED
    verdict = judge(checker.check, matmul_backwards, PRODUCT)
    assert verdict.fault is None
    assert verdict.baseline_fault.startswith("C[123, 234] is ")
    assert judge(checker.check, wrong, PRODUCT).fault.startswith("C[123, 234] is ")
    assert judge(checker.check, matmul, PRODUCT) == PASSED


def test_the_doubt_is_repeated_when_a_wrong_kernel_exposed_the_baseline(sampling_checker):
    checker = sampling_checker
    assert judge(checker.check, dropping_a_term_at(123, 234), PRODUCT) == PASSED
    verdict = judge(checker.check, dropping_a_term_at(57, 94), PRODUCT)
    assert (verdict.fault[:9], verdict.baseline_fault[:11]) == ("C[57, 94]", "C[123, 234]")
    assert judge(checker.check, matmul, PRODUCT) == Verdict(None, verdict.baseline_fault)
    assert judge(checker.check, matmul, PRODUCT) == PASSED


@pytest.mark.parametrize("garbage", [np.nan, np.inf, 1e6])
def test_garbage_in_one_element_never_becomes_the_baseline(checker, garbage):
    def kernel(A, B):
        product = A @ B
        product[123, 234] = garbage
        return product

    assert judge(checker.check, kernel, PRODUCT).fault.startswith("C[123, 234] is ")


@pytest.mark.parametrize(
    ("dtype", "expression", "function"),
    [
        ("f32", "X[i, j] * 2", lambda X: X * 2),
        ("f16", "nan if X[i, j] > 0.97 else 1 + X[i, j]", lambda X: np.where(X > 0.97, np.nan, 1 + X)),
        ("i32", "-1 if X[i, j] < 0.9 else 0", lambda X: np.where(X < 0.9, -1, 0)),
        ("u8", "255 if X[i, j] < 0.9 else 0", lambda X: np.where(X < 0.9, 255, 0)),
        ("bool", "X[i, j] > 0", lambda X: X > 0),
    ],
)
def test_an_unwritten_element_is_caught_with_and_without_a_baseline(dtype, expression, function):
    operator = operator_of(f"(X: f32[M, N]) -> {dtype}[M, N]", f"Y[i, j] = {expression}")
    checker = Checker(operator, {"M": 500, "N": 500})
    like = np.empty((500, 500), operator.results[0].dtype.numpy)
    for _ in range(2):
        for skip in [(123, 234), (77, 301), (0, 0)]:
            assert judge(checker.check, function, like, skip).fault.startswith(f"Y[{skip[0]}, {skip[1]}] is ")
        assert judge(checker.check, function, like) == PASSED


def test_a_fault_cannot_hide_among_fair_differences_in_rounding():
    line = "Y[i, j] = i32(round(sum(A[i, k] * B[k, j] for k in range(K)) * 300))"
    checker = Checker(operator_of("(A: f32[M, K], B: f32[K, N]) -> i32[M, N]", line), {**SIZES, "K": 64})
    like = PRODUCT.astype(np.int32)

    def off_by_one(A, B):
        result = np.rint(matmul_backwards(A, B) * 300)
        result[200, np.abs(result[200] - (A @ B)[200] * 300).argmin()] += 1
        return result

    assert judge(checker.check, lambda A, B: np.rint(A @ B * 300), like) == PASSED
    assert judge(checker.check, off_by_one, like).fault.startswith("Y[200, ")
    assert judge(checker.check, lambda A, B: np.rint(matmul_backwards(A, B) * 300), like) == PASSED


def test_a_winner_must_use_its_inputs_and_break_ties_low():
    checker = Checker(example("argmax"), {"R": 9, "Z": 2, "Y": 5, "X": 7})
    like = np.empty((2, 5, 7), np.int32)
    stale = checker.arguments["A"].argmax(0)
    for kernel, label in [(lambda A: stale, "fresh inputs"), (lambda A: 8 - A[::-1].argmax(0), "small integers")]:
        assert judge(checker.check, kernel, like) == PASSED
        assert judge(checker.check_winner, kernel, like).fault.startswith(f"on {label}, Index[")
    assert judge(checker.check_winner, lambda A: A.argmax(0), like) == PASSED


def test_a_winner_cannot_drop_the_tail_of_a_very_long_sum():
    checker = Checker(operator_of("(X: f32[N]) -> f32[()]", "Y = sum(X[k] for k in range(N))"), {"N": 500_005})
    like = np.empty((), np.float32)
    assert judge(checker.check, lambda X: np.cumsum(X)[-1], like) == PASSED
    assert judge(checker.check_winner, lambda X: np.cumsum(X)[-1], like) == PASSED
    assert "small integers" in judge(checker.check_winner, lambda X: X[:-5].sum(), like).fault


def test_a_winner_cannot_drop_a_term_in_the_second_of_two_layers():
    lines = [
        "H[i, j] = sum(X[i, k] * U[k, j] for k in range(K))",
        "G[i, j] = H[i, j] * sigmoid(H[i, j])",
        "Y[i, j] = sum(G[i, k] * V[k, j] for k in range(K))",
    ]
    checker = Checker(
        operator_of("(X: f32[M, K], U: f32[K, K], V: f32[K, 8]) -> f32[M, 8]", *lines), {"M": 4, "K": 900}
    )

    def layers(terms):
        return lambda X, U, V: (X @ U * (1 + np.tanh(X @ U / 2)) / 2)[:, :terms] @ V[:terms]

    like = np.empty((4, 8), np.float32)
    assert judge(checker.check_winner, layers(900), like) == PASSED
    assert judge(checker.check_winner, layers(899), like).fault


def test_a_checker_is_reproducible_and_can_be_pickled(checker):
    np.testing.assert_array_equal(Checker(example("matmul"), SIZES).arguments["A"], checker.arguments["A"])
    assert not np.array_equal(Checker(example("matmul"), SIZES, seed=1).arguments["A"], checker.arguments["A"])
    judge(checker.check, matmul, PRODUCT)
    copy = pickle.loads(pickle.dumps(checker))
    assert judge(copy.check, matmul_backwards, PRODUCT) == PASSED
    assert judge(copy.check, dropping_a_term_at(123, 234), PRODUCT).fault


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.op")), ids=lambda path: path.stem)
@pytest.mark.parametrize("odd", [0, 1])
def test_every_example_can_be_checked_with_any_size_at_0_or_1(path, odd):
    operator = parse_operator(path.read_text())
    names = [parameter.size.name for parameter in operator.sizes]
    for name in names:
        if odd == 0 and (operator.name, name) in {("resample", "H"), ("resample", "W"), ("embedding_bag", "V")}:
            continue  # An empty image has no edge to repeat, and an empty table no row to pick.
        sizes = dict.fromkeys(names, 3) | {name: odd}
        checker = Checker(operator, sizes)
        [like] = evaluate(operator, sizes, checker.arguments)

        def right(sizes=sizes, **arguments):
            return evaluate(operator, sizes, arguments)[0]

        assert judge(checker.check, right, like) == PASSED
        if like.size:
            assert judge(checker.check, right, like, skip=(0,) * like.ndim).fault


@pytest.mark.parametrize(
    ("expression", "hints", "words"),
    [
        ("log(X[i])", Hints({"X": (-2, -1)}), "NaN or infinite everywhere"),
        ("max(X[i], 0)", Hints({"X": (-2, -1)}), "0 everywhere"),
        ("max(X[i], 0)", Hints(samples={"X": np.zeros(50, np.float32), "B": np.ones(1, np.float32)}), "sample"),
        ("sqrt(X[i] - 1000)", Hints(), "NaN or infinite everywhere"),
        ("X[i] / 3 + 1e12 - 1e12", Hints(), "lost in rounding"),
    ],
)
def test_a_check_that_cannot_fail_is_an_error(expression, hints, words):
    operator = operator_of("(X: f32[N], B: f32[1]) -> f32[N]", f"Y[i] = {expression}")
    with pytest.raises(TuningError, match=f"{words}.*`ranges`.*--inputs"):
        Checker(operator, {"N": 50}, hints)


def test_a_bad_read_at_a_point_that_was_not_sampled_blames_the_inputs():
    operator = operator_of("(T: f32[V], Ids: i32[N]) -> f32[N]", "Y[i] = T[Ids[i]]")
    ids = np.arange(400_000, dtype=np.int32) % 9
    ids[234_567] = 9
    checker = Checker(operator, {"V": 9, "N": len(ids)}, Hints(samples={"Ids": ids}))
    with pytest.raises(TuningError, match="reads index 9"):
        judge(checker.check, lambda T, Ids: T[Ids], np.empty(len(ids), np.float32))


def test_a_kernel_that_raises_on_good_inputs_is_not_excused(checker):
    with pytest.raises(IndexError):
        judge(checker.check, lambda A, B: A[999], PRODUCT)
