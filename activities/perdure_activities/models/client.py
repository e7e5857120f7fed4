"""The entry point of a model call: builds the request, receives the response and validates it."""

import asyncio
from typing import Any

from perdure_activities.models.conversation import Base64Text, ConversationReader, MediaPart
from perdure_activities.models.endpoint import Endpoint, resolve_endpoint
from perdure_activities.models.generation_settings import resolve_settings
from perdure_activities.models.json_modes import build_tool_parameters, select_json_mode
from perdure_activities.models.ollama import check_prompt_length
from perdure_activities.models.prices import calculate_usage, prefetch_prices
from perdure_activities.models.protocol import Prompt, omit_empty_fields
from perdure_activities.models.rejected_features import record_rejected_features, remove_rejected_features
from perdure_activities.models.response_draft import ResponseDraft
from perdure_activities.models.response_reader import receive_response
from perdure_activities.models.response_validation import (
    build_assistant_messages,
    build_generated_files,
    check_finish_reason,
    extract_json_from_tool_call,
    parse_tool_calls,
)
from perdure_activities.models.timeouts import enforce_timeouts
from perdure_activities.models.types import (
    DeltaCallback,
    JsonObject,
    ModelError,
    ModelRequest,
    ModelResponse,
    ModelUsage,
)
from perdure_flow.conversation.messages import ModelToolCall
from perdure_flow.models.providers import LOCAL_PROVIDER
from perdure_flow.surrogates import replace_surrogates, serialize_json
from perdure_flow.token_estimates import estimate_tokens

_MAX_ERROR_MESSAGE_LENGTH = 1000


async def send_model_request(request: ModelRequest, on_delta: DeltaCallback | None = None) -> ModelResponse:
    """Call the model once, without retries, and pass its output to `on_delta` as it arrives.

    Raises StepError on failure. Cancelling the task closes the connection.
    """
    endpoint = resolve_endpoint(request.config, request.providers, request.environment)
    # These are stored in `provider_data`, so renaming a protocol class would invalidate stored reasoning.
    source = {"provider": endpoint.name, "model": endpoint.model, "protocol": endpoint.protocol.__name__}
    if endpoint.provider.use == LOCAL_PROVIDER:
        if request.serve_local_model is None:
            raise ModelError("invalid_input", f"this worker cannot serve the local model {endpoint.model}")
        endpoint.base_url, endpoint.model = await request.serve_local_model(endpoint.model)
    # A plugin may modify the turns, or their cached encodings, in place.
    is_builtin = endpoint.protocol.__module__.startswith(f"{__package__}.")
    conversation = ConversationReader(
        request, endpoint.profile, endpoint.protocol.media, source, uses_prefix_cache=is_builtin
    )
    draft = ResponseDraft(on_delta)
    prompt = await _build_prompt(request, endpoint, conversation)
    protocol = endpoint.protocol(prompt, draft)
    body = _merge_recursively(protocol.body(), request.config.extra_body or {})
    body = remove_rejected_features(body, endpoint)
    # The response overrides these with the tier that served it.
    draft.set_price_context(service_tier=body.get("service_tier") or body.get("serviceTier"), speed=body.get("speed"))

    def get_recorded_body() -> JsonObject:
        recorded_body: JsonObject = _omit_file_data(body) if conversation.has_files else body
        return recorded_body

    draft.estimate_prompt_tokens = lambda: _estimate_prompt_tokens(get_recorded_body(), prompt)
    prefetch_prices(endpoint)
    try:
        async with enforce_timeouts(request, draft):
            if endpoint.profile.truncates_prompts:
                await check_prompt_length(endpoint, prompt)
            while True:
                try:
                    url = endpoint.build_url(protocol.path())
                    thought, text = await receive_response(url, endpoint.headers, body, protocol)
                    break
                except ModelError as error:
                    record_rejected_features(error, endpoint)
                    reduced_body = remove_rejected_features(body, endpoint)
                    if draft.started or reduced_body == body:
                        raise
                    body = reduced_body
        check_finish_reason(draft, text, request)
        tool_calls = parse_tool_calls(draft.calls)
    except ModelError as error:
        raise await _add_error_context(error, request, endpoint, draft, get_recorded_body()) from None
    except asyncio.CancelledError:
        if request.on_cancel:
            request.on_cancel(await _get_partial_usage(draft, endpoint), get_recorded_body())
        raise
    json_text = extract_json_from_tool_call(tool_calls, request)
    if json_text is not None:
        text = json_text
        tool_calls = []
        draft.native = None
    if endpoint.profile.echoes_tags and draft.tags.opening_tag and thought:
        draft.native = {**(draft.native or {}), "thought": thought}
    files = build_generated_files(draft)
    return ModelResponse(
        text=text,
        thought=thought,
        tool_calls=tool_calls,
        files=files,
        finish_reason=_get_finish_reason(draft, tool_calls),
        usage=await calculate_usage(draft, endpoint),
        messages=build_assistant_messages(text, tool_calls, files, draft.native, source),
        request=get_recorded_body(),
    )


