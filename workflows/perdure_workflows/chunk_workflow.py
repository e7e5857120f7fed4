"""The Temporal workflow of a chunk: a few hundred rows of a batch, which costs far less than one workflow per row."""

import asyncio
from contextlib import suppress
from typing import Literal

from pydantic import Field
from temporalio import workflow
from temporalio.exceptions import FailureError

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import LOAD_ROWS_ACTIVITY, ChunkRef, Grouping
from perdure_flow.contracts.plan import RECOVERY_VERSION, PayloadModel, Plan
from perdure_workflows.interpreter.run_executor import RunExecutor
from perdure_workflows.run_handlers import RunHandlers
from perdure_workflows.runtime.activity_invoker import execute_local_activity
from perdure_workflows.runtime.activity_scheduler import get_next_task_timeout
from perdure_workflows.runtime.cancellation import CancellationToken, resolve_future
from perdure_workflows.runtime.errors import ExecutionFailed
from perdure_workflows.runtime.row_batcher import RowCompletionBatcher
from perdure_workflows.state import RunState

CHUNK_WORKFLOW = "perdure.rows"
_MAX_RELEASE_DELAY_SECONDS = 1


class ChunkState(PayloadModel):
    """Stored in the histories of batches in flight, so a field may be added with a default but never changed."""

    ref: ChunkRef
    slots: int
    """The maximum number of active rows."""
    plan: Plan | None = None
    """None until the rows are loaded."""
    queued: list[RunState] = Field(default_factory=list)
    """The rows that have not started, in reverse order."""
    started: dict[str, RunState] = Field(default_factory=dict)
    epoch: int = 0
    """The number of times that the batch has been resumed from a pause."""
    cancelled: bool = False
    grouping: Grouping = Field(default_factory=Grouping)
    paused_epoch: int | None = None
    """The epoch in which a person last paused the batch. No row starts until `epoch` is greater."""


