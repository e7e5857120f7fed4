"""The runner of the `set` node."""

from typing import Any

from perdure_activities.runtime.step import Step
from perdure_flow.nodes import Set


async def run(node: Set, step: Step) -> dict[str, Any]:
    return {"value": step.field("value")}
