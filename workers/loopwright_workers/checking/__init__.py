"""Judges a candidate kernel: makes test inputs, and holds its results against the reference and a baseline."""

from loopwright_workers.checking.case import Arguments, Run, Verdict
from loopwright_workers.checking.checker import Checker
from loopwright_workers.checking.hints import Hints, load_samples, validate_hints

__all__ = ["Arguments", "Checker", "Hints", "Run", "Verdict", "load_samples", "validate_hints"]
