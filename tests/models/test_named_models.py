"""The models that the source, the docs and the examples name are current."""

import re
from pathlib import Path

import pytest
from genai_prices.data_snapshot import get_snapshot

from perdure_activities.models import validate_model_config
from perdure_activities.runners.llm.config import list_candidate_configs
from perdure_activities.runtime.environment import Environment
from perdure_flow.compiler.compiler import compile_flow
from perdure_flow.models.config import DEFAULT_MODEL
from perdure_flow.nodes import Llm
from support.model_server import ScriptedResponse

ROOT = Path(__file__).parents[2]
DIRECTORIES = ("activities", "app", "benchmarks", "deploy", "docs", "examples", "flow", "worker", "workflows")
SUFFIXES = (".py", ".md", ".yaml", ".yml", ".js", ".html")
# Its patterns describe the models that users may still name, old ones included.
PROFILE_TABLE = ROOT / "flow/perdure_flow/models/profiles.py"
MODEL_NAME = re.compile(
    r"\b(?:(?:gpt|chatgpt|claude|gemini|deepseek|tts|dall-e)-|(?<=openai/)o(?=\d))[\w.-]*\w(?![\w.-]*[*\[])"
)
PRICE_LIST_IDS = {"openai": "openai", "anthropic": "anthropic", "gemini": "google", "deepseek": "deepseek"}


def read_project_files():
    paths = [ROOT / "README.md", ROOT / "docker-compose.yml"]
    paths += [path for name in DIRECTORIES for path in (ROOT / name).rglob("*") if path.suffix in SUFFIXES]
    return {path: path.read_text() for path in paths if path != PROFILE_TABLE}


def find_deprecated_names(text):
    import openai.types
    from anthropic.resources.messages.messages import DEPRECATED_MODELS

    deprecated = set(DEPRECATED_MODELS)
    # The openai package lists them in the docstring that follows each type alias.
    for path in Path(openai.types.__file__).parent.rglob("*_model.py"):
        notices = path.read_text().partition('"""Deprecated values:')[2]
        for names in re.findall(r'^- ((?:"[^"]+",?\s*)+):', notices, re.MULTILINE):
            deprecated.update(re.findall(r'"([^"]+)"', names))
    providers = [provider for provider in get_snapshot().providers if provider.id in PRICE_LIST_IDS.values()]
    return {
        name
        for name in set(MODEL_NAME.findall(text.lower()))
        if name in deprecated or any(getattr(provider.find_model(name), "deprecated", False) for provider in providers)
    }


def test_deprecations_are_read_from_all_sources():
    from anthropic.resources.messages.messages import DEPRECATED_MODELS

    claude = next(iter(DEPRECATED_MODELS))
    names = {"gpt-5.1", "gpt-image-1", "tts-1", "o3", "gemini-2.5-flash-image", claude}
    assert find_deprecated_names(". ".join(f"openai/{name}" for name in names)) == names


def test_no_named_model_is_deprecated():
    files = read_project_files()
    names = find_deprecated_names("\n".join(files.values()))
    locations = [(name, str(path.relative_to(ROOT))) for name in names for path in files if name in files[path].lower()]
    assert locations == []


def test_named_models_are_in_price_list():
    text = "\n".join(read_project_files().values())
    references = set(re.findall(rf"(?<![\w/.-])({'|'.join(PRICE_LIST_IDS)})/({MODEL_NAME.pattern})", text))
    assert tuple(DEFAULT_MODEL.split("/")) in references
    for provider, model in references:
        assert get_snapshot().find_provider(None, PRICE_LIST_IDS[provider], None).find_model(model), model


def test_suggested_models_support_example_settings(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    text = "\n".join(read_project_files().values())
    commands = set(re.findall(r"perdure run (?:examples/)?([\w-]+\.yaml) .*--model (openai/\S+)", text))
    assert ("triage.yaml" in dict(commands)) and len(commands) > 1
    for file_name, model in commands:
        for binding in compile_flow(ROOT / "examples" / file_name, model=model).sites.values():
            if not isinstance(binding.node, Llm):
                continue
            for config in list_candidate_configs(binding.node, binding, Environment()):
                validate_model_config(config, binding.module.flow.providers, Environment())


@pytest.fixture
def openai_endpoint(model, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "test-key")
    monkeypatch.setenv("OPENAI_BASE_URL", model.url)
    monkeypatch.delenv("PERDURE_MODEL", raising=False)
    return model


def test_default_model_reasons_only_with_explicit_effort(client, write_flow, openai_endpoint):
    openai_endpoint.respond = lambda request: ScriptedResponse("Done", usage=(1000, 1000))
    flow = write_flow("""
        nodes:
          sampled: {type: llm, prompt: A, model: {temperature: 0.2, frequency_penalty: 0.5, max_tokens: 20}}
          reasoned: {type: llm, prompt: B, model: {reasoning_effort: high}, after: sampled}
    """)
    record = client.run(flow, max_cost=1)
    assert (record.status, record.usage.cost > 0) == ("completed", True)
    sampled, reasoned = openai_endpoint.requests
    assert {f"openai/{sampled.model}", f"openai/{reasoned.model}"} == {DEFAULT_MODEL}
    assert sampled.body.items() >= {"reasoning_effort": "none", "temperature": 0.2, "frequency_penalty": 0.5}.items()
    assert (reasoned.protocol, reasoned.body["reasoning"]["effort"]) == ("openai-responses", "high")


def test_replacement_model_does_not_inherit_default_effort(client, write_flow, openai_endpoint):
    openai_endpoint.script(ScriptedResponse(status=400))
    flow = write_flow("nodes: {ask: {type: llm, prompt: A, model: {fallback: lab/other}}}")
    assert client.run(flow).status == client.run(flow, model="lab/override").status == "completed"
    efforts = [(request.model, request.body.get("reasoning_effort")) for request in openai_endpoint.requests[1:]]
    assert efforts == [("other", None), ("override", None)]
