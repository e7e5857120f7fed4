"""Running a model call or a side effect until it has a result: through outages, questions and a batch's pauses."""

from temporalio import workflow

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import Failure, RecoveryInput, StepInput, StepResult
from perdure_workflows.interpreter.error_policy import list_handled_error_types
from perdure_workflows.interpreter.node_context import NodeContext
from perdure_workflows.runtime.activity_invoker import allocate_sequence_number
from perdure_workflows.runtime.cancellation import resolve_future
from perdure_workflows.runtime.errors import ExecutionFailed

_PAUSED_MEMO_KEY = "paused"


async def run_remote_step(context: NodeContext, extra: ops.RunExtra, turn: str = "") -> StepResult:
    """Run a model call or a side effect, and return its result.

    If the step returns a question, wait until a person approves it or resumes the batch, and run the step again.
    """
    attempt = context.frame.work
    while True:
        if _PAUSED_MEMO_KEY not in attempt.memo:
            async with context.hold_slot():
                result = await _call_through_outage(context, extra, turn)
            if result.ask is None:
                attempt.redo = 0
                attempt.is_reused = result.is_reused
                context.frame.resumed_seq = 0
                context.run.state.has_finished_work = True
                return result
            attempt.memo[_PAUSED_MEMO_KEY] = result
        question = ops.get_question(attempt.memo[_PAUSED_MEMO_KEY])
        await _wait_for_permission(context, question, turn)
        del attempt.memo[_PAUSED_MEMO_KEY]
        # For a side effect, `redo` counts a person's approvals to repeat it, and the end of a pause is not one.
        if "epoch" not in question or context.node.kind != "effect":
            attempt.redo += 1


async def _wait_for_permission(context: NodeContext, question: ops.Question, turn: str) -> None:
    run = context.run
    request_name = f"{turn} redo {context.frame.work.redo}"
    if "epoch" not in question:
        await run.approvals.request_approval(context, request_name, question)
        return
    # A map item keeps its slot, because the next item would stop at the same budget or pause.
    async with context.hold_slot():
        if run.wait_for_resume is None:
            await run.approvals.request_approval(context, request_name, question)
        else:
            await run.wait_for_resume(question["epoch"], context.token)


async def _call_through_outage(context: NodeContext, extra: ops.RunExtra, turn: str) -> StepResult:
    """Execute the step's activity, and again after each failure that the activity attributes to an outage."""
    attempt = context.frame.work
    handled_types = list_handled_error_types(context)
    while True:
        outage = None
        if attempt.outage_failure is not None:
            outage = attempt.outage_failure.outage
            await _sleep_before_retry(context, attempt.outage_failure)
        step_input = context.create_step_input(ops.RUN.create_call(extra), turn=turn)
        if handled_types is not None:
            is_first_work = not _has_work_to_lose(context)
            step_input.recovery = RecoveryInput(handled_types=handled_types, is_first_work=is_first_work, outage=outage)
        try:
            result = await _execute_activity(context, step_input)
        except ExecutionFailed as error:
            if error.failure.outage is not None:
                attempt.outage_failure = error.failure
                attempt.retry_at = workflow.time() + error.failure.outage.delay_seconds
                continue
            attempt.outage_failure = None
            if not (error.failure.assumes_first_work and _has_work_to_lose(context)):
                raise
            # Other work has begun or finished meanwhile, so the activity must classify the failure again.
            context.frame.resumed_seq = allocate_sequence_number(context.run.state)
        else:
            attempt.outage_failure = None
            return result


async def _execute_activity(context: NodeContext, step_input: StepInput) -> StepResult:
    run = context.run
    has_undo = step_input.undo is not None and context.node.kind == "effect"
    run.undoable_call_count += has_undo
    try:
        return await run.invoker.execute_remote_step(context.node, step_input, context.token)
    finally:
        run.undoable_call_count -= has_undo


def _has_work_to_lose(context: NodeContext) -> bool:
    """Return whether a call has finished, or a side effect is in progress that a failure of the run would undo."""
    return context.run.state.has_finished_work or context.run.undoable_call_count > 0


async def _sleep_before_retry(context: NodeContext, failure: Failure) -> None:
    """Sleep until the next attempt. If the run pauses meanwhile, raise `failure`, so that the step joins the pause."""
    run = context.run
    attempt = context.frame.work
    if not run.pause_gate.is_paused:
        wakeup = run.pause_gate.create_listener()
        run.invoker.pending_count += 1
        try:
            await context.sleep_until(attempt.retry_at, wakeup)
        finally:
            run.invoker.pending_count -= 1
            resolve_future(wakeup)
    if run.pause_gate.is_paused:
        attempt.outage_failure = None
        raise ExecutionFailed(failure.model_copy(update={"outage": None, "pauses": True}))
