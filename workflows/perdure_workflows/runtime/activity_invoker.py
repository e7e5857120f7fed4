"""Invoking a run's activities, with their timeouts, retry policies and cancellation."""

import asyncio
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import FailureError

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import (
    RECORD_ACTIVITY,
    RUN_CANCELLED,
    RUN_ENDED,
    Failure,
    NodeStatusUpdate,
    PauseUpdate,
    RecordInput,
    StepInput,
    StepResult,
    get_activity_type,
)
from perdure_flow.contracts.plan import PayloadModel, PlannedNode
from perdure_workflows.runtime.activity_scheduler import MIN_TIMER_SECONDS, ActivityScheduler, ActivityStarter
from perdure_workflows.runtime.cancellation import CancellationToken
from perdure_workflows.runtime.errors import ExecutionCancelled, ExecutionFailed, convert_activity_error
from perdure_workflows.runtime.pause_gate import PauseGate
from perdure_workflows.state import RunState

HEARTBEAT_TIMEOUT = timedelta(seconds=30)
_NO_TIMEOUT = timedelta(days=3650)
_LOCAL_ACTIVITY_TIMEOUT = timedelta(minutes=10)
_TIMEOUT_MARGIN_SECONDS = 5
"""The activity enforces its timeout itself, so that a timeout counts as an attempt and a lost worker does not."""
_INTERNAL_RETRY_POLICY = RetryPolicy(maximum_interval=timedelta(seconds=5))
_MAX_RETRY_INTERVAL = timedelta(seconds=60)
_SEQUENCE_NUMBERS_PER_SECOND = 10_000
_MAX_SUMMARY_LENGTH = 100
_MAX_NODES_IN_SUMMARY = 3


def allocate_sequence_number(state: RunState) -> int:
    """Return a number above all earlier ones of the run. It includes the time, so this holds after a reset."""
    state.seq += 1
    return int(workflow.time() * _SEQUENCE_NUMBERS_PER_SECOND) + state.seq


async def execute_local_activity(name: str, argument: PayloadModel, summary: str | None = None) -> StepResult:
    result: StepResult = await workflow.start_local_activity(
        get_activity_type(name),
        argument,
        result_type=StepResult,
        start_to_close_timeout=_LOCAL_ACTIVITY_TIMEOUT,
        retry_policy=_INTERNAL_RETRY_POLICY,
        summary=summary,
    )
    return result


def start_remote_activity(
    name: str,
    argument: PayloadModel,
    summary: str,
    timeout: timedelta = _NO_TIMEOUT,
    retry_policy: RetryPolicy = _INTERNAL_RETRY_POLICY,
) -> workflow.ActivityHandle[StepResult]:
    """Start a regular activity, which is scheduled through the server."""
    return workflow.start_activity(
        get_activity_type(name),
        argument,
        result_type=StepResult,
        start_to_close_timeout=timeout,
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        retry_policy=retry_policy,
        cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        summary=summary,
    )


