"""Builds the mock CUDA driver, and looks inside it.

The library is a real `libcuda.so.1`: `driver/` is its API, and `emulator/` executes the PTX of each launch. It is
strict where the real driver is, or may be:

- Work runs only when something waits for it, so a missing wait always shows.
- The host crashes if it follows a device pointer. New memory is full of 0xFF, which is NaN.
- A kernel's fault is printed to stderr with its line of PTX, and every later call in that context fails.
- Event times count instructions, so they are repeatable and follow the work, but say nothing of a real GPU's speed.

To run any command on the mock: `python -m tests.gpu.mock loopwright tune ...`
"""

import ctypes
import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
BUILT = HERE / ".built"
COMPILER = ["g++", "-std=c++17", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-strict-aliasing", "-Wall"]
OPTIMIZATION = {"driver": "-O0", "emulator": "-O1"}


def _digest(paths):
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:16]


def _object_file(part):
    """One translation unit for the whole folder, since the standard headers take most of the compiler's time."""
    folder = HERE / part
    made = BUILT / f"{part}-{_digest({*folder.iterdir(), HERE / 'emulator' / 'emulator.h', Path(__file__)})}.o"
    if not made.exists():
        unit = "".join(f'#include "{path.name}"\n' for path in sorted(folder.glob("*.cpp")))
        command = [*COMPILER, OPTIMIZATION[part], "-c", "-x", "c++", "-", "-o", made.with_suffix(".partial")]
        subprocess.run(command, input=unit, text=True, cwd=folder, check=True)
        made.with_suffix(".partial").rename(made)
    return made


@cache
def library_folder():
    """Holds `libcuda.so.1`, and `libcuda.so` for `-L <folder> -lcuda`."""
    BUILT.mkdir(exist_ok=True)
    with FileLock(BUILT / "lock"), ThreadPoolExecutor() as pool:
        objects = list(pool.map(_object_file, OPTIMIZATION))
        folder = BUILT / _digest(objects)
        if not (folder / "libcuda.so").exists():
            folder.mkdir(exist_ok=True)
            link = [*COMPILER, "-shared", "-Wl,-soname,libcuda.so.1,-Bsymbolic", "-o", folder / "libcuda.so.1"]
            subprocess.run([*link, *objects], check=True)
            (folder / "libcuda.so").symlink_to("libcuda.so.1")
    return folder


def machine(devices=(90,), version=13000, multiprocessors=4, memory_mib=2048):
    """The environment variables that give a process the mock, with one device for each capability in `devices`."""
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(library_folder()), os.environ.get("LD_LIBRARY_PATH")])),
        "MOCK_CUDA_DEVICES": str(len(devices)),
        "MOCK_CUDA_VERSION": str(version),
        "MOCK_CUDA_MULTIPROCESSORS": str(multiprocessors),
        "MOCK_CUDA_MEMORY_MIB": str(memory_mib),
    } | {f"MOCK_CUDA_CAPABILITY_{number}": str(capability) for number, capability in enumerate(devices)}


@cache
def library():
    """Once this is loaded, it is what the name `libcuda.so.1` opens in this process."""
    loaded = ctypes.CDLL(str(library_folder() / "libcuda.so.1"))
    loaded.mock_complaint.restype = ctypes.c_char_p
    return loaded


class Mock:
    """The mock in this process, for the length of one test."""

    def __init__(self, monkeypatch):
        self._monkeypatch = monkeypatch

    def configure(self, **description):
        """Changes the machine, here and in new child processes. The arguments are those of `machine`."""
        for name, value in machine(**description).items():
            self._monkeypatch.setenv(name, value)

    def calls(self, function):
        """How often this test has called a function, named as it is exported: `cuMemAlloc_v2`."""
        return library().mock_calls(function.encode())

    def fail_next(self, function, result):
        library().mock_fail_next(function.encode(), result)

    @property
    def allocations(self):
        return library().mock_allocations()

    @property
    def complaint(self):
        """Why the last call that failed did so."""
        return library().mock_complaint().decode()


if __name__ == "__main__":
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | machine())
