"""`StatusReporter`: writes to the store whether a run is running, waiting for an answer, or paused."""

from temporalio import workflow

from perdure_workflows.interpreter.approvals import ApprovalRequests
from perdure_workflows.runtime.activity_invoker import ActivityInvoker
from perdure_workflows.runtime.cancellation import CancellationToken
from perdure_workflows.runtime.errors import ExecutionFailed
from perdure_workflows.runtime.pause_gate import PauseGate
from perdure_workflows.state import RunState


class StatusReporter:
    def __init__(
        self, state: RunState, invoker: ActivityInvoker, approvals: ApprovalRequests, pause_gate: PauseGate
    ) -> None:
        self.delay_count = 0
        """The number of `sleep` nodes, and of waits before the retry of a body, that are in progress."""
        self._state = state
        self._invoker = invoker
        self._approvals = approvals
        self._pause_gate = pause_gate
        self._is_reporting = False
        self._reported_wait: int | None = None

    @property
    def is_waiting(self) -> bool:
        """Whether the run cannot continue until a person answers or resumes it, or a timer fires."""
        has_pending_step = self._invoker.pending_count != int(self._is_reporting)
        has_request = self._approvals.has_waiter and not self._state.pause.needs_slot
        return not has_pending_step and (self._pause_gate.is_paused or has_request)

    def is_idle(self, now: float) -> bool:
        """Return whether only a person or an event can advance the run, apart from its requests' timers after `now`."""
        if not self.is_waiting:
            return False
        return self._pause_gate.is_paused or not (self.delay_count or self._approvals.has_due_timer(now))

    async def report_changes(self, run_ended: CancellationToken) -> None:
        """Write each change of the run's status, until `run_ended` is cancelled."""
        while True:
            await workflow.wait_condition(lambda: run_ended.is_cancelled or self._has_status_changed())
            if run_ended.is_cancelled:
                return
            try:
                await self._report_status()
            except ExecutionFailed:
                return

    def _has_status_changed(self) -> bool:
        """A wait is identified by the run's `seq`, so a new wait that directly follows another is also a change."""
        current_wait = self._state.seq if self.is_waiting else None
        has_resumed = self._state.pause.is_reported and not self._pause_gate.is_paused
        return current_wait != self._reported_wait or has_resumed

    async def _report_status(self) -> None:
        pause = self._state.pause
        is_waiting = self.is_waiting
        self._reported_wait = self._state.seq + 1 if is_waiting else None  # The report itself increments `seq`.
        # A pause is first reported once its steps in progress have finished.
        is_paused = self._pause_gate.is_paused and (is_waiting or pause.is_reported)
        update = self._pause_gate.create_update(is_paused=is_paused) if is_paused or pause.is_reported else None
        pause.is_reported = is_paused
        self._is_reporting = True
        try:
            await self._invoker.record_progress(waiting=is_waiting, pause=update)
        finally:
            self._is_reporting = False
