"""Applies a trigger's `when`, `id` and `inputs` to a verified request."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from perdure.executions.inputs import validate_inputs
from perdure.triggers.keys import TriggerKey
from perdure.webhooks.endpoints import Endpoint
from perdure.webhooks.requests import WebhookRequest
from perdure.webhooks.schemes import Acknowledgement
from perdure_activities.runtime.scope import TemplateScope
from perdure_flow.conversation.messages import is_file
from perdure_flow.definition.inputs import ValidatedInputs
from perdure_flow.errors import Fault, FlowError, StepError
from perdure_flow.isolation.computation import run_suspendable
from perdure_flow.truncation import MAX_IDENTIFIER_LENGTH, truncate_for_message

_MAX_REASON_LENGTH = 2000
_KEY_LENGTH = 32


@dataclass(frozen=True)
class Evaluation:
    status: Literal["pending", "filtered", "invalid", "handshake"]
    event_id: str | None
    reason: str | None = None
    inputs: ValidatedInputs | None = None
    """The inputs of the run, if the status is pending."""
    handshake_response: Acknowledgement | None = None

    @property
    def short_event_id(self) -> str | None:
        return self.event_id and truncate_for_message(self.event_id, MAX_IDENTIFIER_LENGTH)

    def compute_key(self, trigger_key: TriggerKey, request: WebhookRequest) -> str | None:
        """Return the digest that the request's duplicates have too, or None if it cannot have any.

        Only a request that starts a run claims its event id. A filtered or invalid one must not suppress a later one
        with that id, so its key also covers its status and its body.
        """
        if self.event_id is None:
            return None
        parts = [str(trigger_key), self.event_id]
        if self.status != "pending":
            parts += [self.status, request.content_digest]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:_KEY_LENGTH]


async def evaluate_request(endpoint: Endpoint, request: WebhookRequest) -> Evaluation:
    """Return the outcome of `request`. Its text is only ever a value in the trigger's templates."""
    return await run_suspendable(_evaluate_request(endpoint, request))


async def _evaluate_request(endpoint: Endpoint, request: WebhookRequest) -> Evaluation:
    trigger = endpoint.trigger
    scheme = endpoint.scheme
    try:
        body = request.parse_body(has_payload_field=scheme.has_payload_field)
    except ValueError as error:
        return Evaluation("invalid", scheme.get_event_id(request, None), str(error))
    event_id = scheme.get_event_id(request, body)
    if response := scheme.answer_handshake(request, body):
        return Evaluation("handshake", event_id, handshake_response=response)
    scope = TemplateScope({"body": body, "headers": request.headers, "query": request.query}, optional_keys=())
    field_name = "when"
    try:
        if trigger.when is not None and not scope.evaluate_condition(trigger.when):
            return Evaluation("filtered", event_id, "`when` is false")
        field_name = "id"
        if trigger.id is not None:
            event_id = _format_event_id(scope.render(trigger.id))
        values = {}
        for name, source in trigger.inputs.items():
            field_name = f"inputs.{name}"
            values[name] = scope.render(source)
        return Evaluation("pending", event_id, inputs=await _validate_inputs(endpoint, values))
    except StepError as error:
        reason = f"{field_name}: {error.message}"
    except FlowError as error:
        reason = str(error)
    return Evaluation("invalid", event_id, truncate_for_message(reason, _MAX_REASON_LENGTH))


def _format_event_id(value: Any) -> str:
    """Return `value` as text, so that 7 and "7" are one id. Raises StepError if unrelated events would share it."""
    if value is None or isinstance(value, bool) or value in ([], {}) or not str(value).strip():
        raise StepError("template", f"the value is {json.dumps(value)}, which cannot identify an event")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


async def _validate_inputs(endpoint: Endpoint, values: Mapping[str, Any]) -> ValidatedInputs:
    """Raise FlowError unless `values` fit the flow, and each file's content is in the request."""
    for name, value in values.items():
        if reference := _find_reference(value):
            message = (
                f"contains {reference}, which a sender may not supply; select other fields, convert the value to text"
                " with `| tojson`, or send a file's content as a data URL"
            )
            raise FlowError([Fault(message, ("inputs", name))])
    return await validate_inputs(endpoint.compiled_flow.program.flow, values, base_directory=None)


def _find_reference(value: Any) -> str | None:
    """Describe an object in `value` that would make a model node read a stored file or fetch a URL, if there is one."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            if "sha256" in item and is_file(item):
                return "a file value"
            if "url" in item and item.get("type") == "url":
                return "a message part of the form {type: url, url}"
            pending += item.values()
    return None
