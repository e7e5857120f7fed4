"""Taking the response to a turn from an earlier run, instead of calling the model."""

from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from perdure_activities.models import ModelRequest, ModelResponse
from perdure_activities.reuse.digests import compute_model_digest
from perdure_activities.reuse.legacy import CONTEXT_DIGEST
from perdure_activities.reuse.paths import format_turn_path
from perdure_activities.runtime.step import Step
from perdure_flow.contracts import ops
from perdure_flow.conversation.messages import Message, get_message_text
from perdure_flow.models.config import ModelConfig


@dataclass(frozen=True)
class ReusedTurn:
    response: ModelResponse
    candidate_index: int
    """The index of the model that gave the response, among the node's model and its fallbacks."""


def get_turn_index(step: Step) -> int:
    return int(step.input.turn.partition(".")[0] or 0)


async def find_reusable_turn(
    step: Step, request: ModelRequest, configs: list[ModelConfig], context: list[Message]
) -> ReusedTurn | None:
    """Return the earlier response to `request`, from any of `configs`, and add the write that marks it as reused.

    The caller processes it like a new response, so the present tool policies and limits apply to it.
    """
    repository = step.store.reusable_steps
    # A later attempt at an enclosing body has another path, and so gets a new response.
    earlier_turn = await repository.get(step.run.id, format_turn_path(step.path, get_turn_index(step)))
    if earlier_turn is None:
        return None
    candidate_index = int(earlier_turn.source_key.partition("#")[2].partition(".")[2] or 0)
    if not ops.RUN.get_extra(step.input).get("candidate", 0) <= candidate_index < len(configs):
        return None
    digest = compute_model_digest(replace(request, config=configs[candidate_index]))
    is_unchanged = earlier_turn.snapshot == step.run.snapshot or earlier_turn.request_digest == digest
    if not is_unchanged and earlier_turn.request_digest != CONTEXT_DIGEST:
        return None
    result = step.store.database.decode_json(earlier_turn.output)["done"]
    output = await step.store.blobs.unpack(result["output"])
    earlier_context, messages = _split_conversation(output)
    response = _build_response(output, messages)
    if not is_unchanged and earlier_context != context:
        return None
    if response.finish_reason == "length" and not request.allows_truncated_text:
        return None
    step.call.request_digest = digest
    step.writes.append(repository.build_mark_reused_write(step.run.id, earlier_turn.path, step.run.snapshot))
    return ReusedTurn(response, candidate_index)


def _split_conversation(output: dict[str, Any]) -> tuple[list[Message], list[Message]]:
    """Return the conversation before a turn and the model's messages, from the turn's outputs or `AgentLoopState`."""
    context: list[Message] = output["context"]
    if output.get("corrections"):
        return context, list(takewhile(_is_from_model, output["corrections"]))
    request_length = len(context) - len(list(takewhile(_is_from_model, reversed(context))))
    return context[:request_length], context[request_length:]


def _is_from_model(message: Message) -> bool:
    return message["role"] == "assistant"


def _build_response(output: dict[str, Any], messages: list[Message]) -> ModelResponse:
    calls = [message for message in messages if "tool_call_id" in message]
    return ModelResponse(
        text=get_message_text(messages[0]),
        thought=output.get("thought", ""),
        tool_calls=[
            {"id": call["tool_call_id"], "name": call["tool_name"], "arguments": call["arguments"]} for call in calls
        ],
        files=[],
        finish_reason=output.get("finish_reason", "tool_calls" if calls else "stop"),
        usage=output.get("usage", {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0, "cost": 0}),
        messages=messages,
        request={},
    )
