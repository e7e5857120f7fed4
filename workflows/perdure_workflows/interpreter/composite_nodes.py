"""Executing loops and subflows, and one iteration of any body."""

from collections import ChainMap

from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import VALUE_KEY, Packed, PackedValues
from perdure_flow.contracts.plan import PlannedBody
from perdure_workflows.interpreter.body_executor import execute_body
from perdure_workflows.interpreter.node_context import NodeContext, OutcomeScope, select_values
from perdure_workflows.state import BodyState, NodeOutcome


async def run_loop_node(context: NodeContext) -> Packed:
    attempt = context.frame.work
    begin_result = await context.run_memoized_step(ops.LOOP_BEGIN, attempt.memo)
    control = ops.LOOP_BEGIN.get_control(begin_result)
    while True:
        loop_state = begin_result.output if attempt.carry is None else attempt.carry
        values = await run_iteration(context, attempt.count, {**control.get("vars", {}), "state": loop_state})
        extra: ops.LoopEndPassExtra = {"state": loop_state, "count": attempt.count + 1, "max": control["max"]}
        result = await context.run_local_step(ops.LOOP_END_PASS.create_call(extra), values=values)
        if result.control is None:
            return result.output
        del attempt.bodies[attempt.count]
        attempt.carry = result.output
        attempt.count += 1


async def run_subflow_node(context: NodeContext) -> Packed:
    begin_result = await context.run_memoized_step(ops.SUBFLOW_BEGIN, context.frame.work.memo)
    body = context.run.plan.subflows[context.node.subflow or ""]
    scope = ChainMap({"inputs": NodeOutcome(value=begin_result.output)})
    values = await _run_nested_body(context, body, 0, f"{context.child_path_prefix}.", scope)
    result = await context.run_local_step(ops.SUBFLOW_CLOSE.create_call({}), values=values)
    return result.output


async def run_iteration(context: NodeContext, index: int, variables: dict[str, Packed]) -> PackedValues:
    """Run one map item or loop pass, with `variables` and `index` added to its scope."""
    assert context.node.body is not None
    variables = {**variables, "index": {VALUE_KEY: index}}
    scope = context.scope.new_child({name: NodeOutcome(value=value) for name, value in variables.items()})
    return await _run_nested_body(context, context.node.body, index, f"{context.child_path_prefix}[{index}].", scope)


async def _run_nested_body(
    context: NodeContext, body: PlannedBody, index: int, path_prefix: str, outer_scope: OutcomeScope
) -> PackedValues:
    """Run `body`, and return the values that its outputs read."""
    state = context.frame.work.bodies.setdefault(index, BodyState())
    scope = await execute_body(context.run, body, state, path_prefix, outer_scope, context.token, context)
    return select_values(scope, body.uses)
