"""What each reduction gives, as scalars, across lanes and in lanes."""

import numpy as np
import pytest

from loopwright_runtime.dtypes import DTYPES
from loopwright_runtime.errors import OperatorError
from tests.compiler.support import assert_same, either_way, native, problem_of, whole_numbers

KINDS = ["sum", "prod", "max", "min", "any", "all", "argmax", "argmin"]


@pytest.mark.parametrize("loop", [None, "k", "i"], ids=["scalar", "lanes reduce", "lanes are rows"])
@pytest.mark.parametrize("name", ["bool", "i8", "u16", "u32", "i64", "bf16", "f64"])
def test_every_reduction_of_a_type_empty_or_not(name, loop):
    dtype = DTYPES[name]
    own = "f32" if name == "bf16" else name
    total = "i32" if name in ("bool", "i8", "u16") else own
    results = ", ".join(f"{result}[M]" for result in [total, total, own, own, "bool", "bool", "i64", "i64"])
    stages = "".join(f" R{kind}[i] = {kind}(X[i, k] for k in range(K))\n" for kind in KINDS)
    source = f"def each(X: {name}[M, K]) -> ({results}):\n{stages} return {', '.join(f'R{kind}' for kind in KINDS)}"
    kernel = native(source, "".join(f"R{kind}.vectorize({loop})\n" for kind in KINDS if loop))
    lowest, highest = (-np.inf, np.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    for length in (0, 1, 37):
        x = np.random.default_rng(length).choice([-2, -1, 1, 2], (11, length)).astype(dtype.numpy)
        x[0], x[1], x[2], x[3, 20:] = 0, lowest, highest, 0
        wide, accumulator = x.astype(DTYPES[own].numpy), DTYPES[total].numpy
        searches = (wide.argmax(1), wide.argmin(1)) if length else (np.full(11, -1),) * 2
        extremes = wide.max(1, initial=lowest), wide.min(1, initial=highest)
        totals = wide.sum(1, accumulator), wide.prod(1, accumulator)
        assert_same(kernel(x), (*totals, *extremes, wide.any(1), wide.all(1), *searches))


@either_way
@pytest.mark.parametrize("schedule", ["", "Sum.vectorize(n)\nLow.vectorize(n)"])
def test_halves_are_summed_in_f32_and_a_nan_survives_in_any_place(build, schedule):
    source = """def statistics(Half: f16[2, N], X: f32[M, M]) -> (f16[2], f32[M]):
        Sum[m] = sum(Half[m, n] for n in range(N))
        Low[m] = min(min(1, X[m, n]) for n in range(M))
        return Sum, Low
    """
    half = np.full((2, 2100), 1, np.float16)
    half[1, [0, 8, 16, 24]] = 50000, 50000, -50000, -50000
    x = whole_numbers((11, 11), np.float32)
    x[range(1, 11), range(1, 11)] = np.nan
    assert_same(build(source, schedule)(half, x), (np.array([2100, 2096], np.float16), np.minimum(x, 1).min(1)))


@either_way
@pytest.mark.parametrize("schedule", ["", "Y.vectorize(k, 4)", "Y.vectorize(i)"])
def test_a_search_gives_the_loop_variable_or_minus_one(build, schedule):
    source = """def search(X: i32[M, K]) -> i64[M]:
        Y[i] = argmax(X[i, k] for k in range(i, K, 3) if X[i, k] < 0)
        return Y
    """
    x = whole_numbers((9, 17), low=-3, high=3)
    x[1], x[2] = 5, -(2**31)
    expected = [max((k for k in range(i, 17, 3) if x[i, k] < 0), key=x[i].__getitem__, default=-1) for i in range(9)]
    assert_same(build(source, schedule)(x), np.array(expected))


@either_way
@pytest.mark.parametrize("schedule", ["", "Y_1.inline()\nY_0.inline()\nY.vectorize(i)", "Y_1.compute_at(Y_0, a)"])
def test_reductions_inside_reductions(build, schedule):
    source = """def nested(X: i32[N, N]) -> i32[N]:
        Y[i] = 1 + max(X[i, a] * sum(X[a, b] for b in range(i - a + 1)) for a in range(i + 1))
        return Y
    """
    x = whole_numbers((10, 10))
    expected = [1 + max(x[i, a] * x[a, : i - a + 1].sum() for a in range(i + 1)) for i in range(10)]
    assert_same(build(source, schedule)(x), np.array(expected, np.int32))


def test_later_stages_read_a_result_before_it_is_rounded():
    source = "def rest(X: f32[N]) -> (f16[N], f32[N]):\n Short[i] = X[i]\n Same[i] = Short[i]\n return Short, Same"
    x = np.array([1.0001, 70000, 1e-9], np.float32)
    with np.errstate(over="ignore"):
        assert_same(native(source)(x), (x.astype(np.float16), x))


def test_a_reducer_whose_result_would_depend_on_the_schedule_is_refused():
    source = """def distance(X: i32[N]) -> i32[()]:
        Apart = reduce(lambda a, b: abs(a - b), 0, (X[k] for k in range(N)))
        return Apart
    """
    with pytest.raises(OperatorError, match="associative"):
        problem_of(source)
