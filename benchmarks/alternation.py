"""What it costs to alternate a kernel with PyTorch's operators, beside the two timed apart."""

import argparse
import statistics
import time
from collections.abc import Iterator

import torch

import loopwright as lw
from benchmarks.timing import Call, wait_for_quiet

_WIDTH = 384


def pairs(rows: int) -> Iterator[tuple[str, Call, Call]]:
    """One of our kernels and one of PyTorch's operators, on the same input."""
    x, weight, bias = torch.randn(rows, _WIDTH), torch.randn(_WIDTH, _WIDTH), torch.randn(_WIDTH)
    sizes = {"M": rows, "N": _WIDTH}
    dense = lw.build("lib:dense_gelu", sizes=sizes | {"K": _WIDTH}, constant=["W", "Bias"]).bind(W=weight, Bias=bias)
    softmax, array = lw.build("lib:softmax", sizes=sizes), x.numpy()
    yield "dense_gelu, linear", lambda: dense(x), lambda: torch.nn.functional.linear(x, weight, bias)
    yield "dense_gelu on arrays, softmax", lambda: dense(array), lambda: torch.softmax(x, 1)
    yield "softmax, gelu", lambda: softmax(x), lambda: torch.nn.functional.gelu(x)


def compare(ours: Call, theirs: Call, rounds: int, seconds: float) -> tuple[float, float, float, float]:
    """Our time, theirs, that of both in alternation, and its ratio to the sum: each the median of the rounds."""
    calls = (ours, theirs, lambda: (ours(), theirs()))
    times = [[_mean_seconds(call, seconds) for call in calls] for _ in range(rounds)]
    first, second, both = map(statistics.median, zip(*times, strict=True))
    return first, second, both, statistics.median(both / (first + second) for first, second, both in times)


def _mean_seconds(call: Call, seconds: float) -> float:
    """A median would hide the few long stalls that a fight over the cores causes. No thread is pinned either."""
    wait_for_quiet()
    for span in (seconds / 2, seconds):  # The first only warms up.
        start, count = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < span or not count:
            call()
            count += 1
    return elapsed / count


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.alternation", description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[16, 128, 1024], help="of the input, which is 384 wide")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=0.1, help="of each turn")
    options = parser.parse_args(words)

    print("| Kernel, operator | Rows | Ours, µs | PyTorch's, µs | Alternating, µs | Against the sum |")
    print("|---|--:|--:|--:|--:|--:|")
    ratios = []
    for rows in options.rows:
        for name, ours, theirs in pairs(rows):
            *times, ratio = compare(ours, theirs, options.rounds, options.seconds)
            ratios.append(ratio)
            print(f"| {name} | {rows} |", *(f"{seconds * 1e6:.1f} |" for seconds in times), f"{ratio:.2f} |")
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}")


if __name__ == "__main__":
    main()