async def _build_prompt(request: ModelRequest, endpoint: Endpoint, conversation: ConversationReader) -> Prompt:
    profile = endpoint.profile
    settings = resolve_settings(request.config, profile, endpoint.protocol.lacks)
    system_prompts, turns = await conversation.read()
    json_mode = select_json_mode(request, profile, endpoint.protocol.subset)
    tools = [
        omit_empty_fields(
            name=tool["name"],
            description=tool.get("description"),
            parameters=build_tool_parameters(tool.get("parameters"), profile),
        )
        for tool in request.tools
    ]
    return Prompt(
        model=endpoint.model,
        config=request.config,
        profile=profile,
        settings=settings,
        system="\n\n".join(filter(None, (*system_prompts, json_mode.instruction))),
        turns=turns,
        tools=tools,
        json=json_mode,
        stream=request.config.stream is not False,
    )


def _get_finish_reason(draft: ResponseDraft, tool_calls: list[ModelToolCall]) -> str:
    if tool_calls:
        return "tool_calls"
    return "length" if draft.finish == "length" else "stop"


def _estimate_prompt_tokens(recorded_body: JsonObject, prompt: Prompt) -> int:
    file_count = sum(isinstance(part, MediaPart) for turn in prompt.turns for part in turn.parts)
    return estimate_tokens(len(serialize_json(recorded_body)), file_count)


async def _get_partial_usage(draft: ResponseDraft, endpoint: Endpoint) -> ModelUsage | None:
    """Return the usage of a call that failed or was cancelled, or None if it was not billed."""
    draft.estimate_missing_usage()
    return await calculate_usage(draft, endpoint) if draft.tokens or draft.earlier_usage else None


async def _add_error_context(
    error: ModelError, request: ModelRequest, endpoint: Endpoint, draft: ResponseDraft, body: JsonObject
) -> ModelError:
    """Return a copy of `error` with the model's name, the usage and the request `body`, and with secrets redacted."""
    # Providers quote API keys in their errors. Truncating before redacting could leave part of a key.
    detail = replace_surrogates(request.environment.redact(error.message))[:_MAX_ERROR_MESSAGE_LENGTH]
    message = f"{request.config.model} {detail}"
    if error.type == "auth":
        variable = endpoint.provider.api_key_env
        if variable and request.environment.is_overridden(variable):
            message += f" (the API key is read from {variable} in the environment, which overrides the .env file)"
        else:
            message += f" (the API key is read from {variable})" if variable else " (its provider has no api_key_env)"
    detailed_error = ModelError(
        error.type, message, retryable=error.retryable, retry_after_seconds=error.retry_after_seconds
    )
    detailed_error.usage = await _get_partial_usage(draft, endpoint)
    detailed_error.request = body
    detailed_error.status = error.status
    return detailed_error


def _merge_recursively(body: JsonObject, overrides: JsonObject) -> JsonObject:
    for key, value in overrides.items():
        if isinstance(value, dict) and isinstance(body.get(key), dict):
            value = _merge_recursively(body[key], value)
        body = {**body, key: value}
    return body


def _omit_file_data(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _omit_file_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_omit_file_data(item) for item in value]
    return f"[a file, {len(value):,} characters of base64]" if isinstance(value, Base64Text) else value
