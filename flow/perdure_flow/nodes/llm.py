"""The `llm` node."""

import builtins
import os
from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_origin

from pydantic import Field, JsonValue, PydanticUserError, TypeAdapter, field_validator

from perdure_flow.conversation.window import Window
from perdure_flow.definition.attachments import normalize_attachment, validate_attachment
from perdure_flow.definition.base import Schema
from perdure_flow.definition.builtin_tools import BUILTIN_TOOLS
from perdure_flow.definition.node import Node, TemplateSources, ValidationErrors, register
from perdure_flow.definition.tool_definitions import validate_tool_list
from perdure_flow.errors import StepError, UsageError, format_suggestion
from perdure_flow.loader.prompt_files import read_prompt_path
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.providers import LOCAL_PROVIDER, resolve_model
from perdure_flow.models.selection import ModelSelector, UnrenderedModelError, iter_model_names
from perdure_flow.nodes.branch import Branch
from perdure_flow.schemas.inference import infer_schema
from perdure_flow.schemas.validation import FILE_SCHEMA, build_record_schema, validate_schema
from perdure_flow.templates.template import (
    expand_positional_references,
    is_template,
    iter_strings,
    map_strings,
    validate_positional_references,
)
lazy from perdure_flow.compiler.program import NodeSite
lazy from perdure_flow.definition.flow import Flow


