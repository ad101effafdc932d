"""Judges a candidate kernel: makes test inputs, and holds its results against the reference and a baseline."""

from loopwright_workers.checking.checker import Arguments, Checker, Run, Verdict
from loopwright_workers.checking.hints import Hints, load_samples, validate_hints

__all__ = ["Arguments", "Checker", "Hints", "Run", "Verdict", "load_samples", "validate_hints"]
