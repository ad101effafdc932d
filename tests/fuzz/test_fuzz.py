"""A short run of the fuzzer, and proof that it notices faults."""

from dataclasses import replace
from random import Random

from loopwright_compiler import specialize
from loopwright_compiler.language import parse_operator
from tests.fuzz import campaign, rigged
from tests.fuzz.case import Case
from tests.fuzz.check import check
from tests.fuzz.coverage import coverage_of
from tests.fuzz.isolation import Child
from tests.fuzz.operators import random_operator
from tests.fuzz.report import Report
from tests.fuzz.shrink import shrink

CHAIN = Case(
    operator="""
def chain(A: f32[M, N], B: f32[N]) -> f32[M]:
    P[i, j] = abs(A[i, j]) * 2
    Q[i] = sum(P[i, k] + B[k] for k in range(N))
    R[i] = Q[i] * 3
    return R
""".lstrip(),
    schedule="outer, inner = R.split(i, 4)\nR.unroll(inner)\nQ.compute_at(R, outer)\nP.vectorize(j)\n",
    sizes={"M": 7, "N": 9},
    symbolic=("N",),
)


def test_random_operators_and_schedules_agree_with_the_reference(thorough):
    report = Report()
    campaign.run(range(250 if thorough else 70), report, jobs=2, show=1, shrinks=False)
    assert not report.failures, str(report)
    assert report.accepted["cases"] >= report.cases / 2
    assert report.mean("steps") >= 6
    assert report.mean("stages") >= 3
    assert report.mean("irregular") >= 0.5
    assert report.mean("gpu") >= 0.2


def test_a_seed_gives_the_same_case_in_any_process():
    with Child() as child:
        for seed in range(5):
            assert child.check(seed).case == check(seed).case


def test_a_printed_case_can_be_pasted():
    case = replace(random_operator(Random(1)), schedule=CHAIN.schedule, gpu=True, seed=3)
    pasted = eval(str(case), {"Case": Case})
    assert replace(pasted, operator=pasted.operator.lstrip(), schedule=pasted.schedule.lstrip()) == case


def test_a_wrong_result_is_found_and_shrunk():
    assert check(CHAIN).failure is None
    with Child(checker=rigged.subtracts_when_unrolled) as child:
        outcome = child.check(CHAIN)
        assert outcome.failure.cause == "native: wrong result"
        small = shrink(outcome, child.check).case
    assert small.schedule == "R.unroll(i)\n"
    assert "P[" not in small.operator
    assert (small.sizes, small.symbolic) == ({"M": 1, "N": 1}, ())


def test_a_bad_index_must_raise():
    source = "def gather(A: f32[2], Ids: i32[N]) -> f32[N]:\n    B[i] = A[Ids[i]]\n    return B\n"
    case = Case(source, {"N": 5}, ranges={"Ids": (2, 3)})
    assert check(case).notes == {"rightly raised IndexError"}
    with Child(checker=rigged.checks_no_index) as child:
        assert child.check(case).failure.cause == "native: no IndexError"


def test_a_crash_and_a_hang_are_failures_and_the_run_goes_on():
    with Child(patience=3, checker=rigged.dies_of_a_step) as child:
        crash = child.check(CHAIN)
        assert (crash.failure.cause, crash.case) == ("compile: crash: SIGSEGV", CHAIN)
        assert child.check(replace(CHAIN, schedule="R.parallel(i)")).failure.cause == "compile: hang"
        assert child.check(replace(CHAIN, schedule="")).failure is None


def test_a_refusal_is_no_failure():
    outcome = check(replace(CHAIN, schedule="Q.parallel(k)"))
    assert (outcome.failure, outcome.coverage) == (None, None)
    assert "threads would race" in outcome.refusal


def test_steps_meet_only_on_one_stage_or_on_neighbours():
    pairs = coverage_of(CHAIN, specialize(parse_operator(CHAIN.operator), {}).pipeline).pairs
    with_compute_at = {("compute_at", kind) for kind in ("split", "unroll", "vectorize")}
    assert pairs == {("split", "unroll"), *with_compute_at}
