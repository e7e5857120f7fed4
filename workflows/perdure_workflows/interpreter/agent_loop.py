"""Executing a model node: its turns, the tool calls between them, and its fallback models."""

from collections import ChainMap

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import Packed, ToolInvocation
from perdure_workflows.interpreter.node_context import NodeContext
from perdure_workflows.interpreter.remote_steps import run_remote_step
from perdure_workflows.runtime.cancellation import CancellationToken
from perdure_workflows.runtime.errors import ExecutionFailed
from perdure_workflows.runtime.task_group import TaskGroup
from perdure_workflows.state import AttemptState, NodeFrame, NodeOutcome


async def run_agent_loop(context: NodeContext) -> Packed:
    """Run turns until one returns the node's outputs.

    Every other turn returns the conversation state for the next turn, and the tools to call before it.
    """
    attempt = context.frame.work
    while True:
        if attempt.calls:
            await _run_tool_calls(context)
        try:
            result = await run_remote_step(context, _build_turn_extra(attempt), _format_turn_key(attempt))
        except ExecutionFailed as error:
            if not error.failure.fallback:
                raise
            attempt.candidate += 1
            context.frame.attempts = error.failure.attempts
            continue
        if result.control is None:
            return result.output
        control = ops.RUN.get_control(result)
        context.frame.attempts = control.get("attempts", 0)
        attempt.calls = [None if call is None else ToolInvocation(**call) for call in control.get("calls", [])]
        attempt.has_only_corrections = not attempt.calls and (attempt.count == 0 or attempt.has_only_corrections)
        attempt.carry = result.output
        attempt.results = {}
        attempt.count += 1


def _build_turn_extra(attempt: AttemptState) -> ops.RunExtra:
    extra: ops.RunExtra = {}
    if attempt.candidate:
        extra["candidate"] = attempt.candidate
    if attempt.carry is not None:
        extra["carry"] = attempt.carry
        extra["results"] = [attempt.results.get(index) for index in range(len(attempt.calls))]
    return extra


def _format_turn_key(attempt: AttemptState) -> str:
    """Return `StepInput.turn`: empty for the first call, `2` for turn 2, and `2.1` for its first fallback model."""
    if attempt.candidate:
        return f"{attempt.count}.{attempt.candidate}"
    return str(attempt.count or "")


async def _run_tool_calls(context: NodeContext) -> None:
    """Concurrently run the valid tool calls of the last turn that have no result yet."""
    attempt = context.frame.work
    with context.token.create_child() as token:
        tasks = TaskGroup(token, attempt)
        for index, invocation in enumerate(attempt.calls):
            if invocation is not None and index not in attempt.results:
                tasks.start_task(_run_tool_call(context, index, invocation, token))
        await tasks.wait_for_all()


async def _run_tool_call(
    context: NodeContext, index: int, invocation: ToolInvocation, token: CancellationToken
) -> None:
    attempt = context.frame.work
    variables = {name: NodeOutcome(value=value) for name, value in invocation.values.items()}
    scope = ChainMap({"inputs": context.scope["inputs"], **variables})
    tool_context = NodeContext(
        run=context.run,
        node=context.run.plan.tools[invocation.ref],
        name=invocation.name,
        path=f"{context.path}[{attempt.count}:{index}].{invocation.name}",
        scope=scope,
        frame=attempt.frames.setdefault(index, NodeFrame()),
        token=token,
        tool_invocation=invocation,
    ).set_parent(context)
    outcome = await context.run.execute_node(tool_context)
    tool_result: ops.ToolResult = {"status": outcome.status, "output": outcome.value}
    if scope["args"] is not variables["args"]:  # A person edited them.
        tool_result["args"] = scope["args"].value
    attempt.results[index] = tool_result
    del attempt.frames[index]
