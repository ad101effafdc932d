"""Options as text, and the tree of choices."""

import numpy as np

from loopwright_tuner.draft import Draft, Knob
from loopwright_tuner.nests import Site
from loopwright_tuner.options import likeness
from loopwright_tuner.space import Space
from tests.compiler.support import example, problem_of

MATMUL = problem_of(example("matmul.op"), {"M": 8, "N": 8, "K": 8})


def described(options):
    knobs = []
    Draft(MATMUL.pipeline, lambda knob: knobs.append(knob) or 0).choose("C", "knob", options, 1)
    return knobs[0].options


def test_options_are_described_without_names_or_estimates():
    (stage,) = MATMUL.pipeline.stages
    (i, j), (k,) = stage.axes, stage.reduction_variables
    assert described([64, True, None, "two words", (k, 4), {i: 6, j: 16}, Site("C", "j_tile", 12, {})]) == (
        "64",
        "true",
        "none",
        "two_words",
        "0=reduction[-1] 1=4",
        "axis[-2]=6 axis[-1]=16",
        "stage=stage0 loop=axis[-1]_tile in_reduction=false",
    )


def test_options_that_read_alike_are_still_told_apart():
    assert len(set(described([object(), object(), "A", "a"]))) == 4


def test_likeness_follows_the_numbers_and_is_a_covariance():
    assert 1 == likeness("64", "64") > likeness("64", "48") > likeness("64", "8") > likeness("64", "none") == 0
    options = ["", "none", "0", "1", "64", "65", *[f"a={a} b={b}" for a in (1, 2, "x") for b in range(9)], "a=1", "b=3"]
    assert np.linalg.eigvalsh([[likeness(first, second) for first in options] for second in options]).min() > 0


def test_a_value_that_is_no_option_gives_the_nearest_or_else_the_models_choice():
    space = Space(lambda chooser: str(chooser(Knob("block", ("96", "24", "200"), 1))))
    assert [space.nearest({"block": value}).schedule for value in ("24", "256", "31", "rows")] == ["1", "2", "1", "0"]
    assert space.written == 3


def test_a_name_may_be_asked_twice():
    short, long = Knob("unroll", ("1", "2"), 1), Knob("unroll", ("1", "2", "4"), 1)
    point = Space(lambda chooser: str([chooser(knob) for knob in (short, long, short)])).walk(lambda k: k.count - 1)
    assert (point.schedule, point.values) == ("[1, 2, 1]", {"unroll": "2", "unroll_": "4"})
