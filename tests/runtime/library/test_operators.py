"""Each ready operator gives what PyTorch gives, and can be tuned."""

import numpy as np
import pytest

import loopwright as lw
from loopwright_compiler import specialize
from loopwright_compiler.language import parse_operator
from loopwright_runtime import library
from loopwright_workers.checking import Checker, Verdict
from tests.runtime.library.cases import CASES, HEADS, IMAGES, torch

every_case = pytest.mark.parametrize(("name", "sizes", "formula"), CASES, ids=[case[0] for case in CASES])
first_cases = {name: (sizes, formula) for name, sizes, formula in reversed(CASES)}


def problem_of(name, sizes):
    return specialize(parse_operator(library.source(name)), sizes)


def random_inputs(name, sizes, scale=1):
    random, problem = np.random.default_rng(0), problem_of(name, sizes)

    def draw(tensor):
        shape = problem.input_shapes[tensor.name]
        match tensor.name:
            case "Mask":
                return random.random(shape) < 0.6
            case "Ids":
                return random.integers(sizes["V"], size=shape)
            case "Var":
                return random.random(shape, np.float32)
        return random.standard_normal(shape, np.float32) * np.float32(scale)

    return [draw(tensor) for tensor in problem.operator.inputs]


def assert_as_in_pytorch(kernel, formula, inputs, tolerance=1e-5):
    expected = formula(*map(torch.from_numpy, inputs)).numpy()
    np.testing.assert_allclose(kernel(*inputs), expected, rtol=1e-5, atol=tolerance, strict=True)


def test_every_operator_has_a_case():
    assert set(first_cases) == set(library.names())


@every_case
def test_it_matches_pytorch_and_passes_the_checks_of_a_job(name, sizes, formula):
    kernel, inputs = lw.build(f"lib:{name}", sizes=sizes), random_inputs(name, sizes)
    assert_as_in_pytorch(kernel, formula, inputs)

    problem, out = problem_of(name, sizes), kernel(*inputs)
    checker = Checker(problem.operator, problem.sizes)
    for check in (checker.check, checker.check_winner):
        assert check(lambda arguments: kernel(**arguments, out=out), [out]) == Verdict()


@pytest.mark.parametrize("name", ["conv2d", "group_norm", "masked_attention"])
def test_it_matches_pytorch_on_a_gpu(gpu, name):
    sizes, formula = first_cases[name]
    kernel = lw.build(f"lib:{name}", sizes=sizes, target="cuda")
    assert_as_in_pytorch(kernel, formula, random_inputs(name, sizes))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm", "group_norm"])
def test_the_default_eps_is_pytorchs(name):
    sizes, formula = first_cases[name]
    x, *weights = random_inputs(name, sizes)
    assert_as_in_pytorch(lw.build(f"lib:{name}", "", sizes), formula, [x * np.float32(1e-3), *weights])


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "causal_attention"])
def test_large_scores_do_not_overflow(name):
    sizes, formula = first_cases[name]
    inputs = [np.round(array) for array in random_inputs(name, sizes, scale=100)]
    assert_as_in_pytorch(lw.build(f"lib:{name}", "", sizes), formula, inputs, tolerance=1e-3)


@pytest.mark.parametrize("name", ["masked_attention", "padded_attention"])
def test_a_query_that_sees_no_key_gives_zeros(name):
    kernel, inputs = lw.build(f"lib:{name}", sizes=HEADS), random_inputs(name, HEADS)
    inputs[-1][1] = False
    assert not kernel(*inputs)[1].any()
    assert_as_in_pytorch(kernel, first_cases[name][1], inputs)


def test_a_convolution_of_open_sizes_serves_any_image():
    kernel = lw.build("lib:conv2d", sizes={"C": 6, "K": 9, "KH": 3, "KW": 2})
    sizes, formula = first_cases["conv2d"]
    for image in ({}, {"N": 1, "H": 3, "W": 21}):
        assert_as_in_pytorch(kernel, formula, random_inputs("conv2d", sizes | image))


@pytest.mark.parametrize(
    ("name", "sizes", "cause"),
    [
        ("conv2d", {"groups": 4}, "groups must divide C"),
        ("conv2d", {"groups": 0}, "must be at least 1"),
        ("conv2d", {"stride": 0}, "must be at least 1"),
        ("conv2d", {"KH": 8}, "must fit in the padded"),
        ("conv2d", {"KH": 20}, "must fit in the padded"),
        ("conv1d", {"dilation": 7}, "must fit in the padded"),
        ("conv2d_per_axis", {"stride_w": 0}, "start at 1"),
        ("max_pool2d", {"padding": 2}, "twice the padding"),
        ("avg_pool2d", {"kernel_size": 8}, "must fit in the padded"),
        ("group_norm", {"groups": 4}, "groups must divide C"),
    ],
)
def test_sizes_that_pytorch_refuses_are_refused(name, sizes, cause):
    with pytest.raises(lw.OperatorError, match=cause):
        problem_of(name, first_cases[name][0] | sizes)


def test_an_adaptive_pool_is_global_by_default():
    kernel = lw.build("lib:adaptive_avg_pool2d", "", IMAGES)
    assert_as_in_pytorch(kernel, lambda x: x.mean((2, 3), keepdim=True), random_inputs("adaptive_avg_pool2d", IMAGES))
