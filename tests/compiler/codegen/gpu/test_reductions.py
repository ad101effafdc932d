"""Reductions across threads."""

import numpy as np
import pytest

from loopwright_runtime.dtypes import DTYPES
from tests.compiler.codegen.gpu.support import Built, entries, instructions
from tests.compiler.support import whole_numbers

# Swapping its operands rounds differently, and the first value is read in one branch only.
WEIGHTED_MEAN = """reduce(
    lambda a, b: (b[0] if a[1] == 0 else a[0] + (b[0] - a[0]) * (b[1] / (a[1] + b[1])), a[1] + b[1]),
    (0, 0),
    ((X[b, z, y, x], f32(1)) {loops})
)"""


def broadcast(axes, reduction="sum(X[b, z, y, x] {loops})", dtype="f32", names="Total[{point}]"):
    """An operator in which each thread writes its team's total, and its schedule. Teams lie along `axes`."""
    kept = ["b", *[axis for axis in "zyx" if axis not in axes]]
    loops, point = " ".join(f"for {axis} in range(N{axis})" for axis in axes), ", ".join(kept)
    source = f"""def totals(X: {dtype}[2, Nz, Ny, Nx]) -> {dtype}[2, Nz, Ny, Nx]:
    {names.format(point=point)} = {reduction.format(loops=loops)}
    Y[b, z, y, x] = {dtype}(Total[{point}])
    return Y
    """
    steps = [f"Y.reorder({point}, {', '.join(axes)})", 'Y.bind(b, "blockIdx.x")']
    steps += [f'Y.bind({axis}, "threadIdx.{axis}")' for axis in "xyz"]
    steps += [f"Total.compute_at(Y, {kept[-1]})", 'Total.store_in("local")']
    return source, "\n".join([*steps, *[f'Total.bind({axis}, "threadIdx.{axis}")' for axis in axes]])


def sizes_of(block):
    return dict(zip(("Nx", "Ny", "Nz"), block, strict=True))


def require_agreement(result, axes):
    first = result[(slice(None), *[slice(1) if axis in axes else slice(None) for axis in "zyx"])]
    assert result.tobytes() == np.broadcast_to(first, result.shape).tobytes()


@pytest.mark.parametrize(
    ("axes", "block", "has_barrier"),
    [
        ("x", (8, 3, 1), False),
        ("x", (32, 2, 1), False),
        ("x", (7, 3, 1), False),
        ("x", (7, 9, 1), True),
        ("x", (37, 2, 1), True),
        ("x", (96, 2, 1), True),
        ("x", (224, 1, 1), True),
        ("x", (1024, 1, 1), True),
        ("y", (4, 8, 3), False),
        ("y", (8, 12, 2), True),
        ("y", (5, 11, 2), True),
        ("y", (32, 3, 1), True),
        ("y", (40, 4, 1), True),
        ("z", (3, 2, 13), True),
        ("xy", (16, 4, 2), True),
        ("yz", (2, 5, 7), True),
        ("xz", (6, 3, 5), True),
        ("xyz", (5, 3, 7), True),
    ],
)
def test_every_thread_of_a_team_gets_the_same_bits(cuda, axes, block, has_barrier):
    kernel = Built(*broadcast(axes, WEIGHTED_MEAN, names="Total[{point}], Count[{point}]"), sizes_of(block))
    x = np.random.default_rng(0).random((2, *block[::-1]), np.float32)
    (y,) = kernel.check(cuda, sizes_of(block), X=x)
    require_agreement(y, axes)
    means = x.mean(tuple(3 - "xyz".index(axis) for axis in axes), keepdims=True)
    np.testing.assert_allclose(y, np.broadcast_to(means, y.shape), rtol=1e-5)
    assert ("bar.sync" in instructions(entries(kernel.artifact)["0"])) == has_barrier


@pytest.mark.parametrize("axes", ["x", "y", "xz"])
def test_blocks_of_symbolic_sizes(cuda, axes):
    kernel = Built(*broadcast(axes, dtype="i32"))
    for block in [(1, 1, 1), (5, 3, 2), (32, 4, 1), (33, 7, 3), (3, 50, 2), (1, 70, 1), (100, 1, 2), (2, 2, 64)]:
        kernel.check(cuda, sizes_of(block), X=whole_numbers((2, *block[::-1])))


@pytest.mark.parametrize(
    ("dtype", "reducer"),
    [("bool", "all"), ("i8", "min"), ("u16", "max"), ("i64", "sum"), ("f16", "max"), ("bf16", "min"), ("f64", "sum")],
)
def test_each_width_of_type_is_shuffled_whole(cuda, dtype, reducer):
    block = (64, 3, 1)
    kernel = Built(*broadcast("x", f"{reducer}(X[b, z, y, x] {{loops}})", dtype), sizes_of(block))
    x = whole_numbers((2, *block[::-1]), np.int64, 0, 120) * (3**25 if dtype in ("i64", "f64") else 1)
    require_agreement(*kernel.check(cuda, sizes_of(block), X=x.astype(DTYPES[dtype].numpy)), "x")


def test_argmax_finds_the_first_of_equals_in_another_warp(cuda):
    sizes = sizes_of((160, 2, 1))
    kernel = Built(*broadcast("x", "argmax(X[b, z, y, x] {loops})"), sizes)
    x = np.zeros((2, 1, 2, 160), np.float32)
    x[0, 0, 0, [45, 70, 159]], x[1, 0, 1, [131, 140]] = 1, np.nan
    assert kernel.check(cuda, sizes, X=x)[0][..., 9].ravel().tolist() == [45, 0, 0, 131]


def test_a_tile_shares_its_barriers_and_a_loop_may_repeat_it(cuda):
    source = """def row_sums(X: i32[M, N]) -> i32[M]:
        Y[i] = sum(X[i, k] for k in range(N))
        return Y
    """
    schedule = """
        turn, row = Y.split(i, 4)
        ko, ki = Y.split(k, 64)
        Y.reorder(turn, ki, ko, row)
        Y.unroll(row)
        Y.bind(ki, "threadIdx.x")
    """
    sizes = {"M": 12, "N": 128}
    kernel = Built(source, schedule, sizes)
    kernel.check(cuda, sizes, X=whole_numbers((12, 128)))
    assert entries(kernel.artifact)["0"].count("bar.sync") == 2
