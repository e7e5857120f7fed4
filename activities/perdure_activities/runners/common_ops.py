"""The ops of any node: its condition, its outputs after a failure or a skip, and its result after a stop."""

from perdure_activities.runtime.dispatch import OpHandler
from perdure_activities.runtime.step import Step
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import StepResult
from perdure_flow.definition.node import Node, OnError


async def evaluate_condition(node: Node, step: Step) -> StepResult:
    if node.when is None or step.scope.evaluate_condition(node.when):
        return ops.WHEN.create_result({})
    step.writes.append(step.create_status_write("skipped", attempts=0))
    step.emit("node_finished", data={"status": "skipped"})
    return StepResult()


async def render_error_outputs(node: Node, step: Step) -> StepResult:
    """Render the outputs in `on_error`. The node's other outputs are null."""
    assert isinstance(node.on_error, OnError)
    error = ops.RECOVER.get_extra(step.input)["error"]
    error_scope = step.scope.with_names(**{step.site.name: {"error": error}})
    outputs = error_scope.render(node.on_error.output)
    null_outputs = {name: None for name in node.get_output_schemas(step.site) if name != "*"}
    output = step.packer.pack({**null_outputs, **outputs, "error": error})
    step.writes.append(step.create_status_write("failed", output=output, error=error, attempts=error["attempts"]))
    return StepResult(output=output)


async def record_skip(node: Node, step: Step) -> StepResult:
    """Give the failed node the outputs that a person chose. Its record keeps the error."""
    extra = ops.SKIP.get_extra(step.input)
    output = {**extra["output"], "error": None}
    error = extra["error"]
    step.writes.append(step.create_status_write("skipped", output=output, error=error, attempts=error["attempts"]))
    step.emit("node_finished", data={"status": "skipped"})
    return StepResult(output=output)


async def load_recorded_result(node: Node, step: Step) -> StepResult:
    """Return the result of a stopped side effect if it has one, and save its undo if it was claimed."""
    await step.store.journal.load_call_state(step.call)
    recorded_result = (step.call.result or {}).get("done")
    if step.call.claims:
        step.writes += step.create_undo_writes()
    return ops.RECALL.create_result({}) if recorded_result is None else StepResult(**recorded_result)


OP_HANDLERS: dict[str, OpHandler] = {
    ops.WHEN.name: evaluate_condition,
    ops.RECOVER.name: render_error_outputs,
    ops.SKIP.name: record_skip,
    ops.RECALL.name: load_recorded_result,
}
