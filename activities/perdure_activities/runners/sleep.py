"""The runner of the `sleep` node. The workflow does the waiting."""

import time
from typing import Any

from perdure_activities.runtime.dispatch import OpHandler
from perdure_activities.runtime.step import Step
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import StepResult
from perdure_flow.definition.base import MAX_SECONDS
from perdure_flow.errors import StepError
from perdure_flow.nodes.control import Sleep, parse_aware_timestamp


async def begin_sleep(node: Sleep, step: Step) -> StepResult:
    try:
        until = step.text("until")
        if until is None:
            seconds = float(step.field("seconds"))
        else:
            seconds = max(parse_aware_timestamp(until).timestamp() - time.time(), 0)
    except (TypeError, ValueError) as error:
        raise StepError("invalid_input", str(error) if node.until else "`seconds` is not a number") from None
    if not 0 <= seconds <= MAX_SECONDS:
        raise StepError("invalid_input", f"a sleep must last from 0 seconds to ten years, not {seconds:g} seconds")
    return ops.SLEEP_BEGIN.create_result({"seconds": seconds})


async def end_sleep(node: Sleep, step: Step) -> dict[str, Any]:
    return {}


OP_HANDLERS: dict[str, OpHandler] = {ops.SLEEP_BEGIN.name: begin_sleep, ops.SLEEP_CLOSE.name: end_sleep}
