import base64
import threading

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perdure.records import Event
from perdure.web.chat.reply_stream import ReplyStream
from support.flows import wait_until
from support.model_server import ScriptedResponse
from support.web_server import run_web_server

PNG_DATA_URL = "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(30)).decode()
REPLY_NODE_PREFIX = "{type: llm, model: lab, history: use, prompt: '{{ inputs.message }}'"


@pytest.fixture
def openai_client(api_server):
    with openai.OpenAI(base_url=f"{api_server.url}/v1", api_key=api_server.token) as client:
        yield client


def create_completion(openai_client, content, model="bot", **options):
    return openai_client.chat.completions.create(
        model=model, messages=[{"role": "user", "content": content}], **options
    )


def join_content(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


def test_models_are_chat_flows(openai_client):
    assert [model.id for model in openai_client.models.list()] == [openai_client.models.retrieve("bot").id] == ["bot"]
    with pytest.raises(openai.NotFoundError):
        create_completion(openai_client, "hi", model="lab/small")
    with pytest.raises(openai.UnprocessableEntityError, match="not a chat flow"):
        create_completion(openai_client, "hi", model="echo")
    with pytest.raises(openai.AuthenticationError):
        openai_client.with_options(api_key="wrong").models.list()


def test_completion_uses_earlier_messages_as_history(openai_client, http, model_server):
    roles = {"system": "Be brief", "user": "Hi", "assistant": "Hello"}
    messages = [*({"role": role, "content": text} for role, text in roles.items()), {"role": "user", "content": "Bye"}]
    completion = openai_client.chat.completions.create(model="bot", messages=messages, temperature=2)
    assert (completion.choices[0].message.content, completion.choices[0].finish_reason) == ("Bye", "stop")
    assert completion.usage.total_tokens == 15
    assert model_server.requests[0].messages == messages
    assert "temperature" not in model_server.requests[0].body
    assert http.get(f"/api/runs/{completion.id}").json()["status"] == "completed"


def test_reply_streams_incrementally(openai_client, model_server):
    resume_event = threading.Event()
    model_server.script(ScriptedResponse("one two three", resume_event=resume_event, pause_after_fragments=1))
    stream = create_completion(openai_client, "go", stream=True, stream_options={"include_usage": True})
    assert join_content([next(stream), next(stream)]) == "one "
    resume_event.set()
    remainder = list(stream)
    assert (join_content(remainder), remainder[-2].choices[0].finish_reason, remainder[-1].usage.total_tokens) == (
        "two three",
        "stop",
        15,
    )


def test_computed_reply_does_not_stream_node_text(openai_client, add_flow):
    reply = "{{ 'No comment' if 'secret' in say.text else say.text }}"
    add_flow(
        "filtered.yaml",
        f'inputs: {{message: {{}}}}\nnodes: {{say: {REPLY_NODE_PREFIX}}}}}\noutputs: {{reply: "{reply}"}}',
    )
    assert join_content(create_completion(openai_client, "a secret", model="filtered", stream=True)) == "No comment"


def test_interrupted_reply_never_reported_complete(openai_client, model_server):
    model_server.script(ScriptedResponse("one two ", drop_connection=True), "one two three")
    assert join_content(create_completion(openai_client, "go", stream=True)) == "one two three"
    model_server.script(ScriptedResponse("yes and ", drop_connection=True), "no")
    with pytest.raises(openai.APIError, match="answered differently"):
        list(create_completion(openai_client, "go", stream=True, extra_body={"id": "restarted"}))
    assert join_content(create_completion(openai_client, "go", stream=True, extra_body={"id": "restarted"})) == "no"


@pytest.mark.parametrize("stream", [False, True])
def test_failed_run_error_is_not_retried(openai_client, model_server, stream):
    model_server.script(ScriptedResponse(status=401))
    with pytest.raises(openai.APIError, match="failed at say"):
        list(create_completion(openai_client, "go", stream=stream))
    assert len(model_server.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_paused_turn_is_error_until_resumed(openai_client, http, model_server, add_flow, stream):
    nodes = f"nodes: {{say: {REPLY_NODE_PREFIX}, on_error: pause}}}}"
    add_flow("pausing.yaml", f"inputs: {{message: {{}}}}\n{nodes}\noutputs: {{reply: '{{{{ say.text }}}}'}}")
    model_server.script(ScriptedResponse(status=400))
    options = {"model": "pausing", "extra_body": {"id": f"paused-turn-{stream}"}}
    with pytest.raises(openai.APIError, match="is paused at say") as error:
        list(create_completion(openai_client, "go", stream=stream, **options))
    assert error.value.type == "paused"
    http.post(f"/api/runs/paused-turn-{stream}/resume").raise_for_status()
    assert join_content(create_completion(openai_client, "go", stream=True, **options)) == "go"


def test_first_turn_is_chat_turn_that_streams_after_outage(openai_client, http, model_server, add_flow):
    nodes = f"nodes: {{say: {REPLY_NODE_PREFIX}, retry_interval: 0.01}}}}"
    add_flow("retrying.yaml", f"inputs: {{message: {{}}}}\n{nodes}\noutputs: {{reply: '{{{{ say.text }}}}'}}")
    model_server.script(*[ScriptedResponse(status=503)] * 5)
    chunks = list(create_completion(openai_client, "go on", model="retrying", stream=True))
    assert join_content(chunks) == "go on"
    assert http.get(f"/api/runs/{chunks[0].id}").json()["thread"] is not None


def test_reply_waits_for_approval(openai_client, http, add_flow):
    nodes = f"nodes: {{say: {REPLY_NODE_PREFIX}, approve: true}}}}"
    add_flow("approved.yaml", f"inputs: {{message: {{}}}}\n{nodes}\noutputs: {{reply: '{{{{ say.text }}}}'}}")
    with pytest.raises(openai.ConflictError, match="waiting for a person"):
        create_completion(openai_client, "go", model="approved", extra_body={"id": "approved"})
    stream = create_completion(openai_client, "go", model="approved", stream=True, extra_body={"id": "approved"})
    http.post("/api/runs/approved/approve").raise_for_status()
    assert join_content(stream) == "go"


def test_reply_waits_for_event(openai_client, http, add_flow):
    nodes = f"nodes: {{done: {{type: wait}}, say: {REPLY_NODE_PREFIX}, after: done}}}}"
    add_flow("signalled.yaml", f"inputs: {{message: {{}}}}\n{nodes}\noutputs: {{reply: '{{{{ say.text }}}}'}}")
    with pytest.raises(openai.ConflictError, match="waiting for an event"):
        create_completion(openai_client, "go", model="signalled", extra_body={"id": "signalled"})
    stream = create_completion(openai_client, "go", model="signalled", stream=True, extra_body={"id": "signalled"})
    http.post("/api/runs/signalled/signal", json={"node": "done"}).raise_for_status()
    assert join_content(stream) == "go"


def test_run_continues_after_client_disconnect(openai_client, http, model_server):
    resume_event = threading.Event()
    model_server.script(ScriptedResponse("late", resume_event=resume_event))
    with create_completion(openai_client, "go", stream=True) as stream:
        run_id = next(stream).id
    resume_event.set()
    wait_until(lambda: http.get(f"/api/runs/{run_id}").json()["outputs"] == {"reply": "late"})


def test_image_accepted_as_data_url_only(openai_client, model_server):
    def build_image_content(url):
        return [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {"url": url}}]

    create_completion(openai_client, build_image_content(PNG_DATA_URL))
    assert model_server.requests[0].messages[0]["content"][1]["image_url"]["url"] == PNG_DATA_URL
    with run_web_server() as web_server:
        for later_messages in ([], [{"role": "user", "content": "And?"}]):
            with pytest.raises(openai.UnprocessableEntityError) as exc_info:
                messages = [{"role": "user", "content": build_image_content(web_server.url)}, *later_messages]
                openai_client.chat.completions.create(model="bot", messages=messages)
            assert exc_info.value.param == "messages.0.content.1.image_url.url"
    assert (web_server.requests, len(model_server.requests)) == ([], 1)


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"n": 2}, "n"),
        ({"response_format": {"type": "json_object"}}, "response_format.type"),
        ({"messages": [{"role": "assistant", "content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": " "}]}, "messages.0.content"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "messages.0.content.0.type"),
    ],
)
def test_unsupported_parameter_rejected(openai_client, options, field):
    with pytest.raises(openai.UnprocessableEntityError) as exc_info:
        openai_client.chat.completions.create(
            **{"model": "bot", "messages": [{"role": "user", "content": "a"}], **options}
        )
    assert exc_info.value.param == field


@settings(derandomize=True, database=None)
@given(st.lists(st.lists(st.text("ab", min_size=1, max_size=2), max_size=3), min_size=1, max_size=3), st.booleans())
def test_streamed_text_matches_reply_or_errors(attempts, first_is_skipped):
    reply_stream = ReplyStream(["first", "second"])
    reply_node = "second" if first_is_skipped else "first"
    events = [{"type": "text", "node": "other", "text": "x"}]
    for chunks in attempts:
        events.append({"type": "restart", "node": reply_node})
        events += [{"type": "text", "node": reply_node, "text": chunk} for chunk in chunks]
    if first_is_skipped:
        events.insert(3, {"type": "node_finished", "node": "first", "data": {"status": "skipped"}})
    sent_text = "".join(reply_stream.consume_event(Event(id=0, time=0, **event)) for event in events)
    final_text = "".join(attempts[-1])
    if len(attempts) == 1:
        assert sent_text == final_text
    else:
        assert sent_text in map("".join, attempts)
    remainder = reply_stream.get_remainder(final_text)
    if remainder is None:
        assert not final_text.startswith(sent_text)
    else:
        assert sent_text + remainder == final_text
