"""`local/` models: download, template translation and the Ollama daemon."""

import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import httpx
import jinja2
import pytest

from perdure_flow.errors import SetupError
from perdure_worker.embedded.progress import DownloadProgress
from perdure_worker.local_model import modelfile, ollama_server, weights

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATES = {
    "default system": (
        "{% if messages[0].role != 'system' %}<s>system\nBe \"kind\".<end>\n{% endif %}"
        "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}<s>assistant\n"
    ),
    "no headers": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% elif m.role == 'system' %}«{{ m.content }}»{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    ),
}


def build_messages(**contents):
    return [{"role": role.rstrip("_"), "content": content} for role, content in contents.items()]


def request_completion(url, **body):
    response = httpx.post(f"{url}/v1/chat/completions", json={"temperature": 0, **body}, timeout=200)
    return response.raise_for_status().json()


def build_test_modelfile(directory, template, **config):
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "tokenizer_config.json").write_text(json.dumps({"chat_template": template, "eos_token": "</s>"}))
    return modelfile.build_modelfile("some/model", directory)


def test_model_responds_follows_schema_and_survives_kill(isolated_home, get_daemon_process, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-must-not-leak")
    with ThreadPoolExecutor(3) as executor:
        [(url, name)] = set(executor.map(lambda _: ollama_server.ensure_model(isolated_home, REPOSITORY), range(3)))
    # The response must be short: on a busy machine, inference is several times slower.
    messages = build_messages(system="Answer in one short sentence.", user="What is the capital of France?")
    [choice] = request_completion(url, model=name, messages=messages)["choices"]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"

    process = get_daemon_process("ollama")
    processes = [process, *process.children()]
    connections = [connection for member in processes for connection in member.net_connections()]
    assert {connection.laddr.ip for connection in connections} == {"127.0.0.1"}
    assert "OPENAI_API_KEY" not in process.environ()
    process.kill()
    while process.is_running():
        time.sleep(0.01)
    assert ollama_server.ensure_model(isolated_home, REPOSITORY) == (url, name)

    schema = {"type": "object", "properties": {"colour": {"enum": ["teal"]}}, "required": ["colour"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    [choice] = request_completion(
        url, model=name, messages=build_messages(user="Name a colour."), response_format=response_format
    )["choices"]
    assert json.loads(choice["message"]["content"]) == {"colour": "teal"}


def test_translated_template_matches_jinja_template(isolated_home, tmp_path):
    url, name = ollama_server.ensure_model(isolated_home, REPOSITORY)
    derived_model = f"template-test-{os.getpid()}"

    def render_prompt(source, **body):
        template = build_test_modelfile(tmp_path, source).split('"""')[1]
        httpx.post(f"{url}/api/create", json={"model": derived_model, "from": name, "template": template}, timeout=60)
        try:
            return request_completion(url, model=derived_model, _debug_render_only=True, **body)["_debug_info"][
                "rendered_template"
            ]
        finally:
            httpx.request("DELETE", f"{url}/api/delete", json={"model": derived_model})

    for source in TEMPLATES.values():
        for messages in (
            build_messages(user="{{ a }}"),
            build_messages(system="s", user="a", assistant="b", user_="c"),
        ):
            expected = jinja2.Template(source).render(messages=messages, eos_token="</s>")
            assert render_prompt(source, messages=messages) == expected

    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        *build_messages(user="a"),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        *build_messages(tool="2"),
    ]
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
    text = render_prompt("{# <tool_call> #}" + TEMPLATES["default system"], messages=messages, tools=tools)
    assert '"description":"Adds."' in text
    assert '<s>assistant\n<tool_call>\n{"name": "add", "arguments": {"a":1}}\n</tool_call><end>\n<s>user\n' in text
    assert "<tool_response>\n2\n</tool_response><end>\n<s>assistant" in text


def test_modelfile_has_stop_tokens_and_context_size(tmp_path):
    text = build_test_modelfile(tmp_path, TEMPLATES["default system"], max_position_embeddings=2048)
    assert {'PARAMETER stop "<end>"', 'PARAMETER stop "</s>"', "PARAMETER num_ctx 2048"} <= set(text.splitlines())
    with pytest.raises(SetupError, match="no chat template"):
        build_test_modelfile(tmp_path, None)


def test_download_updates_progress(tmp_path, monkeypatch, capfd):
    progress = DownloadProgress("test")
    monkeypatch.setattr(weights, "show_progress", lambda title: nullcontext(progress))
    weights.download_files(REPOSITORY, ["config.json"], tmp_path, description="the settings")
    assert progress.completed_bytes == (tmp_path / "config.json").stat().st_size
    assert "config.json" not in capfd.readouterr().err  # The library draws no bar of its own.


def test_unsupported_architecture_is_reported(isolated_home, monkeypatch):
    def download_config_files(repository, directory):
        directory.mkdir(parents=True, exist_ok=True)
        build_test_modelfile(directory, TEMPLATES["no headers"], architectures=["TeapotForCausalLM"])
        (directory / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}" + bytes(1024))
        return []

    monkeypatch.setattr(weights, "download_config_files", download_config_files)
    with pytest.raises(SetupError, match=r"cannot import tests/teapot: unsupported architecture .TeapotForCausalLM"):
        ollama_server.ensure_model(isolated_home, "tests/teapot")


@pytest.mark.parametrize("repository", ["", "smollm", "a/b/c", "../x", "a/..", "a/b c", "a/b:cloud"])
def test_invalid_repository_name_is_rejected_before_start(isolated_home, repository):
    with pytest.raises(SetupError, match="local/OWNER/NAME"):
        ollama_server.ensure_model(isolated_home, repository)
    assert not isolated_home.exists()


def test_unreachable_hub_is_reported(tmp_path):
    code = "import perdure_worker.local_model.weights as w; w.download_config_files('some/model', None)"
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{unused_socket.getsockname()[1]}"}
        result = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "SetupError: could not download some/model from Hugging Face" in result.stderr
