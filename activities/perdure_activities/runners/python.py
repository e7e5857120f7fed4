"""The runner of the `python` node."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from perdure_activities.runtime.step import Step
from perdure_activities.tools.functions.change_detection import CodeChange
from perdure_activities.tools.functions.change_errors import build_change_write, is_change_during_run
from perdure_activities.tools.functions.executor import call_function
from perdure_activities.tools.functions.step_functions import use_run_code
from perdure_flow.errors import StepError
from perdure_flow.nodes import Python


async def run(node: Python, step: Step) -> dict[str, Any]:
    arguments = step.field("args")
    if not isinstance(arguments, dict):
        raise StepError("invalid_input", "`args` must be an object")
    changes: list[CodeChange] = []
    async with use_run_code(step, node.call) as code:
        value = await call_function(
            node.call,
            arguments,
            flow_directory=step.folder,
            code=code,
            idempotency_key=step.idempotency_key,
            suspend_timeout=lambda: _wait_for_process(step),
            changes=changes,
        )
    if code is not None and changes and await is_change_during_run(changes[0], code, step.store, step.run):
        step.writes.append(build_change_write(changes[0], step.store, step.run, step.call.rank))
    return {"value": value}


@contextmanager
def _wait_for_process(step: Step) -> Iterator[None]:
    """Suspend the step's timeout while the call is queued, and prevent a cancelled call from starting."""
    try:
        with step.suspend_timeout():
            yield
    except asyncio.CancelledError:
        # If it were reported as a timeout, the cancellation would make the step uncertain.
        if not step.is_stopped:
            raise
    if step.is_stopped:
        raise StepError("cancelled", f"step {step.path!r} was cancelled before its function started")
