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
    "a fault in `init` is audited": case(
        "(A: f32[2], Ids: i32[3]) -> f32[3]",
        "T[i] = A[Ids[i]]",
        "Y[i] = reduce(lambda a, b: a if a > b else b, -inf, (A[k] for k in range(2)), init=T[i])",
        sizes={},
        ranges={"Ids": (5, 6)},
    ),
    "a term is evaluated even if the reducer discards it": case(
        "(A: f32[2], Ids: i32[3]) -> f32[()]",
        "K, Y = reduce(lambda a, b: a if a[0] > b[0] else b if b[0] > a[0] else (a[0], max(a[1], b[1])), (-inf, -inf),"
        " ((f32(-k), A[Ids[k] if k > 0 else 0]) for k in range(3)))",
        sizes={},
        ranges={"Ids": (5, 6)},
    ),
    "a guard on a remainder keeps a butterfly in bounds": case(
        "(A: f32[N]) -> f32[N]",
        "T[i] = A[i] + A[i + 4] if i % 8 < 4 else A[i - 4] - A[i]",
        "Y[i] = T[i] + (A[i + 2] if i // 2 % 2 == 0 else A[i - 2]) + (A[i + 1] if i & 1 == 0 else 0)",
        sizes={"N": 24},
        symbolic=("N",),
    ),
    "a sliding window can be unrolled": case(
        "(A: f32[N + 2]) -> f32[N]",
        "T[i] = 2 * A[i]",
        "Y[i] = T[i] + T[i + 1] + T[i + 2]",
        schedule="T.compute_at(Y, i)\nT.store_root()\nT.unroll(i)",
        sizes={"N": 9},
        symbolic=("N",),
    ),
    "a window slides in shared memory": case(
        "(A: f32[M + 2, N]) -> f32[M, N]",
        "T[i, j] = 2 * A[i, j]",
        "Y[i, j] = T[i, j] + T[i + 2, N - 1 - j]",
        schedule='o, v = Y.split(i, 5)\nY.bind(o, "blockIdx.x")\nY.bind(j, "threadIdx.x")\n'
        "T.compute_at(Y, v)\nT.store_at(Y, o)\nT.cooperate(j)",
        sizes={"M": 9, "N": 4},
        gpu=True,
    ),
    "a reduction across threads feeds a shared stage": case(
        "(A: f32[M, N]) -> f32[M, N]",
        "Top[i] = max(A[i, k] for k in range(N))",
        "E[i, j] = A[i, j] - Top[i]",
        "Y[i, j] = E[i, j] + E[i, 0]",
        schedule='Y.bind(i, "blockIdx.x")\nE.compute_at(Y, i)\nE.cooperate(j)\nTop.compute_at(Y, i)\n'
        'o, v = Top.split(k, 4)\nTop.bind(v, "threadIdx.x")\nTop.store_in("local")',
        sizes={"M": 3, "N": 9},
        gpu=True,
    ),
    "an operand's tile runs past the cache that it is copied from": case(
        "(A: bf16[M, K], B: bf16[N, K]) -> f32[M, N]",
        "Y[i, j] = sum(A[i, k] * B[j, k] for k in range(K))",
        schedule="BS = Y.cache_operand(B, j, k)\nio, ii = Y.split(i, 16)\njo, ji = Y.split(j, 8)\n"
        'ko, ki = Y.split(k, 16)\nY.reorder(io, jo, ko, ii, ji, ki)\nY.tensorize(ii, "mma_m16n8k16")\n'
        'BS.compute_at(Y, ko)\nW = BS.cache_write("local")\nW.compute_at(BS, j)',
        sizes={"M": 3, "N": 9, "K": 5},
        gpu=True,
    ),
    **{
        f"a bulk copy ends at a share of an open size, {terms}": case(
            "(A: f16[M, K], B: f16[K, N]) -> f32[M, N]",
            "Y[i, j] = sum(A[i, k] * B[k, j] for k in range(K // 3))",
            schedule="BS = Y.cache_operand(B, k, j)\nio, ii = Y.split(i, 16)\njo, ji = Y.split(j, 8)\n"
            'ko, ki = Y.split(k, 16)\nY.reorder(io, jo, ko, ii, ji, ki)\nY.tensorize(ii, "mma_m16n8k16")\n'
            'BS.compute_at(Y, ko)\nBS.pipeline(2, fill="bulk")',
            sizes={"M": 3, "N": 16, "K": terms},
            symbolic=("K",),
            gpu=True,
            isa="cuda:sm_90",
        )
        for terms in (5, 62)
    },
    "a guard on a clamped index bounds it": case(
        "(A: f32[5]) -> f32[9]",
        "Y[i] = A[clamp(i - 2, 0, 5) - 1] if clamp(i - 2, 0, 5) >= 1 else 0",
        sizes={},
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
    "a guard bounds one term of an index": case(
        "(A: f32[M + 1]) -> f32[N]",
        "Y[j] = sum(A[j % 2 - 1 + k] if 0 <= j % 2 - 1 < 2 else 0 for k in range(M))",
        sizes={"N": 7, "M": 4},
        symbolic=("N", "M"),
    ),
    "a branch of an index is never taken": case(
        "(A: f32[1]) -> f32[9]",
        "Y[i] = A[clamp(i, 0, 1) // 2 - 1 if clamp(i, 0, 1) >= 2 else 0]",
        sizes={},
    ),
}


def test_steps_on_a_stage_that_is_read_at_data_are_refused_and_not_ignored():
    table = case(
        "(X: u8[N]) -> f32[N]", "T[v] = exp(v / 255)", "Y[i] = T[X[i]]", schedule="T.vectorize(v)", sizes={"N": 5}
    )
    assert "read only at indices that come from tensor values" in check(table).refusal


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_the_reference(name):
    outcome = check(CASES[name])
    assert (outcome.failure, outcome.refusal) == (None, None)
    assert outcome.notes <= {"rightly raised IndexError"}
