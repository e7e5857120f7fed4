"""Validates a finished response draft, and builds the tool calls, files and messages of a `ModelResponse`."""

import hashlib
import io
import mimetypes
import re
import secrets
import wave
from typing import Any

from perdure_activities.models.conversation import compute_fingerprint
from perdure_activities.models.error_classification import find_error_type
from perdure_activities.models.json_extraction import matches_schema
from perdure_activities.models.json_modes import WRAPPER_PROPERTY
from perdure_activities.models.json_parsing import parse_model_json, parse_provider_json
from perdure_activities.models.response_draft import ResponseDraft, ToolCallDraft
from perdure_activities.models.types import GeneratedFile, JsonObject, ModelError, ModelRequest
from perdure_flow.conversation.messages import ContentPart, File, Message, ModelToolCall
from perdure_flow.errors import ErrorType
from perdure_flow.surrogates import replace_surrogates, serialize_json

_NORMAL_FINISH_REASONS = {
    *("stop", "length", "tool_calls", "function_call", "end_turn", "stop_sequence", "tool_use"),
    *("eos", "eos_token", "end", "complete", "completed"),
}
_ERROR_FINISH_REASONS: dict[ErrorType, str] = {
    "refused": "content_filter refusal sensitive safety recitation blocklist prohibited_content spii language "
    "image_safety image_prohibited_content image_recitation",
    "context_length": "model_context_window_exceeded model_length",
    "invalid_output": "malformed_function_call unexpected_tool_call schema_enforcement_failed no_image",
    "limit": "continuation",
    "bad_request": "missing_thought_signature",
}
_DEFAULT_SAMPLE_RATE_HZ = 24_000
_CALL_ID_BYTES = 12


def check_finish_reason(draft: ResponseDraft, text: str, request: ModelRequest) -> None:
    """Raise ModelError unless the model finished its response normally. `extract_json` reports truncated JSON."""
    finish_reason = str(draft.finish or "stop").lower()
    if draft.refusal is not None:
        raise ModelError("refused", f"refused the request: {replace_surrogates(draft.refusal)}")
    if finish_reason not in _NORMAL_FINISH_REASONS:
        error_type = find_error_type(_ERROR_FINISH_REASONS, {finish_reason}) or "unavailable"
        message = f"stopped before its response was complete (finish reason: {replace_surrogates(finish_reason)})"
        raise ModelError(error_type, message, retryable=error_type in ("unavailable", "invalid_output"))
    if finish_reason != "length":
        return
    if draft.calls:
        raise ModelError("limit", "reached its token limit in the middle of a tool call; increase max_tokens")
    if not text.strip():
        raise ModelError("limit", "reached its token limit before it generated any text; increase max_tokens")
    if not (request.allows_truncated_text or request.expects_json):
        advice = "increase max_tokens, or accept truncated text with `on_length: continue`"
        raise ModelError("limit", f"reached its token limit, so the text is truncated; {advice}")


def parse_tool_calls(drafts: list[ToolCallDraft]) -> list[ModelToolCall]:
    """Return the tool calls with parsed arguments and unique ids. Raise ModelError if one is malformed."""
    calls_by_id: dict[str, ModelToolCall] = {}
    for draft in drafts:
        try:
            arguments = _parse_arguments(draft)
        except (ValueError, TypeError) as error:
            message = f"returned a malformed call to the tool '{draft.name}': {error}"
            raise ModelError("invalid_output", message, retryable=True) from None
        if draft.id and draft.id not in calls_by_id:
            call_id = replace_surrogates(str(draft.id))
        else:
            call_id = f"call_{secrets.token_hex(_CALL_ID_BYTES)}"
        calls_by_id[call_id] = {"id": call_id, "name": replace_surrogates(str(draft.name)), "arguments": arguments}
    return list(calls_by_id.values())


def _parse_arguments(draft: ToolCallDraft) -> JsonObject:
    arguments = parse_model_json("".join(draft.arguments).strip() or "{}")
    if isinstance(arguments, str):
        # Some servers encode the arguments twice.
        arguments = parse_model_json(arguments)
    elif arguments is None:
        arguments = {}
    if not isinstance(arguments, dict) or not draft.name:
        raise ValueError("a tool call needs a name, and its arguments must be a JSON object")
    return arguments


def extract_json_from_tool_call(calls: list[ModelToolCall], request: ModelRequest) -> str | None:
    """Return the requested JSON text, if the model sent it as the arguments of a call to a tool that does not exist."""
    if len(calls) != 1 or not request.expects_json or any(tool["name"] == calls[0]["name"] for tool in request.tools):
        return None
    arguments = calls[0]["arguments"]
    candidates = (arguments, arguments.get(WRAPPER_PROPERTY, arguments))
    if request.tools and not (request.schema and any(matches_schema(value, request.schema) for value in candidates)):
        return None
    return serialize_json(arguments).decode()


def build_generated_files(draft: ResponseDraft) -> list[GeneratedFile]:
    """Return the draft's files, named by their type and position. Raw audio samples become WAV files."""
    files = []
    for number, (content_type, data) in enumerate(draft.files, 1):
        media_type = content_type.partition(";")[0].strip().lower()
        if media_type in ("audio/l16", "audio/pcm"):
            rate_match = re.search(r"rate=([1-9][0-9]{2,5})", content_type)
            data = _encode_wav(data, int(rate_match[1]) if rate_match else _DEFAULT_SAMPLE_RATE_HZ)
            media_type = "audio/wav"
        stem = re.sub(r"\W", "", media_type.partition("/")[0])
        suffix = mimetypes.guess_extension(media_type) or "." + re.sub(r"\W", "", media_type.rpartition("/")[2])
        file: File = {
            "sha256": hashlib.sha256(data).hexdigest(),
            "name": f"{stem}-{number}{suffix}",
            "media_type": media_type,
            "size": len(data),
        }
        files.append(GeneratedFile(file, data))
    return files


def build_assistant_messages(
    text: str, calls: list[ModelToolCall], files: list[GeneratedFile], native: Any, source: dict[str, str]
) -> list[Message]:
    """Return one message per tool call, or a single message if there are none.

    The first message has `text` and `files` as its content, and `native` with its `source` as `provider_data`.
    """
    messages: list[Message] = [
        {
            "role": "assistant",
            "content": "",
            "tool_name": call["name"],
            "tool_call_id": call["id"],
            "arguments": call["arguments"],
        }
        for call in calls
    ]
    if not messages:
        messages.append({"role": "assistant", "content": ""})
    file_parts: list[ContentPart] = [{"type": "file", "file": generated_file.file} for generated_file in files]
    messages[0]["content"] = [{"type": "text", "text": text}, *file_parts] if file_parts else text
    if native:
        messages[0]["provider_data"] = {
            **source,
            "fingerprint": compute_fingerprint(text, calls),
            "native": parse_provider_json(serialize_json(native)),
        }
    return messages


def _encode_wav(samples: bytes, sample_rate_hz: int) -> bytes:
    """Add a WAV header to 16-bit mono `samples`. Providers stream them without one, which players cannot open."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(sample_rate_hz)
        file.writeframes(samples)
    return buffer.getvalue()
