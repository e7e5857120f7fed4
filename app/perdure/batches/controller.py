"""Pausing, resuming, taking over and cancelling batches."""

from contextlib import suppress

from perdure.batches.reconciler import BatchReconciler
from perdure.executions.lifecycle import Execution, ExecutionLifecycle
from perdure.executions.liveness import WorkerLiveness
from perdure.executions.options import BudgetLimits
from perdure.lazy_resource import LazyResource
from perdure.runs.controller import RunController
from perdure.runs.pauses import PauseController
from perdure.runs.reader import RunReader
from perdure_flow.errors import Conflict
from perdure_store.rows import StoredBatch
from perdure_store.store import Store
from perdure_worker.temporal.gateway import WorkflowGateway
lazy from perdure_activities.runtime.services import Services
lazy from perdure_flow.compiler.compiler import FlowSource
lazy from perdure_flow.compiler.planner import CompiledFlow
lazy from perdure_worker.host import Host


class BatchController:
    def __init__(
        self,
        *,
        store: Store,
        gateway: WorkflowGateway,
        host: LazyResource[Host],
        activity_services: LazyResource[Services],
        liveness: WorkerLiveness,
        lifecycle: ExecutionLifecycle,
        reconciler: BatchReconciler,
        run_reader: RunReader,
        run_controller: RunController,
        pauses: PauseController,
    ) -> None:
        self._store = store
        self._gateway = gateway
        self._host = host
        self._activity_services = activity_services
        self._liveness = liveness
        self._lifecycle = lifecycle
        self._reconciler = reconciler
        self._run_reader = run_reader
        self._run_controller = run_controller
        self._pauses = pauses

    async def pause(self, batch: StoredBatch, reason: str) -> None:
        """Let the batch's calls in progress finish, and start no other call or row."""
        await self._reconciler.check_cluster(batch)
        progress = await self._store.batch_rows.get_progress(batch.id)
        if not progress.has_unfinished_rows:
            raise Conflict(f"the batch {batch.id} has already finished")
        services = await self._activity_services.get()
        writes = await services.notifier.build_batch_pause_writes(batch.id, batch.epoch, "manual", reason)
        await self._store.budgets.pause(batch.id, batch.epoch, "manual", reason, writes=writes)
        services.notifier.wake_dispatcher()
        for chunk_id in await self._store.batch_rows.list_unfinished_workflows(batch.id):
            await self._gateway.pause_chunk(chunk_id, batch.epoch)

    async def compile_edit(self, batch: StoredBatch, flow: FlowSource, *, priced: bool) -> CompiledFlow:
        """Return the edited `flow` compiled. Raise UsageError if the unfinished rows cannot continue on it."""
        runs = await self._store.batch_rows.list_unfinished_summaries(batch.id)
        return await self._pauses.compile_edit(batch, flow, runs, priced=priced)

    async def resume_rows(self, batch: StoredBatch, new_flow: CompiledFlow | None = None) -> None:
        """Resume the rows that are paused at a failed step, and move all unfinished rows to `new_flow`, if any."""
        if new_flow is not None:
            await self._store.batches.replace_snapshot(batch.id, new_flow.program.digest)
        await self._pauses.resume_on_stored_flows(await self._store.batch_rows.list_unfinished_summaries(batch.id))

    async def resume(self, batch: StoredBatch, new_limits: BudgetLimits) -> None:
        """Make a batch execute its remaining rows, whether it is new, paused, interrupted or already running."""
        await self._reconciler.check_cluster(batch)
        epoch = batch.epoch
        if batch.pause is not None or new_limits.is_set:
            epoch = await self._store.budgets.unpause(batch.id, new_limits.max_cost, new_limits.max_tokens)
        await self.take_over(batch)
        services = await self._activity_services.get()
        await services.notifier.hold_batch_result(batch.id)
        await self._reconciler.reconcile(batch)
        if epoch:
            for chunk_id in await self._store.batch_rows.list_unfinished_workflows(batch.id):
                await self._gateway.unpause_chunk(chunk_id, epoch)

    async def take_over(self, batch: StoredBatch) -> None:
        """Execute the batch in this process if its host is dead."""
        if not self._liveness.is_hosted(batch.id, batch.host):
            await self._reconciler.check_cluster(batch)
            await self._lifecycle.take_over(await self._load_execution(batch))
        elif self._liveness.is_local_host(batch.host):
            # The worker of an adopted queue stops when it is idle, so it may have to be started again.
            host = await self._host.get()
            await host.adopt_task_queue(batch.queue)

    async def cancel(self, batch: StoredBatch) -> None:
        """Cancel the unfinished rows, and start the pending undos of the finished ones."""
        await self._reconciler.check_cluster(batch)
        await self._store.batch_rows.cancel_pending(batch.id)
        await self._reconciler.fail_rows_of_ended_chunks(batch)
        await self._lifecycle.cancel(await self._load_execution(batch))
        for run_id in await self._store.batch_rows.list_pending_undo_run_ids(batch.id):
            with suppress(Conflict):  # A rerun depends on this row's work.
                await self._run_controller.start_pending_undos(await self._run_reader.get_run(run_id))

    async def _load_execution(self, batch: StoredBatch) -> Execution:
        chunk_ids = await self._store.batch_rows.list_unfinished_workflows(batch.id)
        # A row that was reopened for its pending undos may be on another task queue than the batch.
        row_queues = await self._store.batch_rows.list_unfinished_queues(batch.id)
        return Execution("batch", batch.id, batch.host, [batch.id, *chunk_ids], {batch.queue, *row_queues})
