"""Writing a workflow's decisions, and the end of its run, to the store."""

import time
from collections.abc import Callable
from typing import Any

from temporalio import activity

from perdure_activities.runtime.failures import to_application_error
from perdure_activities.runtime.run_state import check_run_state
from perdure_activities.runtime.run_variables import load_run_variables
from perdure_activities.runtime.scope import TemplateScope
from perdure_activities.runtime.services import Services
from perdure_activities.runtime.step import RANKS_PER_STEP, compute_idempotency_key
from perdure_activities.tools.functions.change_errors import pause_if_code_changed
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import (
    Failure,
    FinishInput,
    NodeStatusUpdate,
    Packed,
    PauseUpdate,
    RecordInput,
    RunInfo,
    StepResult,
)
from perdure_flow.errors import StepError
from perdure_flow.isolation.computation import call_suspendable
from perdure_store.database import Write
from perdure_store.repositories.actions import CANCEL_KEY
from perdure_store.repositories.blobs import Packer
from perdure_store.repositories.journal import RUN_STOP_KEY
from perdure_store.repositories.runs import StoredPause

_UNDOS_PER_PAGE = 500
_MAX_PATHS_IN_MESSAGE = 20


class RunRecorder:
    """Implements the `record` and `finish` activities. `on_stop_recorded` is called after a stop is committed."""

    def __init__(self, services: Services, on_stop_recorded: Callable[[], None]) -> None:
        self._services = services
        self._store = services.store
        self._on_stop_recorded = on_stop_recorded

    async def record_progress(self, record_input: RecordInput) -> StepResult:
        """Commit `record_input`, and return the undos of the uncertain steps under its `sweep` path."""
        store = self._store
        run_id = record_input.run.id
        sweep_path = record_input.sweep
        await self._check_reset_run(record_input.run, is_compensation=True)
        writes = [store.journal.build_stop_write(run_id, call_key) for call_key in record_input.stop]
        if sweep_path == "":
            writes.append(store.journal.build_stop_write(run_id, RUN_STOP_KEY))
        if record_input.failure is not None:
            writes.append(store.runs.build_error_write(run_id, record_input.failure.to_run_error()))
        for update in record_input.nodes:
            writes.append(self._stage_node_update(run_id, update, record_input.seq))
        if record_input.pause is not None:
            for signal in record_input.pause.direct_signals:
                key = f"{signal.name} {signal.epoch}"
                writes += await store.actions.build_direct_signal_writes(run_id, signal.name, key=key)
            writes.append(self._stage_pause_update(record_input.run, record_input.pause, bool(record_input.waiting)))
        elif record_input.waiting is not None:
            writes.append(store.runs.build_waiting_write(run_id, record_input.waiting))
        notification_writes = await self._services.notifier.build_pause_writes(record_input.run, record_input.pause)
        writes += notification_writes
        if sweep_path is None:
            await store.database.write(writes, durable=bool(notification_writes))
        else:
            for path in await store.journal.cancel_open_nodes(run_id, sweep_path, writes):
                store.events.emit(run_id, "node_finished", node=path, data={"status": "cancelled"})
        if record_input.stop:
            self._on_stop_recorded()
        if record_input.waiting:
            if record_input.pause is None or not record_input.pause.is_paused:
                store.events.emit(run_id, "run_waiting")
            store.runs.notify_watchers(run_id)
        # The steps inside a failed node are undone next, and only the store knows which of them are uncertain.
        if sweep_path and (undos := await store.effects.list_uncertain_undos(run_id, sweep_path)):
            return ops.PENDING_UNDOS.create_result({"undos": undos})
        return StepResult()

    async def finish_run(self, finish_input: FinishInput) -> StepResult:
        """Finish the run's record and return its outputs, unless there are pending undos to return first."""
        store = self._store
        run = finish_input.run
        is_completed = finish_input.status == "completed"
        await self._check_reset_run(run, is_compensation=not is_completed)
        if not is_completed:
            undos = await store.effects.list_pending_undos(run.id, _UNDOS_PER_PAGE)
            if undos and undos[0]["path"] != finish_input.last_undo:
                return ops.PENDING_UNDOS.create_result({"undos": undos})
        packer = store.blobs.create_packer()
        outputs = await self._render_outputs(finish_input, packer) if is_completed else None
        status, run_error = await self._resolve_status_and_error(finish_input)
        workflow_id = activity.info().workflow_id or ""
        store.events.emit(run.id, "run_finished", data={"status": status, "error": run_error}, workflow=workflow_id)
        if run.batch is None:
            self._services.on_run_finished(workflow_id)
        writes = [*packer.build_writes(), *store.batch_rows.build_status_writes(run, status)]
        writes += await self._services.notifier.build_finish_writes(run, status, run_error)
        if status == "cancelled" and run.batch is None and await store.actions.find_actor(run.id, CANCEL_KEY) is None:
            writes += await store.actions.build_direct_signal_writes(run.id, "cancel", key=CANCEL_KEY)
        await store.runs.finish(run, status, outputs, run_error, writes)
        if status == "failed" and finish_input.failure is not None:
            self._services.budget_guard.record_failed_run(run, finish_input.failure)
        packer.mark_committed()
        return StepResult(output=outputs or {})

    def _stage_pause_update(self, run: RunInfo, update: PauseUpdate, is_waiting: bool) -> Write:
        """Emit the event of `update`, and return the write of its run's row."""
        events = self._store.events
        if not update.is_paused:
            events.emit(run.id, "run_resumed")
            return self._store.runs.build_pause_write(run, "waiting" if is_waiting else "running", update.epoch, None)
        error = None if update.failure is None else update.failure.to_run_error()
        if update.failure is not None:
            self._services.budget_guard.record_failed_run(run, update.failure)
        events.emit(run.id, "run_paused", data={"reason": update.reason, "error": error})
        pause = StoredPause(update.reason, error, update.paths, time.time())
        return self._store.runs.build_pause_write(run, "paused", update.epoch, pause)

    def _stage_node_update(self, run_id: str, update: NodeStatusUpdate, sequence_number: int) -> Write:
        """Emit the event of `update`, and return the write of its node's row."""
        error = update.error
        attempt_count = error["attempts"] if error else 0
        write = self._store.journal.build_node_write(
            run_id,
            update.path,
            update.type,
            update.status,
            rank=sequence_number * RANKS_PER_STEP,
            attempts=attempt_count,
            output={"error": error} if error else None,
            error=error,
        )
        if update.status == "running":
            self._store.events.emit(run_id, "node_started", node=update.path, attempt=1, data={"type": update.type})
        else:
            data = {"status": update.status, "error": error}
            self._store.events.emit(run_id, "node_finished", node=update.path, attempt=attempt_count, data=data)
        return write

    async def _render_outputs(self, finish_input: FinishInput, packer: Packer) -> Packed:
        run = finish_input.run
        program = None
        try:
            compiled_flow = await self._services.get_compiled_flow(run.snapshot)
            program = compiled_flow.program
            run_variables = await load_run_variables(self._services, compiled_flow, run)
            run_variables |= {"id": run.id, "idempotency_key": compute_idempotency_key(run, "")}
            scope = await TemplateScope.load(
                self._store.blobs, finish_input.values, program.optional_names, run=run_variables
            )
            return packer.pack(await call_suspendable(scope.render, program.flow.outputs))
        except StepError as error:
            cause = error if program is None else await pause_if_code_changed(error, self._store, program, run)
            failure = Failure(type=cause.type, message=f"outputs: {cause.message}", pauses=cause.pauses)
            raise to_application_error(failure) from None

    async def _resolve_status_and_error(self, finish_input: FinishInput) -> tuple[str, dict[str, Any] | None]:
        """Return the `status` and `error` of the run's record."""
        if finish_input.failure is not None:
            return finish_input.status, finish_input.failure.to_run_error()
        if finish_input.status == "completed":
            return finish_input.status, None
        stored_run = await self._store.runs.get(finish_input.run.id)
        stored_error = None if stored_run is None else self._store.database.decode_json(stored_run.error)
        if stored_error and stored_error["type"] != "cancelled":
            return "failed", stored_error  # A reset has taken the workflow back to before this failure.
        message = "the run was cancelled"
        uncertain_paths = await self._store.effects.list_uncertain_paths(finish_input.run.id)
        if uncertain_paths:
            message += f"; {', '.join(uncertain_paths[:_MAX_PATHS_IN_MESSAGE])} may have taken effect"
        return finish_input.status, {"type": "cancelled", "message": message, "attempts": 0, "node": None}

    async def _check_reset_run(self, run: RunInfo, *, is_compensation: bool) -> None:
        if run.is_reset:
            check_run_state(run.id, await self._store.journal.load_run_state(run.id), is_compensation=is_compensation)
