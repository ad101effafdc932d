"""Jobs for ranges of sizes. They end by their searches or after so many trials, and never by the clock."""

from dataclasses import dataclass

import numpy as np
import pytest

import loopwright as lw
from loopwright_compiler import compile_kernel
from loopwright_compiler.reference import find_mismatch
from loopwright_runtime.kernel import Kernel
from loopwright_runtime.sizes import SizeRange
from loopwright_tuner.search import Candidate
from loopwright_workers.checking.sizes import sizes_to_check
from loopwright_workers.jobs.here import tune_here
from loopwright_workers.tuning.loop import Toolchain
from loopwright_workers.tuning.supply import start_search
from tests.compiler.support import AVX2, example, parsed, problem_of
from tests.workers import flawed

MATMUL = example("matmul.op")


@dataclass
class Short:
    """The real search, which ends after a few proposals."""

    search: object
    left: int

    def propose(self):
        self.left -= 1
        return self.search.propose() if self.left >= 0 else None

    def __getattr__(self, name):
        return getattr(self.search, name)


class Listed:
    def __init__(self, *schedules):
        self._left = list(schedules)

    def propose(self):
        return Candidate(self._left.pop(0), {"left": str(len(self._left))}) if self._left else None

    def tell(self, candidate, cost):
        pass


def tune(site, source, sizes, constant=(), *, proposals=3, inputs=None, numerics="default", **tools):
    tools = {"start_search": lambda *given: Short(start_search(*given), proposals), **tools}
    return tune_here(
        source,
        sizes=sizes,
        constant=constant,
        inputs=inputs,
        numerics=numerics,
        target=site.target,
        budget_seconds=600,
        database_url=site.store.url,
        toolchain=Toolchain(lock_folder=lambda: str(site.folder), **tools),
    )


def saved(site, job):
    return [trial.result for trial in site.store.trials.page(job, limit=200).items]


def test_a_job_joins_its_parts_winners_and_a_later_one_goes_on_from_its_trials(site):
    sizes = {"M": SizeRange(0, 40), "N": 64, "K": 96}
    first = tune(site, MATMUL, sizes, ["B"], default_schedule=lambda *_: "")
    assert (first.ending, first.outcomes.keys()) == ("exhausted", {"measured"})
    assert first.schedule.count("if ") == 2
    assert lw.build(MATMUL, first.schedule, sizes, constant=["B"]).artifact == first.artifact.sha256
    random = np.random.default_rng(0)
    a, b = random.standard_normal((40, 96), np.float32), random.standard_normal((96, 64), np.float32)
    layer = Kernel(first.artifact).bind(B=b)
    for rows in range(41):
        assert find_mismatch(parsed(MATMUL), {}, {"A": a[:rows], "B": b}, layer(a[:rows])) is None

    second = tune(site, MATMUL, sizes, ["B"], default_schedule=lambda *_: "")
    before, after = (
        {frozenset(trial.knobs.items()) for trial in saved(site, job) if trial.knobs} for job in (first.job, second.job)
    )
    for knobs in (before, after):
        assert {dict(each)["variant"] for each in knobs} == {"M == 1", "0 <= M <= 8", "9 <= M <= 40"}
    assert not before & after
    assert second.schedule.count("if ") == 2


@pytest.mark.parametrize("condition", ["M == 1000", "M == 21", "M % 7 == 5 and M > 21"])
def test_a_kernel_that_is_wrong_at_an_end_a_boundary_or_a_tail_is_never_served(site, condition):
    schedule = "if M <= 20:\n    pass\nelse:\n    outer, inner = Y.split(i, 7)\n"
    result = tune(
        site,
        flawed.SOURCE,
        {"M": SizeRange(17, 1000, {500: 1})},
        compile=flawed.Compiler(condition, "split(i, 7)"),
        default_schedule=lambda *_: schedule,
        start_search=lambda *_: Listed(),
    )
    default = saved(site, result.job)[0]
    assert (default.outcome, default.detail[:5]) == ("wrong", "at M=")
    assert eval(condition, {"M": int(default.detail[5:].partition(",")[0])})
    assert "split(i, 7)" not in result.schedule


def test_a_part_whose_winner_fails_among_the_others_gets_another(site):
    """Every default is vectorized, and wrong only at a size that no heat is timed at."""
    result = tune(
        site,
        flawed.SOURCE,
        {"M": SizeRange(300, 400)},
        compile=flawed.Compiler("M == 400", "vectorize"),
        default_schedule=lambda *_: "Y.vectorize(k)\n",
        start_search=lambda *_: Listed("Y.unroll(k)\n", "Y.reorder(k, i)\n"),
    )
    assert "vectorize" not in result.schedule
    x, w = np.ones((400, 12), np.float32), np.ones(12, np.float32)
    assert (Kernel(result.artifact)(x, w) == 12).all()


def test_under_fixed_numerics_a_kernel_with_other_bits_is_wrong(site):
    result = tune(
        site,
        flawed.SOURCE,
        {"M": SizeRange(300, 400)},
        numerics="fixed",
        compile=flawed.ignoring_numerics,
        default_schedule=lambda *_: "Y.unroll(k)\n",
        start_search=lambda *_: Listed("Y.vectorize(k)\n", "Y.reorder(k, i)\n"),
    )
    trials = [trial for trial in saved(site, result.job) if trial.knobs]
    reordered, vectorized = sorted(trials, key=lambda trial: "vectorize" in trial.schedule)
    assert (reordered.outcome, vectorized.outcome) == ("measured", "wrong")
    assert "its bits differ from the first kernel's" in vectorized.detail


def test_several_ranges_with_an_assertion_indices_and_sample_inputs(site):
    source = """
def centred(Ids: i32[M], Table: f32[V, 8], Scale: f32[8]) -> f32[M, 8]:
    assert M % 4 == 0
    Mean[j] = sum(Table[v, j] for v in range(V)) / V
    Y[i, j] = (Table[Ids[i], j] - Mean[j]) * Scale[j]
    return Y
"""
    ids, sizes = np.arange(12, dtype=np.int32) % 9, {"M": SizeRange(1, 14), "V": SizeRange(0, 9)}
    result = tune(site, source, sizes, ["Table", "Scale"], proposals=1, inputs={"Ids": ids})
    assert result.outcomes.keys() == {"measured"}
    table, scale = np.random.default_rng(0).standard_normal((5, 8), np.float32), np.ones(8, np.float32)
    np.testing.assert_allclose(Kernel(result.artifact)(ids[:4], table, scale), (table - table.mean(0))[:4], atol=1e-6)


def test_the_sizes_to_check_take_in_both_sides_of_each_boundary_and_every_tail():
    tiles = "    block, rest = C.split(i, 90)\n    tile, row = C.split(rest, 6)\n    jo, ji = C.split(j, 13)\n"
    schedule = f"if M == 64:\n    pass\nelif M <= 100:\n    C.vectorize(k)\nelse:\n{tiles}"
    artifact = compile_kernel(problem_of(MATMUL, {"M": (0, 512), "N": 20, "K": (3, 40)}), schedule, AVX2)
    _, middle, last = variants = [points for _, points in sizes_to_check(artifact, seed=0)]
    assert {0, 63, 64, 65, 100, 101, 179, 180, 181, 512} <= {point["M"] for points in variants for point in points}
    assert {point["M"] % 6 for point in last if point["M"] > 100} == set(range(6))
    assert {point["K"] % 16 for point in middle} == set(range(16))
    assert len(last) < 25  # The columns do not grow with any size, so their tile adds none.
    assert sizes_to_check(artifact, seed=1) != sizes_to_check(artifact, seed=0)
