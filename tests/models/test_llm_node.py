"""The `llm` node in complete runs."""

import base64
import json
import threading

import pydantic
import pytest

import perdure
from perdure_flow.errors import UsageError
from perdure_flow.schemas.inference import infer_schema
from perdure_flow.schemas.validation import validate_value
from support.commands import run_cli
from support.model_server import ScriptedResponse
from support.web_server import run_web_server

PNG = b"\x89PNG\r\n\x1a\n" + bytes(9)
JPEG = b"\xff\xd8\xff" + bytes(9)
TOPIC_SCHEMA = {"type": "object", "properties": {"topic": {"enum": ["a", "b"]}}, "required": ["topic"]}


@pytest.fixture
def write_llm_flow(write_flow):
    """Return a function that writes a flow with the llm node `ask`. Its `flow` argument adds top-level keys."""

    def write_definition(flow=(), **fields):
        node = {"type": "llm", "model": "lab", "prompt": "Hi", "retry_interval": 0, **fields}
        definition = {**dict(flow), "nodes": {"ask": node, **dict(flow).get("nodes", {})}}
        return write_flow("\n".join(f"{key}: {json.dumps(value)}" for key, value in definition.items()))

    return write_definition


def get_output(record, node="ask"):
    assert record.error is None
    return record.nodes[node].output


def get_streamed_text(client, record, kind="text"):
    """Return the text of the events of `kind` since the last `restart` event."""
    text = ""
    for event in client.events(record.id):
        if event.type == "restart":
            text = ""
        elif event.type == kind:
            text += event.text
    return text


def encode_base64(data):
    return base64.b64encode(data).decode()


def get_image_urls(request):
    return [part["image_url"]["url"] for part in request.messages[-1]["content"] if "image_url" in part]


def test_text_thought_and_tool_call_are_streamed_as_events(client, model, write_llm_flow):
    model.script(ScriptedResponse("Let me look", thought="Hm.", tool_calls=[("read", {"path": "a"})]))
    record = client.run(write_llm_flow(tools=["read"], tool_mode="manual"))
    assert [get_streamed_text(client, record, kind) for kind in ("text", "thought", "tool_call")] == [
        "Let me look",
        "Hm.",
        'read {"path": "a"}',
    ]
    assert (get_output(record)["thought"], get_output(record)["finish_reason"]) == ("Hm.", "tool_calls")


def test_retry_restarts_text_and_bills_both_attempts(client, model, write_llm_flow):
    model.script(
        ScriptedResponse("The refund is not", drop_connection=True, usage=(1000, 0)),
        ScriptedResponse("It is due", usage=(1000, 100)),
    )
    providers = {"lab": model.provider("anthropic")}
    record = client.run(write_llm_flow({"providers": providers}, model="lab/claude-haiku-4-5"))
    assert get_streamed_text(client, record) == get_output(record)["text"] == "It is due"
    expected = {"prompt_tokens": 2000, "completion_tokens": 105, "total_tokens": 2105, "cost": pytest.approx(0.002525)}
    assert get_output(record)["usage"] == record.usage.model_dump() == expected


def test_retry_after_is_honoured(client, model, write_llm_flow):
    model.script(ScriptedResponse(status=429, headers={"retry-after": "1"}))
    record = client.run(write_llm_flow())
    assert (record.nodes["ask"].attempts, record.usage.cost) == (2, None)
    assert model.requests[1].time - model.requests[0].time >= 1


def test_timed_out_attempt_is_billed(client, model, write_llm_flow):
    model.script(ScriptedResponse("one two", resume_event=threading.Event(), pause_after_fragments=1, usage=(70, 0)))
    record = client.run(write_llm_flow({"providers": {"lab": model.provider("anthropic")}}, timeout=3, retries=0))
    assert (record.error.type, record.usage.prompt_tokens) == ("timeout", 70)


def test_fallbacks_are_tried_in_order(client, model, write_llm_flow):
    responses = {
        "a": ScriptedResponse(status=401),
        "b": ScriptedResponse("Half of", drop_connection=True),
        "c": ScriptedResponse("Whole"),
    }
    model.respond = lambda request: responses[request.model]
    config = {"model": "lab/a", "temperature": 0.5, "fallback": ["lab/b", {"model": "lab/c", "top_p": 0.5}]}
    record = client.run(write_llm_flow(model=config, retries=1))
    assert [(request.model, request.body.get("temperature")) for request in model.requests] == [
        ("a", 0.5),
        ("b", 0.5),
        ("b", 0.5),
        ("c", None),
    ]
    assert get_streamed_text(client, record) == "Whole"
    assert get_output(record)["config"] == {"model": "lab/c", "top_p": 0.5}


