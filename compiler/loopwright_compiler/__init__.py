"""From an operator's text to machine code. Nothing here reads or writes a file."""

from importlib import import_module
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from loopwright_compiler.driver import compile_kernel, lower_to_assembly, lower_to_llvm, lower_to_ptx, lower_to_text
    from loopwright_compiler.manifest import COMPILER_VERSION
    from loopwright_compiler.problem import Problem, specialize
    from loopwright_compiler.schedule.rename import translate_schedule
else:
    # Each name is imported at its first use, so that a client which needs only `language` starts quickly.
    _HOMES = dict.fromkeys(__all__, "driver") | {
        "COMPILER_VERSION": "manifest",
        "Problem": "problem",
        "specialize": "problem",
        "translate_schedule": "schedule.rename",
    }

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
