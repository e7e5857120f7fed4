"""`BatchService`: the client's operations on batches."""

import asyncio
import os
from pathlib import Path
from typing import Unpack

from perdure.access.actors import record_attempt
from perdure.executions.ids import generate_id
from perdure.executions.options import NO_LIMITS, BatchOptions, BudgetLimits, get_base_directory, validate_options
from perdure.lazy_resource import LazyResource
from perdure.records import BatchRecord, BatchRow, RowStatus, RunRecord
from perdure_flow.errors import Conflict, UsageError
lazy from perdure.batches.actions import record_cancellation, record_resumption
lazy from perdure.batches.controller import BatchController
lazy from perdure.batches.launcher import BatchLauncher
lazy from perdure.batches.reader import BatchReader
lazy from perdure.batches.reconciler import BatchReconciler
lazy from perdure.batches.row_loader import BatchTable, open_row_source
lazy from perdure.batches.spec import BatchSpec
lazy from perdure.batches.waiter import BatchWaiter
lazy from perdure.executions.placement import PlacementSelector
lazy from perdure.runs.pauses import normalize_reason
lazy from perdure.tables import validate_output_path
lazy from perdure_flow.compiler.compiler import FlowSource, compile_flow
lazy from perdure_store.rows import StoredBatch
lazy from perdure_store.store import Store
lazy from perdure_worker.host import Host
lazy from perdure_worker.temporal.gateway import WorkflowGateway

MAX_CONCURRENCY = 1000


