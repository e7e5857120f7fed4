"""Bodies that real clients send: histories with tool calls, and strings with lone surrogates."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_flow.surrogates import replace_lone_surrogates
from support.api_server import assert_rejected

QUESTION = {"role": "user", "content": "Stock?"}


def build_call(call_id, arguments):
    return {"id": call_id, "type": "function", "function": {"name": "stock", "arguments": arguments}}


def post_history(http, *messages):
    return http.post("/v1/chat/completions", json={"model": "bot", "messages": [QUESTION, *messages, QUESTION]})


def test_history_tool_calls_and_results_reach_model(http, model_server):
    calls = [build_call("a", '{"sku": "A1"}'), build_call("b", "")]
    response = post_history(
        http,
        {"role": "assistant", "content": "Checking", "tool_calls": calls, "refusal": None},
        {"role": "tool", "tool_call_id": "b", "content": ""},
        {"role": "tool", "tool_call_id": "a", "content": [{"type": "text", "text": "3"}]},
        {"role": "assistant", "content": None, "function_call": {"name": "old", "arguments": '{"a": "\\ud83d"}'}},
        {"role": "function", "name": "old", "content": "4"},
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "custom", "custom": {"name": "sql", "input": "x"}}]},
        {"role": "tool", "tool_call_id": "c", "content": "5"},
        {"role": "assistant", "tool_calls": [build_call("d", '{"sku": ')]},
        {"role": "tool", "tool_call_id": "d", "content": "invalid JSON"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}], "tool_calls": []},
    )
    assert response.status_code == 200, response.text
    sent_messages = model_server.requests[0].messages
    arguments = [
        json.loads(call["function"]["arguments"]) for row in sent_messages for call in row.get("tool_calls", ())
    ]
    assert arguments == [{"sku": "A1"}, {}, {"a": "\ufffd"}, {"input": "x"}, {"input": '{"sku": '}]
    assert [row["content"] for row in sent_messages if row["role"] == "tool"] == ["3", "", "4", "5", "invalid JSON"]
    assert (sent_messages[1]["content"], sent_messages[-2]["content"]) == ("Checking", "No")


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ({"role": "tool", "tool_call_id": "a", "content": "3"}, "messages.1.tool_call_id"),
        ({"role": "assistant", "tool_calls": [build_call("a", "{}")]}, "messages.2.role"),
        ({"role": "assistant", "tool_calls": [{"id": "a"}]}, "messages.1.tool_calls.0.function"),
    ],
)
def test_unpaired_tool_message_rejected_before_run(http, model_server, message, field):
    assert_rejected(post_history(http, message), 422, field)
    assert model_server.requests == []


@pytest.mark.parametrize("surrogate", [rb"\ud83d", rb"\uDE00", b"\xed\xa0\xbd"])
def test_lone_surrogate_becomes_replacement_character(http, surrogate):
    body = b'{"flow": "echo", "inputs": {"text": "a%b", "extra": {"%b": 1}}}' % (surrogate, surrogate)
    record = http.post("/api/runs?wait=true", content=body).json()
    assert (record["inputs"]["extra"], record["outputs"]) == ({"\ufffd": 1}, {"text": "a\ufffd"})
    body = b'{"model": "bot", "messages": [{"role": "user", "content": "%b"}]}' % surrogate
    assert http.post("/v1/chat/completions", content=body).json()["choices"][0]["message"]["content"] == "\ufffd"


@settings(derandomize=True, database=None)
@given(st.lists(st.sampled_from(["\ud83d", "\ude00", "😀", "\\", "ud83d", "\ud7ff", '"'])).map("".join), st.booleans())
def test_only_lone_surrogates_are_replaced(text, ensure_ascii):
    encoded = json.dumps(text, ensure_ascii=ensure_ascii).encode("utf-8", "surrogatepass")
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(replace_lone_surrogates(encoded)) == expected
