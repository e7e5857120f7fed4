"""`BatchRowRepository`: the rows of batches, and their runs. A row becomes a run when a chunk claims it."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, bindparam, exists, func, select, update

from perdure_flow.contracts.payloads import Packed, RunInfo
from perdure_store.database import Database, Write
from perdure_store.repositories.effects import INCOMPLETE_STATUSES, has_pending_undos, has_uncertain_effects
from perdure_store.repositories.runs import SELECT_RUNS, SELECT_SUMMARIES, build_run_insert
from perdure_store.rows import ChunkRun, StoredRowResult, StoredRun, StoredRunSummary, get_row_columns
from perdure_store.schema import (
    batch_rows,
    batches,
    build_upsert,
    calls,
    events,
    nodes,
    requests,
    reusable_steps,
    runs,
    stops,
    undos,
)
from perdure_store.schema.callbacks import callback_recipients, callbacks
from perdure_store.writer import execute_all

_RUN_ID_COLUMNS = (
    runs.c.id,
    nodes.c.run,
    calls.c.run,
    requests.c.run,
    events.c.run,
    stops.c.run,
    undos.c.run,
    reusable_steps.c.run,
    reusable_steps.c.source,
    callbacks.c.run,
    callback_recipients.c.run,
)
_UPDATE_ROW = update(batch_rows).where(
    batch_rows.c.batch == bindparam("batch_id"), batch_rows.c.row == bindparam("row_number")
)
_SELECT_CHUNK_RUNS = (
    select(*get_row_columns(ChunkRun, runs, batch_rows))
    .join_from(runs, batch_rows, (batch_rows.c.batch == runs.c.batch) & (batch_rows.c.row == runs.c.row))
    .where(runs.c.workflow == bindparam("chunk_id"), runs.c.batch == bindparam("batch_id"))
    .order_by(runs.c.row)
)


@dataclass(frozen=True)
class RowClaim:
    row_count: int
    has_more_rows: bool
    """Whether pending rows may remain."""


@dataclass(frozen=True)
class RowCounts:
    by_status: dict[str, int]
    waiting: int
    """The number of `running` rows whose run waits for a person."""
    paused: int
    """The number of `running` rows whose run is paused."""


@dataclass(frozen=True)
class RowProgress:
    has_unfinished_rows: bool
    has_runnable_rows: bool
    """Whether any row is pending, or is running and not waiting for a person."""


def format_row_run_id(batch_id: str, row_number: int) -> str:
    return f"{batch_id}:{row_number}"


class BatchRowRepository:
    def __init__(self, database: Database) -> None:
        self._database = database

    def build_insert_write(
        self,
        batch_id: str,
        row_number: int,
        *,
        status: str,
        cells: dict[str, Any],
        inputs: Packed | None,
        secrets: bytes | None,
    ) -> Write:
        """Return the write that inserts a row, unless it exists. `secrets` is already encrypted."""
        row = {
            "batch": batch_id,
            "row": row_number,
            "status": status,
            "retries": 0,
            "inputs": self._database.encode_json(inputs),
            "cells": self._database.encode_json(cells),
            "secrets": secrets,
        }
        return build_upsert(batch_rows), row

    def build_status_writes(self, run: RunInfo, status: str) -> list[Write]:
        """Return the write that sets the status of the row that `run` belongs to, or no write if there is none."""
        suffix = run.id.rpartition(":")[2]
        if run.batch is None or not suffix.isdigit():  # A superseded run, `ID~1`, no longer represents its row.
            return []
        return [(_UPDATE_ROW, {"batch_id": run.batch, "row_number": int(suffix), "status": status})]

    async def claim(self, batch_id: str, chunk_id: str, max_rows: int) -> RowClaim:
        """Create the runs of up to `max_rows` pending rows for a chunk, unless it has claimed its rows already."""
        return await self._database.transact(lambda connection: self._claim(connection, batch_id, chunk_id, max_rows))

    async def cancel_pending(self, batch_id: str) -> None:
        statement = update(batch_rows).where(_is_pending(batch_id)).values(status="cancelled")
        await self._database.write([(statement, {})])

    async def reopen_failed(self, batch_id: str) -> None:
        """Make the failed and cancelled rows pending. Their runs are kept, renamed to `ID~1`, `ID~2` and so on."""
        await self._database.transact(lambda connection: reopen_failed_rows(connection, batch_id))

    async def has_pending(self, batch_id: str) -> bool:
        return bool(await self._database.fetch_all(select(batch_rows.c.row).where(_is_pending(batch_id)).limit(1)))

    async def count_retries(self, batch_id: str) -> int:
        """Return the number of times that any of the batch's rows has been reopened."""
        query = select(func.coalesce(func.sum(batch_rows.c.retries), 0)).where(batch_rows.c.batch == batch_id)
        (retry_count,) = await self._database.fetch_scalars(query)
        return int(retry_count)

    async def count_by_status(self, batch_id: str) -> RowCounts:
        status_counts = select(batch_rows.c.status, func.count()).where(batch_rows.c.batch == batch_id)
        blocked_counts = select(runs.c.status, func.count()).where(
            _is_unfinished_run(batch_id), runs.c.status != "running"
        )

        def read_counts(connection: Connection) -> RowCounts:
            by_status = dict(connection.execute(status_counts.group_by(batch_rows.c.status)).all())
            blocked = dict(connection.execute(blocked_counts.group_by(runs.c.status)).all())
            return RowCounts(by_status, blocked.get("waiting", 0), blocked.get("paused", 0))

        return await self._database.read(read_counts)

    async def get_progress(self, batch_id: str) -> RowProgress:
        has_pending_row = exists().where(_is_pending(batch_id))
        has_running_row = exists().where(batch_rows.c.batch == batch_id, batch_rows.c.status == "running")
        has_running_run = exists().where(_is_unfinished_run(batch_id), runs.c.status == "running")
        query = select(has_pending_row | has_running_row, has_pending_row | has_running_run)
        (activity,) = await self._database.fetch_all_as(RowProgress, query)
        return activity

    async def list_results(
        self, batch_id: str, *, after: int, limit: int, status: str | None = None
    ) -> list[StoredRowResult]:
        """Return up to `limit` rows with a number above `after`, in order, optionally only those with `status`."""
        is_current_run = runs.c.id == batch_rows.c.batch + ":" + batch_rows.c.row.cast(runs.c.id.type)
        current_status = func.coalesce(runs.c.status, batch_rows.c.status)
        query = (
            select(batch_rows.c.cells, current_status, runs.c.outputs, runs.c.error, runs.c.pause)
            .outerjoin_from(batch_rows, runs, is_current_run)
            .where(batch_rows.c.batch == batch_id, batch_rows.c.row > after)
        )
        if status is not None:
            row_status = "running" if status in ("waiting", "paused") else status
            query = query.where(batch_rows.c.status == row_status, current_status == status)
        return await self._database.fetch_all_as(StoredRowResult, query.order_by(batch_rows.c.row).limit(limit))

    async def list_uncertain_row_numbers(self, batch_id: str, limit: int) -> list[int]:
        """Return the numbers of the rows whose current run has an uncertain side effect."""
        return await self._list_row_numbers(batch_id, has_uncertain_effects(runs), limit)

    async def list_pending_undo_row_numbers(self, batch_id: str, limit: int) -> list[int]:
        """Return the numbers of the rows whose current run has pending undos."""
        return await self._list_row_numbers(batch_id, has_pending_undos(runs), limit)

    async def list_pending_undo_run_ids(self, batch_id: str) -> list[str]:
        """Return the ids of the batch's runs that have pending undos, including superseded runs."""
        query = select(runs.c.id).where(runs.c.batch == batch_id, has_pending_undos(runs))
        return await self._database.fetch_scalars(query)

    async def list_run_errors(self, batch_id: str, *, finished_before: float, limit: int) -> dict[str, Any]:
        """Return the error, by run id, of the last `limit` runs that failed before the time `finished_before`."""
        query = select(runs.c.id, runs.c.error).where(
            runs.c.batch == batch_id, runs.c.status == "failed", runs.c.finished < finished_before
        )
        rows = await self._database.fetch_all(query.order_by(runs.c.finished.desc()).limit(limit))
        return {row.id: self._database.decode_json(row.error) for row in rows}

    async def list_chunk_runs(self, batch_id: str, chunk_id: str) -> list[ChunkRun]:
        """Return the runs that a chunk has claimed, in row order."""
        return await self._database.fetch_all_as(ChunkRun, _SELECT_CHUNK_RUNS, batch_id=batch_id, chunk_id=chunk_id)

    async def has_chunk_begun(self, chunk_id: str) -> bool:
        """Return whether any run of the chunk has recorded a node."""
        query = select(runs.c.id).where(
            runs.c.workflow == chunk_id, runs.c.batch.is_not(None), exists().where(nodes.c.run == runs.c.id)
        )
        return await self._database.fetch_one(query.limit(1)) is not None

    async def list_unfinished_runs(self, batch_id: str, workflow_id: str, limit: int | None = None) -> list[StoredRun]:
        query = SELECT_RUNS.where(_is_unfinished_run(batch_id), runs.c.workflow == workflow_id)
        return await self._database.fetch_all_as(StoredRun, query.limit(limit))

    async def list_unfinished_summaries(self, batch_id: str) -> list[StoredRunSummary]:
        query = SELECT_SUMMARIES.where(_is_unfinished_run(batch_id)).order_by(runs.c.row)
        return await self._database.fetch_all_as(StoredRunSummary, query)

    async def list_unfinished_workflows(self, batch_id: str) -> list[str]:
        """Return the workflow ids of the batch's unfinished runs: its chunks, and the workflows of pending undos."""
        query = select(runs.c.workflow).where(_is_unfinished_run(batch_id)).distinct()
        return await self._database.fetch_scalars(query)

    async def list_unfinished_queues(self, batch_id: str) -> list[str]:
        """Return the task queues of the batch's unfinished runs."""
        return await self._database.fetch_scalars(select(runs.c.queue).where(_is_unfinished_run(batch_id)).distinct())

    async def _list_row_numbers(self, batch_id: str, run_condition: ColumnElement[bool], limit: int) -> list[int]:
        query = select(runs.c.row).where(runs.c.batch == batch_id, ~runs.c.id.contains("~"), run_condition)
        return await self._database.fetch_scalars(query.order_by(runs.c.row).limit(limit))

    def _claim(self, connection: Connection, batch_id: str, chunk_id: str, max_rows: int) -> RowClaim:
        batch = connection.execute(select(batches).where(batches.c.id == batch_id)).one()
        if claimed_runs := connection.execute(_SELECT_CHUNK_RUNS, {"batch_id": batch_id, "chunk_id": chunk_id}).all():
            return RowClaim(len(claimed_runs), has_more_rows=True)
        query = select(batch_rows).where(_is_pending(batch_id)).order_by(batch_rows.c.row).limit(max_rows + 1)
        pending_rows = connection.execute(query.with_for_update()).all()
        claimed_rows = pending_rows[:max_rows]
        writes: list[Write] = []
        for row in claimed_rows:
            run = RunInfo(id=format_row_run_id(batch_id, row.row), snapshot=batch.snapshot, batch=batch_id)
            insert_write = build_run_insert(
                run,
                row.inputs,
                flow=batch.flow,
                workflow=chunk_id,
                queue=batch.queue,
                host=batch.host,
                row=row.row,
                cluster=batch.cluster,
                restored=batch.restored,
                secrets=row.secrets,
            )
            writes += [insert_write, *self.build_status_writes(run, "running")]
        execute_all(connection, writes)
        return RowClaim(len(claimed_rows), has_more_rows=len(pending_rows) > max_rows)


def reopen_failed_rows(connection: Connection, batch_id: str) -> None:
    statement = (
        update(batch_rows)
        .where(
            batch_rows.c.batch == batch_id,
            batch_rows.c.status.in_(INCOMPLETE_STATUSES),
            batch_rows.c.inputs.is_not(None),
        )
        .values(status="pending", retries=batch_rows.c.retries + 1)
    )
    renames = []
    for row_number, retries in connection.execute(statement.returning(batch_rows.c.row, batch_rows.c.retries)).all():
        run_id = format_row_run_id(batch_id, row_number)
        renames.append({"old_id": run_id, "new_id": f"{run_id}~{retries}"})
    if not renames:
        return
    for column in _RUN_ID_COLUMNS:
        rename = update(column.table).where(column == bindparam("old_id")).values({column.name: bindparam("new_id")})
        connection.execute(rename, renames)


def _is_pending(batch_id: str) -> ColumnElement[bool]:
    return (batch_rows.c.batch == batch_id) & (batch_rows.c.status == "pending")


def _is_unfinished_run(batch_id: str) -> ColumnElement[bool]:
    return (runs.c.batch == batch_id) & runs.c.finished.is_(None)
