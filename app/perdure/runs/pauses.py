"""Pausing and resuming runs, and skipping their failed steps."""

import time
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from perdure.access.actors import record_attempt
from perdure.executions.liveness import WorkerLiveness
from perdure.executions.placement import PlacementSelector
from perdure.lazy_resource import LazyResource
from perdure.runs.reconciler import build_run_info
from perdure_flow.contracts.node_paths import OUTPUTS_PATH
from perdure_flow.contracts.payloads import DEFAULT_PAUSE_REASON, Packed, PauseUpdate, ResumeRequest
from perdure_flow.errors import Conflict, NotFound, UsageError
from perdure_flow.surrogates import replace_surrogates
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message
from perdure_store.repositories.runs import StoredPause
from perdure_store.rows import StoredExecution, StoredRun, StoredRunSummary
from perdure_store.store import Store
from perdure_worker.temporal.gateway import WorkflowGateway
lazy from perdure.recovery.flow_edits import check_flow_edit
lazy from perdure.recovery.skip_outputs import build_skip_outputs
lazy from perdure_activities.runtime.services import Services
lazy from perdure_flow.compiler.compiler import FlowSource, compile_flow
lazy from perdure_flow.compiler.planner import CompiledFlow

MAX_REASON_LENGTH = 1000
_MAX_LISTED_PATHS = 10


def normalize_reason(reason: str | None) -> str:
    """Return the reason to record for a pause by a person. Raise UsageError if `reason` is too long."""
    if reason is not None and len(reason) > MAX_REASON_LENGTH:
        raise UsageError(f"the reason has {len(reason):,} characters, and the maximum is {MAX_REASON_LENGTH:,}")
    return replace_surrogates(reason or "").strip() or DEFAULT_PAUSE_REASON


