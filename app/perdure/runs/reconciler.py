"""Comparing a stored run with its workflow in Temporal, and repairing or reporting any difference."""

import time

from perdure.executions.lifecycle import Execution, ExecutionLifecycle
from perdure.lazy_resource import LazyResource
from perdure_flow.contracts.payloads import Failure, ResumeRequest, RunInfo
from perdure_flow.errors import Conflict
from perdure_flow.truncation import MAX_DETAIL_LENGTH, truncate_for_message
from perdure_store.repositories.runs import get_nonce
from perdure_store.rows import StoredRun
from perdure_store.store import Store
from perdure_worker.temporal.gateway import WorkflowDescription, WorkflowGateway
lazy from perdure_activities.runtime.run_state import describe_finished_run
lazy from perdure_activities.runtime.services import Services
lazy from perdure_workflows.state import RunState

UNDO_WORKFLOW_SUFFIX = "/undo"
"""The suffix of the id of a workflow that runs the pending undos of a finished run."""
LOST_WORKFLOW_MESSAGE = (
    "Temporal no longer has its workflow: Temporal's database was deleted, or restored from an older backup"
)
_OLDER_STORE_MESSAGE = (
    "the store was restored from an older backup than Temporal's database, and may lack finished steps"
)
_LAUNCH_TIMEOUT_SECONDS = 60
"""If a run on a shared queue has no workflow after this long, the process that was starting it has died."""
_STUCK_TASK_ATTEMPTS = 3
_CLOCK_TOLERANCE_SECONDS = 1


def build_run_info(run: StoredRun) -> RunInfo:
    nonce = get_nonce(run.created)
    return RunInfo(
        id=run.id,
        snapshot=run.snapshot,
        thread=run.thread,
        batch=run.batch,
        nonce=nonce,
        has_origin=run.origin is not None,
    )


def is_undo_workflow(workflow_id: str) -> bool:
    return workflow_id.endswith(UNDO_WORKFLOW_SUFFIX)


