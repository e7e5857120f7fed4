"""Executing one run of a flow, from its first node to its final record."""

from collections import ChainMap
from collections.abc import Awaitable, Callable
from typing import Literal

from temporalio import workflow

from perdure_flow.contracts.node_paths import OUTPUTS_PATH
from perdure_flow.contracts.payloads import FINISH_ACTIVITY, THREAD_LOCK_ACTIVITY, FinishInput, Packed
from perdure_flow.contracts.plan import Plan
from perdure_workflows.interpreter import node_executor
from perdure_workflows.interpreter.approvals import ApprovalInbox, ApprovalRequests
from perdure_workflows.interpreter.body_executor import execute_body
from perdure_workflows.interpreter.compensation import CompensationLog
from perdure_workflows.interpreter.node_context import NodeContext, select_values
from perdure_workflows.interpreter.status_reporter import StatusReporter
from perdure_workflows.runtime.activity_invoker import ActivityInvoker
from perdure_workflows.runtime.activity_scheduler import ActivityScheduler
from perdure_workflows.runtime.cancellation import CancellationToken
from perdure_workflows.runtime.errors import ExecutionCancelled, ExecutionFailed, convert_exception
from perdure_workflows.runtime.pause_gate import PauseGate
from perdure_workflows.runtime.row_batcher import RowCompletionBatcher
from perdure_workflows.state import NodeOutcome, RunState

ResumeWaiter = Callable[[int, CancellationToken], Awaitable[None]]
"""Waits until a batch that was paused in the given epoch is resumed."""


class RunExecutor:
    """Interprets `plan` for one run, starting from `state`. Only a batch's rows have the keyword parameters."""

    def __init__(
        self,
        scheduler: ActivityScheduler,
        inbox: ApprovalInbox,
        plan: Plan,
        state: RunState,
        *,
        wait_for_resume: ResumeWaiter | None = None,
        row_batcher: RowCompletionBatcher | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.plan = plan
        self.state = state
        self.wait_for_resume = wait_for_resume
        self.outputs: Packed = {}
        self.is_finishing = False
        """Whether the row is waiting to be recorded as completed."""
        self.undoable_call_count = 0
        """The number of side effects in progress that have an undo."""
        self._row_batcher = row_batcher
        self._token = CancellationToken()
        self._run_ended = CancellationToken()
        self._inbox = inbox
        self._is_reporter_started = False
        self.pause_gate = PauseGate(state)
        self.invoker = ActivityInvoker(scheduler, state, self._token, self.pause_gate)
        self.approvals = ApprovalRequests(state, inbox)
        self.status = StatusReporter(state, self.invoker, self.approvals, self.pause_gate)
        info = workflow.info()
        if info.run_id != info.original_execution_run_id:
            state.info.is_reset = True

    @property
    def compensations(self) -> CompensationLog:
        """Created on each use, because a reference cycle would keep a finished row until a garbage collection."""
        return CompensationLog(self)

    async def execute(self) -> Literal["completed", "failed", "cancelled"]:
        """Run the flow, undo it if it fails or is cancelled, and return its final status.

        Raises ExecutionFailed if the end of the run cannot be recorded.
        """
        state = self.state
        if self.pause_gate.is_paused or state.pause.is_reported:
            self.start_status_reporter()
        try:
            if state.failure is None and not state.cancelled:
                try:
                    with self._token.on_cancel(self._end_pause):
                        await self._run_to_completion()
                    return "completed"
                except ExecutionCancelled:
                    pass
                except Exception as error:
                    state.failure = convert_exception(error)
            self._end_pause()
            return await self._compensate_and_finish()
        finally:
            self._run_ended.cancel()

    def cancel(self) -> None:
        self.state.cancelled = True
        self._token.cancel()

    async def execute_node(self, context: NodeContext) -> NodeOutcome:
        """Call `node_executor.execute_node`. The modules that it imports use this to avoid a circular import."""
        return await node_executor.execute_node(context)

    def start_status_reporter(self) -> None:
        if not self._is_reporter_started:
            self._is_reporter_started = True
            self._inbox.has_waited = True
            self.scheduler.start_background_task(self.status.report_changes(self._run_ended))

    def _end_pause(self) -> None:
        """Let the undos of a run that is ending pass the gate."""
        if self.pause_gate.is_paused:
            self.pause_gate.resume()
        self.pause_gate.set_needs_slot(False)

    async def _run_to_completion(self) -> None:
        state = self.state
        if state.info.thread is not None and not state.has_turn:
            await self.invoker.execute_remote(THREAD_LOCK_ACTIVITY, state.info, THREAD_LOCK_ACTIVITY, self._token)
            state.has_turn = True
        input_scope = ChainMap({"inputs": NodeOutcome(value=state.inputs)})
        scope = await execute_body(self, self.plan.root, state.body, "", input_scope, self._token)
        finish_input = FinishInput(run=state.info, status="completed", values=select_values(scope, self.plan.root.uses))
        while True:
            if self.pause_gate.has_step(OUTPUTS_PATH):
                await self.pause_gate.wait_for_release(OUTPUTS_PATH, self._token)
                self.pause_gate.remove_step(OUTPUTS_PATH)
            try:
                await self._finish_with_outputs(finish_input)
                return
            except ExecutionFailed as error:
                can_pause = error.failure.pauses or self.plan.root.on_error == "pause" or self.pause_gate.is_paused
                if not can_pause or self._token.is_cancelled:
                    raise
                self.pause_gate.pause_at_step(OUTPUTS_PATH, error.failure)
                self.start_status_reporter()

    async def _finish_with_outputs(self, finish_input: FinishInput) -> None:
        if self._row_batcher is None:
            result = await self.invoker.execute_local(FINISH_ACTIVITY, finish_input, "outputs")
            self.outputs = result.output
            return
        self.is_finishing = True
        try:
            await self._row_batcher.finish_row(finish_input)
        except ExecutionFailed as error:
            self.is_finishing = False
            raise self.invoker.handle_failure(error.failure) from None

    async def _compensate_and_finish(self) -> Literal["failed", "cancelled"]:
        """Undo the run's work and finish its record. `finish` first returns any undos that only the store has."""
        state = self.state
        status = state.final_status or ("cancelled" if state.failure is None else "failed")
        finish_input = FinishInput(run=state.info, status=status, failure=state.failure)
        await self.invoker.record_progress(sweep="", failure=state.failure)
        while True:
            await self.compensations.compensate_subtree("", CancellationToken())
            result = await self.invoker.execute_local(FINISH_ACTIVITY, finish_input)
            if result.control is None:
                return status
            self.compensations.add_pending_undos(result)
            finish_input.last_undo = state.undo[-1].path