@workflow.defn(name=CHUNK_WORKFLOW)
class ChunkWorkflow(RunHandlers):
    @workflow.init
    def __init__(self, state: ChunkState) -> None:
        super().__init__()
        self._state = state
        self._row_batcher = RowCompletionBatcher(self._scheduler, lambda: state.grouping, self._has_unfinished_rows)
        self._resume_waiters: list[asyncio.Future[None]] = []
        self._is_admitting = False
        """Whether any resumed row may be waiting for a slot."""

    @workflow.signal(name="grant")
    def set_slots(self, slots: int) -> None:
        self._state.slots = slots

    @workflow.signal(name="go_on")
    def resume_rows(self, epoch: int) -> None:
        """Resume the calls that were paused before `epoch`."""
        self._state.epoch = max(self._state.epoch, epoch)
        if not self._is_batch_paused():
            for run_state in self._state.started.values():
                if run_state.pause.batch_pause is not None:
                    self._get_pause_gate(run_state).set_batch_pause(None)
        while self._resume_waiters:
            resolve_future(self._resume_waiters.pop(0))

    @workflow.signal(name="pause_rows")
    def pause_rows(self, epoch: int) -> None:
        """Start no rows until the batch is resumed. The store stops the calls of the rows in progress."""
        self._state.paused_epoch = max(self._state.paused_epoch or 0, epoch)
        if self._is_batch_paused():
            self._mark_rows_paused("manual")

    @workflow.query(name="stalled")
    def is_stalled(self, now: float | None = None) -> bool:
        """Return whether every remaining row is waiting for an answer or for the end of a pause.

        With `now`, each waiting row must also be idle at that time, unless the batch is paused.
        """
        if now is not None and any(_has_pending_timer(run, now) for run in self._runs.values()):
            return False
        is_idle = self._state.plan is not None and self._scheduler.in_flight_count == 0
        waiter_count = sum(not waiter.done() for waiter in self._resume_waiters)
        return is_idle and (self._is_batch_paused() or self._count_active_rows() <= waiter_count)

    @workflow.query(name="row_stalled")
    def is_row_stalled(self, run_id: str) -> bool:
        """Return whether a row of a paused batch has stopped. Other rows may have calls whose host is dead."""
        run = self._runs.get(run_id)
        if run is None or run.state.pause.batch_pause is None:
            return self.is_stalled()
        return not run.invoker.pending_count and not run.is_finishing

    @workflow.run
    async def run(self, state: ChunkState) -> None:
        execution = asyncio.create_task(self._run_rows())
        is_done = await self._scheduler.wait_until_idle(execution.done, self._cancel_rows)
        if not is_done:
            state.plan = self._apply_flow_change() or state.plan
            workflow.continue_as_new(state, task_timeout=get_next_task_timeout())
        execution.result()

    async def _run_rows(self) -> None:
        state = self._state
        if state.plan is None:
            await self._load_rows()
        for run_state in state.started.values():
            self._start_row(run_state)
            if run_state.pause.needs_slot:
                self._start_admission()
        while state.queued:
            await workflow.wait_condition(lambda: self._count_free_slots() > 0)
            for _ in range(min(self._count_free_slots(), len(state.queued))):
                self._start_row(state.queued.pop())
        await self._release_slots()

    async def _load_rows(self) -> None:
        state = self._state
        control = ops.LOADED_ROWS.get_control(await execute_local_activity(LOAD_ROWS_ACTIVITY, state.ref))
        state.queued = [RunState.model_validate(row) for row in reversed(control["queued"])]
        state.plan = Plan.model_validate(control["plan"])
        state.epoch = max(state.epoch, control["epoch"])
        state.grouping = Grouping.model_validate(control.get("grouping", {}))
        if control.get("is_paused"):
            self.pause_rows(control["epoch"])

    def _start_row(self, run_state: RunState) -> None:
        assert self._state.plan is not None
        run_state.cancelled = run_state.cancelled or self._state.cancelled
        run_id = run_state.info.id
        self._state.started[run_id] = run_state
        self._runs[run_id] = RunExecutor(
            self._scheduler,
            self._inbox,
            self._state.plan,
            run_state,
            wait_for_resume=self._wait_for_resume,
            row_batcher=self._row_batcher,
        )
        self._scheduler.start_background_task(self._execute_row(run_id))

    async def _execute_row(self, run_id: str) -> None:
        # If the row's end cannot be recorded, a client finishes its record once this chunk has ended.
        with suppress(ExecutionFailed):
            await self._runs[run_id].execute()
        del self._state.started[run_id]
        del self._runs[run_id]

    async def _wait_for_resume(self, epoch: int, token: CancellationToken) -> None:
        if self._state.epoch <= epoch and self._state.plan and self._state.plan.version >= RECOVERY_VERSION:
            self._mark_rows_paused("automatic")
        while self._state.epoch <= epoch:
            waiter: asyncio.Future[None] = asyncio.Future()
            self._resume_waiters.append(waiter)
            await token.wait_for(waiter)

    async def _release_slots(self) -> None:
        """Release slots to the batch's workflow as rows finish, in groups of `slots // grouping.lots`.

        Each signal costs about as much as a few model calls.
        """
        state = self._state
        batch_handle = workflow.get_external_workflow_handle(state.ref.batch)
        group_size = max(state.slots // state.grouping.lots, 1)
        has_ended = False
        while not has_ended:
            await workflow.wait_condition(
                lambda: not self._runs or self._is_admitting or self._count_active_rows() < state.slots
            )
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: self._is_admitting or self._count_active_rows() <= max(state.slots - group_size, 0),
                    timeout=_MAX_RELEASE_DELAY_SECONDS,
                )
            if self._is_admitting:
                await self._request_slots(batch_handle)
                continue
            state.slots = self._count_active_rows()
            has_ended = not self._runs
            with suppress(FailureError):
                await batch_handle.signal("release", args=[state.ref.chunk, state.slots, has_ended])

    def _is_batch_paused(self) -> bool:
        """Return whether a person has paused the batch."""
        return self._state.paused_epoch is not None and self._state.paused_epoch >= self._state.epoch

    def _mark_rows_paused(self, kind: Literal["manual", "automatic"]) -> None:
        """Stop the timeouts of the rows' bodies. A call that waits out an outage tries again, and finds the pause."""
        for run_state in self._state.started.values():
            if run_state.pause.batch_pause not in (kind, "manual"):
                self._get_pause_gate(run_state).set_batch_pause(kind)

    def _resume_run(self, state: RunState, epoch: int | None) -> None:
        """Resume a row. It has released its slot, so it continues when there is a free one."""
        was_paused = state.pause.is_paused
        super()._resume_run(state, epoch)
        if was_paused and not state.pause.is_paused and state.info.id in self._state.started:
            self._get_pause_gate(state).set_needs_slot(True)
            self._start_admission()

    def _start_admission(self) -> None:
        if not self._is_admitting:
            self._is_admitting = True
            self._scheduler.start_background_task(self._admit_resumed_rows())

    async def _admit_resumed_rows(self) -> None:
        while resumed_rows := self._list_resumed_rows():
            for run_state in resumed_rows[: max(self._count_free_slots(), 0)]:
                self._get_pause_gate(run_state).set_needs_slot(False)
            await workflow.wait_condition(lambda: self._count_free_slots() > 0 or not self._list_resumed_rows())
        self._is_admitting = False

    def _list_resumed_rows(self) -> list[RunState]:
        """Return the rows that have been resumed and need a slot."""
        if not self._is_admitting:
            return []
        return [run_state for run_state in self._state.started.values() if run_state.pause.needs_slot]

    async def _request_slots(self, batch_handle: workflow.ExternalWorkflowHandle[object]) -> None:
        """Ask the batch's workflow for the slots that resumed rows need, and wait until they have all continued."""
        state = self._state
        try:
            row_count = self._count_active_rows() + len(self._list_resumed_rows())
            await batch_handle.signal("request", args=[state.ref.chunk, row_count])
        except FailureError:
            state.slots = max(state.slots, 1)
        await workflow.wait_condition(lambda: not self._is_admitting)

    def _list_run_states(self) -> list[RunState]:
        return [*self._state.started.values(), *self._state.queued]

    def _cancel_rows(self) -> None:
        self._state.cancelled = True
        for run in list(self._runs.values()):
            run.cancel()

    def _cancel_queued_run(self, run_id: str) -> None:
        for run_state in self._state.queued:
            if run_state.info.id == run_id:
                run_state.cancelled = True

    def _has_unfinished_rows(self) -> bool:
        return bool(self._state.queued or self._count_active_rows())

    def _count_active_rows(self) -> int:
        """Count the rows that use a slot. One that is paused, or waits for an approval or to be recorded, does not."""
        waiting_count = 0
        if self._inbox.has_waited or self._is_admitting:
            waiting_count = sum(run.status.is_waiting or run.state.pause.needs_slot for run in self._runs.values())
        return max(len(self._runs) - self._row_batcher.pending_row_count - waiting_count, 0)

    def _count_free_slots(self) -> int:
        if self._scheduler.is_draining:
            return 0
        if self._state.cancelled:
            return len(self._state.queued)
        if self._is_batch_paused():
            return 0
        return self._state.slots - self._count_active_rows()


def _has_pending_timer(run: RunExecutor, now: float) -> bool:
    return run.state.pause.batch_pause is None and run.status.is_waiting and not run.status.is_idle(now)
