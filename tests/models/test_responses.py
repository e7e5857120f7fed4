"""Parsing of provider responses. The expected results in recorded_streams/ are model-labelled."""

import asyncio
import base64
import gzip
import io
import json
import wave
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure_activities.http.sse import EventParser
from perdure_activities.models import extract_json, send_model_request
from perdure_activities.models.response_draft import ResponseDraft
from support.model_calls import (
    STOCK_TOOL,
    build_request,
    build_tool_results,
    build_user_message,
    capture_model_error,
    capture_request_body,
    join_deltas,
    parametrize_protocols,
    parametrize_streaming,
    run_model_call,
)
from support.model_formats import RESPONSE_FORMATS
from support.model_server import RecordedRequest, ScriptedResponse

RECORDED_DIRECTORY = Path(__file__).parent / "recorded_streams"
RECORDED_CASES = {path.stem: json.loads(path.read_text()) for path in sorted(RECORDED_DIRECTORY.glob("*.json"))}


def create_formatter(protocol, response):
    return RESPONSE_FORMATS[protocol](RecordedRequest(0, "POST", "", {}, {"model": "m"}), response)


def format_events(protocol, response):
    formatter = create_formatter(protocol, response)
    text_events = map(formatter.build_text_event, response.fragments)
    events = [*formatter.build_opening_events(), *text_events, *formatter.build_closing_events()]
    return [formatter.format_event(event) for event in events]


def split_into_bytes(chunks):
    """Return response fields that send each byte separately, yielding to the client in between."""
    return {"chunks": [bytes([byte]) for byte in "".join(chunks).encode()], "event_interval_seconds": 1e-9}


def build_chat_stream(*deltas, finish="stop"):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish}]
    return ScriptedResponse(chunks=[f"data: {json.dumps({'choices': [choice]})}\n\n" for choice in choices])


@pytest.mark.parametrize("one_byte_at_a_time", [False, True])
@pytest.mark.parametrize("name", RECORDED_CASES)
def test_recorded_case(server, name, one_byte_at_a_time):
    case = RECORDED_CASES[name]
    deltas = []
    chunks = split_into_bytes(case["chunks"]) if one_byte_at_a_time else {"chunks": case["chunks"]}
    server.script(
        ScriptedResponse(status=case["status"], headers=case["headers"], drop_connection=case["cut"], **chunks)
    )
    if "error" in case["expect"]:
        assert capture_model_error(server, case["protocol"]).retryable == (case["expect"]["error"] == "retryable")
        return
    response = run_model_call(server, case["protocol"], deltas=deltas)
    assert case["expect"] == {
        "text": response.text,
        "thought": response.thought,
        "tool_calls": [{"name": call["name"], "arguments": call["arguments"]} for call in response.tool_calls],
        "finish_reason": response.finish_reason,
        "total_tokens": response.usage["total_tokens"],
    }
    assert (join_deltas(deltas, "text"), join_deltas(deltas, "thought")) == (response.text, response.thought)
    if "expect_json" in case:
        assert extract_json(response, None) == case["expect_json"]
    if "expect_echo" in case:
        echoed_message = capture_request_body(
            server, case["protocol"], [build_user_message("Hi"), *response.messages, *build_tool_results(response)]
        )["messages"][1]
        assert case["expect_echo"].items() <= echoed_message.items()


@parametrize_protocols
@parametrize_streaming
def test_response_has_text_thought_calls_and_usage(server, protocol, stream):
    calls = [("stock", {"sku": "A1"}), ("stock", {"sku": "é"}), ("list", "")]
    deltas = []
    server.script(ScriptedResponse("Let me look\u2028 é 漢 😀", thought="Hm.", tool_calls=calls, usage=(7, 9)))
    response = run_model_call(server, protocol, stream=stream, deltas=deltas)
    assert response.text == join_deltas(deltas, "text") == "Let me look\u2028 é 漢 😀"
    assert response.thought == join_deltas(deltas, "thought") == "Hm."
    assert join_deltas(deltas, "tool_call").startswith('stock {"sku":')
    assert [(call["name"], call["arguments"]) for call in response.tool_calls] == [*calls[:2], ("list", {})]
    assert len({call["id"] for call in response.tool_calls}) == 3
    assert response.finish_reason == "tool_calls"
    assert response.usage == {"prompt_tokens": 7, "completion_tokens": 9, "total_tokens": 16, "cost": None}
    assert [message["tool_name"] for message in response.messages] == ["stock", "stock", "list"]
    assert response.request == server.requests[0].body


