"""Error classification, cost, cancellation and connection reuse."""

import asyncio
import json
import socket
import threading
import time
from email.utils import formatdate

import pytest

from perdure_activities.models import send_model_request
from perdure_activities.models.endpoint import resolve_endpoint
from perdure_activities.models.prices import has_price
from perdure_activities.runtime.environment import Environment
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.providers import Provider
from support.model_calls import build_request, capture_model_error, parametrize_protocols, run_model_call
from support.model_server import ScriptedResponse

DAILY_QUOTA_DETAILS = {"violations": [{"quotaId": "GenerateRequestsPerDayPerProjectPerModel"}]}
RETRYABLE_ERROR_TYPES = ("rate_limit", "unavailable", "timeout")


@parametrize_protocols
def test_http_status_maps_to_error_type(server, protocol):
    types_by_status = {400: "bad_request", 401: "auth", 402: "quota", 403: "auth", 404: "bad_request", 408: "timeout"}
    types_by_status |= {429: "rate_limit", 500: "unavailable", 529: "unavailable"}
    for status, expected_type in types_by_status.items():
        server.script(ScriptedResponse("the reason", status=status))
        error = capture_model_error(server, protocol)
        assert (error.type, error.retryable, error.usage) == (
            expected_type,
            expected_type in RETRYABLE_ERROR_TYPES,
            None,
        )
        assert error.message.startswith(f"lab/m returned HTTP {status}: the reason")


@pytest.mark.parametrize(
    ("status", "body", "expected_type"),
    [
        (429, {"error": {"code": "insufficient_quota"}}, "quota"),
        (
            429,
            {"error": {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}},
            "quota",
        ),
        (429, [{"error": {"code": 429, "message": "quota", "details": [DAILY_QUOTA_DETAILS]}}], "quota"),
        (429, {"error": {"code": 429, "message": "You exceeded your current quota"}}, "rate_limit"),
        (429, {"error": {"code": "1113"}}, "quota"),
        (429, {"error": {"code": "1302"}}, "rate_limit"),
        (400, {"error": {"message": "Your credit balance is too low"}}, "quota"),
        (400, {"error": {"code": "context_length_exceeded"}}, "context_length"),
        (400, {"error": {"message": "prompt is too long: 9 tokens > 8 maximum"}}, "context_length"),
        (400, {"error": {"code": 400, "details": [{"reason": "API_KEY_INVALID"}]}}, "auth"),
        (400, {"error": {"code": "content_filter"}}, "refused"),
        (500, {"error": {"type": "exceed_context_size_error"}}, "context_length"),
        (500, {"base_resp": {"status_code": 1008}}, "quota"),
        (502, "<html>Bad gateway</html>", "unavailable"),
        (200, {"base_resp": {"status_code": 1002}}, "rate_limit"),
        (200, {"base_resp": {"status_code": 1004}}, "auth"),
        (200, {"base_resp": {"status_code": 2013}}, "bad_request"),
        (200, {"error": {"code": 402}}, "quota"),
        (200, {"error": {"type": "invalid_request_error"}}, "bad_request"),
        (200, {"error": "the runner died"}, "unavailable"),
    ],
)
def test_error_body_determines_error_type(server, status, body, expected_type):
    server.script(
        ScriptedResponse(status=status, body=body), ScriptedResponse(chunks=[f"data: {json.dumps(body)}\n\n"])
    )
    protocols = ["openai-chat", "gemini"] if status == 200 else ["openai-chat"]
    for protocol in protocols:
        error = capture_model_error(server, protocol)
        assert (error.type, error.retryable) == (expected_type, expected_type in RETRYABLE_ERROR_TYPES)


def test_error_events_in_responses_stream(server):
    failed_response = {"error": {"code": "server_error"}, "usage": {"input_tokens": 4, "output_tokens": 2}}
    events = [{"type": "response.failed", "response": failed_response}, {"type": "error", "code": "insufficient_quota"}]
    server.script(*(ScriptedResponse(chunks=[f"data: {json.dumps(event)}\n\n"]) for event in events))
    failed_error, event_error = (capture_model_error(server, "openai-responses") for _ in events)
    assert (failed_error.retryable, failed_error.usage["total_tokens"], event_error.type) == (True, 6, "quota")


@pytest.mark.parametrize(
    ("headers", "expected_seconds"),
    [
        ({"retry-after": "1.5"}, 1.5),
        ({"retry-after": "9", "retry-after-ms": "250"}, 0.25),
        ({"retry-after": "-1"}, 14),
        ({"retry-after": "inf"}, 14),
    ],
)
def test_retry_delay_is_parsed(server, headers, expected_seconds):
    server.script(ScriptedResponse(status=429, headers=headers, body={"error": {"details": [{"retryDelay": "14s"}]}}))
    assert capture_model_error(server).retry_after_seconds == expected_seconds


def test_retry_after_date_with_should_retry_false(server):
    retry_date = formatdate(time.time() + 1000, usegmt=True)
    server.script(ScriptedResponse(status=503, headers={"retry-after": retry_date, "x-should-retry": "false"}))
    error = capture_model_error(server)
    assert 900 < error.retry_after_seconds <= 1000
    assert not error.retryable


def test_api_key_does_not_leak_through_errors_or_redirects(server, monkeypatch):
    key = "sk-very-secret-value"
    provider = {"api_key_env": "LAB"}
    monkeypatch.setenv("LAB", key)
    server.script(
        ScriptedResponse("x" * 975 + key, status=401),
        ScriptedResponse(status=307, headers={"location": f"{server.url}/other"}),
    )
    assert "sk-" not in capture_model_error(server, provider=provider).message
    assert "has moved to" in capture_model_error(server, provider=provider).message
    monkeypatch.setenv("LAB", f"{key}\n{key}")
    assert "sk-" not in capture_model_error(server, provider=provider).message
    assert len(server.requests) == 2


