"""Provider-specific errors, prices, continuations and request shapes."""

import itertools
import json
import random

import genai_prices
import pytest

from support.model_calls import (
    build_user_message,
    capture_model_error,
    capture_request_body,
    create_file,
    parametrize_protocols,
    parametrize_streaming,
    run_model_call,
)
from support.model_server import ScriptedResponse

CHOICES = [{"message": {"content": "a"}, "finish_reason": "stop"}]
PRICE = {"input": 1, "output": 10}


def build_stream(*events, **options):
    return ScriptedResponse(
        chunks=[f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n" for event in events], **options
    )


@pytest.mark.parametrize(
    ("status", "error", "expected_type"),
    [
        (403, {"code": 403, "message": "flagged", "metadata": {"reasons": ["violence"]}}, "refused"),
        (200, {"code": 403, "message": "flagged", "metadata": {"reasons": []}}, "refused"),
        (403, {"code": 403, "message": "Forbidden", "metadata": {"provider_name": "x"}}, "auth"),
        (403, {"code": 403, "message": "Key limit exceeded (monthly limit)"}, "quota"),
        (400, {"message": "You have reached your specified API usage limits."}, "quota"),
        (400, {"message": "You have reached your specified workspace API usage limits."}, "quota"),
    ],
)
def test_error_body_overrides_status(server, status, error, expected_type):
    server.script(ScriptedResponse(status=status, body={"error": error}))
    assert capture_model_error(server).type == expected_type


@pytest.mark.parametrize(("is_byok", "cost", "expected_cost"), [(True, 0, 0.6), (True, 0.03, 0.63), (False, 0.6, 0.6)])
def test_byok_upstream_cost_is_added(server, is_byok, cost, expected_cost):
    usage = {"cost": cost, "is_byok": is_byok, "cost_details": {"upstream_inference_cost": 0.6}}
    bodies = {
        "openai-chat": {"choices": CHOICES},
        "openai-responses": {"output": []},
        "anthropic": {"content": [], "stop_reason": "end_turn"},
    }
    for protocol, body in bodies.items():
        server.script(ScriptedResponse(body={**body, "usage": usage}))
        assert run_model_call(server, protocol, profile="openrouter").usage["cost"] == pytest.approx(expected_cost)


def generate_billed_responses(generator):
    """Yield a protocol, the price list's provider and API flavor, a price context and a response body."""
    uncached_tokens, cache_read_tokens, cache_write_tokens, output_tokens = (
        generator.randrange(2, 150_000) for _ in range(4)
    )
    input_tokens = uncached_tokens + cache_read_tokens + cache_write_tokens
    tier = {"service_tier": generator.choice(["default", "flex", "priority"])}
    details = {"cached_tokens": cache_read_tokens, "cache_write_tokens": cache_write_tokens}
    usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens, "prompt_tokens_details": details}
    yield "openai-chat", "openai", "chat", tier, {"model": "gpt-6.2-sol", "choices": CHOICES, "usage": usage, **tier}
    usage = {"input_tokens": input_tokens, "output_tokens": output_tokens, "input_tokens_details": details}
    body = {"model": "gpt-6.2-sol", "output": [], "usage": usage, **tier}
    yield "openai-responses", "openai", "responses", tier, body
    speed = {"speed": generator.choice(["standard", "fast"])}
    one_hour = generator.randrange(cache_write_tokens)
    usage = {
        "input_tokens": uncached_tokens,
        "output_tokens": output_tokens,
        "cache_read_input_tokens": cache_read_tokens,
        "cache_creation_input_tokens": cache_write_tokens,
        "cache_creation": {
            "ephemeral_1h_input_tokens": one_hour,
            "ephemeral_5m_input_tokens": cache_write_tokens - one_hour,
        },
        "server_tool_use": {"web_search_requests": generator.randrange(4)},
        **speed,
    }
    body = {"model": "claude-opus-5-6", "content": [], "stop_reason": "end_turn", "usage": usage}
    yield "anthropic", "anthropic", "default", speed, body
    modality = generator.choice(["AUDIO", "IMAGE", "VIDEO", "DOCUMENT"])
    usage = {
        "promptTokenCount": input_tokens,
        "candidatesTokenCount": output_tokens,
        "cachedContentTokenCount": cache_read_tokens,
        "promptTokensDetails": [{"modality": modality, "tokenCount": cache_read_tokens + cache_write_tokens}],
        "cacheTokensDetails": [{"modality": modality, "tokenCount": cache_read_tokens}],
        "serviceTier": tier["service_tier"],
    }
    model = generator.choice(["gemini-3.1-flash-lite", "gemini-4-hydrogen"])
    body = {"modelVersion": model, "candidates": [{"finishReason": "STOP"}], "usageMetadata": usage}
    yield "gemini", "google", "default", tier, body