FRAMINGS = {
    "bytes": lambda text: split_into_bytes([text.replace("\n", "\r\n")]),
    "carriage returns": lambda text: {"chunks": [text.replace("\n", "\r")]},
    "byte order mark": lambda text: {"chunks": ["\ufeff" + text]},
    "no last blank line": lambda text: {"chunks": [text.rstrip()]},
    "no spaces": lambda text: {"chunks": [text.replace("data: ", "data:")]},
    "comments": lambda text: {"chunks": [text.replace("\n\n", "\n\n: keep-alive\n\nid: 1\n\ndata:\n\n")]},
    "raw characters": lambda text: {"chunks": [text.replace("\\u2028", "\u2028").replace("\\u00e9", "é")]},
    "wrong content type": lambda text: {"chunks": [text], "headers": {"content-type": "text/plain"}},
    "gzip": lambda text: {"chunks": [gzip.compress(text.encode())], "headers": {"content-encoding": "gzip"}},
}


@parametrize_protocols
@pytest.mark.parametrize("framing", FRAMINGS)
def test_event_framing_variants_are_parsed(server, protocol, framing):
    server.script(
        ScriptedResponse(**FRAMINGS[framing]("".join(format_events(protocol, ScriptedResponse(["a\u2028", "é"])))))
    )
    response = run_model_call(server, protocol)
    assert (response.text, response.usage["total_tokens"]) == ("a\u2028é", 15)


@parametrize_protocols
@pytest.mark.parametrize("drop_connection", [True, False])
def test_every_stream_prefix_is_incomplete(server, protocol, drop_connection):
    stream = format_events(protocol, ScriptedResponse("one two", thought="Hm.", tool_calls=[("stock", {"sku": "A1"})]))
    events_from_finish = {"openai-chat": 3, "anthropic": 2}.get(protocol, 1)
    for count in range(len(stream) - events_from_finish + 1):
        for partial_event in ("", stream[count][:-12]):
            server.script(ScriptedResponse(chunks=[*stream[:count], partial_event], drop_connection=drop_connection))
            error = capture_model_error(server, protocol)
            assert (error.type, error.retryable) == ("unavailable", True)


@parametrize_protocols
def test_complete_stream_survives_dropped_connection(server, protocol):
    server.script(ScriptedResponse(chunks=format_events(protocol, ScriptedResponse("whole")), drop_connection=True))
    assert run_model_call(server, protocol).text == "whole"


@parametrize_protocols
@parametrize_streaming
def test_interrupted_response_is_retryable(server, protocol, stream):
    server.script(ScriptedResponse("one two", drop_connection=True))
    assert capture_model_error(server, protocol, stream=stream).retryable


def test_call_returns_when_stream_stays_open_after_last_event(server):
    server.script(
        ScriptedResponse(
            chunks=["".join(format_events("openai-chat", ScriptedResponse("whole")))], event_interval_seconds=600
        )
    )
    assert run_model_call(server).text == "whole"


def test_error_event_is_raised_while_stream_stays_open(server):
    server.script(ScriptedResponse(chunks=['data: {"error": {"code": 429}}\n\n'], event_interval_seconds=600))
    assert capture_model_error(server).type == "rate_limit"


@parametrize_protocols
@pytest.mark.parametrize("body", ["<html>Sign in</html>", "[]", "{}", '{"choices": [3], "content": 1, "output": 1}'])
def test_malformed_body_is_unavailable(server, protocol, body):
    server.script(ScriptedResponse(body=body), ScriptedResponse(chunks=[f"data: {body}\n\n", "data: [DONE]\n\n"]))
    assert capture_model_error(server, protocol).type == capture_model_error(server, protocol).type == "unavailable"


@parametrize_protocols
def test_non_streamed_response_to_stream_request_is_read(server, protocol):
    body = create_formatter(protocol, ScriptedResponse("whole")).build_body()
    server.script(ScriptedResponse(body="\n\n" + json.dumps(body)))
    assert run_model_call(server, protocol).text == "whole"


@parametrize_protocols
@parametrize_streaming
def test_surrogates_are_joined_or_replaced(server, protocol, stream):
    fragments = ["a\ud83d", "\ude00b", "\udc00", "\ud83d"]
    deltas = []
    server.script(
        ScriptedResponse(
            fragments, thought="\ud800", tool_calls=[("stock", {"sku": "\ud800"})], event_interval_seconds=0.002
        )
    )
    response = run_model_call(server, protocol, "in \ud800", stream=stream, deltas=deltas, tools=[STOCK_TOOL])
    assert response.text == join_deltas(deltas, "text") == "a😀b\ufffd\ufffd"
    assert response.tool_calls[0]["arguments"] == {"sku": "\ufffd"}
    assert json.dumps([response.messages, response.thought, deltas], ensure_ascii=False).encode()
    assert server.prompts == ["in \ufffd"]


