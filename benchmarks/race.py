"""Tunes each case from an empty database, checks it, and races it against the libraries."""

import argparse
import math
import sys
import time
import warnings
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Final

import loopwright as lw
from benchmarks.chart import svg
from benchmarks.report import markdown, progress
from benchmarks.results import Results, Setting
from benchmarks.suite import BenchmarkError, select

_FOLDER: Final = Path(__file__).parent / "results"


def parse(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help="suite, added, odd, a name, or NAME:SIZE=N,...; by default, all")
    add("--target", choices=["cpu", "cuda"], default="cpu")
    add("--budget", type=float, metavar="SECONDS", help="of tuning for each case; by default 60, or 30 on a GPU")
    add("--quick", action="store_true", help="race the default schedule, with no tuning")
    add("--schedule", type=Path, metavar="FILE", help="race this schedule for one case, with no tuning")
    add("--no-compile", dest="compiled", action="store_false", help="leave torch.compile out")
    add("--tvm", action="store_true", help="add TVM's MetaSchedule, with the same budget")
    add("--rounds", type=int, default=7, help="turns for each contender; by default 7")
    add("--results", type=Path, metavar="FILE", help="the JSON file to add to; by default, in benchmarks/results/")
    add("--resume", action="store_true", help="skip the cases that the file holds")
    add("--chart", type=Path, metavar="FILE", help="draw the SVG here, and not beside the results")
    options = parser.parse_intermixed_args(words)

    if options.quick or options.schedule:
        if options.budget is not None or options.tvm:
            parser.error("--quick and --schedule tune nothing, so they take neither --budget nor --tvm")
    elif options.budget is None:
        options.budget = 60.0 if options.target == "cpu" else 30.0
    elif not 0 < options.budget < math.inf:
        parser.error("--budget must be a positive number of seconds")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.tvm and (options.target != "cpu" or not find_spec("tvm")):
        parser.error("--tvm is for the CPU, and needs the extra bench-tvm, which `make bench-tvm` installs")
    if options.results is None and options.budget is not None:
        options.results = _FOLDER / f"{options.target}-{options.budget:g}s{'' if options.compiled else '-eager'}.json"
    return options


def run(options: argparse.Namespace) -> None:
    cases = select(options.cases, options.target)
    if options.schedule and len(cases) != 1:
        raise BenchmarkError("a schedule fits one operator; name one case, as in `matmul --schedule FILE`")
    schedule = options.schedule and options.schedule.read_text()

    # PyTorch takes seconds to import, and a mistake in the request should not wait for that.
    from benchmarks import devices, peers
    from benchmarks.measure import Plan, measure

    device = devices.Cpu() if options.target == "cpu" else devices.Gpu()
    peers.configure(device.threads)
    versions = {name: version(name) for name in ("loopwright", "torch", "onnxruntime", "numpy")}
    setting = Setting(device.target, device.name, device.threads, options.budget, options.compiled, versions)
    plan = Plan(options.budget, schedule, options.compiled, options.tvm, options.rounds)
    results = Results.continuing(options.results, setting)
    cases = [case for case in cases if not (options.resume and case.name in results.rows)]
    if kept := results.rows.keys() - {case.name for case in cases}:
        print(f"Keeping the earlier results of {len(kept)} cases in {options.results}", file=sys.stderr)
    if cases:
        results.call_seconds = device.call_seconds()
    for case in cases:
        start = time.monotonic()
        results.rows[case.name] = row = measure(case, device, plan)
        print(f"{progress(case.name, row)} [{time.monotonic() - start:.0f} s]", file=sys.stderr)
        if options.results:
            results.save(options.results)

    report = markdown(results)
    print(report, end="")
    if options.results:
        options.results.with_suffix(".md").write_text(report)
    if chart := options.chart or (options.results and options.results.with_suffix(".svg")):
        chart.write_text(svg(results))


def main() -> None:
    options = parse()
    warnings.simplefilter("ignore")  # The libraries' deprecations would bury the figures.
    try:
        run(options)
    except (BenchmarkError, lw.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. With --resume, the run goes on from the cases that were saved.")


if __name__ == "__main__":
    main()
