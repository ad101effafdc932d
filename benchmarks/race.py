"""Tunes each CPU operator of the suite from an empty database, checks it, and races it against its peers in one run.

Usage: python benchmarks/race.py [--budget SECONDS] [NAME[:SIZE=N,...] ...]
"""

import argparse
import os
import statistics
import tempfile
import time
import warnings

import torch
from peers import EXAMPLES, SUITE, peers, problem, race

import loopwright as lw
from loopwright_compiler.language import parse_operator
from loopwright_compiler.reference import find_mismatch

COLUMNS = ("Operator", "Default, ms", "Tuned, ms", "Best peer, ms", "Peer", "Speed-up", "Trials", "Tuning, s")


def measure(request: str, budget: float) -> tuple[list[str], float]:
    name, _, changes = request.partition(":")
    sizes = SUITE[name]["cpu"] | {size: int(n) for size, n in (item.split("=") for item in changes.split(",") if item)}
    source, constant = (EXAMPLES / f"{name}.op").read_text(), SUITE[name].get("constant", [])
    threads = torch.get_num_threads()
    start = time.perf_counter()
    result = lw.tune(source, sizes=sizes, budget=budget, constant=constant, threads=threads)
    tuning = time.perf_counter() - start

    tensors, function = problem(name, sizes, "cpu")
    arrays = {key: tensor.numpy() for key, tensor in tensors.items()}
    weights = {key: arrays[key] for key in constant}
    varying = [array for key, array in arrays.items() if key not in constant]
    default = lw.build(source, sizes=sizes, constant=constant, threads=threads).bind(**weights)
    tuned = result.kernel.bind(**weights)
    for kernel in (default, tuned):
        if mismatch := find_mismatch(parse_operator(source), sizes, arrays, kernel(*varying)):
            raise SystemExit(f"{request}: {mismatch}")

    others = peers(name, function, tensors, "cpu")
    seconds = race({"default": lambda: default(*varying), "tuned": lambda: tuned(*varying), **others}, "cpu")
    best = min(others, key=seconds.__getitem__)
    ratio = seconds[best] / seconds["tuned"]
    times = [f"{seconds[key] * 1e3:.3g}" for key in ("default", "tuned", best)]
    rivals = best + (f" (numpy {seconds['numpy'] * 1e3:.3g})" if "numpy" in seconds and best != "numpy" else "")
    return [f"`{request}`", *times, rivals, f"{ratio:.2f}", str(result.trials), f"{tuning:.1f}"], ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=[name for name in SUITE if "cpu" in SUITE[name]])
    parser.add_argument("--budget", type=float, default=30, help="seconds of tuning for each operator")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print(f"| {' | '.join(COLUMNS)} |\n|{'---|' * len(COLUMNS)}", flush=True)
    ratios = []
    with tempfile.TemporaryDirectory() as home:
        os.environ["LOOPWRIGHT_HOME"] = home
        os.environ.pop("LOOPWRIGHT_DATABASE_URL", None)
        for request in arguments.operators:
            cells, ratio = measure(request, arguments.budget)
            ratios.append(ratio)
            print(f"| {' | '.join(cells)} |", flush=True)
    print(f"\nGeometric mean of the speed-ups: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
