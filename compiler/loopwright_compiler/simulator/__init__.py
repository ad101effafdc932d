"""Interprets lowered programs, for CPUs and GPUs alike, and raises on what would be undefined in native code."""

from loopwright_compiler.simulator.errors import SimulationError
from loopwright_compiler.simulator.kernel import MACHINE, lower_for_simulator, simulate, simulate_program

__all__ = ["MACHINE", "SimulationError", "lower_for_simulator", "simulate", "simulate_program"]
