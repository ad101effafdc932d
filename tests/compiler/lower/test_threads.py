"""GPU schedules, in the simulator, which raises on a race, a missed barrier or a read of what was never written."""

import numpy as np
import pytest

from tests.compiler.support import assert_same, simulated, whole_numbers


@pytest.mark.parametrize("width", [1, 7, 32, 37])
def test_a_reduction_across_any_number_of_threads(width):
    source = """def lowest(X: i32[M, N]) -> i32[M]:
        Low[m] = min(X[m, n] for n in range(N))
        return Low
    """
    schedule = f"""
        block, rows = Low.split(m, 4)
        again, row = Low.split(rows, 2)
        no, ni = Low.split(n, {width})
        Low.bind(block, "blockIdx.x")
        Low.bind(row, "threadIdx.y")
        Low.bind(ni, "threadIdx.x")
    """
    x = whole_numbers((7, 40), low=100, high=1000)
    x[[0, 3, 6], [6, 39, 36]] = 3, 2, 1
    assert_same(simulated(source, schedule)(x), x.min(1))


def test_a_range_may_start_at_an_index_that_was_fused_and_bound():
    source = """def later_peak(X: i32[B, N]) -> i32[B, N]:
        Peak[b, t] = max(X[b, u] - (u - t) for u in range(t, N))
        return Peak
    """
    schedule = """
        both = Peak.fuse(b, t)
        block, thread = Peak.split(both, 6)
        uo, ui = Peak.split(u, 4)
        Peak.bind(block, "blockIdx.x")
        Peak.bind(thread, "threadIdx.x")
    """
    x = whole_numbers((2, 13))
    expected = [[(row[t:] - np.arange(13 - t)).max() for t in range(13)] for row in x]
    assert_same(simulated(source, schedule)(x), np.array(expected, np.int32))


@pytest.mark.parametrize(
    "filling",
    [
        'turn, filler = Tile.split(i0, 5)\nTile.bind(filler, "threadIdx.x")',
        "Tile.cooperate(i0)",
        "Tile.cooperate(i0, vector=2)",
    ],
)
def test_threads_past_the_edge_still_fill_shared_tiles_and_meet(filling):
    source = """def correlate(X: i32[N + K], F: i32[K + 1]) -> i32[N]:
        Out[i] = sum(X[i + k] * F[k] for k in range(K + 1))
        return Out
    """
    steps = [
        "block, thread = Out.split(i, 5)",
        "ko, ki = Out.split(k, 3)",
        "Out.reorder(block, ko, thread, ki)",
        'Out.bind(block, "blockIdx.x")',
        'Out.bind(thread, "threadIdx.x")',
        'Tile = X.cache_read("shared")',
        "Tile.compute_at(Out, ko)",
        filling,
    ]
    x, taps = whole_numbers(18), whole_numbers(8, seed=1)
    assert_same(simulated(source, "\n".join(steps), {"N": 11, "K": 7})(x, taps), np.correlate(x, taps))
