"""Building a batch's record and results from the store."""

import asyncio
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from perdure.access.action_records import list_batch_actions
from perdure.executions.liveness import WorkerLiveness
from perdure.records import BatchRecord, BatchRow
from perdure.runs.reader import RunReader
from perdure_flow.compiler.snapshot import parse_snapshot
from perdure_flow.errors import NotFound
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
from perdure_store.repositories.batch_rows import format_row_run_id
from perdure_store.repositories.journal import UsageTotals
from perdure_store.rows import StoredBatch
from perdure_store.store import Store
lazy from perdure.tables import RowResult, TableLayout, TableRow, write_results

_MAX_LISTED_ROWS = 1000
_MAX_PAGE_ROWS = 500
_MAX_PAGE_BYTES = 16_000_000
_SAMPLE_ROW_COUNT = 20
"""The number of rows from which the size of a row's outputs is estimated. The first page has this many rows."""


class BatchReader:
    def __init__(self, store: Store, liveness: WorkerLiveness, run_reader: RunReader) -> None:
        self._store = store
        self._liveness = liveness
        self._run_reader = run_reader
        self._decode_json = store.database.decode_json

    @property
    def is_for_server(self) -> bool:
        return self._run_reader.is_for_server

    async def find_batch(self, batch_id: str) -> StoredBatch | None:
        return await self._store.batches.get(batch_id) if batch_id.isprintable() else None

    async def get_batch(self, batch_id: str) -> StoredBatch:
        """Return the stored batch. Raise NotFound if it does not exist."""
        batch = await self.find_batch(batch_id)
        if batch is None:
            raise NotFound(f"there is no batch {truncate_for_message(batch_id, MAX_IDENTIFIER_LENGTH)!r}")
        return batch

    async def build_record(self, batch: StoredBatch) -> BatchRecord:
        row_counts = await self._count_rows(batch)
        status = await self._derive_status(batch, row_counts)
        uncertain_rows: list[int] = []
        pending_undo_rows: list[int] = []
        if status != "running":  # These queries read every row, which is too slow for a progress display.
            uncertain_rows = await self._store.batch_rows.list_uncertain_row_numbers(batch.id, _MAX_LISTED_ROWS)
            pending_undo_rows = await self._store.batch_rows.list_pending_undo_row_numbers(batch.id, _MAX_LISTED_ROWS)
        usage = UsageTotals.from_row(batch)
        projected_usage = _project_usage(batch, usage, row_counts["completed"] + row_counts["failed"])
        return BatchRecord.model_validate(
            {
                **row_counts,
                "id": batch.id,
                "flow": batch.flow,
                "status": status,
                "message": await self._describe_pause(batch, row_counts["paused"]) if status == "paused" else None,
                "rows": batch.wanted,
                "table_rows": batch.total,
                "uncertain_rows": uncertain_rows,
                "pending_undo_rows": pending_undo_rows,
                "concurrency": batch.concurrency,
                "usage": usage.to_public_dict(),
                "projected": None if projected_usage is None else projected_usage.to_public_dict(),
                "max_cost": batch.max_cost,
                "max_tokens": batch.max_tokens,
                "output": self._decode_json(batch.layout)["output"],
                "created": batch.created,
                "actions": await list_batch_actions(self._store, batch.id),
            }
        )

    async def list_rows(self, batch: StoredBatch, *, after: int, limit: int, status: str | None) -> list[BatchRow]:
        results = await self._list_results(batch.id, after=after, limit=limit, status=status)
        rows = [_build_batch_row(batch.id, result) for result in results]
        for row in rows:
            if row.status == "running" and batch.pause is not None:
                row.status = "pending"
        return [row for row in rows if status in (None, row.status)]

    async def write_results(self, batch: StoredBatch, path: str | os.PathLike[str]) -> None:
        snapshot = parse_snapshot(await self._store.snapshots.load(batch.snapshot) or b"")
        layout = TableLayout(**self._decode_json(batch.layout)["table"])
        results = self._iter_results(batch.id, asyncio.get_running_loop())
        await asyncio.to_thread(write_results, Path(path), layout, snapshot.root.output_names, results)

    async def has_worker(self, batch: StoredBatch) -> bool:
        return self._liveness.has_worker(batch, await self._liveness.list_served_queues([batch]))

    async def _describe_pause(self, batch: StoredBatch, paused_row_count: int) -> str:
        """Return the reason for the batch's pause, or else the error of its first paused row."""
        if batch.pause is not None:
            return str(self._decode_json(batch.pause)["message"])
        subject = "1 row is" if paused_row_count == 1 else f"{paused_row_count:,} rows are"
        results = await self._list_results(batch.id, after=0, limit=1, status="paused")
        details = [f"; row {result.row.number}: {result.error['message']}" for result in results if result.error]
        return f"{subject} paused{''.join(details)}"

    async def _count_rows(self, batch: StoredBatch) -> Counter[str]:
        """Return the number of requested rows with each status."""
        stored_counts = await self._store.batch_rows.count_by_status(batch.id)
        row_counts = Counter(stored_counts.by_status)
        # A chunk claims more rows than it runs concurrently. The surplus, and any row that a pause has stopped,
        # is reported as pending.
        claimed_count = max(row_counts["running"] - stored_counts.waiting - stored_counts.paused, 0)
        running_count = min(claimed_count, batch.concurrency) if batch.pause is None else 0
        unloaded_count = batch.wanted - batch.loaded
        row_counts["waiting"] = stored_counts.waiting
        row_counts["paused"] = stored_counts.paused
        row_counts["running"] = running_count
        row_counts["pending"] += claimed_count - running_count + unloaded_count
        return row_counts

    async def _derive_status(self, batch: StoredBatch, row_counts: Counter[str]) -> str:
        has_runnable_rows = row_counts["pending"] or row_counts["running"]
        pause = self._decode_json(batch.pause)
        if pause is not None and (has_runnable_rows or (row_counts["waiting"] and pause["kind"] == "manual")):
            return "paused"
        if has_runnable_rows:
            return "running" if await self.has_worker(batch) else "interrupted"
        for status in ("paused", "waiting", "cancelled", "failed"):
            if row_counts[status]:
                return status
        return "completed"

    async def _list_results(
        self, batch_id: str, *, after: int, limit: int, status: str | None = None
    ) -> list[RowResult]:
        stored_results = await self._store.batch_rows.list_results(batch_id, after=after, limit=limit, status=status)
        packed_outputs = [self._decode_json(stored_result.outputs) for stored_result in stored_results]
        all_outputs = await self._run_reader.unpack_copies(packed_outputs)
        results = []
        for stored_result, outputs in zip(stored_results, all_outputs, strict=True):
            row = TableRow(**self._decode_json(stored_result.cells))
            if row.error:
                error = {"type": "invalid_input", "message": row.error, "attempts": 0, "node": None}
            elif stored_result.status == "paused":
                error = self._decode_json(stored_result.pause)["error"]
            else:
                error = self._decode_json(stored_result.error)
            results.append(RowResult(row, stored_result.status, outputs, error))
        return results

    def _iter_results(self, batch_id: str, loop: asyncio.AbstractEventLoop) -> Iterator[RowResult]:
        """Yield every row's result, in a thread other than that of `loop`. Pages are sized to bound memory use."""
        last_row_number = 0
        page_size = _SAMPLE_ROW_COUNT
        while True:
            query = self._list_results(batch_id, after=last_row_number, limit=page_size)
            page = asyncio.run_coroutine_threadsafe(query, loop).result()
            if not page:
                return
            yield from page
            last_row_number = page[-1].row.number
            sample = [result.outputs for result in page[:_SAMPLE_ROW_COUNT]]
            bytes_per_row = len(repr(sample)) // len(sample)
            page_size = max(min(_MAX_PAGE_ROWS, _MAX_PAGE_BYTES // bytes_per_row), 1)


def _project_usage(batch: StoredBatch, usage: UsageTotals, finished_row_count: int) -> UsageTotals | None:
    """Extrapolate `usage` to the whole table. Return None if the batch has no row limit or no finished row."""
    if not finished_row_count or batch.wanted >= batch.total:
        return None
    scale = batch.total / finished_row_count
    return UsageTotals(
        prompt_tokens=round(usage.prompt_tokens * scale),
        completion_tokens=round(usage.completion_tokens * scale),
        cost=usage.cost * scale,
        unpriced=usage.unpriced,
    )


def _build_batch_row(batch_id: str, result: RowResult) -> BatchRow:
    row = result.row
    has_run = not row.error and result.status != "pending"
    return BatchRow.model_validate(
        {
            "row": row.number,
            "run": format_row_run_id(batch_id, row.number) if has_run else None,
            "status": result.status,
            "inputs": row.cells if row.inputs is None else row.inputs,
            "outputs": result.outputs,
            "error": result.error,
        }
    )
