"""Prometheus metrics. No label takes its values from a request, so no caller can add to the series."""

import time
from collections import Counter as Tally
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from http import HTTPMethod
from typing import Final, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from loopwright_store import DatabaseError, JobState, Store

_METHODS: Final = frozenset(method.value for method in HTTPMethod)
_SECONDS: Final = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 30)
_RESOLVE: Final = "POST", "/v1/kernels/resolve"
_OUTCOMES: Final = {200: "found", 202: "pending", 404: "absent", 429: "throttled"}


class Metrics:
    def __init__(self, store: Store) -> None:
        self.registry = registry = CollectorRegistry()
        self._requests = Counter(
            "loopwright_http_requests", "Requests answered.", ["method", "route", "status"], registry=registry
        )
        self._seconds = Histogram(
            "loopwright_http_request_seconds",
            "Time to answer.",
            ["method", "route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._resolves = Counter("loopwright_resolves", "Resolves, by how they ended.", ["outcome"], registry=registry)
        for outcome in (*_OUTCOMES.values(), "refused", "error"):
            self._resolves.labels(outcome)
        registry.register(_Fleet(store))
        ProcessCollector(registry=registry)
        self._series = cache(self._find_series)

    def count(self, method: str, route: str, status: int, seconds: float) -> None:
        histogram, counters = self._series(method if method in _METHODS else "other", route, status)
        histogram.observe(seconds)
        for counter in counters:
            counter.inc()

    def _find_series(self, method: str, route: str, status: int) -> tuple[Histogram, list[Counter]]:
        counters = [self._requests.labels(method, route, status)]
        if (method, route) == _RESOLVE:
            counters.append(self._resolves.labels(_OUTCOMES.get(status, "refused" if status < 500 else "error")))
        return self._seconds.labels(method, route), counters


@dataclass(frozen=True, slots=True)
class Meter:
    app: ASGIApp
    metrics: Metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, status = time.perf_counter(), 500

        async def note_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self.app(scope, receive, note_status)
        finally:
            route = getattr(scope.get("route"), "path", "none")
            self.metrics.count(scope["method"], route, status, time.perf_counter() - started)


@dataclass(frozen=True, slots=True)
class _Fleet(Collector):
    """What the database holds, read at each scrape. Every replica of the API reports the same."""

    store: Store

    def collect(self) -> Iterator[Metric]:
        try:
            gauges = list(self._gauges())
        except DatabaseError:
            gauges = []
        yield GaugeMetricFamily("loopwright_database_up", "Whether the database answered.", float(bool(gauges)))
        yield from gauges

    def _gauges(self) -> Iterator[Metric]:
        states = dict.fromkeys(get_args(JobState), 0) | self.store.census.states()
        yield _gauge("jobs", "Stored jobs.", "state", states)

        backlogs, workers = self.store.census.backlogs(), self.store.workers.all()
        # A kind that has had a worker reports 0, so that an alert need not tell that from a missing series.
        zeros = dict.fromkeys([*backlogs, *(worker.hardware.isa for worker in workers)], 0.0)
        depths = {target: backlog.jobs for target, backlog in backlogs.items()}
        ages = {target: backlog.oldest_seconds for target, backlog in backlogs.items()}
        living = Tally(worker.hardware.isa for worker in workers if worker.alive)
        busy = Tally(worker.hardware.isa for worker in workers if worker.alive and worker.job)
        yield _gauge("queue_depth", "Queued jobs.", "target", zeros | depths)
        yield _gauge("queue_oldest_seconds", "The age of the oldest queued job.", "target", zeros | ages)
        yield _gauge("workers", "Workers that are sending heartbeats.", "target", zeros | living)
        yield _gauge("workers_busy", "Those of them that have a job.", "target", zeros | busy)


def _gauge(name: str, meaning: str, label: str, values: Mapping[str, float]) -> Metric:
    gauge = GaugeMetricFamily(f"loopwright_{name}", meaning, labels=[label])
    for text, value in values.items():
        gauge.add_metric([text], value)
    return gauge
