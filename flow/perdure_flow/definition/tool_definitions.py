"""Parsing of tool definitions, and validation of the tool list of an `llm` node."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from perdure_flow.definition.base import KeyPath, Schema
from perdure_flow.definition.builtin_tools import BUILTIN_TOOLS
from perdure_flow.errors import format_key_path, format_suggestion
from perdure_flow.schemas.drafts import upgrade_schema
from perdure_flow.schemas.validation import validate_schema
from perdure_flow.templates.template import is_template, iter_strings
from perdure_flow.truncation import truncate_for_message
lazy from perdure_flow.definition.flow import Flow
lazy from perdure_flow.nodes.llm import Llm

TOOL_NAME_PATTERN = r"^[A-Za-z_][A-Za-z0-9_-]{0,63}$"
_PARAMETER_KEYS = ("parameters", "input_schema", "inputSchema")
_SUGGESTED_KEYS = ("name", "description", "parameters")
_VALID_KEYS = ("name", "description", *_PARAMETER_KEYS, "type", "title", "strict", "annotations", "outputSchema")
_OBJECT_KEYWORDS = {"type", "properties", "additionalProperties", "$ref", "anyOf", "oneOf", "allOf"}


def build_tool_definition(name: str, description: str | None, parameters: Schema | None) -> dict[str, Any]:
    """Return the definition to send to models. Providers reject older JSON Schema drafts, so those are upgraded."""
    parameters = {"type": "object", "properties": {}, **upgrade_schema(parameters or {})}
    return {"name": name, "description": description or parameters.get("description"), "parameters": parameters}


def is_bare_schema(definition: Any) -> bool:
    """Return whether `definition` is a JSON Schema whose title names the tool, as in KNIME and LangChain."""
    return isinstance(definition, dict) and (definition.get("type") == "object" or "properties" in definition)


def validate_tool_parameters(parameters: Schema) -> Iterator[tuple[KeyPath, str]]:
    with suppress(RecursionError):  # `validate_schema` reports it.
        parameters = upgrade_schema(parameters)
    keywords = parameters.keys() - {"$schema"}
    if errors := validate_schema(parameters):
        yield from errors
    elif parameters.get("type", "object") != "object" or (keywords and not keywords & _OBJECT_KEYWORDS):
        yield (), "must describe an object, as in {type: object, properties: {...}}"


def parse_tool_definition(definition: Any) -> dict[str, Any]:
    """Normalise `{name, description, parameters}`, a provider's variant of it, or a schema with a title.

    `definition` may be JSON text. Raises ValueError if it is invalid.
    """
    if isinstance(definition, str):
        try:
            definition = json.loads(definition)
        except ValueError, RecursionError:
            message = f"{truncate_for_message(definition)!r} is neither a tool's name nor a definition in JSON"
            raise ValueError(message) from None
    if not isinstance(definition, dict):
        raise ValueError("a tool definition must be an object")
    if isinstance(definition.get("function"), dict):
        definition = definition["function"]
    name = definition.get("name") or definition.get("title")
    description = definition.get("description")
    if not isinstance(name, str) or not re.fullmatch(TOOL_NAME_PATTERN, name):
        raise ValueError(
            "a tool definition needs a `name` or `title` of letters, digits, _ and -, "
            f"not {truncate_for_message(repr(name))}"
        )
    parameters = _extract_parameters(name, definition)
    if not isinstance(parameters, dict) or not isinstance(description, str | None):
        raise ValueError(f"the tool {name} needs text as its description and a JSON Schema as its parameters")
    for key_path, message in validate_tool_parameters(parameters):
        raise ValueError(f"the tool {name}: {format_key_path(('parameters', *key_path))}: {message}")
    return build_tool_definition(name, description, parameters)


def _extract_parameters(name: str, definition: dict[str, Any]) -> Any:
    if is_bare_schema(definition):
        return {key: value for key, value in definition.items() if key not in ("name", "title", "description")}
    for key in definition:
        if key not in _VALID_KEYS:
            raise ValueError(f"the tool {name} has the unknown key '{key}'{format_suggestion(key, _SUGGESTED_KEYS)}")
    return next((definition[key] for key in _PARAMETER_KEYS if definition.get(key) is not None), {})


def iter_inline_tools(node: Llm) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the entries of `node.tools` that are definitions or templates, as opposed to tool names."""
    if isinstance(node.tools, str):
        if is_template(node.tools):
            yield ("tools",), node.tools
        return
    for index, entry in enumerate(node.tools):
        if not isinstance(entry, str) or is_template(entry):
            yield ("tools", index), entry


def validate_tool_list(node: Llm, flow: Flow) -> Iterator[tuple[KeyPath, str]]:
    """Yield the errors in the `tools`, `disabled_tools` and `dangerously_allow_all` of `node`."""
    valid_names = [*flow.tools, *BUILTIN_TOOLS]
    names = list(node.iter_tool_names(flow))
    for name in names:
        key_path: KeyPath = ("tools", node.tools.index(name)) if name in list(node.tools) else ("tools",)
        if name not in valid_names:
            yield key_path, f"unknown tool '{name}'{format_suggestion(name, valid_names)}"
        elif node.tool_mode == "auto" and name in flow.tools and flow.tools[name].build_node(name) is None:
            yield key_path, f"the tool '{name}' has no `run`, `python` or `mcp`, so it needs `tool_mode: manual`"
    inline_tools = list(iter_inline_tools(node))
    for key_path, entry in inline_tools:
        if node.tool_mode == "auto":
            yield key_path, "a definition or template here needs `tool_mode: manual`; to run a tool, declare it"
        elif not any(is_template(text) for _, text in iter_strings(entry)):
            try:
                parse_tool_definition(entry)
            except ValueError as error:
                yield key_path, str(error)
    # The names of an MCP server's tools, and of the tools in a template, are known only at run time.
    has_dynamic_names = inline_tools or any(name in flow.tools and flow.tools[name].mcp for name in names)
    for index, name in enumerate(node.disabled_tools):
        if name not in valid_names and (not has_dynamic_names or name.lower() in BUILTIN_TOOLS):
            yield ("disabled_tools", index), f"unknown tool '{name}'{format_suggestion(name, valid_names)}"
    if node.dangerously_allow_all and "bash" not in names:
        yield ("dangerously_allow_all",), "needs the `bash` tool"
