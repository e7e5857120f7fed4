"""The ops of requests. The `approval` and `wait` nodes consist of them, and any node may need an approval."""

import time
from typing import Any

from temporalio import activity

from perdure_activities.runners.approval_body import build_request_body, render_request_timers
from perdure_activities.runners.wait import build_timeout_outputs, commit_wait_request, load_event_outputs
from perdure_activities.runtime.dispatch import OpHandler
from perdure_activities.runtime.step import Step
from perdure_flow.contracts import ops
from perdure_flow.contracts.payloads import ApprovalAnswer, StepResult
from perdure_flow.definition.answer_details import describe_answer
from perdure_flow.definition.approval_answers import get_changed_arguments, validate_answer
from perdure_flow.definition.node import Node
from perdure_flow.errors import StepError
from perdure_flow.json_values import is_json_equal
from perdure_flow.nodes import Approval, Wait
from perdure_store.repositories.actions import format_answer_key
from perdure_store.repositories.callbacks import EVENT_ANSWER

_MIN_TIMEOUT_SECONDS = 0.001
"""The remaining time of an expired request, since 0 would mean no timeout."""
_MILLISECONDS_PER_SECOND = 1000
_NANOSECONDS_PER_SECOND = 1e9
_REJECTED_REPEAT_MESSAGE = "the step was interrupted and may have taken effect, and a person rejected running it again"


async def open_request(node: Node, step: Step) -> StepResult:
    """Save the request and mark the node as waiting, or return the answer that the store already has."""
    extra = ops.ASK.get_extra(step.input)
    request_id = extra["request"]
    kind = extra["kind"]
    if kind == node.kind:
        step.mark_started()
    timeout_seconds, reminder_interval = render_request_timers(node, step, kind)
    body = build_request_body(node, step, extra)
    requests = step.store.approval_requests
    stored_request = await requests.get(step.run.id, request_id)
    # A worker may have opened the request and been lost before the workflow recorded that. The timeout runs from then.
    opened_at = time.time() if stored_request is None else stored_request.created
    expires_at = opened_at + timeout_seconds if timeout_seconds else None
    if stored_request is not None and expires_at is not None:
        timeout_seconds = max(expires_at - time.time(), _MIN_TIMEOUT_SECONDS)
    control: ops.AskControl = {"request": request_id, "timeout": timeout_seconds}
    if reminder_interval:
        control["reminder_interval"] = body["reminder_interval"] = reminder_interval
    if stored_request is not None:
        if stored_request.answer is not None:  # The answer's signal found no open request.
            control["answer"] = step.store.database.decode_json(stored_request.answer)
            return ops.ASK.create_result(control)
        step.writes.append(requests.build_status_write(step.run.id, request_id, "open", None))
    body |= {"kind": kind, "ref": step.input.ref, "expires": expires_at}
    step.writes.append(requests.build_insert_write(step.run.id, request_id, step.path, step.packer.pack(body)))
    step.writes.append(step.create_status_write("waiting"))
    if kind != "wait":
        step.writes += await step.services.notifier.build_waiting_writes(step, request_id)
    step.needs_durable_commit = True
    step.emit("request", data={"id": request_id, "kind": kind, "tool": body.get("tool")})
    if kind == "wait" and await commit_wait_request(step, request_id, expires_at):
        control["answer"] = EVENT_ANSWER
    return ops.ASK.create_result(control)


async def send_reminder(node: Node, step: Step) -> StepResult:
    """Emit a reminder, unless the store has an answer that has not reached the workflow."""
    extra = ops.REMIND.get_extra(step.input)
    request = await step.store.approval_requests.get(step.run.id, extra["request"])
    if request is not None and request.status == "open":
        step.emit("reminder", data={"id": request.id, "seconds": round(time.time() - request.created, 3)})
        number = round(extra["time"] * _MILLISECONDS_PER_SECOND)
        step.writes += await step.services.notifier.build_reminder_writes(step, number, extra["interval"], request.id)
    return StepResult()


