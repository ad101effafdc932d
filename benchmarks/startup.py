"""Time a model server's start from a warm cache: the import, the load and the first call, in a new process each time.

python -m benchmarks.startup [--runs 10] [--budget 3]
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final

import loopwright as lw
from loopwright_runtime.signing import PrivateKey

TARGET_SECONDS: Final = 0.5
SOURCE: Final = "lib:dense_gelu"
KEY: Final[dict[str, Any]] = {"sizes": {"M": (1, 512), "K": 384, "N": 1536}, "constant": ["W", "Bias"]}

START: Final = """
import time
start = time.perf_counter()
import numpy as np
import loopwright as lw
kernel = {kernel}
layer = kernel.bind(W=np.ones((1536, 384), np.float32), Bias=np.ones(1536, np.float32))
result = layer(np.ones((8, 384), np.float32))
seconds = time.perf_counter() - start
assert (result == 385).all() and kernel.artifact == {artifact!r}
print(seconds)
"""


@contextmanager
def serving(folder: Path, signer: PrivateKey) -> Iterator[str]:
    log, key_file = folder / "log", folder / "signing.key"
    key_file.touch(0o600)
    key_file.write_text(signer.reveal())
    command = [sys.executable, "-m", "loopwright", "serve", "--port", "0", "--target", "cpu"]
    with log.open("w") as errors, subprocess.Popen([*command, "--signing-key", key_file], stderr=errors) as process:
        try:
            while not (found := re.search(r"listening on (http://[\d.:]+)", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield found[1]
        finally:
            process.terminate()


def time_start(script: str) -> tuple[float, float]:
    """From the first import to the first result, and the whole life of the process."""
    start = time.perf_counter()
    finished = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, check=True)
    return float(finished.stdout), time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    parser.add_argument("--budget", type=float, default=3, help="Seconds of tuning for the kernel.")
    arguments, signer = parser.parse_args(), PrivateKey.generate()
    for name in [name for name in os.environ if name.startswith("LOOPWRIGHT_")]:
        del os.environ[name]

    with tempfile.TemporaryDirectory() as home:
        os.environ["LOOPWRIGHT_HOME"] = home
        lock, file = f"{home}/loopwright.lock", f"{home}/kernel.lwk"
        with serving(Path(home), signer) as url, lw.Client(url) as client:
            client.wait(client.submit(SOURCE, **KEY, budget=arguments.budget))
            kernel = client.kernel(SOURCE, **KEY, wait=30)
            kernel.save(file)
            client.write_lock(lock)

        call = f".kernel({SOURCE!r}, **{KEY!r})"
        ways = {
            "lw.load": f"lw.load({file!r})",
            "client.kernel": f"lw.Client({url!r}){call}",
            "with a lock file": f"lw.Client(lock={lock!r}){call}",
            "with a public key": f"lw.Client({url!r}, public_key='{signer.public}'){call}",
        }
        print(f"The service is down. Medians of {arguments.runs} runs, against a target of {TARGET_SECONDS} s.")
        print(f"{'':20}{'to first result':>18}{'whole process':>18}")
        for name, way in ways.items():
            script = START.format(kernel=way, artifact=kernel.artifact)
            runs = [time_start(script) for _ in range(arguments.runs)]
            first, whole = (statistics.median(column) for column in zip(*runs, strict=True))
            print(f"{name:20}{first:16.3f} s{whole:16.3f} s")


if __name__ == "__main__":
    main()
