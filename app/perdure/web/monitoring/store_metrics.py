"""`StoreMetrics`, the metrics that a server reads from the store. They include the work of other processes."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import product

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from perdure.web.context import ServerContext
from perdure_store.repositories.served_directories import SnapshotFilter
from perdure_store.repositories.statistics import Backlog, RunCount

type Labels = tuple[str, ...]

_UNFINISHED_STATUSES = ("running", "waiting", "paused", "interrupted")
_FINAL_STATUSES = ("completed", "failed", "cancelled")
_SCHEDULE_STATUSES = ("active", "paused", "blocked", "overdue")
_COMMIT_DELAY_SECONDS = 600
"""A run is counted if its end is committed within this long of its `finished` time."""


class StoreMetrics:
    """Each served flow has a sample from the start, because Prometheus's `increase` misses a series's first one."""

    def __init__(self, context: ServerContext) -> None:
        self._context = context
        self._store = context.components.store
        self._settled_time = time.time()
        self._settled_counts: Counter[Labels] = Counter()
        """The runs that finished between the start of this process and `_settled_time`."""
        self._finished_counts: Counter[Labels] = Counter()

    async def collect(self) -> list[Metric]:
        """Read the metrics. Calls must not overlap."""
        snapshot_filter = await self._context.scope.build_snapshot_filter()
        flows = [entry.name for entry in self._context.catalog.list_entries()]
        unfinished_counts = _create_zeros(flows, _UNFINISHED_STATUSES) | await self._count_unfinished(snapshot_filter)
        finished_counts = _create_zeros(flows, _FINAL_STATUSES) | await self._count_finished(snapshot_filter)
        requests = await self._store.statistics.count_open_requests(snapshot_filter)
        notifications = await self._store.statistics.count_pending_notifications(snapshot_filter)
        deployments = await self._store.deployments.list_all(self._context.deployments.scope)
        invalid_flags: dict[Labels, float] = {(row.flow,): row.error is not None for row in deployments}
        finished_family = CounterMetricFamily("perdure_runs_finished", "Runs that finished", labels=["flow", "status"])
        for labels, count in finished_counts.items():
            finished_family.add_metric(labels, count)
        return [
            build_gauge("perdure_runs", "Unfinished runs", ("flow", "status"), unfinished_counts),
            finished_family,
            *_build_backlog_gauges("open", "request", flows, requests),
            *_build_backlog_gauges("pending", "notification", flows, notifications),
            build_gauge("perdure_flow_invalid", "Whether triggers run an earlier version", ("flow",), invalid_flags),
            await self._build_schedule_gauge(),
        ]

    async def _build_schedule_gauge(self) -> Metric:
        reader = self._context.components.schedules.reader
        flags: dict[Labels, float] = {}
        for schedule in await reader.list_schedules(self._context.deployments.scope):
            record = await reader.build_record(schedule)
            flags |= {(record.flow, record.name, status): status == record.status for status in _SCHEDULE_STATUSES}
        return build_gauge("perdure_schedules", "Whether a schedule has a status", ("flow", "trigger", "status"), flags)

    async def _count_unfinished(self, snapshot_filter: SnapshotFilter) -> dict[Labels, float]:
        liveness = self._context.components.liveness
        served_queues = await self._store.worker_heartbeats.list_served_queues()
        counts: Counter[Labels] = Counter()
        for row in await self._store.statistics.count_unfinished_runs(snapshot_filter):
            has_worker = row.queue in served_queues if row.host is None else liveness.is_host_alive(row.host)
            status = "interrupted" if row.status == "running" and not has_worker else row.status
            counts[row.flow, status] += row.count
        return dict(counts)

    async def _count_finished(self, snapshot_filter: SnapshotFilter) -> dict[Labels, float]:
        """Count only the runs that finished recently, and add the counts of the earlier ones from memory."""
        count_runs = self._store.statistics.count_finished_runs
        settled_time = time.time() - _COMMIT_DELAY_SECONDS
        if settled_time > self._settled_time:
            rows = await count_runs(snapshot_filter, start_time=self._settled_time, end_time=settled_time)
            self._settled_counts += _to_counter(rows)
            self._settled_time = settled_time
        recent_counts = _to_counter(await count_runs(snapshot_filter, start_time=self._settled_time))
        # A counter must not fall when a run is pruned or reopened, which Prometheus would take for a restart.
        self._finished_counts |= self._settled_counts + recent_counts
        return dict(self._finished_counts)


def build_gauge(name: str, description: str, label_names: Labels, values: Mapping[Labels, float]) -> Metric:
    family = GaugeMetricFamily(name, description, labels=label_names)
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family


def _build_backlog_gauges(state: str, noun: str, flows: list[str], backlogs: list[Backlog]) -> list[Metric]:
    """Return `perdure_<state>_<noun>s` and `perdure_oldest_<noun>_age_seconds`."""
    counts = _create_zeros(flows) | {(row.flow,): row.count for row in backlogs}
    ages = _create_zeros(flows) | {(row.flow,): time.time() - row.oldest_created for row in backlogs}
    return [
        build_gauge(f"perdure_{state}_{noun}s", f"The number of {state} {noun}s", ("flow",), counts),
        build_gauge(f"perdure_oldest_{noun}_age_seconds", f"The age of the oldest {state} {noun}", ("flow",), ages),
    ]


def _create_zeros(*label_values: Iterable[str]) -> dict[Labels, float]:
    return dict.fromkeys(product(*label_values), 0)


def _to_counter(rows: Iterable[RunCount]) -> Counter[Labels]:
    return Counter({(row.flow, row.status): row.count for row in rows})
