"""The policies that apply to every node: its condition, approval, retries, timeout and error handling."""

from collections.abc import Awaitable, Callable
from dataclasses import replace

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import Failure, NodeStatusUpdate, Packed
from perdure_flow.contracts.plan import NodeKind
from perdure_workflows.interpreter import agent_loop, composite_nodes, leaf_nodes, map_node
from perdure_workflows.interpreter.body_executor import evaluate_inline_condition
from perdure_workflows.interpreter.body_timeout import BodyTimeout
from perdure_workflows.interpreter.error_policy import can_retry_body
from perdure_workflows.interpreter.node_context import NodeContext, select_values
from perdure_workflows.interpreter.step_pauses import run_pausable_node
from perdure_workflows.runtime.errors import ExecutionCancelled, ExecutionFailed
from perdure_workflows.state import AttemptState, NodeOutcome

MAX_PATH_LENGTH = 2000
"""The only limit on recursion through tools that call models that call tools."""
_RETRY_DEADLINE_KEY = "retry"

NodeHandler = Callable[[NodeContext], Awaitable[Packed]]
_STEP_HANDLERS: dict[NodeKind, NodeHandler] = {
    "quick": leaf_nodes.run_pure_node,
    "effect": leaf_nodes.run_side_effect_node,
    "model": agent_loop.run_agent_loop,
    "approval": leaf_nodes.run_approval_node,
    "wait": leaf_nodes.run_wait_node,
}
"""The kinds of node whose activities apply their timeout and retries."""
_COMPOSITE_HANDLERS: dict[NodeKind, NodeHandler] = {
    "map": map_node.run_map_node,
    "loop": composite_nodes.run_loop_node,
    "flow": composite_nodes.run_subflow_node,
    "sleep": leaf_nodes.run_sleep_node,
}
"""The handlers of `error_policy.COMPOSITE_KINDS`."""


async def execute_node(context: NodeContext) -> NodeOutcome:
    """Execute a node whose dependencies have finished, and return its outcome.

    Raises ExecutionFailed if the node's failure interrupts the enclosing body.
    """
    frame = context.frame
    has_nested_work = context.node.kind not in _STEP_HANDLERS or (
        frame.work.count and not frame.work.has_only_corrections
    )
    if not has_nested_work and context.run.pause_gate.is_retried_on_edited_flow(context.path):
        frame.failure = None  # If its `on_error` failed, the edit may have corrected the node or removed that policy.
    if frame.failure is None:
        try:
            return await run_pausable_node(context, lambda: _run_node(context))
        except ExecutionFailed as error:
            frame.failure = error.failure.model_copy(update={"node": error.failure.node or context.path})
            await _record_failure(context, frame.failure)
    return await _apply_error_policy(context, frame.failure)


async def _run_node(context: NodeContext) -> NodeOutcome:
    if not await _evaluate_condition(context):
        return NodeOutcome(status="skipped")
    if (reused_outcome := await _find_reused_outcome(context)) is not None:
        return reused_outcome
    approved_context = await _obtain_approval(context)
    output = await _run_handler(approved_context)
    context.run.compensations.register_compensation(context, output)
    return NodeOutcome(value=output)


async def _evaluate_condition(context: NodeContext) -> bool:
    if len(context.path) > MAX_PATH_LENGTH:
        detail = f"the node path has {len(context.path):,} characters, and the maximum is {MAX_PATH_LENGTH:,}"
        raise ExecutionFailed(Failure(type="limit", message=f"tools and bodies are nested too deeply: {detail}"))
    if evaluate_inline_condition(context.node, context.scope):
        return True
    result = await context.run_memoized_step(ops.WHEN, context.frame.memo)
    return result.control is not None


async def _find_reused_outcome(context: NodeContext) -> NodeOutcome | None:
    """Return the node's outcome in an earlier run if that is still valid. It needs no approval, and is not undone."""
    if not context.run.state.info.has_origin or context.is_compensation:
        return None
    result = await context.run_memoized_step(ops.NODE_REUSE, context.frame.memo)
    if result.control is None:
        return None
    control = ops.NODE_REUSE.get_control(result)
    if "args" in control:
        context.scope["args"] = NodeOutcome(value=control["args"])
    return NodeOutcome(status=control["status"], value=result.output)