def test_connection_error_and_timeout_are_retryable(server):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed_socket.getsockname()[1]}"
        error = capture_model_error(server, provider={"base_url": f"http://{address}"})
    assert error.retryable
    assert f"could not be reached at {address}" in error.message
    server.script(ScriptedResponse(chunks=[": keep-alive\n\n"] * 9000, event_interval_seconds=0.01))
    error = capture_model_error(server, timeout=0.2)
    assert (error.type, error.retryable) == ("timeout", True)


def test_cost_from_each_price_source(server):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}
    choices = [{"message": {"content": "a"}}]
    server.script(ScriptedResponse(body={"choices": choices, "usage": usage}))
    expected = (600 * 1.25 + 400 * 0.125 + 100 * 10) / 1e6
    assert run_model_call(server, profile="openai", model="gpt-5.1").usage["cost"] == pytest.approx(expected)
    server.script(
        ScriptedResponse(body={"choices": choices, "usage": {**usage, "cost": 0.5}}),
        ScriptedResponse(body={"choices": choices}),
    )
    assert run_model_call(server, profile="openrouter").usage["cost"] == 0.5
    assert run_model_call(server, profile="openai", model="gpt-5.1").usage["cost"] > 0  # Estimated.
    assert run_model_call(server, profile="openai", model="unheard-of").usage["cost"] is None
    server.script(ScriptedResponse(body={"choices": choices, "usage": usage}))
    configured_cost = run_model_call(server, price={"input": 1.25, "output": 10, "cached_input": 0.125}).usage["cost"]
    assert configured_cost == pytest.approx(expected)
    assert run_model_call(server, provider={"price": {"input": 0, "output": 0}}).usage["cost"] == 0
    server.script(ScriptedResponse("Half", drop_connection=True, usage=(1000, 0)))
    assert capture_model_error(server, "anthropic", model="claude-haiku-4-5").usage["cost"] == pytest.approx(0.001005)


@pytest.mark.parametrize(
    ("profile", "base_url", "is_priced"),
    [
        (None, "https://api.openai.com/v1", True),
        ("anthropic", "https://api.openai.com/v1", True),
        ("openai", "https://gateway.invalid/v1", True),
        (None, "https://gateway.invalid/v1", False),
        ("openai", "https://api.deepseek.com/v1", False),
    ],
)
def test_listed_host_determines_price(profile, base_url, is_priced):
    """The last case depends on the message of genai-prices' LookupError. No request is sent."""
    provider = Provider(base_url=base_url, profile=profile)
    endpoint = resolve_endpoint(ModelConfig(model="lab/gpt-5.1"), {"lab": provider}, Environment())
    assert asyncio.run(has_price(endpoint)) == is_priced


def test_cached_and_reasoning_tokens_are_counted(server):
    usage = {"input_tokens": 1, "cache_read_input_tokens": 10, "cache_creation_input_tokens": 100, "output_tokens": 5}
    counts = {"promptTokenCount": 111, "candidatesTokenCount": 2, "thoughtsTokenCount": 3}
    server.script(
        ScriptedResponse(body={"content": [], "stop_reason": "end_turn", "usage": usage}),
        ScriptedResponse(body={"candidates": [{"finishReason": "STOP"}], "usageMetadata": counts}),
    )
    for protocol in ("anthropic", "gemini"):
        assert run_model_call(server, protocol).usage == {
            "prompt_tokens": 111,
            "completion_tokens": 5,
            "total_tokens": 116,
            "cost": None,
        }


@pytest.mark.parametrize("pause_after_fragments", [0, 1])
def test_cancellation_closes_connection(server, pause_after_fragments):
    async def cancel_call():
        task = asyncio.create_task(send_model_request(build_request(server)))
        await asyncio.to_thread(server.wait, 1)
        await asyncio.sleep(0.05)
        task.cancel()
        await asyncio.to_thread(server.wait, lambda: server.requests[0].client_disconnected)
        next_response = await send_model_request(build_request(server))
        return task.cancelled(), next_response.text

    server.script(
        ScriptedResponse("one two", resume_event=threading.Event(), pause_after_fragments=pause_after_fragments)
    )
    assert asyncio.run(cancel_call()) == (True, "Hi")


def test_connection_is_reused_until_server_closes_it(server):
    async def send_sequentially():
        for _ in range(3):
            await send_model_request(build_request(server))
        assert server.accepted == 1
        server.script(ScriptedResponse(headers={"connection": "close"}))
        responses = [await send_model_request(build_request(server)) for _ in range(2)]
        return [response.text for response in responses]

    assert asyncio.run(send_sequentially()) == ["", "Hi"]
    server.wait(lambda: server.connections == 0)


def test_hundreds_of_concurrent_streams(server):
    async def send_concurrently():
        tasks = [
            asyncio.create_task(send_model_request(build_request(server, messages=f"{index} {index}")))
            for index in range(400)
        ]
        await asyncio.to_thread(server.wait, lambda: server.active == len(tasks))
        resume_event.set()
        return [response.text for response in await asyncio.gather(*tasks)]

    resume_event = threading.Event()
    server.respond = lambda request: ScriptedResponse(
        request.prompt, resume_event=resume_event, pause_after_fragments=1
    )
    assert asyncio.run(send_concurrently()) == [f"{index} {index}" for index in range(400)]
