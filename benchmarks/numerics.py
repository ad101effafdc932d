"""Measures what fixed numerics cost: each case's default schedule with them, against the one without."""

import argparse
import statistics

import loopwright as lw
from benchmarks.suite import BenchmarkError, Case, select
from benchmarks.timing import host_turn, race
from loopwright_runtime.numerics import NUMERICS


def slowdown(case: Case) -> float:
    inputs = case.inputs()
    constants = {name: inputs.pop(name) for name in case.constant}
    kernels = {
        numerics: lw.build(case.source, None, case.sizes, "cpu", case.constant, numerics=numerics).bind(**constants)
        for numerics in NUMERICS
    }
    calls = {numerics: lambda kernel=kernel: kernel(**inputs) for numerics, kernel in kernels.items()}
    times = race(calls, {}, host_turn, rounds=5)
    return statistics.median(times["fixed"]) / statistics.median(times["default"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.numerics", description=__doc__)
    parser.add_argument("cases", nargs="*", default=["suite", "added"], help="as for benchmarks.race")
    try:
        cases = select(parser.parse_args().cases, "cpu")
    except BenchmarkError as error:
        parser.error(str(error))
    print("| Case | Time with fixed numerics, as a multiple |\n|---|---|")
    for case in cases:
        print(f"| `{case.name}` | {slowdown(case):.2f} |", flush=True)


if __name__ == "__main__":
    main()