async def _obtain_approval(context: NodeContext) -> NodeContext:
    """Wait for approval if the node needs it, and return `context` with the approver's edits."""
    invocation = context.tool_invocation
    needs_approval = context.node.approve if invocation is None else invocation.approve
    if not needs_approval:
        return context
    values = select_values(context.scope, context.node.uses)
    if invocation is not None:
        values.update(invocation.values)
    question: ops.Question = {"kind": "node" if invocation is None else "tool"}
    result = await context.run.approvals.request_approval(context, "approve", question, values=values)
    control = ops.SETTLE.get_control(result)
    if "args" in control:
        context.scope["args"] = NodeOutcome(value=control["args"])
    return replace(context, edits=control.get("edits"))


async def _run_handler(context: NodeContext) -> Packed:
    kind = context.node.kind
    if kind in _STEP_HANDLERS:
        return await _STEP_HANDLERS[kind](context)
    return await _run_with_retries(context, _COMPOSITE_HANDLERS[kind])


async def _run_with_retries(context: NodeContext, handler: NodeHandler) -> Packed:
    """Run `handler` until it succeeds or has no retries left. A failed attempt is undone before the next."""
    frame = context.frame
    while True:
        if _RETRY_DEADLINE_KEY in frame.deadlines:
            await context.run.compensations.compensate_subtree(context.path, context.token)
            await context.delay_until(frame.deadlines[_RETRY_DEADLINE_KEY])
            del frame.deadlines[_RETRY_DEADLINE_KEY]
        try:
            return await _run_with_timeout(context, handler)
        except ExecutionFailed as error:
            if not can_retry_body(context, error.failure):
                attempt_count = frame.attempts + 1 if frame.attempts else error.failure.attempts
                raise ExecutionFailed(error.failure.model_copy(update={"attempts": attempt_count})) from None
            context.ensure_deadline(_RETRY_DEADLINE_KEY, context.node.compute_retry_delay(frame.attempts))
            frame.attempts += 1
            frame.work = AttemptState()
            result = await context.run.invoker.record_progress(sweep=context.path)
            context.run.compensations.add_pending_undos(result)


async def _run_with_timeout(context: NodeContext, handler: NodeHandler) -> Packed:
    if not context.node.timeout:
        return await handler(context)
    with context.token.create_child() as token, BodyTimeout(context, token) as timeout:
        try:
            return await handler(replace(context, token=token))
        except ExecutionCancelled:
            context.token.raise_if_cancelled()
            raise ExecutionFailed(timeout.failure) from None


async def _record_failure(context: NodeContext, failure: Failure) -> None:
    node_error = failure.to_node_error(context.path)
    update = NodeStatusUpdate(path=context.path, type=context.node.type, status="failed", error=node_error)
    result = await context.run.invoker.record_progress(nodes=[update], sweep=context.path)
    context.run.compensations.add_pending_undos(result)


async def _apply_error_policy(context: NodeContext, failure: Failure) -> NodeOutcome:
    """Apply the node's `on_error`. A tool's failure never interrupts, because it is reported to the model."""
    node = context.node
    policy = node.on_error if node.has_policy_for(failure.type) else None
    if policy not in ("output", "run") and context.tool_invocation is None:
        raise ExecutionFailed(failure)
    await context.run.compensations.compensate_subtree(context.path, context.token)
    node_error = failure.to_node_error(context.path)
    if policy != "output":
        return NodeOutcome(status="diverted", value={"error": node_error})

    async def render_error_outputs() -> NodeOutcome:
        result = await context.run_local_step(ops.RECOVER.create_call({"error": node_error}))
        return NodeOutcome(value=result.output)

    # The node's handler cannot handle its own failure.
    unhandled_context = replace(context, node=node.model_copy(update={"on_error": None, "retries": 0}))
    try:
        return await run_pausable_node(unhandled_context, render_error_outputs)
    except ExecutionFailed as error:
        raise ExecutionFailed(error.failure.model_copy(update={"node": context.path})) from None