def test_missing_key_without_fallback_prevents_start(client, model, write_llm_flow):
    providers = {"providers": {"lab": model.provider(), "paid": model.provider(api_key_env="PAID_KEY")}}
    with pytest.raises(UsageError, match="set PAID_KEY"):
        client.run(write_llm_flow(providers, model="paid/a"))
    record = client.run(write_llm_flow(providers, model={"model": "paid/a", "fallback": "lab/b"}))
    assert get_output(record)["text"] == "Hi"
    assert [request.model for request in model.requests] == ["b"]


def test_model_selection_precedence(client, model, write_llm_flow, monkeypatch):
    flow_fields = {
        "inputs": {"m": {"type": "string"}},
        "models": {"picked": {"model": "{{ inputs.m }}", "temperature": 0.5}},
        "nodes": {
            "same": {"type": "llm", "model": {"model": "{{ ask.config }}", "top_p": 0.1}, "prompt": "Hi"},
            "unset": {"type": "llm", "after": "same", "prompt": "Hi"},
        },
    }
    monkeypatch.setenv("PERDURE_MODEL", "lab/usual")
    flow = write_llm_flow(flow_fields, model="picked")
    for override in (None, "lab/forced"):
        get_output(client.run(flow, {"m": "lab/{{ 1 + 1 }}"}, model=override))
    assert [request.model for request in model.requests] == [*["{{ 1 + 1 }}"] * 2, "usual", *["forced"] * 3]
    assert [request.body.get("temperature") for request in model.requests] == [0.5, 0.5, None] * 2


def test_providers_and_models_are_read_from_shared_files(client, model, tmp_path, monkeypatch):
    project = tmp_path / "project"
    home = tmp_path / "home"
    for directory in (project / ".git", project / "flows", home):
        directory.mkdir(parents=True)
    monkeypatch.setenv("PERDURE_HOME", str(home))
    user_settings = {"providers": {"lab": model.provider(api_key_env="LAB_KEY")}, "models": {"fast": "lab/user"}}
    (home / "perdure.yaml").write_text(json.dumps(user_settings))
    (project / "perdure.yaml").write_text("models: {fast: lab/project}")
    (tmp_path / "perdure.yaml").write_text("outside: the project")
    (project / "flows" / ".env").write_text("LAB_KEY=from-the-file")
    flow = project / "flows" / "a.yaml"
    flow.write_text("name: a\nnodes: {ask: {type: llm, model: fast, prompt: Hi}}")
    get_output(client.run(flow))
    assert (model.requests[0].model, model.requests[0].headers["authorization"]) == ("project", "Bearer from-the-file")
    (project / "perdure.yaml").write_text("\nmodles: {}")
    assert [str(error).partition("project")[2] for error in perdure.check(flow)] == [
        "/perdure.yaml:2: modles: unknown key; did you mean 'models'?"
    ]


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"model": "labb"}, "did you mean 'lab'"),
        ({"model": {"model": "lab", "fallback": "opnai/x"}}, "did you mean 'openai'"),
        ({"model": {"model": "lab", "temperature": 3}}, "less than or equal to 2"),
        ({"attachments": "gone.png"}, "there is no file gone.png"),
        ({"attachments": [{"uri": "x"}]}, "did you mean 'url'"),
        ({"attachments": [{"path": "{{ run.id }}"}]}, "cannot be a template"),
        ({"schema": TOPIC_SCHEMA, "schema_example": {"a": 1}}, "only one of"),
        ({"schema_example": {"a": 1}, "flow": {"outputs": {"b": "{{ ask.data.b }}"}}}, "has no 'b'"),
    ],
)
def test_check_reports_invalid_llm_node(write_llm_flow, fields, expected_message):
    [error] = perdure.check(write_llm_flow(**fields))
    assert expected_message in error.message


def test_truncated_text_fails_without_on_length_continue(client, model, write_llm_flow):
    model.respond = lambda request: ScriptedResponse("Half of", finish="length")
    assert client.run(write_llm_flow()).error.type == "limit"
    truncated_output = get_output(client.run(write_llm_flow(on_length="continue")))
    assert (truncated_output["text"], truncated_output["finish_reason"]) == ("Half of", "length")
    assert client.run(write_llm_flow(on_length="continue", schema={"type": "string"})).error.type == "invalid_output"
    assert len(model.requests) == 3


