"""`TakeoverRepository`: finds and reassigns the unfinished runs and batches whose host is dead, for a server.

A run's `wake_time` is null until a server makes itself responsible for the run, and again once any process has taken it
over. In between, it is the time at which the run next needs a worker, or `UNKNOWN_WAKE_TIME`.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import batched

from sqlalchemy import ColumnElement, exists, func, or_, select, union, union_all, update

from perdure_store.database import MAX_IN_LIST_LENGTH, Database
from perdure_store.expressions import HAS_UNFINISHED_ROWS
from perdure_store.repositories.journal import RUN_STOP_KEY
from perdure_store.schema import batch_rows, batches, budgets, events, requests, runs, stops

UNKNOWN_WAKE_TIME = 0.0
"""The run's workflow has not been inspected since it last changed."""
_IDLE_STATUSES = ("waiting", "paused")
_RECENT_RUN_COUNT = 100

_IS_UNFINISHED = runs.c.batch.is_(None) & runs.c.finished.is_(None)
_IS_UNASSIGNED = runs.c.wake_time.is_(None)
_IDS_WITH_INPUT = union(
    select(requests.c.run).where(requests.c.status == "answered"),
    select(stops.c.run).where(stops.c.key == RUN_STOP_KEY),
)
"""The runs that have an answer or a cancellation that their workflow may not have received."""
_HAS_INPUT = runs.c.id.in_(_IDS_WITH_INPUT)


@dataclass(frozen=True)
class AbandonedRuns:
    """Selects the unfinished runs, other than batch rows, whose host is not one of `live_hosts`."""

    live_hosts: Collection[str]
    server_prefix: str
    """The start of the host ids and task queues of one directory's servers."""

    @property
    def condition(self) -> ColumnElement[bool]:
        return _IS_UNFINISHED & runs.c.host.is_not(None) & runs.c.host.not_in(self.live_hosts)

    @property
    def new_condition(self) -> ColumnElement[bool]:
        """The runs that a server must become responsible for. One that a command left in mid-step is not among them."""
        belongs_to_server = runs.c.queue.startswith(self.server_prefix) | runs.c.host.startswith(self.server_prefix)
        return self.condition & _IS_UNASSIGNED & ((runs.c.status == "waiting") | belongs_to_server)

    def build_due_conditions(self, due_time: float) -> list[ColumnElement[bool]]:
        """Return disjoint conditions. They are queried separately, so that each can use an index."""
        return [
            self.condition & _HAS_INPUT & ~_IS_UNASSIGNED,
            self.condition & ~_HAS_INPUT & (runs.c.wake_time <= due_time) & (runs.c.status != "paused"),
        ]


@dataclass(frozen=True)
class DueRun:
    id: str
    queue: str
    workflow: str
    host: str
    wake_time: float
    is_urgent: bool
    """Whether it was interrupted, answered or cancelled, as opposed to waiting for a timer."""


@dataclass(frozen=True)
class AbandonedBatch:
    id: str
    snapshot: str
    belongs_to_server: bool
    """Whether a server started it or took it over, or took over one of its rows after all of them had started."""
    last_request_time: float | None
    """When the newest request of its unfinished rows was created."""


class TakeoverRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def list_snapshots(self, abandoned: AbandonedRuns, due_time: float) -> list[str]:
        """Return the snapshots of the runs that are new, or due at `due_time`."""
        conditions = [abandoned.new_condition, *abandoned.build_due_conditions(due_time)]
        return await self._database.fetch_scalars(union(*(select(runs.c.snapshot).where(c) for c in conditions)))

    async def has_new_runs(self, abandoned: AbandonedRuns, snapshots: Collection[str]) -> bool:
        query = select(runs.c.snapshot).where(abandoned.new_condition).distinct()
        return any(digest in snapshots for digest in await self._database.fetch_scalars(query))

    async def list_server_queues(self, abandoned: AbandonedRuns) -> list[str]:
        """Return the servers' task queues that have new runs, starting with the one that has most."""
        query = select(runs.c.queue).where(abandoned.new_condition, runs.c.queue.startswith(abandoned.server_prefix))
        return await self._database.fetch_scalars(query.group_by(runs.c.queue).order_by(func.count().desc()))

    async def list_idle_groups(self, abandoned: AbandonedRuns, queues: Collection[str]) -> dict[str, set[str]]:
        """Return the snapshots of the new runs on `queues` that wait or are paused, by host."""
        query = select(runs.c.host, runs.c.snapshot).distinct()
        query = query.where(abandoned.new_condition, runs.c.queue.in_(queues), runs.c.status.in_(_IDLE_STATUSES))
        snapshots_by_host: dict[str, set[str]] = {}
        for host, snapshot in await self._database.fetch_all(query):
            snapshots_by_host.setdefault(host, set()).add(snapshot)
        return snapshots_by_host

    async def transfer_idle_runs(
        self, old_host: str, new_host: str, *, queues: Collection[str], snapshots: Collection[str], namespace_id: str
    ) -> None:
        """Give `new_host` the runs of `old_host` that need nothing but a worker on their queue.

        The waiting runs that were last active are omitted, because `old_host` may have died during their workflow task.
        """
        has_old_host = _IS_UNFINISHED & _IS_UNASSIGNED & (runs.c.host == old_host)
        last_event_id = select(func.max(events.c.id)).where(events.c.run == runs.c.id).scalar_subquery()
        recent_query = select(runs.c.id).where(has_old_host, runs.c.status == "waiting")
        recent_ids = await self._database.fetch_scalars(
            recent_query.order_by(last_event_id.desc()).limit(_RECENT_RUN_COUNT)
        )
        statement = update(runs).values(host=new_host)
        statement = statement.where(
            has_old_host,
            runs.c.queue.in_(queues),
            runs.c.status.in_(_IDLE_STATUSES),
            or_(runs.c.cluster.is_(None), runs.c.cluster.startswith(f"{namespace_id} ")),
            runs.c.id.not_in(recent_ids),
            ~_HAS_INPUT,
        )
        await self._database.write([(statement.where(condition), {}) for condition in _match_snapshots(snapshots)])

    async def assign_new_runs(self, abandoned: AbandonedRuns, snapshots: Collection[str]) -> None:
        """Record that a server is responsible for the new runs that have one of `snapshots`."""
        statement = update(runs).where(abandoned.new_condition).values(wake_time=UNKNOWN_WAKE_TIME)
        await self._database.write([(statement.where(condition), {}) for condition in _match_snapshots(snapshots)])

    async def list_due(
        self, abandoned: AbandonedRuns, due_time: float, snapshots: Collection[str], limit: int
    ) -> list[DueRun]:
        """Return the due runs that have one of `snapshots`: the urgent ones first, and the uninspected ones last."""
        is_urgent = (_HAS_INPUT | (runs.c.status == "running")).label("is_urgent")
        columns = select(runs.c.id, runs.c.queue, runs.c.workflow, runs.c.host, runs.c.wake_time, is_urgent)
        has_snapshot = runs.c.snapshot.in_(list(snapshots)[:MAX_IN_LIST_LENGTH])
        due = union_all(*(columns.where(c, has_snapshot) for c in abandoned.build_due_conditions(due_time))).subquery()
        query = select(due).order_by(due.c.is_urgent.desc(), due.c.wake_time.desc()).limit(limit)
        return await self._database.fetch_all_as(DueRun, query)

    async def set_wake_time(self, run: DueRun, wake_time: float) -> None:
        """Set the wake time of `run`, unless a process has taken it over since it was read."""
        statement = update(runs).where(runs.c.id == run.id, runs.c.host == run.host).values(wake_time=wake_time)
        await self._database.write([(statement, {})], durable=False)

    async def list_idle_runs(self, host: str, queues: Collection[str]) -> dict[str, str]:
        """Return the workflow id of each run of `host` on `queues` that waits or is paused, by run id."""
        query = select(runs.c.id, runs.c.workflow).where(_IS_UNFINISHED, _IS_UNASSIGNED, runs.c.host == host)
        query = query.where(runs.c.queue.in_(queues), runs.c.status.in_(_IDLE_STATUSES), ~_HAS_INPUT)
        return {row.id: row.workflow for row in await self._database.fetch_all(query)}

    async def release_run(self, run_id: str, old_host: str, new_host: str, wake_time: float) -> None:
        """Change the host of a run to the dead `new_host` until `wake_time`, if it still waits or is paused."""
        statement = update(runs).where(runs.c.id == run_id, runs.c.host == old_host, runs.c.status.in_(_IDLE_STATUSES))
        await self._database.write([(statement.values(host=new_host, wake_time=wake_time), {})])

    async def list_abandoned_batches(self, live_hosts: Collection[str], server_prefix: str) -> list[AbandonedBatch]:
        """Return the unpaused batches whose host is dead, if they belong to a server or only wait.

        A command's batch is omitted while another process executes one of its rows.
        """
        is_row = runs.c.batch == batches.c.id
        is_unfinished_row = is_row & runs.c.finished.is_(None)
        is_server_row = runs.c.host.startswith(server_prefix)
        is_fully_started = ~exists().where(batch_rows.c.batch == batches.c.id, batch_rows.c.status == "pending")
        belongs_to_server = or_(
            batches.c.queue.startswith(server_prefix),
            batches.c.host.startswith(server_prefix),
            is_fully_started & exists().where(is_row, is_server_row),
        )
        is_active = (runs.c.status == "running") | runs.c.host.in_(live_hosts)
        has_waiting_row = exists().where(is_unfinished_row, runs.c.status == "waiting")
        is_waiting = is_fully_started & has_waiting_row & ~exists().where(is_unfinished_row, is_active)
        request_times = select(func.max(requests.c.created)).join(runs, runs.c.id == requests.c.run)
        query = select(
            batches.c.id,
            batches.c.snapshot,
            belongs_to_server.label("belongs_to_server"),
            request_times.where(is_unfinished_row).scalar_subquery().label("last_request_time"),
        ).join(budgets, budgets.c.scope == batches.c.id)
        query = query.where(
            batches.c.host.is_not(None),
            batches.c.host.not_in(live_hosts),
            budgets.c.pause.is_(None),
            HAS_UNFINISHED_ROWS,
        )
        query = query.where(belongs_to_server | is_waiting).order_by(batches.c.created)
        return await self._database.fetch_all_as(AbandonedBatch, query)


def _match_snapshots(snapshots: Collection[str]) -> list[ColumnElement[bool]]:
    return [runs.c.snapshot.in_(group) for group in batched(snapshots, MAX_IN_LIST_LENGTH, strict=False)]
