"""Taking over and cancelling runs, and starting their pending undos."""

import os

from perdure.access.actors import build_action_write, record_action, record_attempt
from perdure.executions.lifecycle import Execution, ExecutionLifecycle
from perdure.executions.liveness import WorkerLiveness
from perdure.executions.placement import PlacementSelector
from perdure.runs.reader import RunReader
from perdure.runs.reconciler import LOST_WORKFLOW_MESSAGE, UNDO_WORKFLOW_SUFFIX, RunReconciler, build_run_info
from perdure_flow.errors import Conflict
from perdure_store.repositories.actions import CANCEL_KEY
from perdure_store.repositories.effects import INCOMPLETE_STATUSES
from perdure_store.rows import StoredRun
from perdure_store.store import Store
from perdure_worker.temporal.gateway import WorkflowGateway


class RunController:
    def __init__(
        self,
        store: Store,
        gateway: WorkflowGateway,
        liveness: WorkerLiveness,
        placement_selector: PlacementSelector,
        lifecycle: ExecutionLifecycle,
        reader: RunReader,
        reconciler: RunReconciler,
    ) -> None:
        self._store = store
        self._gateway = gateway
        self._liveness = liveness
        self._placement_selector = placement_selector
        self._lifecycle = lifecycle
        self._reader = reader
        self._reconciler = reconciler

    async def check_resumable(self, run: StoredRun) -> None:
        """Raise UsageError if the run's workflow is lost or on another cluster, or if a takeover lacks an API key."""
        if run.finished is not None:
            return
        await self._reconciler.check_not_lost(run)
        if not self._liveness.is_hosted(run.id, run.host):
            await self._placement_selector.check_takeover_requirements(run)

    async def take_over(self, run: StoredRun) -> None:
        """Execute the run in this process if it is unfinished and its host is dead."""
        if run.finished is not None or self._liveness.is_hosted(run.id, run.host):
            return
        await self._reconciler.check_not_lost(run)
        await self._lifecycle.take_over(
            Execution.from_run(run), reconcile=lambda: self._reconciler.reconcile(run, is_abandoned=True)
        )

    async def finish_if_workflow_ended(self, run: StoredRun, *, status_if_lost: str) -> StoredRun:
        """Finish the run's record if its workflow has ended or is lost, and return the run's current row."""
        if run.finished is None:
            if await self._reconciler.is_lost(run):
                await self._reconciler.finish_record(run, status_if_lost, LOST_WORKFLOW_MESSAGE)
            else:
                await self._reconciler.reconcile(run)
        return await self._reader.get_run(run.id)

    async def cancel(self, run: StoredRun) -> None:
        """Cancel an unfinished run, or start the pending undos of a finished one."""
        was_unfinished = run.finished is None
        run = await self.finish_if_workflow_ended(run, status_if_lost="cancelled")
        if run.finished is None:
            async with record_attempt(self._store, "cancel", run, key=CANCEL_KEY):
                await self._lifecycle.cancel(Execution.from_run(run))
        elif run.status in INCOMPLETE_STATUSES:
            if was_unfinished and run.status == "cancelled":
                await record_action(self._store, "cancel", run, key=CANCEL_KEY)
            await self.start_pending_undos(run)

    async def start_pending_undos(self, run: StoredRun) -> None:
        """Reopen a failed or cancelled run with a workflow that runs its pending undos, if it has any.

        Raise Conflict if a rerun has reused the work that would be undone.
        """
        store = self._store
        if not await store.effects.list_pending_undo_paths(run.id):
            return
        if rerun_id := await store.effects.find_dependent_rerun(run.id):
            raise Conflict(f"the work of run {run.id} cannot be undone, because its rerun {rerun_id} depends on it")
        cluster = await self._gateway.get_cluster()
        cluster.check_access(run.id, run.cluster)
        columns = {"workflow": f"{run.id}/{os.urandom(4).hex()}{UNDO_WORKFLOW_SUFFIX}", "cluster": str(cluster)}
        if run.host is not None:
            columns |= vars(await self._placement_selector.select_local_placement())
        writes = store.batch_rows.build_status_writes(build_run_info(run), "running")
        await store.runs.reopen(run, [*writes, build_action_write(store, "undo", run)], **columns)
        await self._reconciler.start_stored_run(await self._reader.get_run(run.id))
