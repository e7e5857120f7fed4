"""`StatisticsRepository`: the counts behind a server's metrics. None of them reads the runs that finished earlier."""

import math
from dataclasses import dataclass

from sqlalchemy import func, select

from perdure_store.database import Database
from perdure_store.repositories.approval_requests import IS_WAIT_REQUEST
from perdure_store.repositories.served_directories import SnapshotFilter
from perdure_store.schema import requests, runs
from perdure_store.schema.notifications import notifications

_IS_NOT_BATCH_ROW = runs.c.batch.is_(None)


@dataclass(frozen=True)
class RunCount:
    flow: str
    status: str
    count: int


@dataclass(frozen=True)
class UnfinishedRunCount:
    flow: str
    status: str
    host: str | None
    queue: str | None
    """None unless it is a shared task queue."""
    count: int


@dataclass(frozen=True)
class Backlog:
    flow: str
    count: int
    oldest_created: float


class StatisticsRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def count_unfinished_runs(self, snapshot_filter: SnapshotFilter) -> list[UnfinishedRunCount]:
        """Count the unfinished runs, other than batch rows. Only a running one has a `host` or `queue`."""
        is_selected = _IS_NOT_BATCH_ROW & runs.c.finished.is_(None) & snapshot_filter.build_condition(runs.c.snapshot)
        is_running = runs.c.status == "running"
        keys = (runs.c.flow, runs.c.status)
        idle_query = select(*keys, func.count()).where(is_selected, ~is_running).group_by(*keys)
        running_keys = (*keys, runs.c.host, runs.c.queue)
        running_query = select(*running_keys, func.count()).where(is_selected, is_running).group_by(*running_keys)
        idle_counts = await self._database.fetch_all_as(RunCount, idle_query)
        return [
            *(UnfinishedRunCount(row.flow, row.status, None, None, row.count) for row in idle_counts),
            *await self._database.fetch_all_as(UnfinishedRunCount, running_query),
        ]

    async def count_finished_runs(
        self, snapshot_filter: SnapshotFilter, *, start_time: float, end_time: float = math.inf
    ) -> list[RunCount]:
        """Count the runs, other than batch rows, that finished from `start_time` until just before `end_time`."""
        query = select(runs.c.flow, runs.c.status, func.count()).group_by(runs.c.flow, runs.c.status)
        query = query.where(_IS_NOT_BATCH_ROW, runs.c.finished >= start_time, runs.c.finished < end_time)
        return await self._database.fetch_all_as(
            RunCount, query.where(snapshot_filter.build_condition(runs.c.snapshot))
        )

    async def count_open_requests(self, snapshot_filter: SnapshotFilter) -> list[Backlog]:
        """Count the open requests that are for a person."""
        query = select(runs.c.flow, func.count(), func.min(requests.c.created))
        query = query.join_from(requests, runs, runs.c.id == requests.c.run).group_by(runs.c.flow)
        query = query.where(
            requests.c.status == "open", ~IS_WAIT_REQUEST, snapshot_filter.build_condition(runs.c.snapshot)
        )
        return await self._database.fetch_all_as(Backlog, query)

    async def count_pending_notifications(self, snapshot_filter: SnapshotFilter) -> list[Backlog]:
        columns = notifications.c
        query = select(columns.flow, func.count(), func.min(columns.created)).group_by(columns.flow)
        query = query.where(columns.finished.is_(None), columns.status == "pending")
        return await self._database.fetch_all_as(
            Backlog, query.where(snapshot_filter.build_condition(columns.snapshot))
        )