def test_invalid_output_is_requested_again_with_error(client, model, write_llm_flow):
    model.script({"topic": "c"}, 'Sorry:\n```json\n{"topic": "a"}\n```')
    record = client.run(write_llm_flow(schema=TOPIC_SCHEMA))
    assert "'c' is not one of" in model.prompts[1]
    assert (get_output(record)["data"], record.usage.total_tokens) == ({"topic": "a"}, 30)
    assert [message["role"] for message in get_output(record)["context"]] == ["user", "assistant"]
    assert '"c"' not in get_streamed_text(client, record)


def test_output_corrections_are_bounded_per_model(client, model, write_llm_flow):
    model.respond = lambda request: '{"topic": "a'
    record = client.run(write_llm_flow(schema=TOPIC_SCHEMA, model={"model": "lab/a", "fallback": "lab/b"}))
    assert (record.error.type, record.usage.total_tokens) == ("invalid_output", 90)
    assert [(request.model, request.prompt == "Hi") for request in model.requests] == [
        (name, is_first) for name in "ab" for is_first in (True, False, False)
    ]


def test_python_type_as_schema(client, model):
    class Line(pydantic.BaseModel):
        cents: int

    model.script({"value": [{"cents": "x"}]}, {"value": [{"cents": 5}]})
    node = perdure.Llm(model="lab/m", prompt="Hi", schema=list[Line])
    result = get_output(
        client.run(perdure.Flow(name="typed", providers={"lab": model.provider()}, nodes={"ask": node}))
    )
    assert (result["data"], result["text"]) == ([{"cents": 5}], '[{"cents": 5}]')


def test_schema_is_inferred_from_example():
    example = {"total": 10, "note": None, "lines": [{"sku": "A", "gift": True}, {"sku": None}], "tags": []}
    schema = infer_schema(example)
    for valid_value in (example, {"total": 9.5, "note": "x", "lines": [{"sku": "B"}], "tags": [1]}):
        assert not list(validate_value(schema, valid_value))
    for invalid_fields in ({"total": "10"}, {"lines": [{}]}, {"lines": [{"sku": 1}]}, {"tags": "a"}):
        assert list(validate_value(schema, {**example, **invalid_fields}))


def test_attachments_from_every_source(client, model, write_llm_flow, tmp_path):
    (tmp_path / "really-a-jpeg.png").write_bytes(JPEG)
    (tmp_path / "no-extension").write_bytes(PNG)
    (tmp_path / "notes.md").write_text("# Notes")
    inputs = {
        "files": {"type": "array", "items": {"type": "file"}},
        "absent": {"type": "file", "default": None},
        "text": {"type": "string"},
        "name": {"default": "a b"},
    }
    attachments = [
        "really-a-jpeg.png",
        "{{ inputs.files }}",
        "{{ inputs.absent }}",
        "{{ inputs.text }}",
        {"base64": "{{ inputs.text }}"},
        f"data:image/png;base64,{encode_base64(PNG)}",
        {"url": "https://example.com/{{ inputs.name }}.webp"},
        "notes.md",
    ]
    input_values = {"files": [tmp_path / "no-extension"] * 2, "text": encode_base64(PNG)}
    record = client.run(write_llm_flow({"inputs": inputs}, attachments=attachments), input_values)
    assert get_image_urls(model.requests[0]) == [
        f"data:image/jpeg;base64,{encode_base64(JPEG)}",
        *[f"data:image/png;base64,{encode_base64(PNG)}"] * 5,
        "https://example.com/a%20b.webp",
    ]
    assert "# Notes" in model.prompts[0]
    assert client.read_file(get_output(record)["context"][0]["content"][1]["file"]) == JPEG


@pytest.mark.parametrize(
    "input_value",
    [
        "secret.png",
        {"path": "secret.png"},
        {"file": "secret.png"},
        {"url": "file:secret.png"},
        [{"url": "https://example.com/a.png"}],
    ],
)
def test_rendered_attachment_is_never_opened(client, model, write_llm_flow, tmp_path, input_value):
    (tmp_path / "secret.png").write_bytes(PNG)
    record = client.run(write_llm_flow({"inputs": {"a": {}}}, attachments="{{ inputs.a }}"), {"a": input_value})
    assert (record.error.type, model.requests) == ("invalid_input", [])


