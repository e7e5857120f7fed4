"""The default timeouts of a model call, and the usage of a call that is aborted."""

import asyncio
import json
import socket
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from perdure_activities.models import ModelError, response_reader, send_model_request, timeouts
from perdure_flow.compiler import plan_fields
from support.flows import wait_until
from support.model_calls import build_request, capture_model_error, parametrize_protocols, run_model_call
from support.model_server import ScriptedResponse

PRICE = {"input": 1, "output": 10}
PROMPT = "word " * 800
OUTPUT = ["abcd"] * 500


class ManualClockEventLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock advances only when a test sets `now`."""

    now = 0.0

    def time(self):
        return self.now


def stream_with_idle_periods(server, monkeypatch, idle_periods, *, default_timeout_seconds=3600, **options):
    """Stream one token after each of `idle_periods`, which are seconds on the loop's clock."""
    loop = ManualClockEventLoop()
    for module in (timeouts, response_reader):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=loop.time))

    async def stream_tokens():
        token_received = asyncio.Event()
        writers = asyncio.Queue()
        listener = await asyncio.start_server(lambda reader, writer: writers.put_nowait(writer), "127.0.0.1")
        provider = {"base_url": f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"}
        request = replace(
            build_request(server, provider=provider, **options), default_timeout_seconds=default_timeout_seconds
        )
        task = asyncio.create_task(send_model_request(request, lambda *_: token_received.set()))
        task.add_done_callback(lambda _: token_received.set())
        writer = await writers.get()
        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
        for idle_seconds in (0, *idle_periods):
            loop.now += idle_seconds
            for _ in range(5):
                await asyncio.sleep(0)
            if task.done():
                break
            token_received.clear()
            writer.write(b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n')
            await token_received.wait()
        else:
            writer.write(b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n')
            writer.write_eof()
        try:
            return await task
        finally:
            writer.close()
            listener.close()

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        return runner.run(stream_tokens())


@pytest.mark.parametrize(
    ("idle_periods", "options"),
    [
        ([290] * 12, {}),
        ([800], {"timeout": 900}),
        ([9000], {"timeout": 0}),
        ([9000], {"default_timeout_seconds": None}),
    ],
)
def test_stream_within_timeouts_completes(server, monkeypatch, idle_periods, options):
    assert stream_with_idle_periods(server, monkeypatch, idle_periods, **options).text == "a" * (len(idle_periods) + 1)


@pytest.mark.parametrize(
    ("idle_periods", "options", "expected_message"),
    [
        ([290, 301], {}, "sent no data for 300 s"),
        ([290] * 13, {}, "in 3600 s"),
        ([20, 20], {"timeout": 30}, "in 30 s"),
    ],
)
def test_timed_out_stream_fails_with_usage(server, monkeypatch, idle_periods, options, expected_message):
    with pytest.raises(ModelError, match=expected_message) as caught:
        stream_with_idle_periods(server, monkeypatch, idle_periods, **options)
    assert (caught.value.type, caught.value.retryable) == ("timeout", True)
    assert caught.value.usage["completion_tokens"] > 0


def test_default_step_timeout_excludes_model_call(client, write_flow, model, monkeypatch):
    original_policy = plan_fields._get_policy_fields
    monkeypatch.setattr(plan_fields, "_get_policy_fields", lambda node: {**original_policy(node), "timeout": 2})
    model.script(ScriptedResponse("Slow answer", delay_seconds=2.5))
    flow = write_flow("""
        inputs: {choice: {default: lab}}
        nodes: {slow: {type: llm, model: "{{ inputs.choice }}", prompt: Hi, retries: 0}}
    """)
    assert client.run(flow).nodes["slow"].output["text"] == "Slow answer"


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [({"model": "lab"}, "sent no data for 0.1 s"), ({"model": "lab", "timeout": 1}, "within 1 s")],
)
def test_node_timeout_replaces_idle_timeout(client, write_flow, model, monkeypatch, fields, expected_message):
    monkeypatch.setattr(timeouts, "STREAM_IDLE_TIMEOUT_SECONDS", 0.1)
    model.script(ScriptedResponse("never", resume_event=threading.Event()))
    node = {"type": "llm", "prompt": "Hi", "retries": 0, **fields}
    error = client.run(write_flow(f"nodes: {json.dumps({'ask': node})}")).error
    assert (error.type, expected_message in error.message) == ("timeout", True)


@parametrize_protocols
def test_interrupted_stream_usage_is_estimated(server, protocol):
    server.script(ScriptedResponse(OUTPUT, drop_connection=True, usage=(1000, 0)))
    usage = capture_model_error(server, protocol, PROMPT, price=PRICE).usage
    assert usage["prompt_tokens"] == pytest.approx(1000, rel=0.1)
    assert usage["completion_tokens"] == 500
    assert usage["cost"] == pytest.approx(0.006, rel=0.05)


def test_usage_lost_after_finish_reason_is_estimated(server):
    event = {"choices": [{"delta": {"content": "".join(OUTPUT)}, "finish_reason": "stop"}]}
    server.script(ScriptedResponse(chunks=[f"data: {json.dumps(event)}\n\n"], drop_connection=True))
    assert run_model_call(server).usage["completion_tokens"] == 500


def test_rejected_or_unsent_request_has_no_usage(server):
    server.script(ScriptedResponse(status=500), ScriptedResponse(chunks=['data: {"error": {"code": 429}}\n\n']))
    assert [capture_model_error(server, price=PRICE).usage for _ in range(2)] == [None, None]
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        assert (
            capture_model_error(
                server, provider={"base_url": f"http://127.0.0.1:{closed_socket.getsockname()[1]}"}
            ).usage
            is None
        )


def test_cancelled_stream_usage_is_recorded(client, write_flow, model):
    model.script(ScriptedResponse(["abcd" * 500, "more"], resume_event=threading.Event(), pause_after_fragments=1))
    run_id = client.start(write_flow(f"nodes: {{ask: {{type: llm, model: lab, prompt: {PROMPT}}}}}"))
    assert next(event for event in client.events(run_id) if event.type == "text")
    assert client.cancel(run_id).status == "cancelled"
    wait_until(lambda: client.show(run_id).usage.completion_tokens == 500)


def test_interrupted_streams_count_against_budget(client, write_flow, model):
    model.respond = lambda request: ScriptedResponse(OUTPUT, drop_connection=True)
    flow = write_flow("nodes: {ask: {type: llm, model: lab, prompt: Hi, retry_interval: 0}}")
    record = client.run(flow, max_tokens=1000)
    assert (record.status, len(model.requests), record.usage.completion_tokens) == ("waiting", 2, 1000)