async def settle_request(node: Node, step: Step) -> dict[str, Any] | StepResult:
    """Close the request and apply its first valid answer. An invalid answer leaves the request open."""
    store = step.store
    extra = ops.SETTLE.get_extra(step.input)
    request_id = extra["request"]
    answer = ApprovalAnswer(**extra["answer"])
    stored_request = await store.approval_requests.get(step.run.id, request_id)
    assert stored_request is not None
    body = await store.blobs.unpack(store.database.decode_json(stored_request.body))
    if stored_request.answer is None:  # The answer came from a timer or a direct signal, so no client validated it.
        if not answer.expired and await _is_answer_late(request_id, stored_request.created, body["expires"]):
            answer = ApprovalAnswer(approved=False, expired=True)
        if validation_error := validate_answer(body, answer, node):
            step.emit("progress", text=f"the answer to request {request_id} was ignored: {validation_error}")
            return ops.SETTLE.create_result({"invalid": validation_error})
        action_writes = []
        if not answer.expired:
            kind, details = describe_answer(request_id, body, answer)
            action_writes = await store.actions.build_direct_signal_writes(
                step.run.id, kind, step.path, key=format_answer_key(request_id), details=details
            )
        stored_request = await store.approval_requests.record_answer(
            step.run.id, request_id, answer.model_dump(exclude_defaults=True), action_writes
        )
    # The stored answer takes precedence, because a client has told a person that it was accepted.
    first_answer = store.database.decode_json(stored_request.answer) or answer.model_dump(exclude_defaults=True)
    answer = ApprovalAnswer(**first_answer)
    event_outputs = None
    if body["kind"] == "wait" and not answer.expired:
        event_outputs = await load_event_outputs(step, request_id, body["schema"])
        if event_outputs is None:
            return ops.SETTLE.create_result({"invalid": "the event was discarded"})
    details = {"id": request_id, "kind": body["kind"], "approved": answer.approved, "expired": answer.expired}
    step.emit("answered", data=details)
    close_write = store.approval_requests.build_status_write(step.run.id, request_id, "closed", first_answer)
    await store.database.write([close_write])
    if body["kind"] == "wait" and isinstance(node, Wait):
        return event_outputs or build_timeout_outputs(node)
    actor = await store.actions.find_actor(step.run.id, format_answer_key(request_id))
    return _apply_answer(node, step, body, answer, actor)


async def _is_answer_late(request_id: str, opened_at: float, expires_at: float | None) -> bool:
    """Return whether the first signal that answers the request was sent after `expires_at`.

    Without a worker, the signal and the timer reach the workflow together, and only its history has their order.
    """
    if expires_at is None or time.time() <= expires_at:
        return False
    client = activity.client()
    info = activity.info()
    handle = client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
    signal_times = []
    async for event in handle.fetch_history_events():
        signal = event.workflow_execution_signaled_event_attributes
        sent_at = event.event_time.ToNanoseconds() / _NANOSECONDS_PER_SECOND
        if signal.signal_name in ("approve", "reject") and sent_at > opened_at:
            arguments = await client.data_converter.decode(signal.input.payloads)
            signal_input = arguments[0] if arguments else None
            target_id = signal_input.get("request") if isinstance(signal_input, dict) else signal_input
            if not target_id or str(target_id) == request_id:
                signal_times.append(sent_at)
    return min(signal_times, default=time.time()) > expires_at


def _apply_answer(
    node: Node, step: Step, body: dict[str, Any], answer: ApprovalAnswer, actor: str | None
) -> dict[str, Any] | StepResult:
    """Return an `approval` node's outputs, or the control for any other request. A rejection raises StepError."""
    kind = body["kind"]
    if kind == "undo":
        step.writes.append(step.create_status_write("running" if answer.approved else "skipped"))
        return ops.SETTLE.create_result({"output": step.packer.pack(answer.data or {})} if answer.approved else {})
    if kind == "approval" and isinstance(node, Approval):
        if not answer.approved and node.on_reject != "continue":
            raise _create_rejection_error(kind, answer)
        comment = "nobody answered in time" if answer.expired else answer.comment
        data = answer.data if answer.approved else None
        return {"approved": answer.approved, "data": data, "comment": comment, "actor": actor}
    if not answer.approved:
        raise _create_rejection_error(kind, answer)
    step.writes.append(step.create_status_write("running"))
    if kind == "tool" and answer.arguments is not None and not is_json_equal(answer.arguments, body["arguments"]):
        return ops.SETTLE.create_result({"args": step.packer.pack_value(answer.arguments)})
    if kind == "node" and (edits := get_changed_arguments(body["arguments"], answer.arguments)):
        return ops.SETTLE.create_result({"edits": step.packer.pack(edits)})
    return ops.SETTLE.create_result({})


def _create_rejection_error(kind: ops.RequestKind, answer: ApprovalAnswer) -> StepError:
    if answer.expired:
        return StepError("timeout", "nobody answered the request in time")
    message = _REJECTED_REPEAT_MESSAGE if kind == "uncertain" else "a person rejected it"
    return StepError("rejected", f"{message}: {answer.comment}" if answer.comment else message)


OP_HANDLERS: dict[str, OpHandler] = {
    ops.ASK.name: open_request,
    ops.REMIND.name: send_reminder,
    ops.SETTLE.name: settle_request,
}
