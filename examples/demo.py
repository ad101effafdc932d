"""Start the service, tune a dense layer over HTTP, download its kernel, and race it against NumPy."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import numpy as np

import loopwright as lw

SOURCE = """\
def dense_gelu(X: f32[M, K], W: f32[N, K], Bias: f32[N]) -> f32[M, N]:
    Z[i, j] = sum(X[i, k] * W[j, k] for k in range(K)) + Bias[j]
    U[i, j] = 0.7978845608 * (Z[i, j] + 0.044715 * Z[i, j] * Z[i, j] * Z[i, j])
    Y[i, j] = 0.5 * Z[i, j] * (1 + tanh(U[i, j]))
    return Y
"""
M, K, N = 128, 768, 3072
BUDGET_SECONDS = 15


def dense_gelu(x: Any, w: Any, bias: Any) -> Any:
    z = x @ w.T + bias
    return 0.5 * z * (1 + np.tanh(0.7978845608 * (z + 0.044715 * z * z * z)))


def main() -> None:
    print(SOURCE)
    with service() as http:
        print(f"The service is up at {http.base_url}. Tuning for {BUDGET_SECONDS} s, with M={M}, K={K} and N={N}:")
        artifact = tune(http)
        data = http.get(f"/v1/artifacts/{artifact}").raise_for_status().content
    print(f"Downloaded the artifact {artifact[:12]} ({len(data) / 1000:.0f} kB), and stopped the service.\n")

    random = np.random.default_rng(0)
    x, w, bias = (random.standard_normal(shape, np.float32) for shape in [(M, K), (N, K), N])
    w /= K**0.5
    layer = lw.load(data).bind(W=w, Bias=bias)

    error = np.abs(layer(x) - dense_gelu(x.astype(float), w.astype(float), bias)).max()
    print(f"Largest difference from NumPy in float64: {error:.1e}")
    if not error < 1e-4:
        sys.exit("The kernel's result is wrong.")

    theirs, ours = race(lambda: dense_gelu(x, w, bias), lambda: layer(x))
    print(f"NumPy       {theirs * 1e3:6.2f} ms")
    print(f"Loopwright  {ours * 1e3:6.2f} ms")
    print(f"Speed-up    {theirs / ours:6.2f}x")


@contextmanager
def service() -> Iterator[httpx.Client]:
    """`loopwright serve` on a free port, with a database that is thrown away afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as home, Path(home, "log").open("w") as log:
        environment = os.environ | {"LOOPWRIGHT_HOME": home, "LOOPWRIGHT_DATABASE_URL": ""}
        command = [sys.executable, "-m", "loopwright", "serve", "--port", str(port)]
        with (
            subprocess.Popen(command, env=environment, stderr=log) as server,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, trust_env=False) as http,
        ):
            try:
                while not is_up(http):
                    if server.poll() is not None:
                        sys.exit(f"The service did not start:\n{Path(log.name).read_text()}")
                    time.sleep(0.1)
                yield http
            finally:
                server.terminate()


def is_up(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return http.get("/healthz").is_success
    return False


def tune(http: httpx.Client) -> str:
    """Post a job, follow it to its end, and return the name of its best artifact."""
    request = {"source": SOURCE, "sizes": {"M": M, "K": K, "N": N}, "constant": ["W", "Bias"]}
    job = http.post("/v1/jobs", json=request | {"budget_seconds": BUDGET_SECONDS}).raise_for_status().json()
    shown = None
    while job["state"] in ("queued", "running"):
        time.sleep(0.5)
        job = http.get(f"/v1/jobs/{job['id']}").raise_for_status().json()
        if (best := job["best"]) and best["artifact"] != shown:
            shown = best["artifact"]
            print(f"  {job['spent_seconds']:4.1f} s  trial {job['trials']:3}  best {best['seconds'] * 1e3:6.2f} ms")
    if job["state"] != "succeeded":
        sys.exit(f"The job {job['state']}: {job['error']}")
    print(f"{job['trials']} candidates were compiled, checked and timed.")
    return str(job["best"]["artifact"])


def race(*functions: Callable[[], object]) -> list[float]:
    """The median time of each, taking turns so that both meet the same machine."""
    samples: list[list[float]] = [[] for _ in functions]
    for _ in range(5):
        for function, times in zip(functions, samples, strict=True):
            time.sleep(0.2)  # Let the other's threads stop spinning.
            for _ in range(20):
                start = time.perf_counter()
                function()
                times.append(time.perf_counter() - start)
    return [median(times) for times in samples]


if __name__ == "__main__":
    main()
