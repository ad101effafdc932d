"""Changing the code of GPU kernels that are in use."""

import gc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from loopwright_runtime.kernel import family_of, load
from tests.runtime import test_swapping
from tests.runtime.cuda.stand_ins import Torch, installed
from tests.runtime.cuda.support import assert_same
from tests.runtime.test_swapping import W, mark_of, rows

pytestmark = pytest.mark.usefixtures("gpu")

artifact = partial(test_swapping.artifact, target="cuda:sm_75")

GATHER = """
def gather(Ids: i32[M], W: f32[N]) -> f32[M]:
    assert M > 0
    Y[i] = W[Ids[i]] + MARK
    return Y
"""


def test_a_graph_keeps_its_code_and_constants_through_a_swap_during_its_capture():
    library, layer = installed(Torch), load(artifact(1)).bind(W=W)
    successor = artifact(2)
    with library.side_stream(), ThreadPoolExecutor(1) as background:
        x = library.put(rows(2))
        with library.graph() as replay:
            before = layer(x)
            background.submit(family_of(layer).swap, successor).result()
            after = layer(x)
        family_of(layer).swap(artifact(3))
        gc.collect()
        assert_same(library.get(layer(x)), rows(2) * (W + 3))
        replay()
        assert_same(library.get(before), rows(2) * (W + 1))
        assert_same(library.get(after), rows(2) * (W + 2))


def test_a_swap_leaves_the_next_call_only_its_launch(mock_gpu):
    library, layer = installed(Torch), load(artifact(1)).bind(W=W)
    x = library.put(rows(2))
    layer(x)
    family_of(layer).swap(artifact(4), [(artifact(5, M=3, N=4), {})])
    counted = ("cuLaunchKernel", "cuMemAlloc_v2", "cuLibraryLoadData")
    launches, *rest = map(mock_gpu.calls, counted)
    layer(x)
    assert list(map(mock_gpu.calls, counted)) == [launches + 1, *rest]
    assert (mark_of(layer, 2), mark_of(layer, 3)) == (4, 5)
    assert family_of(layer).take_counts() == {(("M", 2), ("N", 4)): 3, (("M", 3), ("N", 4)): 1}


def test_a_fault_from_before_a_swap_is_raised_in_its_own_words():
    library, gather = installed(Torch), partial(artifact, schedule="", source=GATHER)
    layer = load(gather(1), {"M": 2, "N": 4}).bind(W=W)
    layer(library.put(np.array([1, 9], np.int32)))
    family_of(layer).swap(gather(1, M=2, N=4))
    with pytest.raises(IndexError, match="out of bounds"):
        layer.check()
    layer.check()
