"""The runner of the `loop` node."""

from typing import Any

from perdure_activities.runners.map import pack_body_variables
from perdure_activities.runtime.dispatch import OpHandler
from perdure_activities.runtime.step import Step
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import StepResult
from perdure_flow.errors import StepError
from perdure_flow.nodes.control import DEFAULT_MAX_ITERATIONS, MAX_ITERATIONS, Loop
from perdure_flow.truncation import truncate_for_message


async def begin_loop(node: Loop, step: Step) -> StepResult:
    max_passes = DEFAULT_MAX_ITERATIONS if node.max is None else step.field("max")
    if type(max_passes) is not int or not 1 <= max_passes <= MAX_ITERATIONS:
        message = f"`max` must be an integer from 1 to {MAX_ITERATIONS:,}, not {truncate_for_message(max_passes)}"
        raise StepError("invalid_input", message)
    state = {**dict.fromkeys(node.outputs), **step.field("state")}
    output = step.packer.pack(state)
    return ops.LOOP_BEGIN.create_result({"max": max_passes, "vars": pack_body_variables(step)}, output)


async def end_pass(node: Loop, step: Step) -> dict[str, Any] | StepResult:
    """Update the loop's state from the body's outputs, and either finish the loop or request another pass."""
    extra = ops.LOOP_END_PASS.get_extra(step.input)
    previous_state = await step.store.blobs.unpack(extra["state"])
    state = {**previous_state, **step.base_scope.render(node.outputs)}
    pass_count = extra["count"]
    if node.until is None or not step.base_scope.with_names(state=state).evaluate_condition(node.until):
        # An integer `max` is read from the node, because `resume --flow` may have raised it.
        if pass_count < (extra["max"] if isinstance(node.max, str) else node.max or DEFAULT_MAX_ITERATIONS):
            return ops.LOOP_END_PASS.create_result({}, step.packer.pack(state))
        if node.until is not None and node.on_max == "fail":
            raise StepError("limit", f"`until` was still false after {pass_count:,} passes")
    return {"state": state, "count": pass_count}


OP_HANDLERS: dict[str, OpHandler] = {ops.LOOP_BEGIN.name: begin_loop, ops.LOOP_END_PASS.name: end_pass}
