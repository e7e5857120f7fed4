"""The signals and queries of the workflows that execute runs. Their `name` arguments are stored and documented."""

import math
from typing import Any

from pydantic import ValidationError
from temporalio import workflow

from perdure_flow.contracts.payloads import DEFAULT_PAUSE_REASON, ApprovalAnswer, DirectSignal, ResumeRequest
from perdure_flow.contracts.plan import Plan
from perdure_workflows.interpreter.approvals import ApprovalInbox
from perdure_workflows.interpreter.run_executor import RunExecutor
from perdure_workflows.interpreter.step_pauses import adopt_edited_flow
from perdure_workflows.runtime.activity_scheduler import ActivityScheduler
from perdure_workflows.runtime.pause_gate import PauseGate
from perdure_workflows.state import RunState


class RunHandlers:
    """The base class of `RunWorkflow` and `ChunkWorkflow`."""

    def __init__(self) -> None:
        self._scheduler = ActivityScheduler()
        self._inbox = ApprovalInbox()
        self._runs: dict[str, RunExecutor] = {}
        """The runs in progress, by id."""
        self._flow_change: ResumeRequest | None = None
        """A request with an edited flow. It takes effect as the workflow continues as new."""

    @workflow.signal(name="approve")
    def approve_request(self, answer: Any = None) -> None:
        """`answer` is a request's id, or `{request, comment, arguments, data}`. A single open request needs no id."""
        self._deliver_answer(answer, approved=True)

    @workflow.signal(name="reject")
    def reject_request(self, answer: Any = None) -> None:
        self._deliver_answer(answer, approved=False)

    @workflow.signal(name="cancel_run")
    def cancel_run(self, run_id: str) -> None:
        if run_id in self._runs:
            self._runs[run_id].cancel()
        else:
            self._cancel_queued_run(run_id)

    @workflow.signal(name="pause")
    def pause_runs(self, reason: str | None = None, run_id: str | None = None) -> None:
        """Let the steps in progress finish and start no others, in the run `run_id` or by default in every run."""
        for state in self._list_run_states():
            if run_id in (None, state.info.id):
                was_paused = state.pause.is_paused
                self._get_pause_gate(state).pause(reason or DEFAULT_PAUSE_REASON)
                if run_id is None and state.pause.is_paused and not was_paused:  # A client always names the run.
                    state.pause.direct_signals.append(DirectSignal(name="pause", epoch=state.pause.epoch))
                if state.info.id in self._runs:
                    self._runs[state.info.id].start_status_reporter()

    @workflow.signal(name="resume")
    def resume_runs(self, fields: dict[str, Any] | None = None) -> None:
        """End pauses and retry their failed steps. `fields` is a serialized `ResumeRequest`."""
        try:
            request = ResumeRequest.model_validate(fields or {})
        except ValidationError as error:
            workflow.logger.warning("ignored an invalid request to resume: %s", error)
            return
        if request.plan is not None and self._is_flow_change(request):
            self._flow_change = request
            self._scheduler.is_draining = True
        elif self._flow_change is None:
            self._resume_runs(request)

    @workflow.signal(name="skip")
    def skip_step(self, run_id: str, path: str, output: dict[str, Any]) -> None:
        """Give a failed step the packed `output`, which the client has validated."""
        for state in self._list_run_states():
            if state.info.id == run_id:
                self._get_pause_gate(state).skip(path, output)

    @workflow.query(name="requests")
    def list_open_requests(self) -> list[str]:
        return [request_id for run in self._runs.values() for request_id in run.approvals.open_request_ids]

    @workflow.query(name="waiting")
    def list_waiting_runs(self) -> list[str]:
        """Return the ids of the runs that cannot continue until a request is answered or a pause ends."""
        return [run_id for run_id, run in self._runs.items() if run.status.is_waiting]

    @workflow.query(name="idle")
    def list_idle_runs(self, now: float) -> list[str]:
        """Return the waiting runs that have no `sleep` or retry pending, and no request's timer due by `now`."""
        return [run_id for run_id, run in self._runs.items() if run.status.is_idle(now)]

    @workflow.query(name="blocking_requests")
    def list_blocking_requests(self) -> dict[str, list[str]]:
        """Return the ids of the open requests of each waiting run."""
        return {run_id: self._runs[run_id].approvals.open_request_ids for run_id in self.list_waiting_runs()}

    def _list_run_states(self) -> list[RunState]:
        """Return the state of every unfinished run, including any that has no executor yet."""
        return [run.state for run in self._runs.values()]

    def _get_pause_gate(self, state: RunState) -> PauseGate:
        run = self._runs.get(state.info.id)
        return PauseGate(state) if run is None else run.pause_gate

    def _is_flow_change(self, request: ResumeRequest) -> bool:
        """Return whether `request` has another flow than a run has, and is not a repetition."""
        epochs = request.epochs or {}
        return any(
            state.info.snapshot != request.snapshot and epochs.get(state.info.id, math.inf) > state.pause.epoch
            for state in self._list_run_states()
        )

    def _resume_runs(self, request: ResumeRequest) -> None:
        for state in self._list_run_states():
            if request.epochs is None:  # A client always sends epochs.
                if state.pause.is_paused:
                    state.pause.direct_signals.append(DirectSignal(name="resume", epoch=state.pause.epoch))
                self._resume_run(state, None)
            elif state.info.id in request.epochs:
                self._resume_run(state, request.epochs[state.info.id])

    def _resume_run(self, state: RunState, epoch: int | None) -> None:
        self._get_pause_gate(state).resume(epoch)

    def _apply_flow_change(self) -> Plan | None:
        """Resume the runs on the edited flow and return its plan, if there is one. Continue as new directly after."""
        request = self._flow_change
        if request is None or request.snapshot is None:
            return None
        for state in self._list_run_states():
            adopt_edited_flow(state, request.snapshot)
        self._resume_runs(request)
        return request.plan

    def _cancel_queued_run(self, run_id: str) -> None:
        """Do nothing by default, since only a chunk has runs that have not started."""

    def _deliver_answer(self, signal_input: Any, *, approved: bool) -> None:
        fields = dict(signal_input) if isinstance(signal_input, dict) else {"request": signal_input}
        request_id = fields.pop("request", None)
        if not request_id:
            open_request_ids = [id for id in self.list_open_requests() if id not in self._inbox.wait_request_ids]
            if len(open_request_ids) == 1:
                request_id = open_request_ids[0]
        try:
            # Unknown keys are forbidden, because a mistyped `arguments` must not approve the unedited call.
            answer = ApprovalAnswer.model_validate({**fields, "approved": approved}, extra="forbid")
        except ValidationError as error:
            workflow.logger.warning("ignored an invalid answer to request %s: %s", request_id, error)
            return
        if not any(run.approvals.deliver_answer(str(request_id), answer) for run in self._runs.values()):
            self._inbox.early_answers.setdefault(str(request_id), answer)
