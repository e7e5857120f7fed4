"""The runner of the `flow` node, which runs a subflow."""

from typing import Any

from perdure_activities.runtime.dispatch import OpHandler
from perdure_activities.runtime.step import Step
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import StepResult
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.inputs import ValidatedInputs
from perdure_flow.errors import StepError
from perdure_flow.nodes import Subflow
from perdure_flow.schemas.validation import format_validation_errors


async def validate_inputs(node: Subflow, step: Step) -> StepResult:
    flow = _get_subflow(node, step)
    # A null stands for a skipped node or an absent property, so an optional input then takes its default.
    values = {
        name: value
        for name, value in step.field("inputs").items()
        if value is not None or "default" not in flow.inputs[name]
    }
    inputs = await ValidatedInputs.validate_async(
        flow.inputs, values, flow_directory=flow.directory, base_directory=None, is_external=False
    )
    if inputs.errors:
        message = f"invalid inputs for {node.file}: {format_validation_errors(iter(inputs.errors))}"
        raise StepError("limit" if inputs.exceeded_limit else "invalid_input", message)
    for content in inputs.files.values():
        step.packer.add_bytes(content)
    return ops.SUBFLOW_BEGIN.create_result({}, step.packer.pack(inputs.values))


async def render_outputs(node: Subflow, step: Step) -> dict[str, Any]:
    outputs: dict[str, Any] = step.base_scope.render(_get_subflow(node, step).outputs)
    return outputs


def _get_subflow(node: Subflow, step: Step) -> Flow:
    return step.site.program.modules[step.site.module.get_subflow_key(node.file)].flow


OP_HANDLERS: dict[str, OpHandler] = {ops.SUBFLOW_BEGIN.name: validate_inputs, ops.SUBFLOW_CLOSE.name: render_outputs}
