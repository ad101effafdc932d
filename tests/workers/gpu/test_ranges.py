"""A GPU's launcher chooses among variants as a CPU's code does."""

import numpy as np
import pytest

import loopwright as lw
from loopwright_runtime.host import tuning_target
from loopwright_runtime.kernel import Kernel
from loopwright_runtime.sizes import SizeRange
from tests.compiler.support import assert_same, whole_numbers
from tests.workers.test_range_jobs import MATMUL, tune


def test_a_range_is_tuned_and_served_on_a_gpu(pycuda, site):
    site.target = tuning_target("cuda")
    result = tune(site, MATMUL, {"M": SizeRange(1, 6), "N": 5, "K": 4}, ["B"], proposals=2)
    assert result.outcomes.keys() == {"measured"}
    assert result.schedule.startswith("if M == 1:")
    b = whole_numbers((4, 5), np.float32)
    layer = Kernel(result.artifact).bind(B=b)
    for a in (whole_numbers((rows, 4), np.float32) for rows in range(1, 7)):
        assert_same(layer(a), a @ b)
    with pytest.raises(ValueError, match="from 1 to 6"):
        layer(np.ones((7, 4), np.float32))


def test_a_limit_of_the_device_holds_only_for_the_variant_that_meets_it(gpu):
    source = "def twice(X: f32[N]) -> f32[N]:\n    Y[i] = 2 * X[i]\n    return Y"
    schedule = 'if N <= 5000:\n    Y.bind(i, "threadIdx.x")\nelse:\n    Y.bind(i, "blockIdx.x")'
    kernel = lw.build(source, schedule, {"N": (1, 6000)}, target="cuda")
    for x in (whole_numbers(count, np.float32) for count in (3, 1024, 5001)):
        assert_same(kernel(x), 2 * x)
    with pytest.raises(lw.OperatorError, match="needs 1025 threads"):
        kernel(np.ones(1025, np.float32))
