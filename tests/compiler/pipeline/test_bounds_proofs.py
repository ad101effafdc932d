"""Reads by indices that follow from the sizes are proved in bounds, at the build or at the start of a call."""

import numpy as np
import pytest

from loopwright_compiler import compile_kernel
from loopwright_compiler.reference import evaluate
from loopwright_runtime.errors import OperatorError
from loopwright_runtime.host import host_target
from loopwright_runtime.native import NativeProgram
from tests.compiler.support import assert_same, native, parsed, problem_of, whole_numbers


def operator(inputs, result, *lines):
    return "\n    ".join([f"def probe({inputs}) -> i32[{result}]:", *lines, "return Y"])


def over_a_row(value):
    return operator("A: i32[N]", "N", f"Y[i] = {value}")


ROWS = [{"N": 1}, {"N": 2}, {"N": 7}]
EVEN_ROWS = [{"N": 2}, {"N": 10}]

SAFE = {
    "guard": (over_a_row("A[i + 1] if i + 1 < N else 0"), ROWS),
    "guard on the other branch": (over_a_row("0 if i == 0 else A[i - 1]"), ROWS),
    "last element apart": (over_a_row("A[i + 1] if i != N - 1 else A[0]"), ROWS),
    "chained comparison": (over_a_row("A[2 * i - 3] if 0 <= 2 * i - 3 < N else 1"), ROWS),
    "lazy and": (over_a_row("i32(i > 0 and A[i - 1] < A[i])"), ROWS),
    "lazy or": (over_a_row("i32(i >= N - 2 or A[i + 2] > 0)"), ROWS),
    "guard on a size": (over_a_row("A[5] if N > 5 else 0"), ROWS),
    "clamp": (over_a_row("A[clamp(3 * i - 4, 0, N - 1)]"), ROWS),
    "conditional index": (over_a_row("A[i - 1 if i > 0 else N - 1]"), ROWS),
    "rotation": (over_a_row("A[(i - 3) % N]"), ROWS),
    "halves": (over_a_row("-A[i + N // 2] if i < N // 2 else A[i - N // 2]"), ROWS),
    "rotary pairs": (over_a_row("-A[i + 1] if i % 2 == 0 else A[i - 1]"), EVEN_ROWS),
    "rotary pairs, odd first": (over_a_row("A[i - 1] if i % 2 else -A[i + 1]"), EVEN_ROWS),
    "neighbour by xor": (over_a_row("A[i ^ 1]"), EVEN_ROWS),
    "neighbour by masks": (over_a_row("A[i | 1] - A[i & ~1]"), EVEN_ROWS),
    "triangle": (over_a_row("sum(A[i - k] * A[k] for k in range(i + 1))"), ROWS),
    "dependent ranges": (over_a_row("sum(A[a + b] for a in range(i, N) for b in range(N - a))"), ROWS),
    "step": (over_a_row("sum(A[k + 1] for k in range(0, N - 1, 3))"), ROWS),
    "filter": (over_a_row("sum(A[i + r] for r in range(-2, 3) if 0 <= i + r < N)"), ROWS),
    "reduction under a guard": (over_a_row("max(A[i - k] for k in range(3)) if i >= 2 else 0"), ROWS),
    "reduction that never runs": (over_a_row("sum(A[N + k] for k in range(N, 0))"), ROWS),
    "stage under a guard": (
        operator("A: i32[N]", "N", "Step[p] = A[p] - A[p - 1]", "Y[i] = Step[i] if i > 0 else 0"),
        ROWS,
    ),
    "join": (
        operator("A: i32[N], B: i32[M]", "N + M", "Y[i] = A[i] if i < N else B[i - N]"),
        [{"N": 3, "M": 4}, {"N": 0, "M": 2}, {"N": 2, "M": 0}],
    ),
    "flatten": (
        operator("A: i32[H, W, C]", "H * W * C", "Y[i] = A[i // (W * C), i // C % W, i % C]"),
        [{"H": 2, "W": 3, "C": 5}, {"H": 1, "W": 1, "C": 1}, {"H": 2, "W": 0, "C": 3}],
    ),
    "unflatten": (
        operator("A: i32[N], G: size", "G, N // G", "Y[g, c] = A[g * (N // G) + c] + A[c * G + g]"),
        [{"N": 12, "G": 3}, {"N": 13, "G": 5}, {"N": 2, "G": 3}],
    ),
    "groups": (
        operator("A: i32[C], Gain: i32[G]", "C", "assert C % G == 0", "Y[c] = A[c] * Gain[c // (C // G)]"),
        [{"C": 12, "G": 3}, {"C": 4, "G": 4}],
    ),
    "transposed convolution": (
        operator(
            "A: i32[N], F: i32[K], S: size",
            "(N - 1) * S + K",
            "Y[o] = sum(A[(o - k) // S] * F[k] for k in range(K) if (o - k) % S == 0 and 0 <= (o - k) // S < N)",
        ),
        [{"N": 5, "K": 3, "S": 2}, {"N": 1, "K": 4, "S": 3}],
    ),
    "strided windows": (
        operator("A: i32[N], S: size", "(N - 3) // S + 1", "Y[o] = max(A[o * S + k] for k in range(3))"),
        [{"N": 10, "S": 3}, {"N": 3, "S": 1}, {"N": 2, "S": 2}],
    ),
}