@parametrize_protocols
@parametrize_streaming
def test_token_limit_fails_unless_truncation_is_allowed(server, protocol, stream):
    server.respond = lambda request: ScriptedResponse("Half of", finish="length")
    assert run_model_call(server, protocol, stream=stream, allows_truncated_text=True).finish_reason == "length"
    server.script(
        ScriptedResponse("Half of", finish="length"),
        ScriptedResponse(thought="Hm", finish="length"),
        ScriptedResponse(tool_calls=[("pay", {"cents": 12})], finish="length"),
    )
    for allows_truncated_text in (False, True, True):
        error = capture_model_error(
            server, protocol, stream=stream, max_tokens=2, allows_truncated_text=allows_truncated_text
        )
        assert (error.type, error.retryable, error.usage["total_tokens"]) == ("limit", False, 15)


@parametrize_protocols
@parametrize_streaming
def test_content_filter_and_malformed_tool_call_fail(server, protocol, stream):
    server.script(
        ScriptedResponse("Half", finish="content_filter"), ScriptedResponse(tool_calls=[("pay", '{"cents": 12')])
    )
    filter_error, call_error = (capture_model_error(server, protocol, stream=stream) for _ in range(2))
    assert (filter_error.type, filter_error.retryable) == ("refused", False)
    assert (call_error.type, call_error.retryable) == ("invalid_output", True)


@pytest.mark.parametrize(
    ("protocol", "finish", "expected_type"),
    [
        ("openai-chat", "network_error", "unavailable"),
        ("openai-chat", "insufficient_system_resource", "unavailable"),
        ("openai-chat", "error", "unavailable"),
        ("openai-chat", "sensitive", "refused"),
        ("anthropic", "model_context_window_exceeded", "context_length"),
        ("anthropic", "schema_enforcement_failed", "invalid_output"),
        ("gemini", "MALFORMED_FUNCTION_CALL", "invalid_output"),
        ("gemini", "RECITATION", "refused"),
    ],
)
def test_abnormal_finish_reason_maps_to_error_type(server, protocol, finish, expected_type):
    server.script(ScriptedResponse("Half", finish=finish))
    assert capture_model_error(server, protocol).type == expected_type


def test_refusal_raises_error(server):
    refusal = {"output": [{"type": "message", "content": [{"type": "refusal", "refusal": "I cannot."}]}]}
    blocked_body = {"promptFeedback": {"blockReason": "SAFETY"}}
    server.script(
        build_chat_stream({"refusal": "I can"}, {"refusal": "not."}),
        ScriptedResponse(body=refusal),
        ScriptedResponse(body=blocked_body),
    )
    errors = [capture_model_error(server, protocol) for protocol in ("openai-chat", "openai-responses", "gemini")]
    assert [error.type for error in errors] == ["refused"] * 3
    assert "I cannot." in errors[0].message


def build_call_delta(index=None, call_id=None, name=None, arguments=None):
    return {"tool_calls": [{"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    "fragments",
    [
        [build_call_delta(0, "a", "f", '{"n":1}'), build_call_delta(0, "b", "f", '{"n":2}')],
        [build_call_delta(0, "", "f", '{"n":1}'), build_call_delta(0, "", "f", '{"n":2}')],
        [build_call_delta(0, "a", "f", '{"n":1}'), build_call_delta(1, "a", "f", '{"n":2}')],
        [
            build_call_delta(0, "a", "f"),
            build_call_delta(1, "b", "f"),
            build_call_delta(1, None, "", '{"n":2}'),
            build_call_delta(0, "", "", '{"n":1}'),
        ],
        [
            build_call_delta(0, "a", "f", '{"n"'),
            build_call_delta(0, "other", None, ":1}"),
            build_call_delta(1, "b", "f", '{"n":2}'),
        ],
        [build_call_delta(0, "a", "f", {"n": 1}), build_call_delta(1, "b", "f", '"{\\"n\\":2}"')],
    ],
    ids=["one index", "no ids", "one id", "interleaved", "changing id", "other encodings"],
)
def test_tool_call_fragments_are_grouped_by_call(server, fragments):
    server.script(build_chat_stream(*fragments))
    calls = run_model_call(server).tool_calls
    assert [call["arguments"] for call in calls] == [{"n": 1}, {"n": 2}]
    assert len({call["id"] for call in calls} - {""}) == 2


@pytest.mark.parametrize(
    ("content", "thought", "text"),
    [
        ("\n<think>a</think>\n\nb", "a", "b"),
        ("<thought>a</thought>b", "a", "b"),
        ("a\n</think>\n\nb", "a\n", "b"),
        ("Write <think>a</think> here", "", "Write <think>a</think> here"),
        ("<think> is a tag", "", "<think> is a tag"),
        ("<thin", "", "<thin"),
        (" <b>a</b>", "", " <b>a</b>"),
    ],
)
def test_think_tags_are_parsed_for_any_fragment_size(content, thought, text):
    for size in range(1, len(content) + 1):
        draft = ResponseDraft(None)
        for start in range(0, len(content), size):
            draft.text.append(content[start : start + size])
            draft.flush()
        assert draft.close() == (thought, text)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.text("ab:\u2028é", min_size=1)), st.sampled_from(["\n", "\r\n", "\r"]), st.integers(1, 9))
