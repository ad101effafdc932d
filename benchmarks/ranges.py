"""Tunes one dense_gelu kernel for a range of M, checks it at every M, and races it against kernels for one M each."""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from typing import Final
from unittest import mock

import numpy as np

import loopwright as lw
from benchmarks.suite import Arrays, BenchmarkError, Case, select
from benchmarks.timing import host_turn, race
from loopwright_compiler.reference import Reference, describe_mismatch
from loopwright_runtime.sizes import GivenSize

_TARGET_RATIO: Final = 1.15


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ranges", description=__doc__)
    add = parser.add_argument
    add("--budget", type=float, default=60, metavar="SECONDS", help="of tuning for each kernel; by default 60")
    add("--points", type=int, nargs="+", default=[1, 7, 64, 200, 512], metavar="M", help="the range spans these")
    add("--sizes", default="K=768,N=3072", metavar="K=N,N=N", help="the other sizes; by default K=768,N=3072")
    add("--rounds", type=int, default=15, help="turns for each kernel at each M; by default 15")
    options = parser.parse_args(words)
    if min(options.points) < 1 or len(set(options.points)) < 2 or options.rounds < 1:
        parser.error("--points needs two different values, and they and --rounds must be at least 1")
    return options


def tune(case: Case, size: GivenSize, budget: float) -> lw.Kernel:
    """From an empty database, so that no kernel learns from another."""
    with tempfile.TemporaryDirectory() as home, mock.patch.dict(os.environ, LOOPWRIGHT_HOME=home):
        os.environ.pop("LOOPWRIGHT_DATABASE_URL", None)
        result = lw.tune(case.source, {**case.sizes, "M": size}, budget=budget, constant=case.constant)
    gain = (result.default_seconds or result.seconds) / result.seconds
    print(f"M={size}: {result.trials} trials, {gain:.2f}x the default", file=sys.stderr)
    return result.kernel


def check_every_size(case: Case, inputs: Arrays, layer: lw.Kernel, lowest: int) -> None:
    """Every element. Rows do not depend on each other, so one evaluation of the reference serves all sizes."""
    rows, columns = case.problem.result_shapes[0]
    points = np.ix_(np.arange(rows), np.arange(columns))
    expected = Reference(case.problem.operator, case.sizes, inputs).at(0, points).broadcast((rows, columns))
    for count in range(lowest, rows + 1):
        room = np.full((count + 2, columns), np.nan, np.float32)
        layer(inputs["X"][:count], out=room[1:-1])
        wanted = expected.map(lambda field, count=count: field[:count])  # type: ignore[misc]
        if fault := describe_mismatch("Y", (points[0][:count], points[1]), wanted, room[1:-1]):
            raise BenchmarkError(f"the kernel is wrong at M={count}: {fault}")
        if not np.isnan(room[[0, -1]]).all():
            raise BenchmarkError(f"the kernel writes outside its result at M={count}")


def compare(layers: Mapping[str, lw.Kernel], x: object, rounds: int) -> dict[str, list[float]]:
    out = next(iter(layers.values()))(x)
    return race({name: partial(layer, x, out=out) for name, layer in layers.items()}, {}, host_turn, rounds)


def run(options: argparse.Namespace) -> float:
    """Gives the geometric mean of the range kernel's times, as multiples of the others'."""
    span = min(options.points), max(options.points)
    [case] = select([f"dense_gelu:M={span[1]},{options.sizes}"], "cpu")
    inputs = case.inputs()
    constants = {name: inputs[name] for name in case.constant}
    ranged = tune(case, span, options.budget).bind(**constants)
    check_every_size(case, inputs, ranged, span[0])
    default = lw.build(case.source, sizes={**case.sizes, "M": span}, constant=case.constant).bind(**constants)
    alone = {point: tune(case, point, options.budget).bind(**constants) for point in options.points}

    print(f"dense_gelu {options.sizes} is right at every M in {span[0]}..{span[1]}.", end=" ")
    print(f"Each kernel had {options.budget:g} s of tuning, on {ranged.target} with {ranged.threads} threads.\n")
    print("| M | Tuned alone, us | Range, us | Ratio | Ratio, untuned |\n|---|---|---|---|---|")
    ratios: dict[str, list[float]] = {"range": [], "default": []}
    for point, layer in alone.items():
        times = compare({"alone": layer, "range": ranged, "default": default}, inputs["X"][:point], options.rounds)
        for name, own in ratios.items():
            own.append(statistics.median(a / b for a, b in zip(times[name], times["alone"], strict=True)))
        medians = " | ".join(f"{1e6 * statistics.median(times[name]):.1f}" for name in ("alone", "range"))
        print(f"| {point} | {medians} | {ratios['range'][-1]:.2f} | {ratios['default'][-1]:.2f} |")
    mean, untuned = map(statistics.geometric_mean, ratios.values())
    print(f"| Geometric mean | | | **{mean:.2f}** | {untuned:.2f} |\n\nThe target is at most {_TARGET_RATIO}.")
    return mean


def main() -> None:
    try:
        run(parse())
    except (BenchmarkError, lw.Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
