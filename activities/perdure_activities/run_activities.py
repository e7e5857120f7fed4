"""The activities of a run: its steps, the writes to its record, and its thread's lock."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError

from perdure_activities.batch_activities import BatchActivities
from perdure_activities.runtime.activity_monitor import ActivityMonitor
from perdure_activities.runtime.attempts import run_local_attempt, run_remote_attempt
from perdure_activities.runtime.completion_limiter import CompletionLimiter
from perdure_activities.runtime.failures import limit_internal_retries, to_application_error
from perdure_activities.runtime.run_recorder import RunRecorder
from perdure_activities.runtime.services import Services
from perdure_activities.runtime.step import Step
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import (
    FINISH_ACTIVITY,
    FINISH_ROWS_ACTIVITY,
    RECORD_ACTIVITY,
    THREAD_LOCK_ACTIVITY,
    Failure,
    FinishInput,
    FinishRowsInput,
    RecordInput,
    RunInfo,
    StepInput,
    StepResult,
    get_activity_type,
)
from perdure_flow.errors import StepError
from perdure_flow.isolation.computation import run_suspendable

_THREAD_LOCK_POLL_SECONDS = 0.5


class RunActivities:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._store = services.store
        self._monitor = ActivityMonitor(services.store)
        self._recorder = RunRecorder(services, on_stop_recorded=self._monitor.check_stops_now)
        self._completion_limiter = CompletionLimiter()

    def list_activities(self) -> list[Callable[..., Any]]:
        """Return all the activities that a worker registers, including those of batches."""
        return [
            self.execute_step,
            self.record_progress,
            self.finish_run,
            self.finish_rows,
            self.acquire_thread_lock,
            *BatchActivities(self._services).list_activities(),
        ]

    def close(self) -> None:
        self._monitor.close()

    @activity.defn(dynamic=True)
    async def execute_step(self, arguments: Sequence[RawValue]) -> StepResult:
        """Run one attempt at a step.

        The activity is dynamic, so that Temporal UI shows each node type's name and a new type needs no registration.
        """
        info = activity.info()
        step_input = activity.payload_converter().from_payload(arguments[0].payload, StepInput)
        try:
            compiled_flow = await self._services.get_compiled_flow(step_input.run.snapshot)
        except StepError as error:
            raise to_application_error(Failure(type=error.type, message=error.message)) from None
        if step_input.resumed_seq or step_input.redo:
            self._services.forget_environments()
        step = Step(self._services, compiled_flow, step_input, info.attempt)
        if info.is_local:
            return await run_suspendable(run_local_attempt(step, info.attempt), step.get_remaining_seconds)
        with self._monitor.send_heartbeats():
            result = await run_remote_attempt(step, info.attempt, self._monitor)
            await self._completion_limiter.acquire_completion_slot(info.workflow_id)
        return result

    @activity.defn(name=get_activity_type(RECORD_ACTIVITY))
    async def record_progress(self, record_input: RecordInput) -> StepResult:
        with limit_internal_retries():
            return await self._recorder.record_progress(record_input)

    @activity.defn(name=get_activity_type(FINISH_ACTIVITY))
    async def finish_run(self, finish_input: FinishInput) -> StepResult:
        with limit_internal_retries():
            return await self._recorder.finish_run(finish_input)

    @activity.defn(name=get_activity_type(FINISH_ROWS_ACTIVITY))
    async def finish_rows(self, finish_input: FinishRowsInput) -> StepResult:
        """Finish a group of completed rows, and return the failure of each row whose outputs cannot be rendered."""
        failures: dict[str, ops.RowFailure] = {}

        async def finish_row(row: FinishInput) -> None:
            try:
                await self._recorder.finish_run(row)
            except ApplicationError as error:
                failures[row.run.id] = {"type": error.type, "message": error.message}
                if error.details and error.details[0].get("pauses"):
                    failures[row.run.id]["pauses"] = True

        with self._monitor.send_heartbeats(), limit_internal_retries():
            await asyncio.gather(*map(finish_row, finish_input.rows))
        return ops.ROW_FAILURES.create_result(failures)

    @activity.defn(name=get_activity_type(THREAD_LOCK_ACTIVITY))
    async def acquire_thread_lock(self, run: RunInfo) -> StepResult:
        """Wait until the earlier runs on the thread of `run` have finished."""
        store = self._store
        reported_run_id = None
        with self._monitor.send_heartbeats():
            while blocking_run_id := await store.threads.acquire_lock(run.thread or "", run.id):
                if (run.id, THREAD_LOCK_ACTIVITY) in await store.journal.list_stops():
                    message = f"run {run.id} was cancelled while it waited for its thread"
                    raise to_application_error(Failure(type="cancelled", message=message))
                if blocking_run_id != reported_run_id:
                    advice = "resume or cancel it if it has stalled"
                    text = f"waiting for run {blocking_run_id}, which is earlier on this thread; {advice}"
                    store.events.emit(run.id, "progress", text=text)
                    reported_run_id = blocking_run_id
                with store.runs.watch(blocking_run_id) as run_changed:
                    waiter = asyncio.ensure_future(run_changed.wait())
                    await asyncio.wait([waiter], timeout=_THREAD_LOCK_POLL_SECONDS)
                    waiter.cancel()
        return StepResult()