@pytest.mark.parametrize("seed", range(12))
def test_cost_matches_price_list(server, seed):
    for protocol, provider_id, flavor, context, body in generate_billed_responses(random.Random(seed)):
        model = body.get("model") or body["modelVersion"]
        usage = genai_prices.extract_usage(body, provider_id=provider_id, api_flavor=flavor).usage
        expected = genai_prices.calc_price(usage, model, provider_id=provider_id, price_context=context).total_price
        server.script(ScriptedResponse(body=body))
        response = run_model_call(
            server, protocol, model=model, profile="gemini" if provider_id == "google" else provider_id
        )
        assert response.usage["cost"] == pytest.approx(float(expected)), body


def test_served_tier_overrides_requested_tier(server):
    def get_cost(served_tier, **options):
        event = {"choices": [{"delta": {"content": "a"}, "finish_reason": "stop"}]}
        usage = {"usage": {"prompt_tokens": 1000}, "service_tier": served_tier}
        server.script(build_stream(event, usage, "[DONE]"))
        return run_model_call(server, model="gpt-6.1-terra", profile="openai", **options).usage["cost"]

    requested = {"extra_body": {"service_tier": "flex"}}
    assert get_cost("flex") == get_cost(None, **requested) < get_cost("default", **requested) == get_cost(None)


@parametrize_protocols
def test_terminal_marker_without_finish_reason_is_incomplete(server, protocol):
    events = {
        "openai-chat": [{"choices": [{"delta": {"content": "Half"}}]}],
        "openai-responses": [{"type": "response.output_text.delta", "delta": "Half"}],
        "anthropic": [
            {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": "Half"}},
            {"type": "message_stop"},
        ],
        "gemini": [{"candidates": [{"content": {"parts": [{"text": "Half"}]}}]}],
    }[protocol]
    server.script(build_stream(*events, "[DONE]"), build_stream(*events, "[DONE]"), build_stream(events[0]))
    error = capture_model_error(server, protocol)
    assert (error.type, error.retryable, "no-finish-reason" in error.message) == ("unavailable", True, True)
    assert run_model_call(server, protocol, profile="no-finish-reason").text == "Half"
    assert capture_model_error(server, protocol, profile="no-finish-reason").type == "unavailable"


@pytest.mark.parametrize(
    ("model", "effort", "expected_level"),
    [
        ("gemini-4-argon", "none", "LOW"),
        ("gemini-4-carbon", "xhigh", "HIGH"),
        ("gemini-4-hydrogen", "minimal", "LOW"),
        ("gemini-4-hydrogen", "xhigh", "XHIGH"),
        ("gemini-4-neon", "max", "XHIGH"),
        ("gemini-helium", "none", "MINIMAL"),
        ("gemini-nano-banana-3", "low", "MEDIUM"),
    ],
)
def test_gemini_thinking_levels(server, model, effort, expected_level):
    body = capture_request_body(server, "gemini", model=model, reasoning_effort=effort)
    assert body["generationConfig"]["thinkingConfig"]["thinkingLevel"] == expected_level


def test_deepseek_flash_reasons_by_default(server):
    options = {"model": "deepseek-flash", "profile": "deepseek", "temperature": 0.2}
    assert "reasoning_effort: none" in capture_model_error(server, **options).message
    assert capture_request_body(server, **options, reasoning_effort="none")["temperature"] == 0.2


@pytest.mark.parametrize(
    ("model", "expected_limit"),
    [
        ("claude-opus-5-6", 128_000),
        ("claude-sonnet-4-6", 128_000),
        ("claude-haiku-4-5-20251001", 64_000),
        ("claude-opus-4-1", 32_000),
    ],
)
def test_claude_max_tokens_defaults_to_output_limit(server, model, expected_limit):
    assert capture_request_body(server, "anthropic", model=model)["max_tokens"] == expected_limit


def build_gemini_chunk(text, finish=None, token=None):
    candidate = {"content": {"parts": [{"text": text}]}, "finishReason": finish, "continuationToken": token}
    return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 100, "candidatesTokenCount": 10}}


@parametrize_streaming
def test_gemini_continuation_token_is_sent(server, stream):
    chunks = [build_gemini_chunk("One ", "CONTINUATION", "t1"), build_gemini_chunk("two ", "CONTINUATION", "t2")]
    chunks.append(build_gemini_chunk("three", "STOP"))
    server.script(*(build_stream(chunk) if stream else ScriptedResponse(body=chunk) for chunk in chunks))
    response = run_model_call(server, "gemini", stream=stream, price=PRICE)
    assert (response.text, response.usage["total_tokens"], response.usage["cost"]) == (
        "One two three",
        330,
        pytest.approx(6e-4),
    )
    assert [request.body.get("continuationToken") for request in server.requests] == [None, "t1", "t2"]
    assert server.requests[2].messages == server.requests[0].messages