class BatchService:
    def __init__(
        self,
        *,
        store: Store,
        gateway: WorkflowGateway,
        host: LazyResource[Host],
        placement_selector: PlacementSelector,
        reader: BatchReader,
        launcher: BatchLauncher,
        controller: BatchController,
        reconciler: BatchReconciler,
    ) -> None:
        self._store = store
        self._gateway = gateway
        self._host = host
        self._placement_selector = placement_selector
        self._reader = reader
        self._launcher = launcher
        self._controller = controller
        self._reconciler = reconciler

    async def start(
        self,
        flow: FlowSource,
        table: BatchTable,
        output: str | os.PathLike[str] | None = None,
        **options: Unpack[BatchOptions],
    ) -> str:
        """Start a run for each row of `table`, and return the batch's id without waiting.

        `table` is the path of a table file or an iterable of input mappings. If a batch with the option `id` exists,
        resume it. `wait_batch` writes the results to `output`.
        """
        spec = await _build_spec(flow, table, output, options)
        batch = await self._reader.find_batch(spec.id)
        if batch is None:
            if spec.retry_failed:
                raise UsageError("retry_failed needs the id of the batch that contains the failed rows")
            await self._launcher.create_batch(spec)
            new_limits = NO_LIMITS  # The batch was created with its limits.
        else:
            await self._reconciler.check_cluster(batch)
            new_limits = spec.limits
            if batch.host is not None:
                priced = _has_cost_limit(batch, new_limits)
                await self._placement_selector.check_requirements(spec.compiled_flow, priced=priced)
        batch = await self._reader.get_batch(spec.id)
        async with record_resumption(self._store, batch, new_limits, retry_failed=spec.retry_failed):
            await self._launcher.update_batch(batch, spec)
        await self._launcher.load_rows(await self._reader.get_batch(spec.id), spec)
        batch = await self._reader.get_batch(spec.id)
        await self._controller.resume_rows(batch)
        await self._controller.resume(batch, new_limits)
        return spec.id

    async def run(
        self,
        flow: FlowSource,
        table: BatchTable,
        output: str | os.PathLike[str] | None = None,
        **options: Unpack[BatchOptions],
    ) -> BatchRecord:
        """Run a flow for each row of `table`, and return the batch's record. This is `start_batch` and `wait_batch`."""
        return await self.wait(await self.start(flow, table, output, **options))

    async def wait(self, id: str, *, through_requests: bool = False) -> BatchRecord:
        """Wait until the batch finishes or, unless `through_requests`, needs a person. Then write its output file."""
        await self._reader.get_batch(id)
        await self.wait_without_writing(id, through_requests=through_requests)
        batch = await self._reader.get_batch(id)
        record = await self._reader.build_record(batch)
        # A batch that stopped without completing a row must not overwrite the results of an earlier batch.
        has_results = record.completed > 0 or record.status not in ("paused", "cancelled")
        if record.output is not None and has_results:
            await self._reader.write_results(batch, record.output)
        return record

    async def update_results_file(self, row: RunRecord) -> None:
        """Write the results file if the finished `row` was the last of its batch, and the file is older than that."""
        assert row.batch is not None and row.finished is not None
        progress = await self._store.batch_rows.get_progress(row.batch)
        output = None if progress.has_unfinished_rows else (await self.get_record(row.batch)).output
        if output is not None and (not os.path.exists(output) or os.path.getmtime(output) < row.finished.timestamp()):
            await self.wait(row.batch)

    async def wait_without_writing(self, batch_id: str, *, through_requests: bool = False) -> None:
        """Wait like `wait`, but do not write to the output path that is stored with the batch."""
        waiter = BatchWaiter(batch_id, self._store, self._gateway, self._reader, self._controller, self._reconciler)
        is_finished = await waiter.wait(through_requests=through_requests)
        host = self._host.get_if_open()
        if is_finished and host is not None:
            host.wait_for_workflow_on_close(batch_id)

    async def take_over(
        self, id: str, *, retry_failed: bool = False, max_cost: float | None = None, max_tokens: int | None = None
    ) -> None:
        """Continue a batch after a crash or a pause, with its stored flow, without waiting for it.

        A row that is paused at a failed step stays paused.
        """
        limits = BudgetLimits(max_cost, max_tokens)
        batch = await self._get_resumable_batch(id, limits)
        await self._check_stored_flow(batch, limits)
        async with record_resumption(self._store, batch, limits, retry_failed=retry_failed, resumes_rows=False):
            await self._continue_batch(batch, limits, retry_failed=retry_failed)

    async def take_over_unless_paused(self, batch_id: str) -> None:
        """Like `take_over`, but do nothing if the batch is paused."""
        batch = await self._get_resumable_batch(batch_id, NO_LIMITS)
        if batch.pause is None:
            await self._check_stored_flow(batch, NO_LIMITS)
            await self._controller.resume(batch, NO_LIMITS)

    async def request_resume(
        self,
        id: str,
        *,
        flow: FlowSource | None = None,
        retry_failed: bool = False,
        max_cost: float | None = None,
        max_tokens: int | None = None,
    ) -> None:
        """Continue a batch and its paused rows after a pause or a crash, without waiting for it.

        With `flow`, the unfinished rows continue on that edited flow and its present Python code. Raise UsageError, and
        change nothing, if the edit would invalidate their finished work.
        """
        limits = BudgetLimits(max_cost, max_tokens)
        batch = await self._get_resumable_batch(id, limits)
        new_flow = None
        if flow is None:
            await self._check_stored_flow(batch, limits)
        else:
            _check_flow_replaceable(await self._reader.build_record(batch), retry_failed=retry_failed)
            new_flow = await self._controller.compile_edit(batch, flow, priced=_has_cost_limit(batch, limits))
        async with record_resumption(
            self._store, batch, limits, retry_failed=retry_failed, has_edited_flow=flow is not None
        ):
            await self._controller.resume_rows(batch, new_flow)
            await self._continue_batch(batch, limits, retry_failed=retry_failed)

    async def resume(
        self,
        id: str,
        *,
        flow: FlowSource | None = None,
        retry_failed: bool = False,
        max_cost: float | None = None,
        max_tokens: int | None = None,
    ) -> BatchRecord:
        """Continue a batch and wait for it. This is `request_resume_batch` and then `wait_batch`."""
        await self.request_resume(id, flow=flow, retry_failed=retry_failed, max_cost=max_cost, max_tokens=max_tokens)
        return await self.wait(id)

    async def request_pause(self, id: str, reason: str | None = None) -> None:
        """Ask a batch to finish its calls in progress and to start no others, without waiting. Nothing is undone."""
        batch = await self._reader.get_batch(id)
        reason = normalize_reason(reason)
        async with record_attempt(self._store, "pause", batch, reason=reason):
            await self._controller.pause(batch, reason)

    async def pause(self, id: str, reason: str | None = None) -> BatchRecord:
        """Pause a batch, wait until its calls in progress have finished, and return its record."""
        await self.request_pause(id, reason)
        if await self._reader.has_worker(await self._reader.get_batch(id)):
            await self.wait_without_writing(id)
        return await self.get_record(id)

    async def request_cancel(self, id: str) -> None:
        """Ask the rows in progress to stop and undo their work, and start no more rows. Completed rows are kept."""
        batch = await self._reader.get_batch(id)
        async with record_cancellation(self._store, batch):
            await self._controller.cancel(batch)

    async def cancel(self, id: str) -> BatchRecord:
        """Cancel a batch, wait until the rows in progress are undone, and return its record."""
        await self.request_cancel(id)
        return await self.wait(id)

    async def cancel_and_take_over(self, batch_id: str) -> None:
        """Request cancellation, and execute the undos in this process if the batch has no worker.

        Unlike `take_over`, this does not check API keys, which a cancellation does not need.
        """
        await self.request_cancel(batch_id)
        await self._controller.take_over(await self._reader.get_batch(batch_id))

    async def is_batch(self, id: str) -> bool:
        """Return whether `id` is the id of a batch."""
        return await self._reader.find_batch(id) is not None

    async def get_record(self, id: str) -> BatchRecord:
        """Return the batch's record. This needs no worker."""
        return await self._reader.build_record(await self._reader.get_batch(id))

    async def list_batches(self, *, limit: int = 50) -> list[BatchRecord]:
        """Return batch records, newest first."""
        return [await self._reader.build_record(batch) for batch in await self._store.batches.list_newest(limit)]

    async def list_rows(
        self, id: str, *, status: RowStatus | None = None, after: int = 0, limit: int = 1000
    ) -> list[BatchRow]:
        """Return the results of the batch's rows in input order, starting after the row number `after`."""
        batch = await self._reader.get_batch(id)
        return await self._reader.list_rows(batch, after=after, limit=limit, status=status)

    async def write_results(self, id: str, output: str | os.PathLike[str]) -> None:
        """Write the batch's current results to `output`, in the format that its file extension names."""
        await self._reader.write_results(await self._reader.get_batch(id), output)

    async def _get_resumable_batch(self, batch_id: str, limits: BudgetLimits) -> StoredBatch:
        limits.validate()
        batch = await self._reader.get_batch(batch_id)
        if batch.loaded < batch.wanted:
            raise UsageError(f"the batch {batch_id} had not read all of its table; start it again with the same id")
        await self._reconciler.check_cluster(batch)
        return batch

    async def _check_stored_flow(self, batch: StoredBatch, limits: BudgetLimits) -> None:
        if batch.host is not None:
            priced = _has_cost_limit(batch, limits)
            await self._placement_selector.check_snapshot_requirements(batch.snapshot, priced=priced)

    async def _continue_batch(self, batch: StoredBatch, limits: BudgetLimits, *, retry_failed: bool) -> None:
        if retry_failed:
            await self._launcher.reopen_failed_rows(await self._reader.get_batch(batch.id))
        await self._controller.resume(batch, limits)


