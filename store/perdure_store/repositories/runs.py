"""`RunRepository`: the records of runs."""

import asyncio
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, delete, exists, func, null, select, update

from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.contracts.payloads import Packed, RunInfo
from perdure_store.database import Database, Write
from perdure_store.expressions import USAGE_COLUMNS, USAGE_SUMS
from perdure_store.poller import Poller
from perdure_store.repositories.served_directories import SnapshotFilter
from perdure_store.repositories.threads import end_turn
from perdure_store.rows import OPEN_NODE_STATUSES, StoredRun, StoredRunSummary, get_row_columns
from perdure_store.schema import build_upsert, calls, nodes, requests, runs, stops
from perdure_store.writer import execute_all

SELECT_RUNS = select(*get_row_columns(StoredRun, runs))
_POLL_INTERVAL_SECONDS = 0.1
_NULL_ROW = dict.fromkeys(column.name for column in runs.columns)
_HAS_ID = runs.c.id == bindparam("run")
_IS_UNFINISHED = runs.c.finished.is_(None)
_MAY_BE_RUNNING = (
    (runs.c.status != "waiting")
    | runs.c.id.not_in(select(requests.c.run).where(requests.c.status == "open"))
    | runs.c.id.in_(select(requests.c.run).where(requests.c.status == "answered"))
)
_SELECT_RUN = SELECT_RUNS.where(_HAS_ID)
SELECT_SUMMARIES = select(*get_row_columns(StoredRunSummary, runs))
_SELECT_CREATED = select(runs.c.created).where(_HAS_ID)
_SELECT_SECRETS = select(runs.c.secrets).where(_HAS_ID)
_SELECT_NOT_RUNNING = select(runs.c.id).where(
    runs.c.id.in_(bindparam("ids", expanding=True)), runs.c.status != "running"
)
# Writes that share a statement object are executed together, so each set of columns needs its own object.
# A new status makes a `wake_time` unknown, which is 0, and leaves a null one as it is.
_UPDATE_STATUS = update(runs).where(_HAS_ID, _IS_UNFINISHED).values(wake_time=runs.c.wake_time * 0)
_UPDATE_ERROR = update(runs).where(_HAS_ID, _IS_UNFINISHED)
_UPDATE_PAUSE = update(runs).where(_HAS_ID, _IS_UNFINISHED)
_UPDATE_RESTORED = update(runs).where(_HAS_ID)
_USAGE_TOTALS = {
    name: select(usage_sum).where(calls.c.run == runs.c.id).scalar_subquery()
    for name, usage_sum in zip(USAGE_COLUMNS, USAGE_SUMS, strict=True)
}
_FINISH_RUN = update(runs).where(_HAS_ID).values({**_USAGE_TOTALS, "pause": null()})
_DELETE_STOPS = delete(stops).where(stops.c.run == bindparam("run"))


@dataclass(frozen=True)
class StoredPause:
    """The content of the `pause` column."""

    reason: str | None
    error: dict[str, Any] | None
    paths: list[str]
    time: float


@dataclass(frozen=True)
class WorkCounts:
    """The finished work of a run."""

    model_calls: int
    other_steps: int


def get_nonce(created: float) -> str:
    """Return the nonce of the run that was created at the time `created`."""
    return f"{int(created * 1e6):x}"


def build_run_insert(run: RunInfo, encoded_inputs: bytes | None, **columns: Any) -> Write:
    """Return the write that inserts a run with these additional `columns`, unless its id exists."""
    row = {
        **_NULL_ROW,
        "id": run.id,
        "snapshot": run.snapshot,
        "thread": run.thread,
        "batch": run.batch,
        "status": "running",
        "created": time.time(),
        "inputs": encoded_inputs,
        **columns,
    }
    return build_upsert(runs), row


