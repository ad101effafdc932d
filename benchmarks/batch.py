"""How long `loopwright submit` takes for a manifest of distinct jobs, from its start to its exit.

python -m benchmarks.batch [--jobs 200]
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

LOOPWRIGHT: Final = [sys.executable, "-m", "loopwright"]
SHEETS: Final = {
    "matmul": ("operator,M,N,K", "lib:matmul,{},768,768"),
    "conv2d": ("operator,K,N,C,H,W,KH,KW,padding,constant", "lib:conv2d,{},1,64,56,56,3,3,1,F Bias"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    jobs = parser.parse_args().jobs
    with tempfile.TemporaryDirectory() as folder, service(Path(folder)) as settings:
        for name, (header, row) in SHEETS.items():
            manifest = Path(folder, f"{name}.csv")
            manifest.write_text("\n".join([header, *(row.format(size + 1) for size in range(jobs))]))
            first, second = submit(manifest, settings, new=jobs), submit(manifest, settings, new=0)
            print(f"{jobs} jobs of {name}: {first:.2f} s, and {second:.2f} s when run again")


def submit(manifest: Path, settings: dict[str, str], *, new: int) -> float:
    started = time.perf_counter()
    finished = subprocess.run([*LOOPWRIGHT, "submit", manifest, "--json"], env=settings, capture_output=True, text=True)
    seconds = time.perf_counter() - started
    if finished.returncode or json.loads(finished.stdout)["queued"] != new:
        sys.exit(finished.stderr)
    return seconds


@contextmanager
def service(folder: Path) -> Iterator[dict[str, str]]:
    """One with a new database and no workers. Gives the environment for its clients."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith("LOOPWRIGHT_")}
    settings["LOOPWRIGHT_HOME"] = str(folder)
    command, log = [*LOOPWRIGHT, "serve", "--port", "0", "--workers", "0"], folder / "log"
    with log.open("w") as errors, subprocess.Popen(command, env=settings, stderr=errors) as process:
        try:
            while not (address := re.search(r"listening on (\S+),", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.1)
            yield settings | {"LOOPWRIGHT_URL": address[1]}
        finally:
            process.terminate()


if __name__ == "__main__":
    main()
