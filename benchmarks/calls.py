"""What a call from Python costs, on a kernel that adds eight numbers. NumPy's `add` shows how fast the machine is."""

import argparse
import statistics
import timeit

import numpy as np
import torch

import loopwright as lw
import loopwright.torch
from benchmarks.devices import _TINY

_CALLS_IN_A_TURN = 1000
_WAYS = (
    "np.add(a, a)",
    "kernel(a, a)",
    "kernel(A=a, B=a)",
    "bound(a)",
    "kernel(a, a, out=out)",
    "torch.add(t, t)",
    "kernel(t, t)",
    "bound(t)",
    "operator(t, t)",
)


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calls", description=__doc__)
    parser.add_argument("--rounds", type=int, default=50)
    rounds = parser.parse_args(words).rounds

    kernel, array = lw.build(_TINY), np.ones(8, np.float32)
    scope = {"np": np, "torch": torch, "a": array, "out": array.copy(), "t": torch.ones(8), "kernel": kernel}
    scope |= {"bound": kernel.bind(B=array), "operator": loopwright.torch.op(kernel)}
    timers = [timeit.Timer(way, globals=scope) for way in _WAYS]
    times = [[timer.timeit(_CALLS_IN_A_TURN) / _CALLS_IN_A_TURN for timer in timers] for _ in range(rounds)]
    medians = [statistics.median(seconds) for seconds in zip(*times, strict=True)]

    print("| Call | µs | Against NumPy |\n|---|--:|--:|")
    for way, seconds in zip(_WAYS, medians, strict=True):
        print(f"| `{way}` | {seconds * 1e6:.2f} | {seconds / medians[0]:.1f} |")


if __name__ == "__main__":
    main()
