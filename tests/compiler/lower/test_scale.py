"""Very large tensors, and long chains of stages."""

import numpy as np
import pytest

from loopwright_compiler import lower_to_llvm
from loopwright_runtime.errors import ScheduleError
from tests.compiler.support import AVX2, assert_same, native, nest, problem_of, whole_numbers


@pytest.mark.parametrize("is_fixed", [False, True], ids=["symbolic", "fixed"])
def test_a_tensor_of_more_than_two_billion_elements(is_fixed):
    source = """def far(X: u8[H, W], Rows: u32[N]) -> (u8[40], u8[N], u8[9]):
        End[i] = X[H - 1, W - 40 + i]
        Picked[n] = X[Rows[n], W - 1]
        Strided[i] = X[H // 8 * i, 3]
        return End, Picked, Strided
    """
    height, width = 2**16 + 1, 2**16 + 3
    # Only the pages that are touched take memory.
    x = np.zeros((height, width), np.uint8)
    rows = np.array([height - 1, 2**15, 0], np.uint32)
    x[-1, -40:], x[rows, -1], x[:: height // 8, 3] = np.arange(1, 41), [50, 51, 52], np.arange(60, 69)
    schedule = "End.vectorize(i)\nPicked.vectorize(n, 4)\nStrided.vectorize(i, 8)"
    kernel = native(source, schedule, {"H": height, "W": width} if is_fixed else {})
    assert_same(kernel(x, rows), (x[-1, -40:], x[rows, -1], x[:: height // 8, 3]))


def test_a_loop_of_more_than_two_billion_steps():
    source = """def find(X: u8[N]) -> i64[()]:
        Where = argmax(X[k] for k in range(N) if k >= N - 100)
        return Where
    """
    x = np.zeros(2**31 + 1000, np.uint8)
    x[-7] = 1
    assert native(source)(x) == len(x) - 7


def chain(count, reads=("i", "i + 1", "i + 2")):
    stages = [f"    S{n + 1}[i] = {' + '.join(f'S{n}[{read}]' for read in reads)}\n" for n in range(count)]
    return f"def chain(X: i32[N]) -> i32[N]:\n    S0 = pad(X, 0)\n{''.join(stages)}    return S{count}\n"


def chained(x, count):
    x = np.pad(x, (0, 2 * count))
    for _ in range(count):
        x = x[:-2] + x[1:-1] + x[2:]
    return x


def in_tiles(count):
    return f"io, ii = S{count}.split(i, 16)\n" + "".join(f"S{n}.compute_at(S{count}, io)\n" for n in range(count))


def inlined(count):
    return "".join(f"S{n}.inline()\n" for n in range(count))


@pytest.mark.parametrize("schedule", [lambda _: "", in_tiles], ids=["at the root", "in tiles"])
def test_a_chain_of_a_hundred_stencils(schedule):
    x = whole_numbers(250)
    assert_same(native(chain(100), schedule(100))(x), chained(x, 100))
    short, long = [len(lower_to_llvm(problem_of(chain(n)), schedule(n), AVX2).splitlines()) for n in (10, 40)]
    assert long < 5 * short


def test_inlining_a_deep_chain_shares_what_its_reads_have_in_common():
    x = whole_numbers(70)
    assert_same(native(chain(16), inlined(16))(x), chained(x, 16))
    assert len(lower_to_llvm(problem_of(chain(16)), inlined(16), AVX2).splitlines()) < 20_000
    assert len(nest(chain(16), inlined(16))) < 20_000


def test_inlining_that_would_explode_is_refused():
    with pytest.raises(ScheduleError, match=r"inlining S\d+ would make S\d+ larger than the limit.*compute_at") as info:
        nest(chain(40, ("2 * i", "2 * i + 1")), inlined(40), {"N": 1})
    assert info.value.line < 20
