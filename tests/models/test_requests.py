"""The URL, API key, settings, context and media of a request."""

import asyncio
import base64
import json

import pytest
from pydantic import ValidationError

from perdure_activities.models import ModelRequest, send_model_request, validate_model_config
from perdure_activities.models.model_list import list_models
from perdure_activities.runtime.environment import Environment
from perdure_flow.conversation.messages import normalize_messages
from perdure_flow.errors import StepError, UsageError
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.providers import BUILTIN_PROVIDERS, LOCAL_PROVIDER, PROTOCOLS, Provider, resolve_provider
from perdure_flow.plugins import get_entry_points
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

CHAT_PATH = "/chat/completions"


def call_named_model(model, providers=None, **config):
    declared_providers = {name: Provider(**fields) for name, fields in (providers or {}).items()}
    config = ModelConfig(model=model, **config)
    return asyncio.run(
        send_model_request(
            ModelRequest(
                config=config,
                providers=declared_providers,
                environment=Environment(),
                messages=[build_user_message("Hi")],
            )
        )
    )


@pytest.mark.parametrize(
    ("model", "base_path", "path", "header"),
    [
        ("openai/gpt-5.1", "/v1/", f"/v1{CHAT_PATH}", "authorization"),
        ("openai/gpt-5.6", "/v1", "/v1/responses", "authorization"),
        ("azure/mine", "/", f"/openai/v1{CHAT_PATH}", "api-key"),
        (
            "azure/mine",
            "/openai/deployments/d?api-version=1",
            f"/openai/deployments/d{CHAT_PATH}?api-version=1",
            "api-key",
        ),
        ("anthropic/claude-haiku-4-5", "", "/v1/messages", "x-api-key"),
        ("gemini/a b/c", "", "/v1beta/models/a%20b%2Fc:streamGenerateContent?alt=sse", "x-goog-api-key"),
        ("openrouter/qwen/qwen3", "/api/v1", f"/api/v1{CHAT_PATH}", "authorization"),
        ("deepseek/deepseek-chat", "", CHAT_PATH, "authorization"),
        ("minimax/MiniMax-M2", "/v1", f"/v1{CHAT_PATH}", "authorization"),
        ("zhipu/glm-5", "/api/paas/v4", f"/api/paas/v4{CHAT_PATH}", "authorization"),
        ("ollama/qwen3:4b", "", f"/v1{CHAT_PATH}", None),
    ],
)
def test_builtin_provider_reads_environment_variables(server, monkeypatch, model, base_path, path, header):
    provider = BUILTIN_PROVIDERS[model.partition("/")[0]]
    monkeypatch.setenv(provider["base_url_env"], server.root + base_path if header else f"127.0.0.1:{server.port}")
    monkeypatch.setenv(provider["api_key_env"] or "UNUSED", " the-key\n")
    assert call_named_model(model).text == "Hi"
    [request] = server.requests
    assert request.path == path
    key_headers = {name: value.removeprefix("Bearer ") for name, value in request.headers.items() if "the-key" in value}
    assert key_headers == ({header: "the-key"} if header else {})


def test_named_credentials_and_secret_headers(server, monkeypatch):
    for name, value in {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "own", "WORK": "work", "TEAM": "t"}.items():
        monkeypatch.setenv(name, value)
    call_named_model(
        "work/m", {"work": {"use": "openai", "api_key_env": "WORK", "headers": {"X-Team": {"env": "TEAM"}}}}
    )
    call_named_model("openai/m", {"openai": server.provider()})
    work_headers, other_headers = (request.headers for request in server.requests)
    assert (work_headers["authorization"], work_headers["x-team"]) == ("Bearer work", "t")
    assert "authorization" not in other_headers


def test_base_url_in_flow_overrides_variable():
    provider = resolve_provider("openai", {"openai": Provider(base_url="http://127.0.0.1:1/v1")})
    assert (provider.base_url_env, provider.api_key_env) == (None, "OPENAI_API_KEY")


@pytest.mark.parametrize(
    ("model", "providers", "expected_message"),
    [
        ("openai/gpt-5.1", {}, "set OPENAI_API_KEY, or put it in a .env file.* --model local/"),
        ("opnai/gpt-5.1", {}, "did you mean 'openai'"),
        ("gpt-5.1", {}, "provider/model"),
        ("a/m", {"a": Provider(use="b"), "b": Provider(use="a")}, "provider 'a'"),
        ("a/m", {"a": Provider(protocol="gemini")}, "needs a base_url"),
    ],
)
def test_config_validation_error_names_cause(monkeypatch, model, providers, expected_message):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(UsageError, match=expected_message):
        validate_model_config(ModelConfig(model=model), providers, Environment())


