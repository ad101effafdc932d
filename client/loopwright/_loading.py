"""`lw.load`."""

import os

from loopwright_runtime import kernel
from loopwright_runtime.artifact import Artifact
from loopwright_runtime.kernel import Kernel


def load(file: str | os.PathLike[str] | bytes) -> Kernel:
    """The kernel in a `.lwk` file, given by its path or as its bytes. It needs no service, database or compiler.

    Raises `ArtifactError` if the file is damaged, too new, or made for another machine. An artifact is machine code:
    load only those that you trust.
    """
    return kernel.load(Artifact.from_bytes(file) if isinstance(file, bytes) else Artifact.load(file))
