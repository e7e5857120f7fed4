"""Generation of an Ollama Modelfile for a downloaded model.

Ollama cannot run a model's Jinja chat template. It picks a similar one from a short list, and without a match it sends
unformatted text, to which a chat model responds with nonsense. This module renders the Jinja template with placeholder
messages, and turns the text between them into a template in Ollama's own language.
"""

import json
import re
import time
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from perdure_flow.errors import SetupError

# Memory use grows with the context, and a small model without a token limit can repeat itself for many minutes.
MAX_CONTEXT_TOKENS = 16_384
MAX_RESPONSE_TOKENS = 4_096

_PLACEHOLDER = "PERDUREPLACEHOLDER"
# The convention of models whose own template mentions <tool_call>.
_TOOL_DEFINITIONS_TEMPLATE = """{{ if .Tools }}

You may call the functions described in these tags:
<tools>{{ range .Tools }}
{"type": "function", "function": {{ json .Function }}}{{ end }}
</tools>

To call one, answer with its name and arguments as JSON in these tags:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>{{ end }}"""
_TOOL_CALLS_TEMPLATE = """{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}"""
_TOOL_RESULT_OR_TEXT_TEMPLATE = """{{ if eq .Role "tool" }}<tool_response>
{{ .Content }}
</tool_response>{{ else }}{{ .Content }}{{ end }}"""


def build_modelfile(repository: str, directory: Path) -> str:
    """Return the Modelfile for the Hugging Face model in `directory`.

    Raise `SetupError` if its chat template is missing or cannot be translated.
    """
    config = _read_json_file(directory / "config.json")
    tokenizer_config = _read_json_file(directory / "tokenizer_config.json")
    jinja_source = _read_chat_template(directory, tokenizer_config)
    if not jinja_source:
        raise SetupError(f"{repository} has no chat template, so it is not a chat model; choose an Instruct model")
    eos_token = tokenizer_config.get("eos_token") or ""
    if isinstance(eos_token, dict):
        eos_token = eos_token["content"]
    try:
        template, response_suffix = _translate_template(jinja_source, eos_token)
    except (TemplateError, TypeError, ValueError) as error:
        raise SetupError(f"the chat template of {repository} cannot be used: {error}") from error
    end_of_turn_tokens = re.findall(r"^\s*(<[^<>\s\"]+>)", response_suffix)
    context_tokens = config.get("text_config", config).get("max_position_embeddings") or MAX_CONTEXT_TOKENS
    lines = [
        "FROM .",
        f'TEMPLATE """{template}"""',
        f"PARAMETER num_ctx {min(int(context_tokens), MAX_CONTEXT_TOKENS)}",
        f"PARAMETER num_predict {MAX_RESPONSE_TOKENS}",
        *(f"PARAMETER stop {_quote_string(token)}" for token in sorted({eos_token, *end_of_turn_tokens}) if token),
    ]
    return "\n".join(lines) + "\n"


def _read_json_file(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _read_chat_template(directory: Path, tokenizer_config: dict[str, Any]) -> str | None:
    path = directory / "chat_template.jinja"
    source = path.read_text(encoding="utf-8") if path.exists() else tokenizer_config.get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}.get("default")
    return source


def _translate_template(jinja_source: str, eos_token: str) -> tuple[str, str]:
    """Return the equivalent Ollama template, and the text that follows an assistant message."""
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    # `generation` tags only mark text for training, so they become `with` blocks, which have no effect.
    template = jinja.from_string(re.sub(r"({%-?\s*(end)?)generation", r"\1with", jinja_source))

    def render_separators(*roles: str) -> list[str]:
        """Return the text before, between and after messages with these `roles`."""
        return template.render(
            messages=[{"role": role, "content": _PLACEHOLDER} for role in roles],
            add_generation_prompt=True,
            bos_token="",  # Ollama's tokenizer adds it.
            eos_token=eos_token,
            strftime_now=time.strftime,
        ).split(_PLACEHOLDER)

    user_prefix, response_prefix, response_suffix, generation_prompt = render_separators("user", "assistant", "user")
    try:
        system_prefix, system_suffix, _ = render_separators("system", "user")
    except TemplateError, ValueError:  # The model has no system role, so the system prompt starts the first message.
        system_prefix = user_prefix
        system_suffix = "\n\n"

    has_tools = "<tool_call>" in jinja_source
    tool_definitions = _TOOL_DEFINITIONS_TEMPLATE if has_tools else ""
    tool_calls = _TOOL_CALLS_TEMPLATE if has_tools else ""
    user_content = _TOOL_RESULT_OR_TEXT_TEMPLATE if has_tools else "{{ .Content }}"
    fragments = [
        "{{ if or .System .Tools }}" if has_tools else "{{ if .System }}",
        _to_literal(system_prefix) + "{{ .System }}" + tool_definitions + _to_literal(system_suffix),
        "{{ else }}" + _to_literal(user_prefix) + "{{ end }}",
        '{{ $last := "none" }}{{ range .Messages }}{{ if ne .Role "system" }}',
        '{{ if eq .Role "assistant" }}' + _to_literal(response_prefix) + "{{ .Content }}" + tool_calls,
        '{{ else }}{{ if eq $last "assistant" }}' + _to_literal(response_suffix),
        '{{ else if ne $last "none" }}\n{{ end }}' + user_content + "{{ end }}",
        "{{ $last = .Role }}{{ end }}{{ end }}",
        '{{ if ne $last "assistant" }}' + _to_literal(generation_prompt) + "{{ end }}",
    ]
    return "".join(fragments), response_suffix


def _to_literal(text: str) -> str:
    """Return a template action that prints `text` verbatim."""
    return "{{ " + _quote_string(text) + " }}"


def _quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
