"""Whether this machine can tune for a target. Finding out makes no CUDA context."""

import importlib

from loopwright_runtime.cuda.target import AnyTarget, GpuTarget
from loopwright_runtime.errors import TargetError
from loopwright_runtime.host import runnable_instruction_sets


def require_tunable(target: AnyTarget) -> None:
    """Raises TargetError, with what is missing."""
    if isinstance(target, GpuTarget):
        if target.device is None:
            raise TargetError(f"tuning runs kernels, and this {target.isa.name} is none of this machine's GPUs")
        _require_pycuda()
    elif target.isa not in (runnable := runnable_instruction_sets()):
        choices = ", ".join(["cpu", *(isa.name for isa in runnable)])
        raise TargetError(f"tuning runs kernels, and this machine cannot run {target.isa.name}; choose from {choices}")


def _require_pycuda() -> None:
    try:
        importlib.import_module("pycuda.driver")
    except ImportError as error:
        if error.name == "pycuda":
            raise TargetError(
                "tuning on a GPU needs PyCUDA, which is not installed; install Loopwright's extra 'cuda'"
            ) from None
        raise TargetError(f"PyCUDA is installed but does not load ({error}); build it again on this machine") from None
