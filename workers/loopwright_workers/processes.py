"""Starting Python processes that cannot outlive this one."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Final

_PR_SET_PDEATHSIG: Final = 1
_PARENT_VARIABLE: Final = "LOOPWRIGHT_PARENT_PID"

# `python -m`, without the collections that would take a fifth of the time to import, and as long again to exit.
_LAUNCH: Final = (
    "import atexit, gc, runpy, sys; gc.set_threshold(50_000); atexit.register(gc.freeze); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


def spawn(
    module: str,
    arguments: Sequence[str] = (),
    *,
    environment: Mapping[str, str] | None = None,
    descriptors: Sequence[int] = (),
    output: IO[bytes] | None = None,
) -> subprocess.Popen[bytes]:
    """Run `module`, which should call `die_with_parent`. Linux ties that to the calling *thread*.

    The child has a process group of its own, so that Ctrl-C reaches only the parent, which decides what it means.
    """
    inherited = {**os.environ, **(environment or {}), "PYTHONPATH": _import_path(), _PARENT_VARIABLE: str(os.getpid())}
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _LAUNCH, module, *arguments],
        env=inherited,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        pass_fds=descriptors,
        process_group=0,
    )


def die_with_parent(death: signal.Signals) -> None:
    """Ask for this signal when the parent ends, however it ends."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(death)) != 0:
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_PDEATHSIG) failed")
    if os.getppid() != int(os.environ[_PARENT_VARIABLE]):
        sys.exit()  # It ended before we asked.


def describe_exit(status: int) -> str:
    return f"killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"


def _import_path() -> str:
    """This process's path, with the user's own folders last, where their files cannot shadow a library."""
    users = {os.path.realpath(Path(sys.argv[0]).parent) if sys.argv else "", os.path.realpath(".")}
    entries = [os.path.realpath(entry) for entry in sys.path]
    return os.pathsep.join(sorted(entries, key=lambda entry: entry in users))