class RunReconciler:
    def __init__(
        self,
        store: Store,
        gateway: WorkflowGateway,
        activity_services: LazyResource[Services],
        lifecycle: ExecutionLifecycle,
    ) -> None:
        self._store = store
        self._gateway = gateway
        self._activity_services = activity_services
        self._lifecycle = lifecycle

    async def is_lost(self, run: StoredRun) -> bool:
        """Return whether the run has started a node although Temporal has no workflow for it."""
        return await self._describe_workflow(run) is None and await self._has_started(run)

    async def check_not_lost(self, run: StoredRun) -> None:
        if await self.is_lost(run):
            raise _create_lost_error(run)

    async def reconcile(self, run: StoredRun, *, is_abandoned: bool = False) -> None:
        """Finish the record of a run whose workflow ended without recording it, or start a workflow that never started.

        `is_abandoned` means that the process that created the run is known to be dead. Raise Conflict, and change
        nothing, if the run is on another cluster or its workflow is lost.
        """
        workflow = await self._describe_workflow(run)
        if workflow is not None and workflow.is_in_progress:
            # A takeover redelivers answers, but a run on a shared queue is never taken over.
            if run.host is None and run.status == "waiting":
                await self._lifecycle.redeliver_answers(Execution.from_run(run))
            return
        latest_run = await self._store.runs.get(run.id)
        if latest_run is None or latest_run.finished is not None or latest_run.workflow != run.workflow:
            return
        if workflow is not None:
            await self._record_workflow_end(run, workflow)
        elif await self._has_started(run):
            raise _create_lost_error(run)
        elif run.batch is not None and not is_undo_workflow(run.workflow):
            return  # The row's chunk has not started yet.
        elif is_abandoned or (run.host is None and time.time() > run.created + _LAUNCH_TIMEOUT_SECONDS):
            await self.start_stored_run(run)

    async def start_stored_run(self, run: StoredRun) -> None:
        """Start the workflow of a run that never started, or that was reopened for its pending undos."""
        activity_services = await self._activity_services.get()
        compiled_flow = await activity_services.get_compiled_flow(run.snapshot)
        database = self._store.database
        state = RunState(flow=run.flow, inputs=database.decode_json(run.inputs), info=build_run_info(run))
        state.info.budgeted = await self._store.budgets.get(run.id) is not None
        if is_undo_workflow(run.workflow):
            state.failure = Failure(**database.decode_json(run.error))
            state.final_status = "cancelled" if state.failure.type == "cancelled" else "failed"
        cluster = await self._gateway.get_cluster()
        await self._store.runs.set_cluster(run.id, str(cluster))
        await self._gateway.start_run(run.workflow, run.queue, state, compiled_flow.plan)

    async def unblock(self, run: StoredRun) -> None:
        """Send a blocked workflow the answers and cancellations in the store. Raise Conflict if it cannot continue."""
        workflow = await self._describe_workflow(run)
        if workflow is None or workflow.is_closed:
            return
        if workflow.workflow_task_attempt >= _STUCK_TASK_ATTEMPTS:
            await self._check_workflow_task(run, workflow)
        request_ids_by_run = await self._gateway.list_blocking_requests(run.workflow)
        for run_id, request_ids in request_ids_by_run.items():
            await self._refresh_stale_status(run.workflow, run_id)
            for request_id in request_ids:
                await self._unblock_request(run.workflow, run_id, request_id)

    async def terminate_reset_workflow(self, run: StoredRun) -> None:
        """Terminate a workflow that a reset has started for a finished run, if no worker has ended it."""
        workflow = await self._describe_workflow(run)
        if run.batch is not None or workflow is None or workflow.is_closed:
            return
        if run.finished is not None and workflow.start_time > run.finished:
            await self._gateway.terminate(run.workflow, describe_finished_run(run.id, run.status))

    async def finish_record(self, run: StoredRun, status: str, message: str, *, is_terminated: bool = False) -> None:
        """Finish the run in the store without its workflow. Its undos stay pending.

        With `is_terminated`, a cancelled run is notified as a failure, since nobody cancelled it through Perdure.
        """
        store = self._store
        error_type = "cancelled" if status == "cancelled" else "internal"
        error = {"type": error_type, "message": message, "attempts": 0, "node": None}
        info = build_run_info(run)
        await store.journal.cancel_open_nodes(run.id, "")
        store.events.emit(run.id, "run_finished", data={"status": status, "error": error}, workflow=run.workflow)
        services = await self._activity_services.get()
        writes = store.batch_rows.build_status_writes(info, status)
        writes += await services.notifier.build_finish_writes(info, status, error, is_terminated=is_terminated)
        await store.runs.finish(info, status, None, error, writes)
        services.notifier.wake_dispatcher()

    async def _describe_workflow(self, run: StoredRun) -> WorkflowDescription | None:
        """Return the run's workflow, or None if there is none. Raise Conflict if it is on another cluster."""
        cluster = await self._gateway.get_cluster()
        cluster.check_access(run.id, run.cluster)
        if not cluster.is_same(run.cluster):
            return None
        workflow = await self._gateway.describe(run.workflow)
        # The workflow may belong to an earlier run that had the same id and was pruned.
        if workflow and workflow.close_time and workflow.close_time <= run.created - _CLOCK_TOLERANCE_SECONDS:
            return None
        return workflow

    async def _record_workflow_end(self, run: StoredRun, workflow: WorkflowDescription) -> None:
        message = f"its workflow was {workflow.status} in Temporal"
        if workflow.status == "completed":
            message += f", so {_OLDER_STORE_MESSAGE}"
        status = "cancelled" if workflow.status in ("canceled", "terminated") else "failed"
        await self.finish_record(run, status, message, is_terminated=workflow.status == "terminated")
        if run.batch is not None:
            await self._gateway.release_chunk(run.batch, run.workflow)

    async def _refresh_stale_status(self, workflow_id: str, run_id: str) -> None:
        """Make a blocked run report its status again if the store has it as running. Epoch 0 resumes nothing."""
        state = await self._store.journal.load_run_state(run_id)
        if state is not None and state.status == "running":
            await self._gateway.resume_runs(workflow_id, ResumeRequest(epochs={run_id: 0}))

    async def _unblock_request(self, workflow_id: str, run_id: str, request_id: str) -> None:
        run = await self._store.runs.get(run_id)
        request = None if run is None else await self._store.approval_requests.get(run_id, request_id)
        if run is None or request is None:
            raise Conflict(
                f"the workflow {workflow_id} waits for the request {request_id}, which is not in the store:"
                f" {_OLDER_STORE_MESSAGE}. Restore the matching store, or stop the work with `perdure cancel`"
            )
        if request.answer is not None:
            await self._lifecycle.deliver_answer(workflow_id, request)
        elif request.status == "closed":
            state = await self._store.journal.load_run_state(run_id)
            if state is not None and state.is_ending:
                # A reset has moved the workflow back to before its cancellation.
                await self._lifecycle.cancel_workflows(Execution.from_run(run))

    async def _has_started(self, run: StoredRun) -> bool:
        if is_undo_workflow(run.workflow):
            return False  # It reads all its state from the store, so it can always start again.
        return await self._store.journal.has_nodes(run.id)

    async def _check_workflow_task(self, run: StoredRun, workflow: WorkflowDescription) -> None:
        """Raise Conflict if the workflow task keeps failing, for example because a payload is not in the store."""
        failure_message = await self._gateway.find_workflow_task_failure(workflow)
        if failure_message is not None:
            cause = truncate_for_message(failure_message, MAX_DETAIL_LENGTH)
            raise Conflict(
                f"the workflow of run {run.id} cannot continue: {cause}. If {_OLDER_STORE_MESSAGE},"
                " restore the matching store; or terminate the workflow in Temporal and cancel the run"
            )


def _create_lost_error(run: StoredRun) -> Conflict:
    return Conflict(
        f"run {run.id} is unfinished in the store, but {LOST_WORKFLOW_MESSAGE}. Restore the matching database; or"
        f" `perdure rerun {run.id}` continues from its finished work, and `perdure cancel {run.id}` undoes that work"
    )
