"""The suite's operators, compiled to PTX and run on the device."""

from dataclasses import replace

import pytest

import loopwright as lw
from benchmarks.suite import EXAMPLES
from loopwright_runtime.host import resolve_target
from loopwright_tuner import write_schedule
from tests.gpu.checking import CASES, chooser, mismatch, shrunk


@pytest.fixture
def points(pytestconfig):
    return 1 << 21 if pytestconfig.getoption("real_gpu") else 1 << 12


def test_adaptive_pool_on_symbolic_sizes(cuda):
    pool = CASES["adaptive_pool"]
    kernel = lw.build(pool.source, (EXAMPLES / "adaptive_pool.cuda.schedule").read_text(), target="cuda")
    for variant, sizes in enumerate([(3, 60, 60, 17, 17), (1, 1, 1, 1, 1), (2, 5, 37, 19, 3), (2, 32, 64, 16, 32)]):
        case = replace(pool, sizes=dict(zip(("BC", "H", "W", "OH", "OW"), sizes, strict=True)))
        assert mismatch(cuda, kernel, case, variant, OH=sizes[3], OW=sizes[4]) is None, sizes


def test_a_grid_past_the_limit_of_z(cuda):
    case = replace(CASES["adaptive_pool"], sizes={"BC": 65_600, "H": 1, "W": 2, "OH": 1, "OW": 1})
    kernel = lw.build(case.source, 'B.bind(c, "blockIdx.z")', case.sizes, "cuda")
    assert mismatch(cuda, kernel, case) is None


@pytest.mark.parametrize("name", CASES)
def test_default_and_sampled_schedules(cuda, pytestconfig, points, name):
    usual = 10 if pytestconfig.getoption("real_gpu") else int(CASES[name].group == "suite")
    samples = pytestconfig.getoption("gpu_samples") or usual
    target = resolve_target("cuda")
    for sample in range(samples + 1):
        case = shrunk(CASES[name], points, odd=sample % 2 == 0)
        schedule = write_schedule(case.problem, target, chooser(sample and f"{name} {sample}"))
        print(f"Sample {sample}, at {case.sizes}:\n{schedule}")  # pytest shows it after a fault too.
        kernel = lw.build(case.source, schedule, case.sizes, "cuda", case.constant)
        assert mismatch(cuda, kernel, case, sample) is None