@register
class Llm(Node):
    """Calls a model. With `tools`, it runs the tool calls and calls the model again until the response is final."""

    kind = "model"
    runner = "perdure_activities.runners.llm.runner"
    templated = ("system", "prompt", "context", "attachments")
    gives = ("text", "data", "thought", "files", "tool_calls", "tool_results", "finish_reason", "context", "config")

    type: Literal["llm"] = "llm"
    model: str | ModelConfig | None = None
    """A name from `models`, `provider/model`, or a config."""
    system: str | None = None
    """The system prompt."""
    prompt: str | list[JsonValue] | None = None
    """The new user message, as text or as a list of parts. It is optional if there is a `context`."""
    context: JsonValue = None
    """The preceding messages of the conversation."""
    history: Literal["use", "save", "none"] = "none"
    """How the node uses the run's thread: `use` sends the earlier turns and saves this one, `save` only saves it, and
    `none` does neither."""
    window: Window | None = None
    """Send only the latest `messages` or `tokens` of the conversation. The thread and `context` keep all of it."""
    attachments: list[JsonValue] = []
    """One attachment or a list of them. Each is a file value, a data URL, a literal path, `{url}` or `{base64}`."""
    schema_: Schema | None = Field(None, alias="schema")
    """A JSON Schema for the response, which is returned in `data`. In Python, a pydantic class or another type also
    works."""
    schema_example: JsonValue = None
    """An example of the response, from which the schema is inferred."""
    schema_from: str | None = None
    """The name of a `branch` node, from whose cases the schema is inferred."""
    format: Literal["text", "markdown", "json"] = "text"
    """The requested format of the response. A `json` response is returned in `data`."""
    on_length: Literal["fail", "continue"] = "fail"
    """Whether a text that is truncated by the token limit fails the node, or continues with `finish_reason: length`."""
    tools: list[str | dict[str, JsonValue]] | str = []
    """The names of the tools to offer. `builtin` means all the built-in tools. In manual mode, an entry can also be a
    tool definition."""
    disabled_tools: list[str] = []
    """The tools to exclude, such as one of the built-in tools or one of an MCP server's tools."""
    tool_mode: Literal["auto", "manual"] = "auto"
    """Whether the node runs the model's tool calls (`auto`) or returns them in `tool_calls` (`manual`)."""
    max_turns: Annotated[int, Field(ge=1, le=1_000_000, strict=True)] = 25
    """The maximum number of model calls in the tool loop."""
    dangerously_allow_all: bool = False
    """Run every tool call without asking for approval."""

    _read_prompt_paths = field_validator("system", "prompt", mode="before")(read_prompt_path)

    @field_validator("attachments", mode="before", json_schema_input_type=JsonValue)
    @classmethod
    def _normalize_attachments(cls, value: Any) -> Any:
        entries = value if isinstance(value, list | tuple) else [value]
        return [{"path": os.fspath(entry)} if isinstance(entry, os.PathLike) else entry for entry in entries]

    @field_validator("schema_", mode="before")
    @classmethod
    def _convert_type_to_schema(cls, value: Any) -> Any:
        try:
            is_type = isinstance(value, builtins.type) or get_origin(value)
            return TypeAdapter(value).json_schema() if is_type else value
        except PydanticUserError:
            raise ValueError(f"{value!r} has no JSON Schema") from None

    def get_templated_field(self, name: str) -> Any:
        value = super().get_templated_field(name)
        if name == "prompt":
            return map_strings(value, lambda text: expand_positional_references(text, self.after))
        return value

    def iter_templates(self) -> TemplateSources:
        yield from super().iter_templates()
        for name in iter_model_names(self.model, {}):
            yield ("model",), name
        yield from iter_strings(self.tools, ("tools",))

    def iter_shared_templates(self, site: NodeSite) -> TemplateSources:
        for name in iter_model_names(self.model, site.module.flow.models):
            yield ("model",), name

    def iter_tool_names(self, flow: Flow) -> Iterator[str]:
        """Yield the names of the declared and built-in tools that the node offers."""
        entries = [self.tools] if isinstance(self.tools, str) else self.tools
        for entry in entries:
            if isinstance(entry, str) and not is_template(entry):
                names = BUILTIN_TOOLS if entry == "builtin" and entry not in flow.tools else [entry]
                yield from (name for name in names if name not in self.disabled_tools)

    def get_response_schema(self, site: NodeSite) -> Schema | None:
        """Return the schema that `schema_example`, `schema_from` or `schema` specifies, if any."""
        if self.schema_example is not None:
            return infer_schema(self.schema_example)
        source_node = site.symbols[self.schema_from].node if self.schema_from in site.symbols else None
        return source_node.infer_source_schema() if isinstance(source_node, Branch) else self.schema_

    def get_output_schemas(self, site: NodeSite) -> dict[str, Schema]:
        return {
            **super().get_output_schemas(site),
            "text": {"type": "string"},
            "data": self.get_response_schema(site) or {},
            "files": {"type": "array", "items": FILE_SCHEMA},
            "usage": build_record_schema("prompt_tokens", "completion_tokens", "total_tokens", "cost"),
        }

    def get_plan_fields(self, site: NodeSite) -> dict[str, Any]:
        """Set `patient` if the attempt's timeout must not cover all of the model call.

        That is the case if the call may be queued, or if the node has no `timeout`, so the call's own timeouts apply.
        """
        if self.timeout is None:
            return {"patient": True}
        flow = site.module.flow
        try:
            configs = ModelSelector(flow.models, site.program.model).list_candidates(self.model)
        except UnrenderedModelError, StepError:
            return {"patient": True}
        return {"patient": any(_can_queue(config, flow) for config in configs)}

    def faults(self, site: NodeSite) -> ValidationErrors:
        if not self.prompt and not self.attachments and self.context is None and self.history != "use":
            yield (), "needs a `prompt` or a `context`"
        for key_path, text in iter_strings(self.prompt, ("prompt",)):
            for message in validate_positional_references(text, self.after):
                yield key_path, message
        yield from self._validate_response_schema(site)
        yield from self._validate_models(site)
        yield from self._validate_attachments(site)
        yield from validate_tool_list(self, site.module.flow)

    def _validate_response_schema(self, site: NodeSite) -> ValidationErrors:
        if self.schema_:
            for key_path, message in validate_schema(self.schema_):
                yield ("schema", *key_path), message
        if self.schema_from is not None:
            branch_names = [name for name, symbol in site.symbols.items() if isinstance(symbol.node, Branch)]
            if self.schema_from not in branch_names:
                suggestion = format_suggestion(self.schema_from, branch_names)
                yield ("schema_from",), f"no branch '{self.schema_from}'{suggestion}"
        schema_count = sum(value is not None for value in (self.schema_, self.schema_from, self.schema_example))
        if schema_count > 1:
            yield (), "accepts only one of `schema`, `schema_from` and `schema_example`"
        if schema_count and self.format == "markdown":
            yield ("format",), "a response with a schema is JSON, not Markdown"

    def _validate_models(self, site: NodeSite) -> ValidationErrors:
        flow = site.module.flow
        override = site.program.model
        names = list(iter_model_names(override or self.model, flow.models))
        if not names and isinstance(self.model, str) and isinstance(flow.models.get(self.model), str):
            yield ("model",), f"the model '{self.model}' refers to itself"
        for name in names:
            if is_template(name) and not override:
                continue
            try:
                resolve_model(name, flow.providers)
            except UsageError as error:
                prefix = "--model: " if override else ""
                suggestion = "" if "/" in name else format_suggestion(name, flow.models)
                yield ("model",), f"{prefix}{error}{suggestion}"

    def _validate_attachments(self, site: NodeSite) -> ValidationErrors:
        # A file need not exist yet if an earlier step, in this flow or in a parent flow, may write it.
        nodes = (symbol.node for symbol in site.symbols.values() if symbol.node)
        files_may_change = bool(site.module.key) or any(map(_can_write_files, nodes))
        directory = None if files_may_change else site.module.flow.directory
        entries = {("attachments", index): normalize_attachment(entry) for index, entry in enumerate(self.attachments)}
        if isinstance(self.prompt, list):
            entries |= {("prompt", index): part for index, part in enumerate(self.prompt)}
        for entry_path, entry in entries.items():
            for key_path, message in validate_attachment(entry, directory):
                yield (*entry_path, *key_path), message


def _can_write_files(node: Node) -> bool:
    return bool(node.tools) if isinstance(node, Llm) else node.kind != "quick"


def _can_queue(config: ModelConfig, flow: Flow) -> bool:
    """Return whether a call may have to wait for a local model to load, or for a rate limit."""
    try:
        provider_name, provider, _ = resolve_model(config.model or "", flow.providers)
    except UsageError:
        return True
    return LOCAL_PROVIDER in (provider_name, provider.use) or bool(config.limits or provider.limits)