def test_private_host_is_fetched_only_if_named_in_flow(client, model, write_llm_flow):
    def handle_request(request):
        return (302, {"location": "/b"}, b"") if request.path == "/a" else (200, {}, PNG)

    flow_fields = {"inputs": {"a": {"type": "string"}}, "providers": {"lab": model.provider("gemini")}}
    with run_web_server(handle_request) as web_server:
        record = client.run(
            write_llm_flow(flow_fields, attachments={"url": "{{ inputs.a }}"}), {"a": f"{web_server.url}/a"}
        )
        assert ("private address" in record.error.message, web_server.requests) == (True, [])
        get_output(
            client.run(write_llm_flow(flow_fields, attachments={"url": web_server.url + "/{{ inputs.a }}"}), {"a": "a"})
        )
    assert model.requests[0].messages[0]["parts"][1] == {
        "inlineData": {"mimeType": "image/png", "data": encode_base64(PNG)}
    }


def test_rendered_prompt_distinguishes_content_parts_from_data(client, model, write_llm_flow):
    flow = write_llm_flow({"inputs": {"a": {}}}, prompt="{{ inputs.a }}")
    file = client.add_file(PNG, "a.png")
    for input_value in ([{"type": "text", "text": "Look"}, file], [{"url": "https://example.com/a.png"}, "b"]):
        get_output(client.run(flow, {"a": input_value}))
    assert (model.prompts, len(get_image_urls(model.requests[0]))) == (["Look", json.dumps(input_value)], 1)
    assert "the prompt is empty" in client.run(flow, {"a": " "}).error.message


def test_generated_image_is_attached_to_later_node(client, model, write_llm_flow):
    message = {"content": "Done", "images": [{"image_url": {"url": f"data:image/png;base64,{encode_base64(PNG)}"}}]}
    model.script(ScriptedResponse(body={"choices": [{"message": message, "finish_reason": "stop"}]}))
    look_node = {"type": "llm", "model": "lab", "context": "{{ ask.context }}", "attachments": "{{ ask.files }}"}
    record = client.run(
        write_llm_flow({"nodes": {"look": look_node}}, model={"model": "lab", "modalities": ["text", "image"]})
    )
    [file] = get_output(record)["files"]
    assert (client.read_file(file), get_output(record, "look")["files"]) == (PNG, [])
    assert get_image_urls(model.requests[1]) == [f"data:image/png;base64,{encode_base64(PNG)}"]


def test_max_cost_requires_price(client, write_llm_flow):
    with pytest.raises(UsageError, match="price of lab/small is not known"):
        client.start(write_llm_flow(), max_cost=1)
    priced_flow = write_llm_flow(model={"model": "lab", "price": {"input": 100, "output": 200}})
    assert client.wait(client.start(priced_flow, max_cost=1)).usage.cost == 0.002


def test_models_command_lists_models(model, write_llm_flow, tmp_path, monkeypatch):
    def run_models_command(*arguments):
        return run_cli("models", *arguments, cwd=tmp_path)

    monkeypatch.setenv("OLLAMA_HOST", model.root)
    (tmp_path / ".env").write_text(f"ANTHROPIC_API_KEY=the-key\nANTHROPIC_BASE_URL={model.root}\n")
    model.models = ["one"]
    process = run_models_command("--flow", str(write_llm_flow()))
    assert (process.status, process.stdout.split()) == (0, ["anthropic/one", "ollama/one", "lab/one"])
    assert "openai (OPENAI_API_KEY)" in process.stderr
    assert [run_models_command(name).status for name in ("openai", "opnai")] == [1, 2]


@pytest.mark.parametrize(
    ("fields", "expected_count"),
    [
        ("prompt: 'Summarise {{ inputs.report }}'", 1),
        ("prompt: 'Summarise {{ inputs.report }}', attachments: '{{ inputs.report }}'", 1),
        ("prompt: 'Suggest a title for {{ inputs.report.name }}'", 0),
        ("prompt: 'Explain {{ inputs.report | tojson }}'", 0),
    ],
)
def test_file_in_prompt_text_is_attached_once(client, write_flow, model, tmp_path, fields, expected_count):
    (tmp_path / "report.txt").write_text("Sales doubled.")
    flow = write_flow(f"inputs: {{report: {{type: file}}}}\nnodes: {{read: {{type: llm, model: lab, {fields}}}}}")
    assert client.run(flow, {"report": tmp_path / "report.txt"}).status == "completed"
    assert model.prompts[0].count("Sales doubled.") == expected_count


def test_validation_limit_error_is_not_retried(client, write_flow, model):
    model.respond = lambda request: "some words " * 6 + "!"
    schema = r"{type: string, pattern: '^(\w+\s?)*\1$'}"
    record = client.run(write_flow(f"nodes: {{n: {{type: llm, model: lab, prompt: x, timeout: 3, schema: {schema}}}}}"))
    assert (record.error.type, len(model.requests)) == ("limit", 1)