def _check_flow_replaceable(record: BatchRecord, *, retry_failed: bool) -> None:
    """Raise Conflict unless the batch is paused, or has finished and its failed rows are being retried."""
    if record.status in ("running", "waiting", "interrupted"):
        raise Conflict(f"the batch {record.id} is not paused; use `pause` before resuming it with an edited flow")
    if record.status != "paused" and not retry_failed:
        raise Conflict(
            f"the batch {record.id} has finished; add --retry-failed to run its failed rows on the edited flow"
        )


async def _build_spec(
    flow: FlowSource, table: BatchTable, output: str | os.PathLike[str] | None, options: BatchOptions
) -> BatchSpec:
    """Validate the arguments of `start`, compile the flow and open the table."""
    validate_options(options, BatchOptions, id_label="batch id")
    concurrency = options.get("concurrency")
    if concurrency is not None and not 1 <= concurrency <= MAX_CONCURRENCY:
        raise UsageError(f"concurrency must be from 1 to {MAX_CONCURRENCY:,}, not {concurrency}")
    row_limit = options.get("limit")
    if row_limit is not None and row_limit < 1:
        raise UsageError(f"limit must be at least 1 row, not {row_limit}")
    compiled_flow = compile_flow(flow, model=options.get("model"), on_error=options.get("on_error"))
    source = await asyncio.to_thread(
        open_row_source,
        table,
        compiled_flow.program.flow,
        sheet=options.get("sheet"),
        decimal=options.get("decimal"),
        base_directory=get_base_directory(options),
    )
    output_path = None if output is None else Path(output).absolute()
    if output_path is not None:
        validate_output_path(output_path, source.layout)
    return BatchSpec(
        id=options.get("id") or generate_id(),
        compiled_flow=compiled_flow,
        source=source,
        output_path=output_path,
        concurrency=concurrency,
        row_limit=row_limit,
        limits=BudgetLimits.from_options(options),
        retry_failed=options.get("retry_failed", False),
    )


def _has_cost_limit(batch: StoredBatch, new_limits: BudgetLimits) -> bool:
    return new_limits.max_cost is not None or batch.max_cost is not None
