"""Pausing a run at a failed step, until a person resumes the run or skips the step."""

from collections.abc import Awaitable, Callable
from itertools import chain

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import Failure, NodeStatusUpdate, Packed
from perdure_workflows.interpreter.error_policy import COMPOSITE_KINDS, should_pause
from perdure_workflows.interpreter.node_context import NodeContext
from perdure_workflows.runtime.activity_invoker import allocate_sequence_number
from perdure_workflows.runtime.errors import ExecutionFailed
from perdure_workflows.state import AttemptState, NodeOutcome, PausedStep, RunState


async def run_pausable_node(context: NodeContext, operation: Callable[[], Awaitable[NodeOutcome]]) -> NodeOutcome:
    """Return the outcome of `operation`. If its failure pauses the run, retry it after `resume` or apply `skip`."""
    gate = context.run.pause_gate
    path = context.path
    while True:
        if not gate.has_step(path):
            try:
                return await operation()
            except ExecutionFailed as error:
                if error.failure.node is not None or not should_pause(context, error.failure):
                    raise
                await pause_at_failure(context, path, context.node.type, error.failure)
        step = await gate.wait_for_release(path, context.token)
        if step.output is not None:
            extra: ops.SkipExtra = {"output": step.output, "error": step.failure.to_node_error(path)}
            # It has no token, so that the skip is recorded while other failed steps keep the run paused.
            step_input = context.create_step_input(ops.SKIP.create_call(extra), values={})
            result = await context.run.invoker.execute_local_step(context.node, step_input)
            gate.remove_step(path)
            return NodeOutcome(value=result.output)
        gate.remove_step(path)
        await _prepare_retry(context, step)


async def run_pausable_item_outputs(
    context: NodeContext, item_path: str, save_outputs: Callable[[Packed | None], Awaitable[None]]
) -> None:
    """Call `save_outputs` for a map item until it succeeds. Its argument is None, or the outputs of a `skip`."""
    gate = context.run.pause_gate
    while True:
        output = None
        if gate.has_step(item_path):
            step = await gate.wait_for_release(item_path, context.token)
            output = step.output
        try:
            await save_outputs(output)
        except ExecutionFailed as error:
            gate.remove_step(item_path)
            if not should_pause(context, error.failure):
                raise ExecutionFailed(error.failure.model_copy(update={"node": context.path})) from None
            await pause_at_failure(context, item_path, "item", error.failure)
        else:
            gate.remove_step(item_path)
            return


async def pause_at_failure(context: NodeContext, path: str, node_type: str, failure: Failure) -> None:
    """Pause the run, and record the node or map item at `path` as failed. Nothing inside it is cancelled."""
    run = context.run
    run.pause_gate.pause_at_step(path, failure.model_copy(update={"node": path}))
    run.start_status_reporter()
    update = NodeStatusUpdate(path=path, type=node_type, status="failed", error=failure.to_node_error(path))
    await run.invoker.record_progress(nodes=[update])


def adopt_edited_flow(state: RunState, snapshot: str) -> None:
    """Move a paused run to the flow `snapshot`, and discard what was derived from the old one for unstarted work."""
    state.info.snapshot = snapshot
    state.pause.is_reported = True  # The next report stores the snapshot.
    for frame in chain.from_iterable(frame.iter_subtree() for frame in state.body.frames.values()):
        frame.work.deadline = None
        if frame.work.candidate:
            frame.resumed_seq = allocate_sequence_number(state)
        _restart_model_selection(frame.work)
        if frame.work == AttemptState() and frame.memo.keys() <= {ops.WHEN.name, ops.NODE_REUSE.name}:
            frame.memo.clear()


async def _prepare_retry(context: NodeContext, step: PausedStep) -> None:
    """Reset what the failure has left in the node's frame. Its finished items, passes and turns are kept."""
    frame = context.frame
    attempt = frame.work
    frame.resume_count += 1
    frame.resumed_seq = allocate_sequence_number(context.run.state)
    has_begun_body = context.node.kind in COMPOSITE_KINDS and bool(attempt.memo)
    if step.snapshot != context.run.state.info.snapshot and not has_begun_body:
        frame.memo.clear()  # The condition and the arguments that a person approved may have been edited.
    context.run.approvals.discard_unsettled_requests(frame)
    if context.node.kind not in COMPOSITE_KINDS:
        frame.attempts = step.failure.attempts
    _restart_model_selection(attempt)
    if has_begun_body or attempt.count:
        update = NodeStatusUpdate(path=context.path, type=context.node.type, status="running")
        await context.run.invoker.record_progress(nodes=[update])


def _restart_model_selection(attempt: AttemptState) -> None:
    """Make a model node use its first model again, and its present prompt if it has had only invalid responses."""
    attempt.candidate = 0
    if attempt.has_only_corrections:
        attempt.carry = None