def test_event_parser_ignores_chunk_boundaries(texts, newline, size):
    stream = "".join(f"data:{text}{newline}data:2{newline * 2}" for text in texts).encode()
    parser = EventParser()
    events = [event for start in range(0, len(stream), size) for event in parser.feed(stream[start : start + size])]
    assert events == [(f"{text}\n2".encode(), False) for text in texts]


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([b"data:a\n\n", b"data: b\n\n", b"data:", b"\n", b"event: error\n", b":c\n"])))
def test_event_parser_bulk_feed_matches_bytewise_feed(chunks):
    stream = b"".join(chunks)
    bulk_parser = EventParser()
    bytewise_parser = EventParser()
    expected = [event for byte in stream + b"\n\n" for event in bytewise_parser.feed(bytes([byte]))]
    assert [*bulk_parser.feed(stream), *bulk_parser.feed(b"\n\n")] == expected


def test_tokens_in_one_read_are_merged_into_one_delta(server):
    deltas = []
    server.script("word " * 200)
    run_model_call(server, deltas=deltas)
    assert len(deltas) < 10


def test_delta_is_emitted_before_response_ends(server):
    async def receive_first_delta():
        deltas = asyncio.Queue()
        task = asyncio.create_task(send_model_request(build_request(server), lambda *delta: deltas.put_nowait(delta)))
        first_delta = await deltas.get()
        resume_event.set()
        response = await task
        return first_delta, response.text

    resume_event = asyncio.Event()
    server.script(ScriptedResponse("one two", resume_event=resume_event, pause_after_fragments=1))
    assert asyncio.run(receive_first_delta()) == (("text", "one "), "one two")


@pytest.mark.filterwarnings("error::FutureWarning")
def test_generated_image_is_decoded(server):
    image = bytes(range(256)) * 6000
    data = base64.b64encode(image).decode()
    inline = [{"inlineData": {"mimeType": "image/png", "data": data}}]
    url_safe = [{"inlineData": {"mimeType": "image/png", "data": base64.urlsafe_b64encode(image).decode()}}]
    server.script(
        build_chat_stream({"images": [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}]}),
        ScriptedResponse(body={"output": [{"type": "image_generation_call", "result": data}]}),
        ScriptedResponse(body={"candidates": [{"content": {"parts": inline}, "finishReason": "STOP"}]}),
        ScriptedResponse(body={"candidates": [{"content": {"parts": url_safe}, "finishReason": "STOP"}]}),
    )
    for protocol in ("openai-chat", "openai-responses", "gemini", "gemini"):
        response = run_model_call(server, protocol, modalities=["text", "image"])
        [generated_file] = response.files
        assert (generated_file.data, generated_file.file["name"], generated_file.file["size"]) == (
            image,
            "image-1.png",
            len(image),
        )
        assert response.messages[0]["content"][1] == {"type": "file", "file": generated_file.file}


def test_streamed_speech_becomes_one_wav_file(server):
    data = base64.b64encode(b"\x01\x02").decode()
    part = {"content": {"parts": [{"inlineData": {"mimeType": "audio/L16;codec=pcm;rate=16000", "data": data}}]}}
    server.script(
        build_chat_stream({"audio": {"data": data, "transcript": "Hi"}}, {"audio": {"data": data}}),
        ScriptedResponse(
            chunks=[
                f"data: {json.dumps({'candidates': [candidate]})}\n\n"
                for candidate in (part, {**part, "finishReason": "STOP"})
            ]
        ),
    )
    for protocol, rate in (("openai-chat", 24_000), ("gemini", 16_000)):
        [generated_file] = run_model_call(server, protocol, modalities=["audio"]).files
        with wave.open(io.BytesIO(generated_file.data)) as wav_file:
            assert (wav_file.getframerate(), wav_file.readframes(9)) == (rate, b"\x01\x02" * 2)
        assert generated_file.file["name"] == "audio-1.wav"
