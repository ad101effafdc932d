"""How the service holds up with much stored: resolves at a steady rate, list pages, and simultaneous misses.

    python -m benchmarks.service [--database sqlite|postgresql] [--jobs 100000] [--rate 500] [--seconds 20]

Each database is a throw-away one on this machine, as are the API and the load. Tokens are on. It exits with 1 if a
target is missed.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import httpx

from benchmarks.service_data import LONG_JOB_TRIALS, Filled, fill

_MOST_P99_SECONDS: Final = 0.05
_MOST_SLOWDOWN: Final = 2.0
_CONNECTIONS: Final = 64
_PAGE_ITEMS: Final = 20
"""Few, so that pages are full at both scales, and a slow query does not hide behind the writing of items."""

_CONTENT_LENGTH: Final = re.compile(rb"content-length: ([0-9]+)")

_Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@dataclass(frozen=True)
class Api:
    process: subprocess.Popen[bytes]
    port: int
    token: str
    client: httpx.Client

    def resolve_request(self, body: dict[str, Any]) -> bytes:
        content = json.dumps(body).encode()
        head = f"POST /v1/kernels/resolve HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.token}\r\n"
        return f"{head}Content-Type: application/json\r\nContent-Length: {len(content)}\r\n\r\n".encode() + content

    @property
    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextmanager
def serving(url: str, token: str) -> Iterator[Api]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "loopwright", "serve", "--workers", "0", "--port", str(port)]
    with (
        subprocess.Popen(
            command, env=os.environ | {"LOOPWRIGHT_DATABASE_URL": url}, stderr=subprocess.DEVNULL
        ) as process,
        httpx.Client(
            base_url=f"http://127.0.0.1:{port}", headers={"Authorization": f"Bearer {token}"}, timeout=60
        ) as client,
    ):
        try:
            while process.poll() is None:
                with suppress(httpx.ConnectError):
                    client.get("/readyz").raise_for_status()
                    break
                time.sleep(0.1)
            yield Api(process, port, token, client)
        finally:
            process.terminate()


async def exchange(connection: _Connection, request: bytes) -> tuple[int, bytes]:
    """A client that costs next to nothing, since it shares the machine with what it measures."""
    reader, writer = connection
    writer.write(request)
    head = await reader.readuntil(b"\r\n\r\n")
    return int(head[9:12]), await reader.readexactly(int(_CONTENT_LENGTH.findall(head)[0]))


async def steady_load(port: int, requests: Sequence[bytes], rate: float) -> tuple[list[float], float]:
    """Each request's latency from when it was due, so that a stall counts against all that it held up; and the time."""
    idle: asyncio.Queue[_Connection] = asyncio.Queue()
    for _ in range(_CONNECTIONS):
        idle.put_nowait(await asyncio.open_connection("127.0.0.1", port))
    latencies: list[float] = []

    async def send(request: bytes, due: float) -> None:
        connection = await idle.get()
        status, body = await exchange(connection, request)
        latencies.append(time.perf_counter() - due)
        idle.put_nowait(connection)
        if status != 200:
            raise RuntimeError(f"a stored key was answered with {status}: {body.decode()}")

    started = time.perf_counter()
    async with asyncio.TaskGroup() as tasks:
        for number, request in enumerate(requests):
            due = started + number / rate
            await asyncio.sleep(due - time.perf_counter())
            tasks.create_task(send(request, due))
    elapsed = time.perf_counter() - started
    while not idle.empty():
        idle.get_nowait()[1].close()
    return latencies, elapsed


