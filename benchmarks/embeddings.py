"""Tunes the embedding example from an empty database, checks it, and races it against PyTorch and ONNX Runtime."""

import argparse
import math
import re
import sys
import tempfile
import time
from functools import partial
from statistics import geometric_mean, median
from typing import Final

import torch
import transformers
from huggingface_hub import hf_hub_download

import loopwright as lw
from benchmarks.embedding_peers import (
    BATCHES,
    LEAST_COSINE,
    LENGTHS,
    Embed,
    PyTorch,
    Texts,
    lowest_cosine,
    onnx_runtime,
)
from benchmarks.suite import BenchmarkError
from benchmarks.timing import host_turn, race
from examples.demo import service
from examples.embeddings.encoder import Encoder, ask_for_kernels, needs
from examples.embeddings.model import Model, load_model

_SHAPES: Final = [(batch, length) for batch in (1, 4, 16) for length in (8, 32, 77, 128)]
_ONNX_MODEL: Final = ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
_SHARE_FOR_JOBS: Final = 0.9
"""Of the wall time. The rest is for starting and ending them."""
_SECONDS_TO_CANCEL: Final = 3
_OURS: Final = "Loopwright"


def tuned_kernels(model: Model, seconds: float, cache: str) -> dict[str, lw.Kernel]:
    """The service is stopped afterwards, so that it takes no time from the race."""
    with service() as http, lw.Client(str(http.base_url), cache=cache) as client:
        start, budget = time.monotonic(), _SHARE_FOR_JOBS * seconds
        jobs = {
            name: client.submit(need.source, need.sizes, constant=need.constant, budget=need.share * budget)
            for name, need in needs(model).items()
        }
        deadline = start + seconds - _SECONDS_TO_CANCEL
        try:
            for job in jobs.values():
                client.wait(job, timeout=max(deadline - time.monotonic(), 0))
        except TimeoutError:
            for job in reversed(jobs.values()):
                client.cancel(job)
        jobs = {name: client.wait(job) for name, job in jobs.items()}
        print(f"Tuning took {time.monotonic() - start:.0f} s of wall time.\n")

        for name, job in jobs.items():
            print(f"- {name}: {job.state} after {job.trials} trials")
        if lacking := [f"{name} ({job.error or job.state})" for name, job in jobs.items() if not job.artifact]:
            raise BenchmarkError(f"no kernel for {', '.join(lacking)}; use an idle machine, or a larger --budget")
        kernels = ask_for_kernels(client, model, budget)
        if stale := [name for name, job in jobs.items() if kernels[name].artifact != job.artifact]:
            raise BenchmarkError(f"the client does not run the service's winner for {', '.join(stale)}")
        return kernels


def times(contenders: dict[str, Embed], texts: list[str], rounds: int) -> dict[str, float]:
    calls = {name: partial(embed, texts) for name, embed in contenders.items()}
    return {name: median(seconds) for name, seconds in race(calls, {}, host_turn, rounds).items()}


def run(options: argparse.Namespace, cache: str) -> None:
    model, onnx_file = load_model(), hf_hub_download(*_ONNX_MODEL)
    kernels = tuned_kernels(model, options.budget, cache)
    encoder, threads = Encoder(model, kernels), kernels["qkv"].threads
    torch.set_num_threads(threads)
    pytorch, texts = PyTorch(model), Texts(model)
    peers: dict[str, Embed] = {"PyTorch": pytorch, "ONNX Runtime": onnx_runtime(model, onnx_file, threads)}
    contenders: dict[str, Embed] = {_OURS: lambda batch: encoder(model.tokenize(batch)), **peers}

    shapes = options.shapes or _SHAPES
    raced = {f"{batch} x {length}": texts.even(batch, length) for batch, length in shapes}
    batch, length = shapes[-1]
    padded = texts.uneven(batch, length)
    checked = [*raced.values(), padded, *([] if options.shapes else texts.grid(BATCHES, LENGTHS))]
    for name, embed in contenders.items():
        cosine = lowest_cosine(embed, pytorch.original, checked if name == _OURS else [padded])
        if not cosine >= LEAST_COSINE:
            raise BenchmarkError(f"{name} differs from the original model: its lowest cosine is {cosine:.7f}")
        if name == _OURS:
            print(f"\nLowest cosine with the original, over {len(checked)} batches: {cosine:.9f}\n")

    print(f"From texts to unit vectors, in milliseconds, on {threads} threads:\n")
    print("| Texts x tokens |", *[f"{name} |" for name in contenders], *[f"Speed-up over {name} |" for name in peers])
    print("|---" * (1 + len(contenders) + len(peers)) + "|")
    speed_ups: dict[str, dict[str, float]] = {name: {} for name in peers}
    for label, batch_texts in (raced | {f"{batch} x up to {length}": padded}).items():
        seconds = times(contenders, batch_texts, options.rounds)
        ratios = {name: seconds[name] / seconds[_OURS] for name in peers}
        cells = [f"{each * 1e3:.2f} |" for each in seconds.values()] + [f"{each:.2f} |" for each in ratios.values()]
        print(f"| {label} |", *cells, flush=True)
        if label in raced:  # Skipping the padding is no merit of the kernels.
            for name, ratio in ratios.items():
                speed_ups[name][label] = ratio
    print()
    for name, ratios in speed_ups.items():
        label, lowest = min(ratios.items(), key=lambda item: item[1])
        mean = geometric_mean(ratios.values())
        print(f"Over {name}, without padding: {mean:.2f} (geometric mean); lowest {lowest:.2f}, at {label}.")


def shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)x(\d+)", text)
    if not (match and 1 <= int(match[1]) <= 256 and 3 <= int(match[2]) <= 256):
        raise argparse.ArgumentTypeError("write TEXTSxTOKENS, with 1 to 256 texts of 3 to 256 tokens, such as 4x32")
    return int(match[1]), int(match[2])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.embeddings", description=__doc__)
    add = parser.add_argument
    add("shapes", nargs="*", type=shape, metavar="TEXTSxTOKENS", help="check and race only these, such as 4x32")
    add("--budget", type=float, default=300, metavar="SECONDS", help="of wall time for all tuning; by default 300")
    add("--rounds", type=int, default=5, help="turns for each contender; by default 5")
    options = parser.parse_args()
    if not 10 <= options.budget < math.inf or options.rounds < 1:
        parser.error("--budget must be at least 10, and --rounds at least 1")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with tempfile.TemporaryDirectory() as cache:
            run(options, cache)
    except (BenchmarkError, lw.Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
