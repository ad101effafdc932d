"""Compares the reference, the simulator and native code on random operators and schedules.

A failure is printed as a `Case`, which `tests.fuzz.check.check` runs again.
"""

import argparse
import os
import re
import sys

from tests.fuzz.campaign import run
from tests.fuzz.check import is_for_gpu, is_for_tensor_cores
from tests.fuzz.report import Report


def _seeds(text):
    match = re.fullmatch(r"(\d+)(?:\.\.(\d+))?", text)
    if not match or not (seeds := range(int(match[1]), int(match[2] or int(match[1]) + 1))):
        raise argparse.ArgumentTypeError(f"{text!r} names no seed; write a range such as 0..1000, or one seed")
    return seeds


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description=__doc__)
    parser.add_argument("--seeds", type=_seeds, default=range(1000), help="A..B, which leaves out B; or one seed")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)), help="cases at a time")
    parser.add_argument("--show", type=int, default=3, help="how many failures of each cause to shrink and print")
    parser.add_argument("--no-shrink", action="store_true", help="print failures as they were generated")
    parser.add_argument("--gpu", action="store_true", help="only the seeds that give a GPU schedule, about a third")
    parser.add_argument("--tensor-cores", action="store_true", help="only the seeds for tensor cores, one in 17")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")
    report, seeds = Report(), filter(is_for_gpu, options.seeds) if options.gpu else options.seeds
    seeds = filter(is_for_tensor_cores, seeds) if options.tensor_cores else seeds
    try:
        run(seeds, report, jobs=options.jobs, show=options.show, shrinks=not options.no_shrink)
    except KeyboardInterrupt:
        return 130
    finally:
        print(report)
    return 1 if report.failed else 0


if __name__ == "__main__":
    sys.exit(main())
