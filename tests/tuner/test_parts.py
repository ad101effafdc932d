"""How ranges are cut into parts, and the default schedule for them."""

import numpy as np
import pytest

import loopwright as lw
from loopwright_compiler.reference import find_mismatch
from loopwright_compiler.schedule.variants import holds
from loopwright_tuner.parts import MOST_CELLS, divide, with_probes
from tests.compiler.support import example, parsed, problem_of

MATMUL = example("matmul.op")
FOURS = MATMUL.replace(":\n", ":\n    assert M % 4 == 0\n", 1)


def parts_of(source=MATMUL, **sizes):
    problem = problem_of(source, {"N": 8, "K": 8, **sizes})
    return problem, with_probes(problem, divide(problem))


def test_small_sizes_are_cut_finest():
    names = [part.name for part in parts_of(M=(1, 512))[1]]
    assert names == ["M == 1", "2 <= M <= 8", "9 <= M <= 32", "33 <= M <= 128", "129 <= M <= 512"]
    assert [part.name for part in parts_of(M=(100, 120))[1]] == ["100 <= M <= 120"]


def test_a_value_seen_most_gets_a_variant_and_most_of_the_weight():
    _, parts = parts_of(M={"min": 2, "max": 512, "values": [64, 100], "weights": [9, 1]})
    assert (parts[0].name, round(parts[0].weight, 2)) == ("M == 64", 0.72)
    assert (("M", 100),) in [probe.sizes for part in parts for probe in part.probes]


@pytest.mark.parametrize("source", [MATMUL, FOURS])
@pytest.mark.parametrize(
    "sizes",
    [
        {"M": (0, 4)},
        {"M": (1, 10**9)},
        {"M": (3, 70), "N": (1, 512), "K": (0, 600)},
        {"M": {"min": 1, "max": 99, "values": [8, 9]}, "N": {"min": 1, "max": 99, "values": [5]}},
    ],
)
def test_each_part_is_timed_at_sizes_that_it_serves(source, sizes):
    problem, parts = parts_of(source, **sizes)
    assert sum(part.weight for part in parts) == pytest.approx(1)
    assert sum(any(low < high for low, high in part.bounds.values()) for part in parts) <= MOST_CELLS
    for part in parts:
        for point in [dict(probe.sizes) for probe in part.probes]:
            assert problem.accepts(point)
            assert next(other for other in parts if holds(other.bounds, point)) is part


def test_with_fixed_numerics_all_variants_give_the_same_bits():
    source, random = example("dense_gelu.op"), np.random.default_rng(0)
    x, w, bias = (random.standard_normal(shape, np.float32) for shape in ((40, 300), (24, 300), 24))
    layer = lw.build(source, sizes={"M": (1, 40), "N": 24, "K": 300}, constant=["W"], numerics="fixed").bind(W=w)
    assert layer.schedule.count("if ") == 2
    whole = lw.build(source, "", numerics="fixed")(x, w, bias)
    assert find_mismatch(parsed(source), {}, {"X": x, "W": w, "Bias": bias}, whole) is None
    for rows in range(1, 41):
        assert layer(x[:rows], bias).tobytes() == whole[:rows].tobytes()