class ActivityInvoker:
    """Invokes the activities of one run. Its methods raise ExecutionFailed or ExecutionCancelled.

    A call with a `token` is new work: it waits for the end of a pause and for the scheduler's capacity, and can be
    cancelled. A call without one belongs to work in progress, and never waits.
    """

    def __init__(
        self, scheduler: ActivityScheduler, state: RunState, run_token: CancellationToken, pause_gate: PauseGate
    ) -> None:
        self.pending_count = 0
        """The number of calls that are queued, in flight, or waiting to be retried during an outage."""
        self._pause_gate = pause_gate
        self._scheduler = scheduler
        self._state = state
        self._run_token = run_token
        self._handles_to_cancel: dict[str, workflow.ActivityHandle[Any]] = {}
        self._run_ended_failure: Failure | None = None

    def handle_failure(self, failure: Failure) -> Exception:
        """Return the exception to raise for an activity's failure, and stop the run if it has ended in the store."""
        if failure.type == RUN_CANCELLED:
            self._state.cancelled = True
            self._run_token.cancel()
            return ExecutionCancelled()
        if failure.type == RUN_ENDED:
            self._run_ended_failure = failure
            self._run_token.cancel()
        return ExecutionFailed(failure)

    async def execute_local_step(
        self, node: PlannedNode, step_input: StepInput, token: CancellationToken | None = None
    ) -> StepResult:
        """Execute a pure step as a local activity."""
        summary = step_input.path if step_input.op == ops.RUN.name else f"{step_input.path} ({step_input.op})"
        # Temporal UI's timeline shows a local activity's type, but not its summary.
        name = f"{node.type} {node.ref[-_MAX_SUMMARY_LENGTH:]}"
        return await self.execute_local(name, step_input, summary, token)

    async def execute_remote_step(
        self, node: PlannedNode, step_input: StepInput, token: CancellationToken
    ) -> StepResult:
        """Execute a model call or a side effect as a regular activity."""
        interval = timedelta(seconds=max(node.retry_interval, MIN_TIMER_SECONDS))
        # Attempts are unlimited here because a lost worker also uses one. The activity counts the real failures.
        retry_policy = RetryPolicy(interval, node.retry_backoff, maximum_interval=max(interval, _MAX_RETRY_INTERVAL))
        run = step_input.run
        can_queue = node.patient or (node.kind == "model" and (run.budgeted or run.batch is not None))
        timeout = _NO_TIMEOUT
        if node.timeout and not can_queue:
            timeout = timedelta(seconds=node.timeout + _TIMEOUT_MARGIN_SECONDS)
        return await self.execute_remote(node.type, step_input, step_input.key, token, timeout, retry_policy)

    async def record_progress(
        self,
        *,
        nodes: Sequence[NodeStatusUpdate] = (),
        stop: Sequence[str] = (),
        sweep: str | None = None,
        waiting: bool | None = None,
        pause: PauseUpdate | None = None,
        failure: Failure | None = None,
    ) -> StepResult:
        """Write the workflow's decisions to the store. The parameters are the fields of `RecordInput`."""
        record_input = RecordInput(
            nodes=list(nodes),
            stop=list(stop),
            sweep=sweep,
            waiting=waiting,
            pause=pause,
            failure=failure,
            run=self._state.info,
            seq=allocate_sequence_number(self._state),
        )
        summary = ", ".join(f"{node.path} {node.status}" for node in nodes[:_MAX_NODES_IN_SUMMARY])
        return await self.execute_local(RECORD_ACTIVITY, record_input, summary or None)

    async def execute_local(
        self, name: str, argument: PayloadModel, summary: str | None = None, token: CancellationToken | None = None
    ) -> StepResult:
        full_summary = summary and self._format_summary(summary)
        return await self._schedule(lambda: execute_local_activity(name, argument, full_summary), None, token)

    async def execute_remote(
        self,
        name: str,
        argument: PayloadModel,
        call_key: str,
        token: CancellationToken,
        timeout: timedelta = _NO_TIMEOUT,
        retry_policy: RetryPolicy = _INTERNAL_RETRY_POLICY,
    ) -> StepResult:
        """Execute a regular activity. If `token` is cancelled, the activity is stopped by its `call_key`."""

        async def start_activity() -> StepResult:
            token.raise_if_cancelled()
            handle = start_remote_activity(name, argument, self._format_summary(call_key), timeout, retry_policy)
            try:
                with token.on_cancel(lambda: self._request_cancellation(call_key, handle)):
                    result = await handle
            except FailureError, asyncio.CancelledError:
                token.raise_if_cancelled()
                self._scheduler.on_new_workflow_task()
                raise
            self._scheduler.on_new_workflow_task()
            return result

        return await self._schedule(start_activity, argument, token)

    async def _schedule(
        self, start_activity: ActivityStarter, argument: PayloadModel | None, token: CancellationToken | None
    ) -> StepResult:
        if self._run_ended_failure is not None:
            raise ExecutionFailed(self._run_ended_failure)
        if token is not None:
            await self._wait_for_admission(token)
        self.pending_count += 1
        try:
            return await self._scheduler.run_activity(start_activity, argument)
        except FailureError as error:
            raise self.handle_failure(convert_activity_error(error)) from None
        finally:
            self.pending_count -= 1

    async def _wait_for_admission(self, token: CancellationToken) -> None:
        """Wait until the run is not paused and the scheduler has capacity."""
        while True:
            await self._pause_gate.wait_until_open(token)
            self.pending_count += 1
            try:
                await self._scheduler.wait_for_capacity(token)
            finally:
                self.pending_count -= 1
            if not self._pause_gate.is_closed:
                return
            self._scheduler.wake_next_waiter()

    def _format_summary(self, summary: str) -> str:
        run = self._state.info
        summary = summary[-_MAX_SUMMARY_LENGTH:]
        return summary if run.batch is None else f"row {run.id.rpartition(':')[2]}: {summary}"

    def _request_cancellation(self, call_key: str, handle: workflow.ActivityHandle[Any]) -> None:
        if not self._handles_to_cancel:
            self._scheduler.start_background_task(self._cancel_activities())
        self._handles_to_cancel[call_key] = handle

    async def _cancel_activities(self) -> None:
        """Cancel the requested activities through the store, and then through Temporal.

        Temporal's cancellation reaches an activity only with its next heartbeat.
        """
        handles = self._handles_to_cancel
        self._handles_to_cancel = {}
        try:
            await self.record_progress(stop=list(handles))
        except ExecutionFailed, ExecutionCancelled:
            workflow.logger.warning("could not record a cancellation; activities receive it with their next heartbeat")
        for handle in handles.values():
            handle.cancel()
