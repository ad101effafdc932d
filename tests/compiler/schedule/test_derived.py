"""Steps that add or remove a stage: caches, partial results and inlining."""

import numpy as np
import pytest

from tests.compiler.support import allocations, assert_same, either_way, lowered, nest, whole_numbers

GRAM = """def gram(X: f32[B, M, K], Y: f32[N, K]) -> f32[B, M, N]:
    Out[b, m, n] = sum(X[b, m, k] * Y[n, k] for k in range(K))
    return Out
"""
REORDERED_CACHE = """
    Out.reorder(m, n, b)
    Cache = Out.cache_write("local")
    mo, mi = Out.split(m, 3)
    Cache.compute_at(Out, mo)
    Cache.reorder(k, b)
"""


@either_way
def test_a_write_cache_after_a_reorder_is_copied_back_in_order(build):
    x, y = whole_numbers((2, 7, 4), np.float32), whole_numbers((5, 4), np.float32, seed=1)
    assert_same(build(GRAM, REORDERED_CACHE)(x, y), x @ y.T)


def test_a_write_cache_is_laid_out_like_the_loops():
    cache = allocations(lowered(GRAM, REORDERED_CACHE, {"B": 2, "M": 7, "N": 5}))["Cache"]
    assert [extent.value for extent in cache.shape] == [3, 5, 2]


@either_way
def test_a_read_cache_serves_only_the_readers_named(build):
    source = """def both(X: i32[N + 1]) -> (i32[N], i32[N]):
        Step[i] = X[i + 1] - X[i]
        Back[i] = X[N - i]
        return Step, Back
    """
    schedule = """
        Copy = X.cache_read("local", readers=[Step])
        io, ii = Step.split(i, 4)
        Copy.compute_at(Step, io)
    """
    x = whole_numbers(11)
    assert_same(build(source, schedule)(x), (np.diff(x), x[:0:-1]))
    assert "Back[i] = X[" in nest(source, schedule)


EXTREMES = """def extremes(X: i32[M, K]) -> (i32[M], i32[M]):
    Shifted[m, k] = X[m, k] - m
    Total[m], Top[m] = reduce(
        lambda a, b: (a[0] + b[0], max(a[1], b[1])),
        (0, -inf),
        ((Shifted[m, k], Shifted[m, k // 2] * k) for k in range(K) if Shifted[m, k] != 1),
    )
    return Total, Top
"""


@either_way
@pytest.mark.parametrize("more", ["Total.reorder(k, m)", 'Cache = Total.cache_write("local")\nCache.vectorize(k)'])
def test_inlining_reaches_every_value_and_condition_of_a_tuple_reduction(build, more):
    x = whole_numbers((5, 11), low=-3, high=6)
    shifted, k = x - np.arange(5, dtype=np.int32)[:, None], np.arange(11, dtype=np.int32)
    top = (shifted[:, k // 2] * k).max(1, where=shifted != 1, initial=-(2**31))
    assert_same(build(EXTREMES, f"Shifted.inline()\n{more}")(x), (shifted.sum(1, np.int32, where=shifted != 1), top))


@either_way
@pytest.mark.parametrize(
    "schedule",
    [
        "ko, ki = Where.split(k, 3)\nPart = Where.rfactor(ki, factor_axis=1)",
        "ko, ki = Where.split(k, nparts=20)\nPart = Where.rfactor(ko)\nPart.parallel(ko)",
        "ko, ki = Where.split(k, 3)\nWhere.reorder(ki, ko)",
        "Part = Where.rfactor(k)\nWhere.vectorize(k, 4)",
        "Where.vectorize(k, 5)",
    ],
)
def test_partial_searches_keep_the_first_tie_and_the_first_nan(build, schedule):
    source = """def least(X: f32[M, K]) -> i64[M]:
        Where[m] = argmin(X[m, k] for k in range(K))
        return Where
    """
    x = whole_numbers((5, 13), np.float32, low=1)
    x[0, [5, 6, 10]] = -4
    x[1, [2, 8, 9]] = -np.inf, np.nan, np.nan
    x[2] = np.inf
    x[3, [4, 6]] = 0.0, -0.0
    assert_same(build(source, schedule)(x), x.argmin(1))


@either_way
@pytest.mark.parametrize(
    "schedule",
    [
        "Part = Out.rfactor(d, factor_axis=1)",
        "do, di = Out.split(d, 2)\nPart = Out.rfactor(di)\nPart.compute_at(Out, i)",
        "do, di = Out.split(d, 2)\nOut.reorder(do, i, di)\nOut.vectorize(di)",
    ],
)
def test_init_counts_once_and_a_factored_loop_keeps_its_start(build, schedule):
    source = """def window(X: i32[N], Start: i32[N]) -> i32[N]:
        Wide = pad(X, 0)
        Out[i] = reduce(lambda a, b: a + b, 0, (d * Wide[i + d] for d in range(-2, 3)), init=Start[i])
        return Out
    """
    x, start = whole_numbers(9), whole_numbers(9, low=500, high=600)
    expected = start + np.correlate(np.pad(x, 2), np.arange(-2, 3, dtype=np.int32))
    assert_same(build(source, schedule)(x, start), expected)


@either_way
@pytest.mark.parametrize(
    "schedule",
    ["ko, ki = Over.split(k, 3)\nPart = Over.rfactor(ko, factor_axis=1)\nPart.parallel(ko)", "Over.vectorize(k)"],
)
def test_a_tuple_is_updated_all_at_once_from_its_own_identity(build, schedule):
    source = """def add_fractions(P: i64[M, K], Q: i64[M, K]) -> (i64[M], i64[M]):
        Over[m], Under[m] = reduce(
            lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]), (0, 1), ((P[m, k], Q[m, k]) for k in range(K))
        )
        return Over, Under
    """
    p, q = whole_numbers((3, 8), np.int64), whole_numbers((3, 8), np.int64, low=1, high=6)
    under = q.prod(1)
    assert_same(build(source, schedule)(p, q), ((p * (under[:, None] // q)).sum(1), under))


@either_way
def test_conditions_and_tails_survive_two_rfactors(build):
    source = """def count(X: i32[M, K]) -> i32[M]:
        Out[m] = sum(X[m, k] + k for k in range(1, K) if (k + m) % 4 != 0 if X[m, k - 1] < X[m, k])
        return Out
    """
    schedule = """
        ko, ki = Out.split(k, 5)
        First = Out.rfactor(ki, factor_axis=1)
        a, b = First.split(ko, 3)
        Second = First.rfactor(b)
    """
    x = whole_numbers((3, 38))
    m, k = np.indices(x.shape)[:, :, 1:]
    expected = (x[:, 1:] + k).sum(1, np.int32, where=((k + m) % 4 != 0) & (np.diff(x) > 0))
    assert_same(build(source, schedule)(x), expected)
