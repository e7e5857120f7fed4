"""Executing the nodes that consist of one step or one wait."""

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import Packed
from perdure_workflows.interpreter.node_context import NodeContext
from perdure_workflows.interpreter.remote_steps import run_remote_step
from perdure_workflows.runtime.errors import ExecutionCancelled


async def run_pure_node(context: NodeContext) -> Packed:
    result = await context.run_local_step(ops.RUN.create_call({}))
    return result.output


async def run_side_effect_node(context: NodeContext) -> Packed:
    try:
        result = await run_remote_step(context, {})
    except ExecutionCancelled:
        if context.node.undo is None:
            raise
        # The side effect may have finished on a worker that died before reporting it, and must then be undone.
        step_input = context.create_step_input(ops.RECALL.create_call({}), values={})
        result = await context.run.invoker.execute_local_step(context.node, step_input)
        if result.control is not None:
            raise
    return result.output


async def run_approval_node(context: NodeContext) -> Packed:
    result = await context.run.approvals.request_approval(context, "answer", {"kind": "approval"})
    return result.output


async def run_wait_node(context: NodeContext) -> Packed:
    result = await context.run.approvals.request_approval(context, "event", {"kind": "wait"})
    return result.output


async def run_sleep_node(context: NodeContext) -> Packed:
    begin_result = await context.run_memoized_step(ops.SLEEP_BEGIN, context.frame.work.memo)
    seconds = ops.SLEEP_BEGIN.get_control(begin_result)["seconds"]
    async with context.hold_slot():
        await context.delay_until(context.ensure_deadline(f"sleep {context.frame.attempts}", seconds))
    result = await context.run_local_step(ops.SLEEP_CLOSE.create_call({}), values={})
    return result.output