def test_config_validation_accepts_dotenv_key_and_local_model(tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    (tmp_path / ".env").write_text("OPENAI_API_KEY=abc\n")
    assert validate_model_config(ModelConfig(model="openai/m"), {}, Environment(tmp_path)) is None
    assert validate_model_config(ModelConfig(model=f"{LOCAL_PROVIDER}/a/b"), {}, Environment()) is None


@pytest.mark.parametrize(
    ("model_class", "fields"),
    [
        (ModelConfig, {"temperature": 2.1}),
        (ModelConfig, {"temperature": True}),
        (ModelConfig, {"top_p": -0.1}),
        (ModelConfig, {"max_tokens": 0}),
        (ModelConfig, {"presence_penalty": 3}),
        (ModelConfig, {"reasoning_effort": "huge"}),
        (Provider, {"protocol": "openai"}),
        (Provider, {"base_url": "localhost:8000"}),
        (Provider, {"base_url": "https://me:secret@example.com"}),
        (Provider, {"api_key_env": "sk-abc"}),
    ],
)
def test_invalid_config_value_is_rejected(model_class, fields):
    with pytest.raises(ValidationError, match=next(iter(fields))):
        model_class(**fields)


def test_only_configured_settings_are_sent(server):
    minimal_body = {"model": "m", "messages": [build_user_message("Hi")], "stream": True}
    assert capture_request_body(server, profile="conservative") == minimal_body
    assert capture_request_body(server, temperature=0) == {
        **minimal_body,
        "temperature": 0,
        "stream_options": {"include_usage": True},
    }
    assert capture_request_body(server, "gemini") == {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}
    merged_body = capture_request_body(server, "gemini", temperature=0, extra_body={"generationConfig": {"seed": 1}})
    assert merged_body["generationConfig"] == {"temperature": 0, "seed": 1}


def build_profile_options(profile, model):
    return {"protocol": profile if profile in PROTOCOLS else "openai-chat", "profile": profile, "model": model}


@pytest.mark.parametrize(
    ("profile", "model", "options", "expected"),
    [
        ("openai", "gpt-5.1", {"max_tokens": 9}, {"max_completion_tokens": 9, "max_tokens": None}),
        ("openai", "gpt-5.1", {"temperature": 0.2}, {"temperature": 0.2}),
        ("openai", "gpt-5.1", {"reasoning_effort": "minimal"}, {"reasoning_effort": "low"}),
        ("openai", "o3", {"reasoning_effort": "max", "top_p": 1}, {"reasoning_effort": "high", "top_p": None}),
        ("deepseek", "m", {"max_tokens": 9}, {"max_tokens": 9, "max_completion_tokens": None}),
        (
            "deepseek",
            "m",
            {"reasoning_effort": "medium"},
            {"thinking": {"type": "enabled"}, "reasoning_effort": "high"},
        ),
        ("zhipu", "glm-4.7", {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}),
        ("zhipu", "glm-5.3", {"reasoning_effort": "none"}, {"reasoning_effort": "low"}),
        ("minimax", "m", {"temperature": 0}, {"temperature": 0.01}),
        ("openrouter", "a/b", {"reasoning_effort": "low"}, {"reasoning": {"effort": "low"}, "reasoning_effort": None}),
        ("anthropic", "claude-sonnet-4-6", {"reasoning_effort": "xhigh"}, {"output_config": {"effort": "max"}}),
        (
            "anthropic",
            "claude-haiku-4-5",
            {"reasoning_effort": "high", "max_tokens": 2000},
            {"thinking": {"type": "enabled", "budget_tokens": 1500}},
        ),
        ("anthropic", "claude-3-5-haiku-latest", {"temperature": 0.2}, {"max_tokens": 8192, "temperature": 0.2}),
        (
            "gemini",
            "gemini-2.5-flash",
            {"reasoning_effort": "none"},
            {"generationConfig": {"thinkingConfig": {"thinkingBudget": 0}}},
        ),
    ],
)
def test_settings_are_mapped(server, profile, model, options, expected):
    body = capture_request_body(server, **build_profile_options(profile, model), **options)
    assert {key: body.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("profile", "model", "options"),
    [
        ("openai", "gpt-5.1", {"temperature": 0.2, "reasoning_effort": "low"}),
        ("openai", "gpt-4o", {"reasoning_effort": "low"}),
        ("conservative", "m", {"reasoning_effort": "low"}),
        ("minimax", "MiniMax-M2", {"reasoning_effort": "none"}),
        ("deepseek", "deepseek-reasoner", {"temperature": 0.2}),
        ("anthropic", "claude-opus-5", {"top_p": 0.2}),
        ("anthropic", "claude-haiku-4-5", {"temperature": 1.5}),
        ("anthropic", "claude-haiku-4-5", {"top_p": 0.5, "temperature": 0.5}),
        ("anthropic", "claude-haiku-4-5", {"max_tokens": 500, "reasoning_effort": "low"}),
        ("anthropic", "m", {"frequency_penalty": 1}),
        ("anthropic", "m", {"modalities": ["image"]}),
        ("gemini", "gemini-3.5-flash", {"temperature": 0.2}),
        ("gemini", "m", {"presence_penalty": 1}),
    ],
)
def test_unsupported_setting_is_rejected_by_name(server, profile, model, options):
    error = capture_model_error(server, **build_profile_options(profile, model), **options)
    assert next(iter(options)) in error.message
    assert (error.type, error.retryable, server.requests) == ("bad_request", False, [])


def create_reasoning_context(server, protocol, **options):
    server.script(ScriptedResponse("Looking.", thought="A private thought.", tool_calls=[("stock", {"sku": "A1"})] * 2))
    response = run_model_call(server, protocol, tools=[STOCK_TOOL], **options)
    return json.loads(
        json.dumps([build_user_message("Hi"), *response.messages, *build_tool_results(response)], sort_keys=True)
    )


@parametrize_protocols
def test_reasoning_is_sent_only_to_originating_model(server, protocol):
    context = create_reasoning_context(server, protocol)
    reasoning_marker = {"openai-chat": "A private thought.", "gemini": "c2VhbGVk"}.get(protocol, "sealed")
    for other_protocol, model in [(protocol, "other"), *((name, "m") for name in PROTOCOLS)]:
        body = json.dumps(capture_request_body(server, other_protocol, context, tools=[STOCK_TOOL], model=model))
        assert (reasoning_marker in body) == ((other_protocol, model) == (protocol, "m"))
        assert (body.count("Looking."), body.count("A1")) == (1, 2)


@parametrize_protocols
def test_edited_turn_replaces_native_form(server, protocol):
    context = create_reasoning_context(server, protocol)
    context[1]["content"] = "Edited."
    body = json.dumps(capture_request_body(server, protocol, context, tools=[STOCK_TOOL]))
    assert ("Edited." in body, "Looking." in body) == (True, False)


def test_tool_call_from_other_provider_is_adapted(server):
    context = [build_user_message("Hi")]
    for _ in range(2):
        context += [{"role": "ai", "tool_name": "stock", "tool_call_id": "functions.stock:0", "arguments": "{}"}]
        context += [{"role": "tool", "tool_call_id": "functions.stock:0", "content": {"left": 3}}]
    blocks = [message["content"][0] for message in capture_request_body(server, "anthropic", context)["messages"][1:]]
    assert blocks[0]["id"] == blocks[1]["tool_use_id"] != blocks[2]["id"] == blocks[3]["tool_use_id"]
    assert blocks[0]["id"].replace("_", "").isalnum()
    call_part, result_part = (
        turn["parts"][0] for turn in capture_request_body(server, "gemini", context)["contents"][1:3]
    )
    assert call_part["thoughtSignature"] == "skip_thought_signature_validator"
    assert result_part == {"functionResponse": {"name": "stock", "response": {"output": '{"left": 3}'}}}
    assert (
        capture_request_body(server, messages=context, profile="deepseek", tools=[STOCK_TOOL])["messages"][1][
            "reasoning_content"
        ]
        == ""
    )


def test_think_tags_and_call_signatures_are_echoed(server):
    signed_call = {"id": "a", "function": {"name": "stock"}, "extra_content": {"google": {"thought_signature": "s"}}}
    message = {"content": "<think>Hm.</think>\n\nYes", "tool_calls": [signed_call]}
    server.script(ScriptedResponse(body={"choices": [{"message": message, "finish_reason": "stop"}]}))
    response = run_model_call(server, profile="minimax")
    echoed = capture_request_body(
        server,
        messages=[build_user_message("Hi"), *response.messages, *build_tool_results(response)],
        profile="minimax",
    )["messages"][1]
    assert (response.text, echoed["content"]) == ("Yes", message["content"])
    assert echoed["tool_calls"][0]["extra_content"] == signed_call["extra_content"]


@pytest.mark.parametrize(
    ("context", "expected_message"),
    [
        ("text", "must be a list"),
        ([{"role": "usr", "content": "a"}], "message 1 .* did you mean 'user'"),
        ([build_user_message("a"), {"role": "user", "contents": "a"}], "message 2 .* did you mean 'content'"),
        ([{"role": "tool", "content": "a"}], "needs a tool_call_id"),
        ([{"role": "ai", "tool_name": "f", "tool_call_id": "a", "arguments": "{"}], "not valid JSON"),
        ([build_user_message({"type": "image"})], "has content that is not"),
    ],
)
def test_invalid_context_has_specific_message(context, expected_message):
    with pytest.raises(StepError, match=expected_message):
        normalize_messages(context)


def test_normalized_messages_are_not_copied(server):
    messages = [
        *create_reasoning_context(server, "anthropic"),
        build_user_message({"type": "text", "text": "a"}, {"type": "url", "url": "u"}),
    ]
    assert all(result is message for result, message in zip(normalize_messages(messages), messages, strict=True))
    table_row = {"role": "Human", "content": "a", "tool_name": None, "tool_call_id": "", "arguments": None}
    assert normalize_messages([table_row, None]) == [build_user_message("a")]


@pytest.mark.parametrize(
    ("context", "expected_message"),
    [
        ([build_user_message(" ")], "the prompt is empty"),
        (
            [build_user_message("a"), {"role": "ai", "tool_name": "f", "tool_call_id": "x"}, build_user_message("b")],
            "'x' to f has no result",
        ),
        (
            [build_user_message("a"), {"role": "tool", "tool_call_id": "x", "content": "3"}],
            "'x' does not follow its call",
        ),
    ],
)
def test_empty_or_unpaired_context_is_not_sent(server, context, expected_message):
    assert expected_message in capture_model_error(server, messages=context).message
    assert not server.requests


@parametrize_protocols
@pytest.mark.parametrize("media_type", ["image/png", "application/pdf", "audio/mpeg", "video/mp4", "application/zip"])
def test_media_is_sent_only_if_supported(server, protocol, media_type):
    context, encoded = (
        [build_user_message("Look", create_file("the-file", media_type, b"pixels"))],
        base64.b64encode(b"pixels").decode(),
    )
    is_unsupported = protocol in ("anthropic", "openai-responses") and media_type.startswith(("audio", "video"))
    if is_unsupported or media_type == "application/zip":
        assert f"does not accept the-file ({media_type})" in capture_model_error(server, protocol, context).message
    else:
        assert encoded not in json.dumps(run_model_call(server, protocol, context).request)
        assert encoded in json.dumps(server.requests[0].body)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_text_file_is_sent_as_text(server, encoding):
    run_model_call(
        server, messages=[build_user_message("Read", create_file("a.csv", "text/csv", "né,1".encode(encoding)))]
    )
    assert server.prompts == ['Read\n\n<file name="a.csv">\nné,1\n</file>']


def test_url_is_fetched_only_if_provider_cannot(server):
    async def fetch_url(url):
        return b"pixels", "image/png"

    context = [build_user_message("Look", {"type": "url", "url": "https://example.com/a.png"})]
    assert "example.com" in json.dumps(capture_request_body(server, messages=context, fetch_url=fetch_url))
    assert "data:image/png;base64" in json.dumps(
        capture_request_body(server, messages=context, fetch_url=fetch_url, profile="ollama")
    )


@parametrize_protocols
def test_models_are_listed(server, protocol, monkeypatch):
    providers = {"lab": Provider(**server.provider(protocol, api_key_env="LAB_KEY"))}
    assert asyncio.run(list_models("lab", providers, Environment())).missing == "LAB_KEY"
    monkeypatch.setenv("LAB_KEY", "key")
    assert asyncio.run(list_models("lab", providers, Environment())).models == ["lab/large", "lab/small"]


def test_plugin_adds_protocol_and_provider(server, tmp_path, monkeypatch):
    (tmp_path / "acme_models.py").write_text(
        "from perdure_activities.models.openai_chat import OpenAIChat\n"
        "class Acme(OpenAIChat):\n    def path(self): return '/acme/chat/completions'\n"
        f"PROVIDER = {server.provider('acme')!r}\n"
    )
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[perdure.protocols]\nacme = acme_models:Acme\n[perdure.providers]\nacme = acme_models:PROVIDER\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    get_entry_points.cache_clear()
    try:
        assert call_named_model("acme/m").text == "Hi"
    finally:
        get_entry_points.cache_clear()
    assert server.requests[0].path == "/v1/acme/chat/completions"
