"""Validates each protocol's requests against the types of its official SDK. An unknown key is an error."""

import collections.abc
import functools
import json
import types
import typing

import pytest
import typing_extensions

from support.model_calls import (
    STOCK_TOOL,
    build_tool_results,
    build_user_message,
    capture_request_body,
    create_file,
    run_model_call,
)
from support.model_server import ScriptedResponse

SCHEMA = {"type": "object", "properties": {"topic": {"enum": ["a", "b"]}}, "required": ["topic"]}
IMAGE = create_file("a.png", "image/png")
PDF = create_file("a.pdf", "application/pdf")
AUDIO = create_file("a.wav", "audio/wav")
VIDEO = create_file("a.mp4", "video/mp4")
IMAGE_URL = {"type": "url", "url": "https://example.com/a.png"}
get_type_hints = functools.cache(functools.partial(typing_extensions.get_type_hints, include_extras=True))


def matches_type(value, expected_type):
    origin = typing.get_origin(expected_type)
    arguments = typing.get_args(expected_type)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return matches_type(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(matches_type(value, option) for option in arguments)
    if origin in (typing.Literal, typing_extensions.Literal):
        return value in arguments
    if typing_extensions.is_typeddict(expected_type):
        fields = get_type_hints(expected_type)
        required = {name for name, field in fields.items() if typing.get_origin(field) is typing.Required}
        has_valid_keys = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return has_valid_keys and all(matches_type(item, fields[name]) for name, item in value.items())
    if origin in (dict, collections.abc.Mapping):
        return isinstance(value, dict) and all(matches_type(item, arguments[1]) for item in value.values())
    if origin:
        return isinstance(value, list) and all(matches_type(item, arguments[0]) for item in value)
    if expected_type in (object, typing.Any):
        return True
    return isinstance(value, (int, float) if expected_type is float else expected_type)


def is_valid_chat_body(body):
    from openai.types.chat import completion_create_params as sdk

    return matches_type(body, sdk.CompletionCreateParams)


def is_valid_responses_body(body):
    from openai.types.responses import response_create_params as sdk

    return matches_type(body, sdk.ResponseCreateParams)


def is_valid_anthropic_body(body):
    from anthropic.types import message_create_params
    from anthropic.types.beta import message_create_params as beta

    # The SDK follows the later API version, which has no sampling settings.
    body = {key: value for key, value in body.items() if key not in ("temperature", "top_p")}
    sdk = beta if "block_binding" in body.get("thinking", ()) else message_create_params
    return matches_type(body, sdk.MessageCreateParams)


def is_valid_gemini_body(body):
    from google.genai import types as sdk

    class Body(sdk.GenerateContentConfig):
        contents: list[sdk.Content]
        generation_config: sdk.GenerationConfig | None = None

    assert set(body) <= {"contents", "systemInstruction", "tools", "generationConfig"}
    try:
        return bool(Body.model_validate_json(json.dumps(body)))
    except ValueError:
        return False


SAMPLING = {"temperature": 0.5, "top_p": 0.9, "max_tokens": 4000}
THINKING = {"reasoning_effort": "high", "max_tokens": 4000}
PENALTIES = {"frequency_penalty": 1, "presence_penalty": -1}
VALIDATORS = {
    "openai-chat": is_valid_chat_body,
    "openai-responses": is_valid_responses_body,
    "anthropic": is_valid_anthropic_body,
    "gemini": is_valid_gemini_body,
}
CASES = [
    ("openai-chat", "gpt-4o", {**SAMPLING, **PENALTIES}, [IMAGE, PDF, AUDIO, IMAGE_URL]),
    ("openai-chat", "gpt-5.1", {**THINKING, "stream": False}, []),
    ("openai-chat", "gpt-audio", {"modalities": ["text", "audio"], "voice": "ash"}, []),
    ("openai-responses", "gpt-4o", {**SAMPLING, "stream": False, "modalities": ["image"]}, [IMAGE, PDF, IMAGE_URL]),
    ("openai-responses", "gpt-5.6", THINKING, []),
    ("anthropic", "claude-haiku-4-5", {"temperature": 0.5, "stream": False}, [IMAGE, PDF, IMAGE_URL]),
    ("anthropic", "claude-haiku-4-5", THINKING, []),
    ("anthropic", "claude-opus-4-7", THINKING, []),
    ("anthropic", "claude-opus-5-5", THINKING, []),
    ("gemini", "gemini-2.5-flash", {**SAMPLING, **THINKING}, [IMAGE, PDF, AUDIO, VIDEO]),
    ("gemini", "gemini-3-pro", {**THINKING, "modalities": ["audio"], "voice": "Kore"}, []),
]


@pytest.mark.parametrize(("protocol", "model", "options", "media"), CASES)
def test_request_body_matches_sdk_types(server, protocol, model, options, media):
    is_valid_body = VALIDATORS[protocol]
    options = {**options, "model": model, "profile": protocol.partition("-")[0]}
    context = [{"role": "system", "content": "Be brief."}, build_user_message("Look", *media)]
    # OpenAI's Chat Completions returns no reasoning.
    for thought in ("", "" if protocol == "openai-chat" else "Hm."):
        server.script(ScriptedResponse("Looking.", thought=thought, tool_calls=[("stock", {"sku": "A1"})] * 2))
        response = run_model_call(server, protocol, context, tools=[STOCK_TOOL], **options)
        context += [*response.messages, *build_tool_results(response)]
    for output_options in (
        {"schema": SCHEMA},
        {"schema": {"type": "array"}},
        {"format": "json"},
        {"tools": [STOCK_TOOL]},
    ):
        body = capture_request_body(server, protocol, context, **output_options, **options)
        assert is_valid_body(body), body
    messages_key = next(key for key in ("messages", "input", "contents") if key in body)
    assert not is_valid_body({**body, messages_key: [{**body[messages_key][-1], "surprise": 1}]})