@pytest.mark.parametrize("name", SAFE)
def test_a_safe_read_is_proved(name):
    source, all_sizes = SAFE[name]
    kernel = native(source)
    for sizes in all_sizes:
        shapes = problem_of(source, sizes).input_shapes
        arrays = {name: whole_numbers(shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
        given = {size: value for size, value in sizes.items() if f"{size}: size" in source}
        assert_same(kernel(**arrays, **given), evaluate(parsed(source), sizes, arrays))


@pytest.mark.parametrize(
    ("value", "read", "reached"),
    [
        ("A[i] - A[i + 1]", "A[i + 1]", "1 to 7"),
        ("A[i - 1]", "A[i - 1]", "-1 to 5"),
        ("A[i + 1] if i < N else 0", "A[i + 1]", "1 to 7"),
        ("A[i + 2] if i + 1 < N else 0", "A[i + 2]", "2 to 7"),
        ("i32((i > 0) & (A[i - 1] > 0))", "A[i - 1]", "-1 to 5"),
        ("A[i + 1] if A[i] > 0 else 0", "A[i + 1]", "1 to 7"),
        ("A[i ^ 1]", "A[i ^ 1]", "0 to 7"),
        ("A[i + 1] if i % 2 == 0 else 0", "A[i + 1]", "1 to 7"),
        ("A[(i + 1) % (N + 1)]", "A[(i + 1) % (N + 1)]", "1 to 7"),
        ("A[(i - 1) // 2]", "A[(i - 1) // 2]", "-1 to 2"),
        ("sum(A[k] for k in range(i + 2))", "A[k]", "0 to 7"),
        ("sum(A[k + 1] for k in range(0, N, 3))", "A[k + 1]", "1 to 7"),
    ],
)
def test_an_unsafe_read_is_named_with_the_indices_that_it_reaches(value, read, reached):
    source = over_a_row(value)
    with pytest.raises(OperatorError) as at_build:
        problem_of(source, {"N": 7})
    kernel = native(source)
    with pytest.raises(OperatorError) as at_call:
        kernel(whole_numbers(7))
    for error in (at_build.value, at_call.value):
        assert error.cause.startswith(f"{read} reads outside A: index 1 reaches from {reached}, and the dimension is 7")
        assert (error.line, error.column) == (2, source.splitlines()[1].index(read) + 1)
    assert kernel(whole_numbers(0)).shape == (0,)


def test_one_kernel_serves_the_sizes_that_pass_and_refuses_the_others():
    kernel = native(operator("A: i32[N], B: i32[M]", "N", "Twice[p] = 2 * B[p]", "Y[i] = A[i] + Twice[2 * i]"))
    a, b = whole_numbers(4), whole_numbers(7)
    with pytest.raises(OperatorError, match=r"B\[p\] reads outside B: .* from 0 to 6, and the dimension is 6"):
        kernel(a, b[:6])
    assert_same(kernel(a, b), a + 2 * b[::2])


def test_a_result_is_not_read_outside_its_shape():
    source = "def two(A: i32[N]) -> (i32[N], i32[N]):\n X[i] = A[0] + i\n Y[i] = X[i + 1]\n return X, Y"
    with pytest.raises(OperatorError, match=r"X\[i \+ 1\] reads outside X"):
        problem_of(source, {"N": 4})


@pytest.mark.parametrize("border", ["repeat_edge", "mirror"])
def test_an_empty_input_has_no_edge_to_repeat(border):
    kernel = native(operator("A: i32[N], M: size", "M", f"Wide = {border}(A)", "Y[i] = Wide[i - 1]"))
    assert kernel(np.array([5], np.int32), M=3).tolist() == [5, 5, 5]
    with pytest.raises(OperatorError, match="reads outside A"):
        kernel(whole_numbers(0), M=3)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (operator("A: i32[N]", "N", "assert N % 4 == 0", "Y[i] = A[i]"), "the assertion N % 4 == 0 fails for N = 2"),
        (operator("A: i32[N]", "N - 3", "Y[i] = A[i]"), "dimension 1 of Y comes to -1"),
    ],
)
def test_conditions_on_sizes_are_checked_once_the_sizes_are_known(source, cause):
    with pytest.raises(OperatorError, match=cause):
        problem_of(source, {"N": 2})
    kernel = native(source)
    with pytest.raises(OperatorError, match=cause):
        kernel(whole_numbers(2))


@pytest.mark.parametrize(
    ("source", "size"),
    [
        (operator("A: i32[N], S: size", "5", "Y[i] = A[i * S]"), 2**62),
        (operator("A: i32[N], S: size", "5", "Y[i] = A[i * S * S]"), 2**31),
        (operator("A: i32[N], S: size", "4 * S * S + 2", "Y[i] = A[0]"), 2**31),
        (operator("A: i32[N], S: size", "2", "Vast[y, x] = A[0] + y + x", "Y[i] = Vast[i * S, i * S]"), 2**32 - 1),
    ],
    ids=["index", "product in an index", "dimension", "stage"],
)
def test_sizes_whose_arithmetic_passes_64_bits_are_refused_at_a_call(source, size):
    with pytest.raises(OperatorError):
        problem_of(source, {"N": 3, "S": size})
    # These are the checks that start a call. Running on would crash the tests if they were missing.
    program = NativeProgram(compile_kernel(problem_of(source, {"N": 3}), "", host_target()))
    with pytest.raises(OperatorError):
        program.with_sizes([size])
