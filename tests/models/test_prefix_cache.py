"""The prefix cache for long conversations, which must never change a request body."""

import json
import random

from perdure_activities.models import endpoint, prefix_cache
from perdure_activities.models.openai_chat import OpenAIChat
from support.model_calls import (
    STOCK_TOOL,
    build_tool_results,
    build_user_message,
    capture_model_error,
    capture_request_body,
    create_file,
    parametrize_protocols,
    run_model_call,
)
from support.model_server import ScriptedResponse

PREFIX = [{"role": role, "content": f"{role} {index}"} for index in range(20) for role in ("user", "assistant")]


def build_call_with_result(call_id, arguments):
    call_fields = {"tool_name": "stock", "tool_call_id": call_id}
    return [
        {"role": "assistant", **call_fields, "arguments": arguments},
        {"role": "tool", "content": "3", **call_fields},
    ]


@parametrize_protocols
def test_cached_request_equals_uncached_request(server, protocol, monkeypatch):
    generator = random.Random(7)
    messages = [*PREFIX, build_user_message("go")]
    reuse_count = 0
    for turn in range(40):
        options = {
            "tools": [STOCK_TOOL] if generator.random() < 0.9 else [],
            "model": "other" if generator.random() < 0.1 else "m",
        }
        if generator.random() < 0.2:
            generator.choice([message for message in messages if "content" in message])["content"] += " edited"
        with monkeypatch.context() as patch:
            patch.setattr(prefix_cache, "MIN_PREFIX_MESSAGES", 10**9)
            uncached_body = capture_request_body(server, protocol, json.loads(json.dumps(messages)), **options)
        cached_turns = [prefix.turns[0] for prefix in prefix_cache._cache.values()]
        calls = [("stock", {"sku": str(index)}) for index in range(generator.randrange(3))]
        server.script(ScriptedResponse(f"turn {turn}", thought="hm", tool_calls=calls))
        response = run_model_call(server, protocol, json.loads(json.dumps(messages)), **options)
        assert server.requests[-1].body == uncached_body
        reuse_count += all(
            any(prefix.turns[0] is cached_turn for cached_turn in cached_turns)
            for prefix in prefix_cache._cache.values()
        )
        messages += [*response.messages, *(build_tool_results(response) or [build_user_message("more")])]
        messages += generator.choice(
            [[], [], build_call_with_result("same id", {}), [{"role": "system", "content": "Be brief."}]]
        )
    assert reuse_count > 15


def test_cache_distinguishes_equal_values_of_different_types(server):
    for value in (1, True, 1.0):
        body = capture_request_body(server, messages=[*PREFIX, *build_call_with_result("a", {"n": value})])
        assert body["messages"][-2]["tool_calls"][0]["function"]["arguments"] == f'{{"n":{json.dumps(value)}}}'


def test_messages_after_cached_prefix_are_validated(server):
    messages = [*PREFIX, *build_call_with_result("a", {})]
    run_model_call(server, messages=messages)
    assert "does not follow its call" in capture_model_error(server, messages=[*messages, messages[-1]]).message


def test_file_data_is_omitted_from_every_recorded_request(server):
    messages = [*PREFIX, build_user_message("look", create_file("a.png", "image/png", b"\x89PNG\r\n\x1a\n"))]
    for new_messages in ([], [{"role": "assistant", "content": "seen"}, build_user_message("again")]):
        assert "[a file, " in json.dumps(run_model_call(server, messages=[*messages, *new_messages]).request)


def test_plugin_may_modify_body_in_place(server, monkeypatch):
    class MutatingProtocol(OpenAIChat):
        def body(self):
            body = super().body()
            body["messages"][0]["content"] += "!"
            return body

    monkeypatch.setattr(endpoint, "_load_protocol", lambda name: MutatingProtocol)
    bodies = [capture_request_body(server, messages=PREFIX) for _ in range(2)]
    assert [body["messages"][0]["content"] for body in bodies] == ["user 0!"] * 2