class PauseController:
    """Each operation signals the workflow first. Temporal keeps the signal, so a crash afterwards loses nothing."""

    def __init__(
        self,
        store: Store,
        gateway: WorkflowGateway,
        activity_services: LazyResource[Services],
        liveness: WorkerLiveness,
        placement_selector: PlacementSelector,
    ) -> None:
        self._store = store
        self._gateway = gateway
        self._activity_services = activity_services
        self._liveness = liveness
        self._placement_selector = placement_selector

    async def pause(self, run: StoredRun, reason: str) -> bool:
        """Pause `run`. Return False if a worker must first finish its steps in progress."""
        if run.finished is not None:
            raise Conflict(f"run {run.id} has already finished as {run.status}")
        state = await self._store.journal.load_run_state(run.id)
        if state is not None and state.is_ending:
            raise Conflict(f"run {run.id} has failed or been cancelled, and is running its undos")
        if run.status == "paused":
            return True
        async with record_attempt(self._store, "pause", run, reason=reason):
            await self._gateway.pause_run(run.workflow, run.id, reason)
        if self._liveness.has_worker(run, await self._liveness.list_served_queues([run])):
            return False
        await self._store.runs.mark_paused(run, StoredPause(reason, None, [], time.time()))
        services = await self._activity_services.get()
        update = PauseUpdate(is_paused=True, epoch=run.epoch or 0, reason=reason)
        await services.notifier.notify_pause(build_run_info(run), update)
        return True

    async def compile_edit(
        self, execution: StoredExecution, flow: FlowSource, runs: Sequence[StoredRunSummary], *, priced: bool
    ) -> CompiledFlow:
        """Compile and store the edited `flow` of a run or a batch, whose unfinished runs are `runs`.

        Raise UsageError if it is invalid, or if it would invalidate their finished work.
        """
        services = await self._activity_services.get()
        old_program = (await services.get_compiled_flow(execution.snapshot)).program
        new_flow = compile_flow(
            flow, model=old_program.model, on_error=old_program.on_error, code_accepted_at=time.time()
        )
        is_batch = not isinstance(execution, StoredRunSummary)
        for snapshot in dict.fromkeys((execution.snapshot, *(run.snapshot for run in runs))):
            old_flow = await services.get_compiled_flow(snapshot)
            snapshot_runs = [run for run in runs if run.snapshot == snapshot]
            await check_flow_edit(self._store, services, old_flow, new_flow, snapshot_runs, is_batch=is_batch)
        if execution.host is not None:
            await self._placement_selector.check_requirements(new_flow, priced=priced)
        await self._store.snapshots.save(new_flow.program.digest, new_flow.program.snapshot)
        return new_flow

    async def resume(self, runs: Sequence[StoredRunSummary], new_flow: CompiledFlow | None = None) -> None:
        """Resume those of `runs` that are paused, and move all of them to `new_flow` unless it is None."""
        snapshot = None if new_flow is None else new_flow.program.digest
        plan = None if new_flow is None else new_flow.plan
        sorted_runs = sorted(runs, key=lambda run: run.workflow)
        for workflow_id, workflow_runs in groupby(sorted_runs, key=lambda run: run.workflow):
            paused_runs = [run for run in workflow_runs if run.status == "paused"]
            epochs = {run.id: (run.epoch or 0) + 1 for run in paused_runs}
            await self._gateway.resume_runs(workflow_id, ResumeRequest(epochs=epochs, snapshot=snapshot, plan=plan))
            await self._store.runs.mark_resumed(paused_runs, snapshot)

    async def resume_on_stored_flows(self, runs: Sequence[StoredRunSummary]) -> None:
        """Resume the paused rows among `runs`, and send each chunk the flow that the store has for it.

        A process may have died after it stored an edited flow, and before it sent that to every chunk.
        """
        for snapshot in dict.fromkeys(run.snapshot for run in runs):
            services = await self._activity_services.get()
            compiled_flow = await services.get_compiled_flow(snapshot)
            # The digest of an earlier release's snapshot may differ once it has been parsed and serialised again.
            stored_flow = compiled_flow if compiled_flow.program.digest == snapshot else None
            await self.resume([run for run in runs if run.snapshot == snapshot], stored_flow)

    async def withdraw_pause(self, run: StoredRunSummary) -> None:
        """End a pause that the store does not show yet, because steps are still in progress."""
        await self._gateway.resume_runs(run.workflow, ResumeRequest(epochs={run.id: (run.epoch or 0) + 1}))

    async def store_skip_outputs(self, run: StoredRun, path: str, output: Mapping[str, Any] | None) -> Packed:
        """Return the packed outputs for the failed step at `path`. Raise UsageError if `output` does not fit it."""
        pause = self._store.runs.get_pause(run)
        if pause is None:
            raise Conflict(f"run {run.id} is not paused, and only a failed step of a paused run can be skipped")
        _check_failed_step(run.id, pause, path)
        services = await self._activity_services.get()
        outputs = await build_skip_outputs(await services.get_compiled_flow(run.snapshot), path, output)
        packer = self._store.blobs.create_packer()
        packed_outputs = packer.pack(outputs)
        await packer.commit([])
        return packed_outputs

    async def skip(self, run: StoredRun, path: str, packed_outputs: Packed) -> None:
        await self._gateway.skip_step(run.workflow, run.id, path, packed_outputs)
        pause = self._store.runs.get_pause(run)
        if pause is not None and pause.paths == [path]:
            await self._store.runs.mark_resumed([run])


def _check_failed_step(run_id: str, pause: StoredPause, path: str) -> None:
    skippable_paths = [failed_path for failed_path in pause.paths if failed_path != OUTPUTS_PATH]
    if path in skippable_paths:
        return
    if skippable_paths:
        quoted_path = repr(truncate_for_message(path, MAX_IDENTIFIER_LENGTH))
        listing = ", ".join(skippable_paths[:_MAX_LISTED_PATHS])
        raise NotFound(f"run {run_id} has no failed step {quoted_path}; it is paused at {listing}")
    if pause.paths:
        raise Conflict(f"the `outputs` of run {run_id} failed, and cannot be skipped; correct them and use --flow")
    raise Conflict(f"run {run_id} has no failed step to skip; use `resume` to continue it")
