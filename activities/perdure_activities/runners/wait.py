"""What is specific to the request of a `wait` node. `approval` has the ops."""

from typing import Any

from perdure_activities.runtime.step import Step
from perdure_flow.definition.approval_answers import validate_event
from perdure_flow.definition.base import Schema
from perdure_flow.errors import StepError
from perdure_flow.nodes import Wait


async def commit_wait_request(step: Step, request_id: str, expires_at: float | None) -> bool:
    """Commit the step's writes, which open the request, and return whether an early event has answered it."""
    writes = [*step.packer.build_writes(), *step.writes]
    has_event = await step.store.callbacks.open_request(step.run.id, step.path, request_id, expires_at, writes)
    step.packer.mark_committed()
    step.writes.clear()
    return has_event


async def load_event_outputs(step: Step, request_id: str, schema: Schema | None) -> dict[str, Any] | None:
    """Return the outputs for the wait's event. If that is no longer valid, open the request again and return None.

    Since the event was accepted, the flow's `schema` may have been edited, or the event's URL replaced.
    """
    store = step.store
    callback = await store.callbacks.get(step.run.id, step.path)
    if callback is None or callback.event is None:
        reason: str | None = "its callback URL has been replaced"
    else:
        event = await store.blobs.unpack(store.database.decode_json(callback.event))
        reason = validate_event(schema, event["data"])
        if reason is None:
            return {"data": event["data"], "timed_out": False}
    step.emit("progress", text=f"an earlier event was discarded: {reason}")
    await store.callbacks.discard_event(step.run.id, step.path, request_id, callback.event if callback else None)
    return None


def build_timeout_outputs(node: Wait) -> dict[str, Any]:
    """Return the outputs of a wait that has reached its timeout. Raise StepError if that fails the node."""
    if node.on_timeout == "fail":
        raise StepError("timeout", "no event arrived before the timeout", retryable=True)
    return {"data": None, "timed_out": True}
