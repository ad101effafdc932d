"""From an operator's text to machine code. Nothing here reads or writes a file."""

from loopwright_compiler.driver import compile_kernel, lower_to_assembly, lower_to_llvm, lower_to_ptx, lower_to_text
from loopwright_compiler.manifest import COMPILER_VERSION
from loopwright_compiler.problem import Problem, specialize
from loopwright_compiler.schedule.rename import translate_schedule

__all__ = [
    "COMPILER_VERSION",
    "Problem",
    "compile_kernel",
    "lower_to_assembly",
    "lower_to_llvm",
    "lower_to_ptx",
    "lower_to_text",
    "specialize",
    "translate_schedule",
]
