"""Small cases that once failed. Each is held against the reference, in the simulator and in native code."""

import pytest

from tests.fuzz.case import Case
from tests.fuzz.check import check


def case(signature, *lines, schedule="", **settings):
    body = "".join(f"    {line}\n" for line in lines)
    return Case(f"def f{signature}:\n{body}    return Y\n", schedule=schedule, **settings)


CASES = {
    "a loop bounded by data stays so in a stage of its own": case(
        "(Length: u8[2], A: i32[9]) -> i32[2]",
        "Y[i] = sum(A[k] for k in range(Length[i])) >> 1",
        sizes={},
        ranges={"Length": (3, 9)},
    ),
    "a partition does not branch on the variable of an inner reduction": case(
        "(Length: u8[N], A: f32[N]) -> f32[N]",
        "E = pad(A, 2)",
        "T[i] = sum(E[i + k] for k in range(3))",
        "Y[i] = T[i] + sum(T[k] for k in range(Length[i]))",
        sizes={"N": 7},
        ranges={"Length": (0, 9)},
    ),
    "two reads that fold into one are located once": case(
        "(A: f32[N + 2]) -> bool[N]",
        "T[i] = A[i] > 0",
        "Y[i] = T[i + 2] & T[i + 2]",
        sizes={"N": 9},
    ),
    "hoisted shared memory stays in its launch": case(
        "(A: f32[M, N]) -> f32[M, N]",
        "T[i] = 2 * A[i, 0]",
        "Y[i, j] = T[i] + A[i, j]",
        schedule='Y.bind(j, "threadIdx.x")\nT.compute_at(Y, i)\nT.hoist_storage_root()',
        sizes={"M": 3, "N": 4},
        gpu=True,
    ),
    "one lane is left in the tail of a reduction": case(
        "(A: f32[N]) -> f32[()]",
        "Y = sum(A[k] for k in range(N))",
        schedule="Y.vectorize(k, 4)",
        sizes={"N": 9},
    ),
    "threads merge a partial vector": case(
        "(A: f32[K, N]) -> f32[N]",
        "Y[j] = sum(A[k, j] for k in range(K))",
        schedule='Y.bind(k, "threadIdx.x")\nY.vectorize(j, 4)',
        sizes={"K": 3, "N": 5},
        gpu=True,
    ),
    "a fused loop over an empty region takes no step": case(
        "(A: i32[N, 2]) -> i32[N]",
        "T[i, j] = 3 * A[i, j]",
        "U[i, j] = T[i, j] + 1",
        "Y[i] = U[i - 1, 1] if i > 0 else 7",
        schedule="U.compute_at(Y, i)\nf = U.fuse(i, j)\nT.compute_at(U, f)",
        sizes={"N": 4},
    ),
    "a product with a difference of sizes is bounded as a whole": case(
        "(A: f32[N * K]) -> f32[N]",
        "Y[i] = sum(A[k * (K - 1)] for k in range(N) if i <= k)",
        sizes={"N": 3, "K": 1},
        symbolic=("K",),
    ),
    "the condition before an empty loop is not needed": case(
        "(A: f32[2], Ids: i32[3], L: size) -> f32[()]",
        "Y = 1 + sum(A[0] for i in range(3) if A[Ids[i]] > 0 for j in range(L))",
        sizes={"L": 0},
        ranges={"Ids": (5, 6)},
    ),
    "an index is checked even if the stage ignores it": case(
        "(A: i32[2], Ids: i32[3]) -> i64[3]",
        "G[p] = 4",
        "Y[i] = G[A[Ids[i]]]",
        sizes={},
        ranges={"Ids": (5, 6)},
    ),
    "a statement beside an empty stage is located once": case(
        "(A: f32[3]) -> f32[1]",
        "T[i, j] = A[0]",
        "U[i] = T[1, 0]",
        "V[i], W[i] = A[1], U[i]",
        "Y[i] = V[1] if i < 1 else T[i, i]",
        schedule='V.inline()\nT.compute_at(Y, i)\nCopy = A.cache_read("local", readers=[Y])',
        sizes={},
    ),
    "an unrolled loop keeps its bound": case(
        "(A: f32[2 * N + 18], N: size) -> f32[N]",
        "E = mirror(A)",
        "S[i] = sum(E[k + i - 3] for k in range(9))",
        "Y[i] = S[i]",
        schedule="E.compute_at(S, i)\no, v = S.split(i, 3)\nS.unroll(v)\nP = S.rfactor(k)\nP.compute_at(S, o)",
        sizes={"N": 5},
        symbolic=("N",),
    ),
    "a variable inside and outside a division is bounded as a whole": case(
        "(A: f32[N]) -> f32[N]",
        "Y[j] = sum(A[(j + k) // 2] for k in range(j, N))",
        sizes={"N": 3},
    ),
    "a stage is needed on a triangle of its box": case(
        "(A: f32[N]) -> f32[N]",
        "U[k] = 2 * A[k]",
        "T[i, j] = U[i - j]",
        "Y[i] = sum(T[i, j] for j in range(i + 1))",
        sizes={"N": 9},
        symbolic=("N",),
    ),
    "an index moves together with its own remainder": case(
        "(A: f32[N]) -> f32[N]",
        "Y[i] = A[i + 1 - 2 * (i % 2)] + A[i - i // 3 * 3] + A[abs(i - 3)]",
        sizes={"N": 10},
        symbolic=("N",),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_the_reference(name):
    outcome = check(CASES[name])
    assert (outcome.failure, outcome.refusal) == (None, None)
    assert outcome.notes <= {"rightly raised IndexError"}