def test_interrupted_gemini_stream_resumes_only_at_checkpoint(server):
    checkpoint = build_gemini_chunk("One ", token="t1")
    server.script(build_stream(checkpoint, drop_connection=True), build_stream(build_gemini_chunk("two", "STOP")))
    assert run_model_call(server, "gemini").text == "One two"
    server.script(build_stream(checkpoint, build_gemini_chunk("two"), drop_connection=True))
    assert (capture_model_error(server, "gemini").type, len(server.requests)) == ("unavailable", 3)


@pytest.mark.parametrize(("tokens", "request_count"), [([None], 1), (["same"], 2), (["a", "b"], 32)])
def test_continuations_are_bounded_and_billed(server, tokens, request_count):
    token_cycle = itertools.cycle(tokens)
    server.respond = lambda request: build_stream(build_gemini_chunk("more ", "CONTINUATION", next(token_cycle)))
    error = capture_model_error(server, "gemini")
    assert (error.type, error.retryable, len(server.requests)) == ("limit", False, request_count)
    assert error.usage["total_tokens"] == 110 * request_count


@parametrize_streaming
def test_paused_anthropic_turn_is_continued(server, stream):
    text = {"type": "text", "text": "Searching. "}
    search = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "q"}}
    usage = {"input_tokens": 100, "output_tokens": 10, "cache_read_input_tokens": 1000}
    paused_stream = build_stream(
        {"type": "content_block_start", "index": 0, "content_block": text},
        {"type": "content_block_start", "index": 1, "content_block": {**search, "input": {}}},
        {
            "type": "content_block_delta",
            "index": 1,
            "delta": {"type": "input_json_delta", "partial_json": '{"query": "q"}'},
        },
        {"type": "message_delta", "delta": {"stop_reason": "pause_turn"}, "usage": usage},
        {"type": "message_stop"},
    )
    paused_body = ScriptedResponse(body={"content": [text, search], "stop_reason": "pause_turn", "usage": usage})
    server.script(
        paused_stream if stream else paused_body, ScriptedResponse("More. ", finish="pause_turn"), "Found it."
    )
    response = run_model_call(server, "anthropic", stream=stream)
    assert (response.text, response.usage["total_tokens"]) == ("Searching. More. Found it.", 1140)
    expected_content = [text, search, {"type": "text", "text": "More. "}]
    assert server.requests[2].messages[1:] == [{"role": "assistant", "content": expected_content}]


def test_features_rejected_for_unverified_organisation_are_omitted(server):
    def respond(request):
        if "summary" in request.body["reasoning"]:
            error = {"message": "Unsupported value", "param": "reasoning.summary"}
        elif request.body["stream"]:
            error = {"message": "Your organization must be verified to stream this model.", "param": "stream"}
        else:
            return "Done"
        return ScriptedResponse(status=400, body={"error": error})

    server.respond = respond
    responses = [
        run_model_call(server, "openai-responses", model="gpt-6.2-sol", reasoning_effort="low") for _ in range(2)
    ]
    assert [(response.text, response.request["reasoning"]) for response in responses] == [
        ("Done", {"effort": "low"})
    ] * 2
    assert (len(server.requests), responses[0].usage["total_tokens"]) == (4, 15)


@parametrize_protocols
def test_adjacent_user_messages_are_merged(server, protocol):
    image = {"type": "file", "file": create_file("a.png", "image/png")}
    run_model_call(
        server,
        protocol,
        [
            build_user_message("One"),
            {"role": "system", "content": "Be brief."},
            build_user_message("Two"),
            build_user_message(image),
        ],
    )
    request = server.requests[0]
    (message,) = [message for message in request.messages if message["role"] != "system"]
    assert (request.prompt.split(), len(message.get("content") or message["parts"])) == (["One", "Two"], 3)


def test_chat_roles_alternate_in_growing_conversation(server):
    generator = random.Random(0)
    context = [build_user_message("0")]
    for index in range(1, 50):
        context.append({"role": generator.choice(["user", "assistant"]), "content": str(index)})
        messages = capture_request_body(server, messages=list(context))["messages"]
        assert all(first["role"] != second["role"] for first, second in itertools.pairwise(messages))
        assert " ".join(message["content"] for message in messages).split() == [
            message["content"] for message in context
        ]


@pytest.mark.parametrize(
    "response",
    [
        ScriptedResponse(body={"choices": [{"message": {"content": "word" * 100}, "finish_reason": "stop"}]}),
        build_stream({"choices": [{"delta": {"content": "word" * 100}, "finish_reason": "stop"}]}, "[DONE]"),
        ScriptedResponse("word" * 100, usage=(0, 0)),
    ],
)
def test_missing_usage_is_estimated(model, response):
    model.script(response)
    usage = run_model_call(model, "openai-chat", "text" * 1000, price=PRICE).usage
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (pytest.approx(1000, abs=50), 100)
    assert usage["cost"] == pytest.approx(0.002, abs=0.0001)
