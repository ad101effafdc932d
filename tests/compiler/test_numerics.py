"""Under fixed numerics, the operator's text alone decides a result's bits."""

import hashlib
from pathlib import Path

import numpy as np
import pytest

import loopwright as lw
from loopwright_compiler import specialize
from loopwright_compiler.language import parse_operator
from loopwright_runtime.host import resolve_target
from loopwright_tuner import write_schedule
from tests.gpu.checking import chooser

EXAMPLES = Path(__file__).parents[2] / "examples"

DOT = "def dot(A: f32[M, K], B: f32[K]) -> f32[M]:\n    C[i] = sum(A[i, k] * B[k] for k in range(K))\n    return C\n"
WINDOW = """
def window(A: f32[M, 3, 5]) -> f32[M]:
    C[i] = sum(A[i, r, s] for r in range(3) for s in range(5))
    return C
"""
CASES = {
    "dense_gelu": {"M": 7, "K": 150, "N": 37},
    "conv_relu": {"N": 1, "C": 9, "H": 6, "W": 7, "K": 17},
    "layernorm": {"M": 9, "N": 70},
    "softmax": {"M": 9, "N": 70},
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_a_sum_of_products_is_a_chain_of_fused_multiply_adds():
    # With 12 bits a product has 24, so float64 adds it exactly enough to round only once.
    a, b = np.round(normal(21, 300) * 512) / 512, np.round(normal(300, seed=1) * 2**18) / 2**18
    expected = np.zeros(21, np.float32)
    for k in range(300):
        expected = (expected + a[:, k].astype(np.float64) * b[k]).astype(np.float32)
    assert lw.build(DOT, numerics="fixed")(a, b).tobytes() == expected.tobytes()
    assert lw.build(DOT, "C.vectorize(k)")(a, b).tobytes() != expected.tobytes()


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("name", CASES)
def test_the_tuners_schedules_give_the_bits_of_plain_loops(name, target, request, thorough):
    if target == "cuda":
        request.getfixturevalue("gpu")
    source, sizes = (EXAMPLES / f"{name}.op").read_text(), CASES[name]
    problem = specialize(parse_operator(source), sizes, (), "fixed")
    inputs = [normal(*shape, seed=seed) for seed, shape in enumerate(problem.input_shapes.values())]
    expected = lw.build(source, "", numerics="fixed")(*inputs)
    for seed in range(3) if thorough or target == "cpu" else [1]:
        schedule = write_schedule(problem, resolve_target(target), chooser(seed))
        result = lw.build(source, schedule, sizes, target, numerics="fixed")(*inputs)
        assert result.tobytes() == expected.tobytes(), schedule


@pytest.mark.parametrize(
    ("body", "one", "other"),
    [
        ("P[i] = A[i] * A[i]\n    C[i] = P[i] - 0.3", {"schedule": ""}, {"schedule": "P.inline()"}),
        ("P[i] = A[i] * 1.7\n    C[i] = sum(P[k] for k in range(i))", {"schedule": ""}, {"schedule": "P.inline()"}),
        ("C[i] = (A[i] * A[i] if N > 1 else 0.0) - 0.3", {}, {"sizes": {"N": 200}}),
        ("C[i] = abs(A[i]) ** (N - 193)", {}, {"sizes": {"N": 200}}),
    ],
)
def test_inlining_and_fixing_sizes_change_no_bit(body, one, other):
    source = f"def f(A: f32[N]) -> f32[N]:\n    {body}\n    return C\n"

    def agree(numerics):
        first, second = [lw.build(source, **options, numerics=numerics)(normal(200)) for options in (one, other)]
        return first.tobytes() == second.tobytes()

    assert agree("fixed")
    assert not agree("default")


@pytest.mark.parametrize(
    ("source", "schedule", "cause"),
    [
        (DOT, "C.unroll(i)\nC.vectorize(k)", "vectorize would take several steps of k"),
        (DOT, "ko, ki = C.split(k, 4)\nP = C.rfactor(ki)", "rfactor would take them in parts"),
        (DOT, "ko, ki = C.split(k, 4)\nC.reorder(ki, ko)", "loops are in another"),
        (DOT, 'C.bind(i, "blockIdx.x")\nC.bind(k, "threadIdx.x")', "bind would take several steps of k"),
        (WINDOW, "C.unroll(r)\nC.reorder(s, r)", "loops are in another"),
    ],
)
def test_a_step_that_would_reorder_terms_is_refused(source, schedule, cause):
    sizes = {"M": 4, "K": 32} if source is DOT else {"M": 4}
    lw.build(source, schedule, sizes, "sim")
    with pytest.raises(lw.ScheduleError, match=cause) as refusal:
        lw.build(source, schedule, sizes, "sim", numerics="fixed")
    assert refusal.value.line == 2


@pytest.mark.parametrize("target", ["cpu", "sim", "cuda:sm_75", "cuda:sm_90"])
@pytest.mark.parametrize("is_inlined", [False, True])
def test_the_negative_zero_is_the_lesser_in_any_order(target, is_inlined, request):
    source = """
def f(A: f32[3, 9]) -> (f32[3], f32[3], f32[3], f32[3]):
    Z[i] = 0.0
    High[i] = max(Z[i], A[i, 0])
    Low[i] = min(Z[i], A[i, 0])
    Most[i] = max(A[i, k] for k in range(9))
    Least[i] = min(A[i, k] for k in range(9))
    return High, Low, Most, Least
"""
    schedule = "Z.inline()\nMost.vectorize(k)\nLeast.vectorize(k)\n" * is_inlined
    if target.startswith("cuda"):
        request.getfixturevalue("gpu")
        schedule = "Z.inline()\n" + "".join(
            f'{name}.bind(i, "blockIdx.x")\n' for name in ("High", "Low", "Most", "Least")
        )
        schedule += 'Most.bind(k, "threadIdx.x")\nLeast.bind(k, "threadIdx.x")' * is_inlined
    zeros = np.array([[-0.0] * 9, [0.0] + [-0.0] * 8, [-0.0] + [0.0] * 8], np.float32)
    results = lw.build(source, schedule, target=target, numerics="fixed")(zeros)
    assert np.signbit(results).tolist() == [[0, 0, 0], [1, 0, 1], [1, 0, 0], [1, 1, 1]]


@pytest.mark.parametrize("reduction", ["sum(i32(A[k] * 9) for k in range(N))", "argmax(A[k] for k in range(N))"])
def test_exact_reductions_may_take_any_order(reduction):
    source = f"def f(A: f32[N]) -> i64[1]:\n    C[i] = {reduction}\n    return C\n"
    results = [lw.build(source, schedule, numerics="fixed")(normal(99)) for schedule in ("", "C.vectorize(k)")]
    assert results[0] == results[1]


@pytest.mark.parametrize(("dtype", "digest"), [("f32", "f67c36a1dfb47d57"), ("f64", "ae27518ed4716304")])
def test_the_math_functions_keep_their_bits_in_every_release(dtype, digest):
    """Whoever changes a function must keep its present form for fixed numerics."""
    calls = [f"{name}(A[i])" for name in ("exp", "tanh", "erf", "sigmoid", "sin", "cos")]
    calls += [f"{name}(abs(A[i]))" for name in ("log", "log1p", "rsqrt")]
    calls += ["abs(A[i]) ** (A[i] / 8)", "A[i] ** 7", "A[i] ** -3", "abs(A[i]) ** 1.5", "A[i] % 0.3"]
    stages = "".join(f"    R{n}[i] = {call}\n" for n, call in enumerate(calls))
    results = ", ".join(f"R{n}" for n in range(len(calls)))
    source = f"def f(A: {dtype}[N]) -> ({', '.join([f'{dtype}[N]'] * len(calls))}):\n{stages}    return {results}\n"
    steps = np.arange(-999, 1000, 2) / 997
    arguments = (steps * steps * steps * 80).astype(f"float{dtype[1:]}")
    values = np.array(lw.build(source, "", numerics="fixed")(arguments))
    assert hashlib.sha256(values.tobytes()).hexdigest()[:16] == digest
