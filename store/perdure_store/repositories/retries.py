"""`RetryRepository`: the queries and marks with which `retry` selects its runs and batches."""

from collections.abc import Collection, Sequence
from itertools import batched

from sqlalchemy import ColumnElement, Connection, Table, exists, func, select, true

from perdure_store.database import Database
from perdure_store.expressions import HAS_UNFINISHED_ROWS
from perdure_store.repositories.runs import SELECT_RUNS, SELECT_SUMMARIES
from perdure_store.repositories.served_directories import SnapshotFilter
from perdure_store.rows import StoredRun, StoredRunSummary
from perdure_store.schema import batch_rows, batches, build_upsert, events, nodes, retry_marks, runs
from perdure_store.writer import execute_all

_ID_BATCH_SIZE = 500
_UPSERT_MARK = build_upsert(retry_marks, "kind")
_SELECT_RESUMED_IDS = select(retry_marks.c.run).where(retry_marks.c.kind == "resumed")
_reruns = runs.alias()
# An older run with this origin is the rerun of a pruned run that had the same id.
_IS_RERUN_OF_RUN = (_reruns.c.origin == runs.c.id) & (_reruns.c.created >= runs.c.created)
_HAS_RERUN = exists().where(_IS_RERUN_OF_RUN) | exists().where(
    retry_marks.c.run == runs.c.id, retry_marks.c.kind == "superseded"
)


def mark_superseded_origins(connection: Connection, rerun_ids: Collection[str]) -> None:
    """Record that the origins of these runs have been rerun, so that `retry` knows it after the runs are pruned."""
    origin_ids = connection.scalars(select(runs.c.id).where(_IS_RERUN_OF_RUN, _reruns.c.id.in_(rerun_ids)).distinct())
    execute_all(connection, [(_UPSERT_MARK, {"run": origin_id, "kind": "superseded"}) for origin_id in origin_ids])


class RetryRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def mark_resumed(self, execution_id: str) -> None:
        """Record that `retry` resumes this run or batch, so that the next one continues it if it is interrupted."""
        await self._database.write([(_UPSERT_MARK, {"run": execution_id, "kind": "resumed"})])

    async def list_resumed_ids(self) -> set[str]:
        return set(await self._database.fetch_scalars(_SELECT_RESUMED_IDS))

    async def list_runs_without_rerun(self, run_ids: Sequence[str]) -> list[StoredRunSummary]:
        """Return those of `run_ids` that exist and have never been rerun."""
        query = SELECT_SUMMARIES.where(~_HAS_RERUN)
        matching_runs: list[StoredRunSummary] = []
        for group in batched(run_ids, _ID_BATCH_SIZE, strict=False):
            matching_runs += await self._database.fetch_all_as(StoredRunSummary, query.where(runs.c.id.in_(group)))
        return matching_runs

    async def list_reruns(self, origin_id: str, created_after: float) -> list[StoredRun]:
        """Return the reruns of `origin_id` that were created after the time `created_after`, oldest first."""
        query = SELECT_RUNS.where(runs.c.origin == origin_id, runs.c.created > created_after)
        return await self._database.fetch_all_as(StoredRun, query.order_by(runs.c.created))

    async def has_later_turn(self, thread_id: str, created_after: float) -> bool:
        query = select(runs.c.id).where(runs.c.thread == thread_id, runs.c.created > created_after).limit(1)
        return bool(await self._database.fetch_scalars(query))

    async def list_incomplete_batch_ids(self, flow: str | None, snapshot_filter: SnapshotFilter | None) -> list[str]:
        """Return the ids of the batches that have unfinished or failed rows, oldest first."""
        has_failed_rows = exists().where(batch_rows.c.batch == batches.c.id, batch_rows.c.status == "failed")
        query = select(batches.c.id).where(HAS_UNFINISHED_ROWS | has_failed_rows, _is_visible(batches, snapshot_filter))
        if flow is not None:
            query = query.where(batches.c.flow == flow)
        return await self._database.fetch_scalars(query.order_by(batches.c.created))

    async def get_last_row_time(self, batch_id: str) -> float:
        """Return the latest time at which a row of the batch started or finished, or 0 if none has started."""
        query = select(func.max(func.coalesce(runs.c.finished, runs.c.created))).where(runs.c.batch == batch_id)
        (last_time,) = await self._database.fetch_scalars(query)
        return float(last_time or 0)

    async def list_flow_names(self, snapshot_filter: SnapshotFilter | None) -> list[str]:
        """Return the name of each flow that has a run or a batch."""
        run_flows = select(runs.c.flow).where(runs.c.batch.is_(None), _is_visible(runs, snapshot_filter))
        batch_flows = select(batches.c.flow).where(_is_visible(batches, snapshot_filter))
        return sorted(await self._database.fetch_scalars(run_flows.union(batch_flows)))

    async def list_running_node_types(self, run_id: str) -> set[str]:
        query = select(nodes.c.type).where(nodes.c.run == run_id, nodes.c.status == "running").distinct()
        return set(await self._database.fetch_scalars(query))

    async def get_last_event_row_id(self) -> int:
        """Return the id of the newest row of events of any run, or 0 if there is none."""
        (row_id,) = await self._database.fetch_scalars(select(func.coalesce(func.max(events.c.id), 0)))
        return int(row_id)


def _is_visible(table: Table, snapshot_filter: SnapshotFilter | None) -> ColumnElement[bool]:
    return true() if snapshot_filter is None else snapshot_filter.build_condition(table.c.snapshot)
