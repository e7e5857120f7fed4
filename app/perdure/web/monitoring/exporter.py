"""`MetricsExporter`, which renders all of a server's metrics in Prometheus's text format."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

from prometheus_client import REGISTRY, disable_created_metrics, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from perdure.web.context import ServerContext
from perdure.web.monitoring.cached_result import CachedResult
from perdure.web.monitoring.readiness import CHECK_NAMES, ReadinessProbe
from perdure.web.monitoring.store_metrics import Labels, StoreMetrics, build_gauge
from perdure_flow.errors import SetupError

CACHE_SECONDS = 1
_STORE_TIMEOUT_SECONDS = 5


@dataclass
class _FixedCollector(Collector):
    metrics: list[Metric]

    def collect(self) -> list[Metric]:
        return self.metrics


class MetricsExporter:
    def __init__(self, context: ServerContext, readiness: ReadinessProbe) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._readiness = readiness
        self._store_metrics = StoreMetrics(context)
        self._cached_store_metrics = CachedResult(self._read_store_metrics, CACHE_SECONDS)

    async def render(self) -> bytes:
        """Return the metrics. Those from the store are omitted while it cannot be read."""
        failed_checks, store_metrics = await asyncio.gather(
            self._readiness.list_failed_checks(), self._cached_store_metrics.get()
        )
        results: dict[Labels, float] = {(name,): name not in failed_checks for name in CHECK_NAMES}
        readiness = build_gauge("perdure_ready", "Whether a readiness check passes", ("check",), results)
        return generate_latest(_FixedCollector([readiness, *store_metrics])) + generate_latest(REGISTRY)

    async def _read_store_metrics(self) -> list[Metric]:
        with suppress(TimeoutError, SetupError):
            async with asyncio.timeout(_STORE_TIMEOUT_SECONDS):
                return await self._store_metrics.collect()
        return []
