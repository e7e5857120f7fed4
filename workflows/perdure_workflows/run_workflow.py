"""The Temporal workflow of one run."""

import asyncio

from temporalio import workflow
from temporalio.exceptions import ApplicationError

from perdure_flow.contracts.payloads import RUN_ENDED, Packed
from perdure_flow.contracts.plan import Plan
from perdure_workflows.interpreter.run_executor import RunExecutor
from perdure_workflows.run_handlers import RunHandlers
from perdure_workflows.runtime.activity_scheduler import get_next_task_timeout
from perdure_workflows.runtime.errors import ExecutionFailed
from perdure_workflows.state import RunState

RUN_WORKFLOW = "perdure.run"


@workflow.defn(name=RUN_WORKFLOW)
class RunWorkflow(RunHandlers):
    @workflow.init
    def __init__(self, state: RunState, plan: Plan) -> None:
        super().__init__()
        self._executor = RunExecutor(self._scheduler, self._inbox, plan, state)
        self._runs[state.info.id] = self._executor

    @workflow.query(name="stalled")
    def is_stalled(self, now: float | None = None) -> bool:
        """As `ChunkWorkflow.is_stalled`. A batch sends this to a workflow that runs a row's pending undos."""
        return self._executor.status.is_waiting if now is None else self._executor.status.is_idle(now)

    @workflow.run
    async def run(self, state: RunState, plan: Plan) -> Packed:
        execution = asyncio.create_task(self._executor.execute())
        is_done = await self._scheduler.wait_until_idle(execution.done, self._executor.cancel)
        if not is_done:
            plan = self._apply_flow_change() or plan
            workflow.continue_as_new(args=[state, plan], task_timeout=get_next_task_timeout())
        try:
            status = execution.result()
        except ExecutionFailed as error:
            if error.failure.type == RUN_ENDED:
                raise ApplicationError(str(error), type=RUN_ENDED) from None
            raise ApplicationError(f"the run could not be recorded: {error}", type=error.failure.type) from None
        if state.failure is not None:
            message = state.failure.to_node_error("")["message"]
            raise ApplicationError(message, type=state.failure.type, non_retryable=True)
        if status == "cancelled":
            if workflow.cancellation_reason() is not None:
                raise asyncio.CancelledError
            raise ApplicationError("cancelled")
        return self._executor.outputs
