"""Request metrics and logging, and the store's Prometheus gauges."""

import shutil
import time
from collections.abc import Iterator
from http import HTTPMethod
from itertools import product
from typing import get_args, override

import structlog
from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from passlens.app.store.tables import RunStatus, get_utc_now
from passlens.app.web.services import Services

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.2, 0.5, 1, 2.5, 10, 60)
_log = structlog.get_logger()


class _StoreCollector(Collector):
    """Reads the gauges from the database, so that all servers report the same values and workers need no port."""

    def __init__(self, services: Services) -> None:
        self._store, self._registry = services.store, services.supervisor.registry

    @override
    def collect(self) -> Iterator[Metric]:
        counts, live_workers = self._store.count_runs(), self._registry.list_live_workers()
        runs = GaugeMetricFamily("passlens_runs", "Stored runs.", labels=("status", "device"))
        for key in product(get_args(RunStatus), ("auto", "cpu", "cuda")):
            runs.add_metric(key, counts.get(key, 0))
        workers = GaugeMetricFamily("passlens_workers", "Live workers.", labels=("device",))
        workers.add_metric(["cpu"], sum(not worker.gpu for worker in live_workers))
        workers.add_metric(["cuda"], sum(bool(worker.gpu) for worker in live_workers))
        waits = [
            (get_utc_now() - run.created).total_seconds() for run in self._store.list_runs_by_status("queued", 0, 1)[0]
        ]
        free_bytes = shutil.disk_usage(self._store.directory).free
        yield from (runs, workers)
        yield GaugeMetricFamily("passlens_queue_wait_seconds", "The age of the oldest queued run.", sum(waits))
        yield GaugeMetricFamily("passlens_disk_free_bytes", "Free space in the data directory.", free_bytes)


def create_registry(services: Services) -> CollectorRegistry:
    """Return a Prometheus registry with the process metrics and the gauges of the store of `services`."""
    registry = CollectorRegistry()
    registry.register(_StoreCollector(services))
    ProcessCollector(registry=registry)
    return registry


class MetricsMiddleware:
    """Records each request's route pattern but not its URL, whose query may contain names from a user's module."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "passlens_request_seconds",
            "Request duration.",
            ("method", "route", "status"),
            registry=registry,
            buckets=_BUCKETS,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start, status = time.perf_counter(), 500

        async def send_and_record_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            return await self._app(scope, receive, send_and_record_status)
        finally:
            seconds, route = time.perf_counter() - start, getattr(scope.get("route"), "path", "other")
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "other"
            self._seconds.labels(method, route, status).observe(seconds)
            run = scope.get("path_params", {}).get("id")
            _log.info("request", method=method, route=route, run=run, status=status, seconds=round(seconds, 4))
