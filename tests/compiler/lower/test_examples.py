"""The schedules in examples/, exactly as they are written."""

import re

import numpy as np
import pytest

from loopwright_compiler.ir.numeric import evaluate_index
from tests.compiler.support import (
    allocations,
    assert_same,
    either_way,
    example,
    lowered,
    native,
    nest,
    simulated,
    whole_numbers,
)


def texts(name, machine="cpu"):
    return example(f"{name}.op"), example(f"{name}.{machine}.schedule")


def test_adaptive_pool_on_threads_with_every_size_symbolic():
    kernel = simulated(*texts("adaptive_pool", "cuda"))

    def windows(length, count):
        return [slice(n * length // count, -(-(n + 1) * length // count)) for n in range(count)]

    for channels, height, width, rows, columns in [(2, 23, 19, 17, 5), (1, 3, 40, 5, 18), (1, 1, 1, 1, 1)]:
        a = whole_numbers((channels, height, width), np.float32)
        sums = [[[plane[y, x].sum() for x in windows(width, columns)] for y in windows(height, rows)] for plane in a]
        assert_same(kernel(a, OH=rows, OW=columns), np.array(sums))


@pytest.mark.parametrize("sizes", [{}, {"R": 5, "Z": 6, "Y": 7, "X": 9}], ids=["symbolic", "fixed"])
def test_argmax_has_its_reduction_outside_a_tile_of_accumulators(sizes):
    text = nest(*texts("argmax"), sizes)
    assert re.search(r"for r in .*\n +for z in .*\n +for y in .*\n +for x in .*\n.*A\[r, ", text)
    assert re.search(r"allocate \S+: f32\[4, 4, 4\]", text)
    shapes = [[extent.value for extent in s.shape] for s in allocations(lowered(*texts("argmax"), sizes)).values()]
    assert shapes == [[4, 4, 4]] * len(shapes)


@either_way
@pytest.mark.parametrize("sizes", [{}, {"R": 5, "Z": 6, "Y": 7, "X": 5}], ids=["symbolic", "fixed"])
def test_argmax_on_sizes_that_the_tile_does_not_divide(build, sizes):
    a = whole_numbers((5, 6, 7, 5), np.float32, low=-2, high=2)
    a[[1, 3], 5, 6, 4] = np.nan
    a[:, 0, 0, 0] = -np.inf
    assert_same(build(*texts("argmax"), sizes)(a), a.argmax(0).astype(np.int32))


def resample(image, rows, columns):
    def f0(y, x):
        return image[np.clip(y, 0, image.shape[0] - 1), np.clip(x, 0, image.shape[1] - 1)]

    def f1(y, x):
        return f0(y // 2 + 2, x // 2 + 2) + f0(y // 2 - 2, x // 2) + f0(y, x + 1) + f0(y - 1, x - 1)

    y, x = np.indices((rows, columns))
    return f1(2 * y - 2, 2 * x) + f1(2 * y + 2, 2 * x + 1) + f1(y - 1, x - 1) + f1(y - 1, x - 2)


@either_way
@pytest.mark.parametrize("sizes", [{}, {"H": 21, "W": 5, "OH": 17, "OW": 1}], ids=["symbolic", "fixed"])
def test_resample_with_nested_hoists(build, sizes):
    image = whole_numbers((21, 5), np.uint8, 0, 256)
    kernel = build(*texts("resample"), sizes)
    for rows, columns in [(17, 1)] if sizes else [(17, 1), (1, 1), (2, 6)]:
        assert_same(kernel(image) if sizes else kernel(image, OH=rows, OW=columns), resample(image, rows, columns))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (16, 3), (17, 20), (40, 9)])
def test_resample_allocates_for_its_largest_iteration_from_sizes_alone(rows, columns):
    program = lowered(*texts("resample"))
    values = {size: {"H": 50, "W": 50, "OH": rows, "OW": columns}[size.label] for size in program.pipeline.sizes}
    shapes = {name: statement.shape for name, statement in allocations(program).items()}
    assert all(extent.variables <= values.keys() for shape in shapes.values() for extent in shape)
    f1, f0 = [[evaluate_index(extent, values) for extent in shapes[name]] for name in ("F1", "F0")]
    y, x = np.arange(rows), np.arange(columns)
    ys, xs = np.array([2 * y - 2, 2 * y + 2, y - 1]), np.array([2 * x + 1, x - 2])
    assert f1[0] > np.ptp(ys, axis=0).max() and f1[1] > np.ptp(xs)
    y, x = np.arange(ys.min(), ys.max() + 1), np.arange(xs.min(), xs.max() + 1)
    assert f0[0] > np.ptp([y // 2 + 2, y // 2 - 2, y, y - 1], axis=0).max()
    assert f0[1] > np.ptp([x // 2 + 2, x // 2, x + 1, x - 1], axis=0).max()


@pytest.mark.parametrize("is_fixed", [False, True], ids=["symbolic", "fixed"])
@pytest.mark.parametrize(
    ("build", "machine", "shape"),
    [(native, "cpu", (151, 530, 261)), (simulated, "cpu", (7, 19, 5)), (simulated, "cuda", (9, 131, 11))],
)
def test_matmul(build, machine, shape, is_fixed):
    m, n, k = shape
    a, b = whole_numbers((m, k), np.float32), whole_numbers((k, n), np.float32, seed=1)
    assert_same(build(*texts("matmul", machine), {"M": m, "N": n, "K": k} if is_fixed else {})(a, b), a @ b)


@either_way
def test_softmax(build):
    kernel = build(*texts("softmax"))
    for shape in [(3, 1), (5, 77)]:
        x = 30 * np.random.default_rng(0).standard_normal(shape, np.float32)
        powers = np.exp((x - x.max(1, keepdims=True)).astype(np.float64))
        np.testing.assert_allclose(kernel(x), powers / powers.sum(1, keepdims=True), rtol=2e-6, atol=1e-37)
