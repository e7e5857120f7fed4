"""The runner of the `fail` node."""

from typing import Never

from perdure_activities.runtime.step import Step
from perdure_flow.errors import StepError
from perdure_flow.nodes import Fail


async def run(node: Fail, step: Step) -> Never:
    raise StepError(node.error_type, step.text("message") or f"the node {step.path} failed on purpose")
