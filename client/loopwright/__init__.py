"""Loopwright turns the definition of a tensor operator into a fast, verified kernel.

import loopwright as lw

kernel = lw.tune(source, sizes={"M": 128, "N": 128, "K": 128}, budget=10).kernel
c = kernel(a, b)
kernel.save("matmul.lwk")
"""

from importlib import import_module
from typing import TYPE_CHECKING

from loopwright_runtime.errors import (
    ArtifactError,
    DeviceError,
    Error,
    OperatorError,
    ScheduleError,
    ServiceError,
    TargetError,
    TuningError,
)

__version__ = "0.1.0"

__all__ = [
    "ArtifactError",
    "Client",
    "DeviceError",
    "Error",
    "Job",
    "Kernel",
    "OperatorError",
    "ScheduleError",
    "ServiceError",
    "SimulationError",
    "TargetError",
    "TuneResult",
    "TuningError",
    "Winner",
    "__version__",
    "build",
    "load",
    "lower",
    "tune",
]

# Each name is imported at its first use: a process that only loads kernels never pays for the compiler or the tuner.
_HOMES = {
    "Client": "loopwright._client.client",
    "Job": "loopwright._client.records",
    "Kernel": "loopwright_runtime.kernel",
    "SimulationError": "loopwright_compiler.simulator.errors",
    "TuneResult": "loopwright._tuning",
    "Winner": "loopwright._client.records",
    "build": "loopwright._building",
    "load": "loopwright._loading",
    "lower": "loopwright._building",
    "tune": "loopwright._tuning",
}

if TYPE_CHECKING:
    from loopwright._building import build, lower
    from loopwright._client.client import Client
    from loopwright._client.records import Job, Winner
    from loopwright._loading import load
    from loopwright._tuning import TuneResult, tune
    from loopwright_compiler.simulator.errors import SimulationError
    from loopwright_runtime.kernel import Kernel
else:

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module 'loopwright' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__():
        return __all__
