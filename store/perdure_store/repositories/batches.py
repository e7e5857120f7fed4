"""`BatchRepository`: the records of batches. `batch_rows` has their rows."""

import time
from typing import Any

from sqlalchemy import Connection, bindparam, select, update

from perdure_store.database import Database, Write
from perdure_store.expressions import HAS_UNFINISHED_ROWS
from perdure_store.repositories.batch_rows import reopen_failed_rows
from perdure_store.repositories.budgets import build_budget_insert
from perdure_store.repositories.served_directories import SnapshotFilter
from perdure_store.rows import StoredBatch, get_row_columns
from perdure_store.schema import batches, budgets, build_upsert, runs

_SELECT_BATCHES = select(*get_row_columns(StoredBatch, batches, budgets)).join_from(
    batches, budgets, batches.c.id == budgets.c.scope
)
_SELECT_BATCH = _SELECT_BATCHES.where(batches.c.id == bindparam("batch"))


class BatchRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, batch_id: str) -> StoredBatch | None:
        rows = await self._database.fetch_all_as(StoredBatch, _SELECT_BATCH, batch=batch_id)
        return rows[0] if rows else None

    async def list_newest(self, limit: int, snapshot_filter: SnapshotFilter | None = None) -> list[StoredBatch]:
        query = _SELECT_BATCHES.order_by(batches.c.created.desc()).limit(limit)
        if snapshot_filter is not None:
            query = query.where(snapshot_filter.build_condition(batches.c.snapshot))
        return await self._database.fetch_all_as(StoredBatch, query)

    async def list_unfinished(self) -> list[StoredBatch]:
        """Return the batches with unfinished rows, oldest first."""
        query = _SELECT_BATCHES.where(HAS_UNFINISHED_ROWS)
        return await self._database.fetch_all_as(StoredBatch, query.order_by(batches.c.created))

    async def list_active_queues(self, host: str) -> set[str]:
        """Return the task queues on which `host` has unfinished runs or batches."""
        run_queues = select(runs.c.queue).where(runs.c.host == host, runs.c.finished.is_(None))
        batch_queues = select(batches.c.queue).where(batches.c.host == host, HAS_UNFINISHED_ROWS)
        return set(await self._database.fetch_scalars(run_queues.union(batch_queues)))

    async def create(
        self,
        batch_id: str,
        *,
        flow: str,
        snapshot: str,
        table_digest: str,
        table_row_count: int,
        requested_row_count: int,
        concurrency: int,
        layout: dict[str, Any],
        queue: str,
        host: str | None,
        cluster: str,
        max_cost: float | None,
        max_tokens: int | None,
    ) -> None:
        """Insert a batch with no rows loaded, and its budget, unless `batch_id` exists."""
        row = {
            "id": batch_id,
            "flow": flow,
            "snapshot": snapshot,
            "digest": table_digest,
            "total": table_row_count,
            "wanted": requested_row_count,
            "loaded": 0,
            "concurrency": concurrency,
            "queue": queue,
            "host": host,
            "created": time.time(),
            "layout": self._database.encode_json(layout),
            "cluster": cluster,
            "restored": None,
        }
        await self._database.write([(build_upsert(batches), row), build_budget_insert(batch_id, max_cost, max_tokens)])

    async def update(
        self,
        batch_id: str,
        *,
        snapshot: str,
        requested_row_count: int,
        concurrency: int,
        layout: dict[str, Any] | None,
        retry_failed: bool,
    ) -> None:
        """Change a batch's settings, and with `retry_failed` reopen its failed rows in the same transaction.

        If `layout` is None, the stored layout is kept.
        """
        statement = update(batches).where(batches.c.id == batch_id)
        statement = statement.values(snapshot=snapshot, wanted=requested_row_count, concurrency=concurrency)
        if layout is not None:
            statement = statement.values(layout=self._database.encode_json(layout))

        def update_batch(connection: Connection) -> None:
            connection.execute(statement)
            if retry_failed:
                reopen_failed_rows(connection, batch_id)

        await self._database.transact(update_batch)

    async def replace_snapshot(self, batch_id: str, snapshot: str) -> None:
        """Move the batch, and its unfinished runs, to an edited flow."""
        batch_update = update(batches).where(batches.c.id == batch_id).values(snapshot=snapshot)
        runs_update = update(runs).where(runs.c.batch == batch_id, runs.c.finished.is_(None)).values(snapshot=snapshot)
        await self._database.write([(batch_update, {}), (runs_update, {})])

    def build_loaded_write(self, batch_id: str, loaded_row_count: int) -> Write:
        """Return the write that raises the batch's number of loaded rows to `loaded_row_count`."""
        statement = update(batches).where(batches.c.id == batch_id, batches.c.loaded < loaded_row_count)
        return statement, {"loaded": loaded_row_count}

    async def transfer_host(self, batch_id: str, old_host: str | None, new_host: str | None) -> bool:
        """Move a batch and its unfinished runs from `old_host` to `new_host`, and return whether that is its host."""
        has_id = batches.c.id == batch_id

        def change_host(connection: Connection) -> bool:
            connection.execute(update(batches).where(has_id, batches.c.host == old_host).values(host=new_host))
            if connection.scalar(select(batches.c.host).where(has_id)) != new_host:
                return False
            unfinished_runs = update(runs).where(runs.c.batch == batch_id, runs.c.finished.is_(None))
            connection.execute(unfinished_runs.values(host=new_host))
            return True

        return await self._database.transact(change_host)

    async def set_cluster(self, batch_id: str, cluster: str) -> None:
        await self._database.write([(update(batches).where(batches.c.id == batch_id), {"cluster": cluster})])
