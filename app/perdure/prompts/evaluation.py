"""`TrialBuilder`: builds the flow that evaluates a prompt on examples.

That flow has only the prompt's node. Each value that the node reads from outside itself comes from a column of the
examples.
"""

import hashlib
import json
from itertools import takewhile
from typing import Any

from perdure.prompts.examples import Example, Examples, read_examples
from perdure.prompts.prompt_fields import PromptField
from perdure_flow.compiler.program import NodeSite
from perdure_flow.definition.base import Schema
from perdure_flow.definition.flow import Flow
from perdure_flow.errors import UsageError
from perdure_flow.loader.prompt_files import replace_at_path
from perdure_flow.models.config import ModelConfig
from perdure_flow.nodes import Llm
from perdure_flow.templates.template import is_template, iter_strings, parse_template

_TRIAL_NODE_NAME = "answer_on_trial"
_MAX_FLOW_NAME_PREFIX_LENGTH = 90
_INPUT_DIGEST_LENGTH = 12
_CONTROL_FIELDS = ("after", "when", "join", "on_error", "undo", "progress", "approve", "history", "schema_from")
"""The fields that tie a node to the rest of its flow, as opposed to defining its request. A trial resets them."""

type _ValuePath = tuple[str, ...]
"""A value that a template reads, such as `("inputs", "ticket")` or `("fetch", "text")`."""


class TrialBuilder:
    def __init__(self, field: PromptField, site: NodeSite) -> None:
        if field.node.tools:
            raise UsageError(f"{field.node_ref} has tools, which a trial must not call; optimise it without examples")
        self._field = field
        self._site = site
        self._response_schema = field.node.get_response_schema(site)
        self._value_paths = _list_external_paths(field.node, site)
        self._paths_by_column = {_get_column_name(path): path for path in self._value_paths}

    def read_examples(self, examples: Examples, *, read_paths: bool) -> list[Example]:
        input_schemas = {column: self._get_schema(path) for column, path in self._paths_by_column.items()}
        return read_examples(examples, input_schemas, self._response_schema, read_paths=read_paths)

    def build_flow(self, text: str, model: ModelConfig) -> Flow:
        """Return a flow that has only the node, with `text` as its prompt and `model` as its model."""
        node = self._field.node.model_copy(update={self._field.key: text})
        # Variables that are named after the other nodes provide those nodes' outputs.
        node_output_vars: dict[str, Any] = {}
        for path in self._value_paths:
            if path[0] != "inputs":
                node_output_vars = replace_at_path(node_output_vars, path, f"{{{{ inputs.{_get_input_name(path)} }}}}")
        trial_node = node.model_copy(
            update={
                **{name: Llm.model_fields[name].default for name in _CONTROL_FIELDS},
                "prompt": node.get_templated_field("prompt"),
                "model": model,
                "schema_": self._response_schema,
                "schema_example": None,
                "vars": {**node_output_vars, **node.vars},
            }
        )
        return Flow(
            name=f"{self._field.flow.name[:_MAX_FLOW_NAME_PREFIX_LENGTH]}-trial",
            inputs={_get_input_name(path): self._get_schema(path) for path in self._value_paths},
            nodes={_TRIAL_NODE_NAME: trial_node},
            outputs={name: f"{{{{ {_TRIAL_NODE_NAME}.{name} }}}}" for name in ("text", "data")},
        )

    def build_inputs(self, example: Example) -> dict[str, Any]:
        """Return the trial flow's inputs for `example`."""
        return {_get_input_name(self._paths_by_column[column]): value for column, value in example.inputs.items()}

    def _get_schema(self, path: _ValuePath) -> Schema:
        if path[0] == "inputs":
            return self._field.flow.inputs[path[1]]
        subscripts = "".join(f"[{json.dumps(key)}]" for key in path[1:])
        schema = self._site.infer_template_schema(f"{{{{ {path[0]}{subscripts} }}}}")
        return {} if "$ref" in json.dumps(schema) else schema


def _list_external_paths(node: Llm, site: NodeSite) -> list[_ValuePath]:
    """Return the flow inputs and node outputs that `node` reads. Omit a path if its parent is read too."""
    paths: list[_ValuePath] = []
    for _, source in iter_strings([node.vars, *(node.get_templated_field(name) for name in node.templated)]):
        if is_template(source):
            paths += _list_template_paths(source, node, site)
    return [path for path in dict.fromkeys(paths) if not any(path[:length] in paths for length in range(1, len(path)))]


def _list_template_paths(source: str, node: Llm, site: NodeSite) -> list[_ValuePath]:
    paths: list[_ValuePath] = []
    resolved_names = set()
    for reference, is_certain in parse_template(source).references:
        name = str(reference[0])
        if name == "run" or name in node.vars or name not in site.symbols:
            continue
        path = tuple(takewhile(str.isidentifier, map(str, reference)))
        if name == "inputs":
            input_names = [path[1]] if len(path) > 1 else site.module.flow.inputs
            paths += [(name, input_name) for input_name in input_names]
        elif is_certain:
            paths.append(path)
        elif name not in resolved_names and path[-1] in site.symbols[name].schema.get("properties", ()):
            # `${1}` refers to several outputs, and reads the first of them that the node has.
            paths.append(path)
            resolved_names.add(name)
    return paths


def _get_column_name(path: _ValuePath) -> str:
    return ".".join(path[1:] if path[0] == "inputs" else path)


def _get_input_name(path: _ValuePath) -> str:
    """Return the name of the trial flow's input that provides the value at `path`."""
    if path[0] == "inputs":
        return path[1]
    digest = hashlib.sha256(".".join(path).encode()).hexdigest()
    return f"given_{digest[:_INPUT_DIGEST_LENGTH]}"