class RunRepository:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._watchers: dict[str, list[asyncio.Event]] = {}
        self.poller = Poller(self._poll_statuses, _POLL_INTERVAL_SECONDS)

    async def get(self, run_id: str) -> StoredRun | None:
        row = await self._database.fetch_one(_SELECT_RUN, run=run_id)
        return None if row is None else StoredRun(*row)

    async def load_secrets(self, run_id: str) -> bytes | None:
        """Return the run's `secrets` column as it is stored, or None if there is no such run or it has no secrets."""
        row = await self._database.fetch_one(_SELECT_SECRETS, run=run_id)
        return None if row is None else row.secrets

    async def count_finished_work(self, run_id: str) -> WorkCounts:
        """Count the responses of the run's model nodes, and its other completed nodes that have not been undone."""
        is_work = (nodes.c.run == run_id) & ~nodes.c.path.contains(UNDO_SUFFIX)
        is_response = (
            (nodes.c.type == "llm")
            & (calls.c.run == nodes.c.run)
            & (calls.c.path == nodes.c.path)
            & calls.c.result.is_not(None)
            & ((calls.c.failures == 0) | (nodes.c.status == "completed"))
        )
        responses = select(nodes.c.path).where(is_work, is_response).correlate(None)
        undo_nodes = nodes.alias("undo_nodes")
        is_undone = exists().where(undo_nodes.c.run == run_id, undo_nodes.c.path == nodes.c.path + UNDO_SUFFIX)
        other_steps = select(func.count()).where(
            is_work, nodes.c.status == "completed", nodes.c.type != "item", nodes.c.path.not_in(responses), ~is_undone
        )
        response_count = select(func.count()).select_from(responses.subquery())
        query = select(response_count.scalar_subquery(), other_steps.scalar_subquery())
        (counts,) = await self._database.fetch_all_as(WorkCounts, query)
        return counts

    async def get_flow_names(self, run_ids: Collection[str]) -> dict[str, str]:
        """Return the flow name of each of `run_ids` that exists."""
        rows = await self._database.fetch_all(select(runs.c.id, runs.c.flow).where(runs.c.id.in_(run_ids)))
        return {row.id: row.flow for row in rows}

    async def list_summaries(
        self,
        *,
        flow: str | None,
        status: str | None,
        thread: str | None,
        batch: str | None,
        limit: int,
        before: StoredRunSummary | None,
        snapshot_filter: SnapshotFilter | None,
        active_since: float | None = None,
    ) -> list[StoredRunSummary]:
        """Return the matching runs that are older than `before`, newest first. Without `batch`, batch rows are omitted.

        If `status` is running, waiting or interrupted, it returns the runs that may have that status: it depends on
        which workers are alive, so the caller must filter them. `active_since` omits the runs that finished before it.
        """
        query = SELECT_SUMMARIES.where(runs.c.batch == batch)
        if flow:
            query = query.where(runs.c.flow == flow)
        if thread:
            query = query.where(runs.c.thread == thread)
        if active_since is not None:
            query = query.where(_IS_UNFINISHED | (runs.c.finished >= active_since))
        if snapshot_filter is not None:
            query = query.where(snapshot_filter.build_condition(runs.c.snapshot))
        if before is not None:
            is_older = (runs.c.created < before.created) | (runs.c.id < before.id)
            query = query.where(runs.c.created <= before.created, is_older)
        sort_key: ColumnElement[float] = runs.c.created
        if status in (*OPEN_NODE_STATUSES, "interrupted", "paused"):
            query = query.where(_IS_UNFINISHED)
            sort_key += 0  # Otherwise the database would read the finished runs too, to avoid a sort.
        if status in ("running", "interrupted"):
            query = query.where(_MAY_BE_RUNNING)
        elif status:
            query = query.where(runs.c.status == status)
        query = query.order_by(sort_key.desc(), runs.c.id.desc()).limit(limit)
        return await self._database.fetch_all_as(StoredRunSummary, query)

    def build_insert_write(self, run: RunInfo, inputs: Packed, **columns: Any) -> Write:
        """Return the write that inserts a run with these additional `columns`, unless its id exists."""
        return build_run_insert(run, self._database.encode_json(inputs), **columns)

    def build_waiting_write(self, run_id: str, is_waiting: bool) -> Write:
        return _UPDATE_STATUS, {"run": run_id, "status": "waiting" if is_waiting else "running"}

    def build_pause_write(self, run: RunInfo, status: str, epoch: int, pause: StoredPause | None) -> Write:
        """Return the write of a workflow that has paused or resumed `run`, possibly on another snapshot."""
        encoded_pause = self._database.encode_json(pause and vars(pause))
        row = {"run": run.id, "status": status, "epoch": epoch, "pause": encoded_pause, "snapshot": run.snapshot}
        return _UPDATE_PAUSE, row

    def get_pause(self, run: StoredRunSummary) -> StoredPause | None:
        fields = self._database.decode_json(run.pause) if run.status == "paused" else None
        return None if fields is None else StoredPause(**fields)

    async def mark_paused(self, run: StoredRunSummary, pause: StoredPause) -> None:
        """Show a run that has no worker as paused, unless it has paused or resumed since `run` was read."""
        statement = update(runs).where(runs.c.id == run.id, runs.c.status.in_(OPEN_NODE_STATUSES))
        statement = statement.where(runs.c.epoch.is_not_distinct_from(run.epoch))
        values = {"status": "paused", "pause": self._database.encode_json(vars(pause))}
        await self._database.write([(statement.values(values), {})])

    async def mark_resumed(self, paused_runs: Iterable[StoredRunSummary], snapshot: str | None = None) -> None:
        """Show runs as running, optionally on another `snapshot`, unless their workflows have already recorded that."""
        values = {"status": "running", "pause": None, "epoch": func.coalesce(runs.c.epoch, 0) + 1}
        statement = update(runs).where(
            _HAS_ID, runs.c.status == "paused", func.coalesce(runs.c.epoch, 0) == bindparam("expected_epoch")
        )
        statement = statement.values(values if snapshot is None else {**values, "snapshot": snapshot})
        await self._database.write(
            [(statement, {"run": run.id, "expected_epoch": run.epoch or 0}) for run in paused_runs]
        )

    def build_error_write(self, run_id: str, error: dict[str, Any]) -> Write:
        return _UPDATE_ERROR, {"run": run_id, "error": self._database.encode_json(error)}

    def build_clear_restored_write(self, run_id: str) -> Write:
        """Return the write which records that a person has approved the side effects of a restored run."""
        return _UPDATE_RESTORED, {"run": run_id, "restored": None}

    async def create(
        self, insert_write: Write, blob_writes: Iterable[Write], dependent_writes: Iterable[Write] = ()
    ) -> bool:
        """Commit a new run with its blobs. If its id exists, skip `dependent_writes` and return False."""
        _, row = insert_write

        def write_dependents_if_inserted(connection: Connection) -> bool:
            if connection.scalar(_SELECT_CREATED, {"run": row["id"]}) != row["created"]:
                return False
            execute_all(connection, dependent_writes)
            return True

        return await self._database.transact(write_dependents_if_inserted, [*blob_writes, insert_write])

    async def transfer_host(self, run_id: str, old_host: str | None, new_host: str | None) -> bool:
        """Change a run's host from `old_host` to `new_host`, and return whether it is now `new_host`."""
        statement = update(runs).where(runs.c.id == run_id, runs.c.host.is_not_distinct_from(old_host))

        def has_new_host(connection: Connection) -> bool:
            return bool(connection.scalar(select(runs.c.host).where(runs.c.id == run_id)) == new_host)

        return await self._database.transact(has_new_host, [(statement.values(host=new_host, wake_time=None), {})])

    async def set_cluster(self, run_id: str, cluster: str) -> None:
        await self._database.write([(update(runs).where(_HAS_ID), {"run": run_id, "cluster": cluster})])

    async def reopen(self, run: StoredRunSummary, writes: Iterable[Write], **columns: Any) -> None:
        """Make a finished run unfinished, set `columns` and commit `writes`, unless another process has reopened it."""
        statement = update(runs).where(runs.c.id == run.id, runs.c.finished == run.finished)
        statement = statement.values(status="running", finished=None, wake_time=None)

        def reopen_run(connection: Connection) -> None:
            if connection.execute(statement.values(columns)).rowcount:
                execute_all(connection, writes)

        await self._database.transact(reopen_run)

    async def finish(
        self,
        run: RunInfo,
        status: str,
        outputs: Packed | None,
        error: dict[str, Any] | None,
        writes: Iterable[Write] = (),
    ) -> None:
        """Record the run's result and usage, end its turn on its thread, and commit `writes`, in one transaction."""
        parameters = {
            "run": run.id,
            "status": status,
            "finished": time.time(),
            "outputs": self._database.encode_json(outputs),
            "error": self._database.encode_json(error),
        }

        def end_thread_turn(connection: Connection) -> None:
            if run.thread is not None:
                end_turn(connection, run.thread, run.id, is_completed=status == "completed")

        all_writes = [*writes, (_FINISH_RUN, parameters), (_DELETE_STOPS, {"run": run.id})]
        await self._database.transact(end_thread_turn, all_writes)
        self.notify_watchers(run.id)

    @contextmanager
    def watch(self, run_id: str) -> Iterator[asyncio.Event]:
        """Yield an event that is set whenever the run is seen to be finished, waiting or paused."""
        event = asyncio.Event()
        self._watchers.setdefault(run_id, []).append(event)
        self.poller.start()
        try:
            yield event
        finally:
            self._watchers[run_id].remove(event)
            if not self._watchers[run_id]:
                del self._watchers[run_id]

    def is_watched(self, run_id: str) -> bool:
        return run_id in self._watchers

    def notify_watchers(self, run_id: str) -> None:
        for event in self._watchers.get(run_id, ()):
            event.set()

    async def _poll_statuses(self) -> bool:
        for run_id in await self._database.fetch_scalars(_SELECT_NOT_RUNNING, ids=list(self._watchers)):
            self.notify_watchers(run_id)
        return bool(self._watchers)