def measure_resolves(api: Api, filled: Filled, rate: int, seconds: float) -> bool:
    """No key is asked for twice while others remain. The first second is slower, and warms the process up."""
    count, warming = round(rate * seconds), rate // 2
    bodies = random.Random(1).sample(filled.served, min(len(filled.served), warming + 2 * count))
    requests = [api.resolve_request(bodies[number % len(bodies)]) for number in range(warming + count + count // 4)]
    gc.freeze()  # A collection here would count as the API's latency.
    asyncio.run(steady_load(api.port, requests[:warming], rate / 2))
    cpu_before = api.cpu_seconds
    latencies, elapsed = asyncio.run(steady_load(api.port, requests[warming:][:count], rate))
    cpu = api.cpu_seconds - cpu_before
    percentiles = statistics.quantiles(latencies, n=100)
    print(f"resolves: {count / elapsed:.0f} a second, over {min(count, len(bodies)):,} keys")
    print(
        f"p50 {percentiles[49] * 1e3:.1f} ms, p99 {percentiles[98] * 1e3:.1f} ms, worst {max(latencies) * 1e3:.1f} ms"
    )
    print(f"the API's CPU time for each: {cpu / count * 1e3:.2f} ms")
    rest = requests[warming + count :]
    print(f"flat out: {len(rest) / asyncio.run(steady_load(api.port, rest, float('inf')))[1]:.0f} a second")
    return percentiles[98] < _MOST_P99_SECONDS


def pages(filled: Filled) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """A label, a path and the query of the first page and a deep one, for each list and filter."""
    operator = {"operator": filled.operator}
    states = [{"state": state} for state in ("succeeded", "failed", "queued", "running")]
    lists: list[tuple[str, int, list[dict[str, Any]]]] = [
        ("/v1/jobs", filled.jobs // 2, [operator, *states, *(operator | state for state in states)]),
        (f"/v1/jobs/{filled.long_job}/trials", LONG_JOB_TRIALS // 2, [{"outcome": "crashed"}, {"outcome": "wrong"}]),
        ("/v1/kernels", filled.winners // 2, [operator, {"held": True}, {"held": False}, operator | {"held": True}]),
        ("/v1/kernels/history", 50, []),
        ("/v1/revocations", filled.revocations // 2, []),
    ]
    for path, middle, filters in lists:
        for chosen in ({}, *filters):
            words = [name if name == "operator" else f"{name}={value}" for name, value in chosen.items()]
            label = " ".join([path.replace(filled.long_job, "{id}"), *words])
            yield label, path, chosen | {"limit": _PAGE_ITEMS}
            yield f"{label} (deep)", path, chosen | {"limit": _PAGE_ITEMS, "cursor": str(middle)}
    yield "/v1/workers", "/v1/workers", {}


def time_page(api: Api, filled: Filled, path: str, query: dict[str, Any]) -> tuple[float, int]:
    started = time.perf_counter()
    if path.endswith("/history"):
        response = api.client.post(path, json=filled.long_history | query)
    else:
        response = api.client.get(path, params=query)
    return time.perf_counter() - started, len(response.raise_for_status().json()["items"])


def measure_pages(small: tuple[Api, Filled], large: tuple[Api, Filled], rounds: int) -> bool:
    """The two scales take turns, so that the machine's drift falls on both."""
    print(f"{'page':<48}{'a tenth':>16}{'all':>16}{'ratio':>8}")
    ratios = []
    for (label, *few), (_, *many) in zip(pages(small[1]), pages(large[1]), strict=True):
        samples = [(time_page(*small, *few), time_page(*large, *many)) for _ in range(rounds)]
        sides = [(statistics.median(seconds for seconds, _ in side), side[0][1]) for side in zip(*samples, strict=True)]
        ratios.append(sides[1][0] / sides[0][0])
        cells = "".join(f"{seconds * 1e3:>8.1f} ms ({items:>2})" for seconds, items in sides)
        print(f"{label:<48}{cells}{ratios[-1]:>8.2f}")
    print(f"list pages: at worst {max(ratios):.2f} times as long")
    return max(ratios) <= _MOST_SLOWDOWN


def measure_misses(apis: Sequence[Api]) -> bool:
    async def storm() -> list[tuple[int, bytes]]:
        request = apis[0].resolve_request({"source": "lib:softmax", "sizes": {"M": 1000, "N": 7}})
        connections = [await asyncio.open_connection("127.0.0.1", apis[each % len(apis)].port) for each in range(100)]
        answers = await asyncio.gather(*(exchange(connection, request) for connection in connections))
        for _, writer in connections:
            writer.close()
        return answers

    before = apis[0].client.get("/v1/jobs", params={"limit": 1}).json()["items"][0]["id"]
    started = time.perf_counter()
    answers = {(status, json.loads(body).get("job")) for status, body in asyncio.run(storm())}
    elapsed = time.perf_counter() - started
    made = [job["id"] for job in apis[0].client.get("/v1/jobs", params={"limit": 101}).json()["items"]].index(before)
    print(f"100 simultaneous misses on {len(apis)} API processes: {made} job, answered in {elapsed:.2f} s")
    return made == 1 and [status for status, _ in answers] == [202]


def new_databases(kind: str, stack: ExitStack) -> Callable[[], str]:
    if kind == "postgresql":
        from tests.postgres import Server

        server = stack.enter_context(Server())
        return lambda: str(server.url_of(server.create_database()))
    return lambda: f"sqlite:///{stack.enter_context(tempfile.TemporaryDirectory())}/store.db"


def run(kind: str, options: argparse.Namespace) -> bool:
    with ExitStack() as stack:
        new_database = new_databases(kind, stack)
        small_url, url, started = new_database(), new_database(), time.perf_counter()
        few, many = fill(small_url, options.jobs // 10, options.trials), fill(url, options.jobs, options.trials)
        stored = f"{many.jobs:,} jobs, {many.jobs * options.trials:,} trials and {many.winners:,} winners"
        print(f"\n{kind}, with {stored} (filled in {time.perf_counter() - started:.0f} s)", flush=True)
        os.sync()
        api = stack.enter_context(serving(url, many.token))
        met = [measure_resolves(api, many, options.rate, options.seconds)]
        with serving(small_url, few.token) as small_api:
            met.append(measure_pages((small_api, few), (api, many), options.rounds))
        with serving(url, many.token) as second_api:
            met.append(measure_misses([api, second_api]))
        return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--database", choices=("sqlite", "postgresql"), help="by default both")
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--trials", type=int, default=10, help="for each job")
    parser.add_argument("--rate", type=int, default=500, help="resolves a second")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--rounds", type=int, default=15, help="how often each page is timed")
    options = parser.parse_args()
    met = [run(kind, options) for kind in ([options.database] if options.database else ["sqlite", "postgresql"])]
    print("\nevery target is met" if all(met) else "\na target is missed")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
