"""A program: a flow with its subflows, and the snapshot from which workers load it."""

import hashlib
import os
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from perdure_flow.compiler.snapshot import ROOT_MODULE_KEY, Snapshot, SnapshotModule, parse_snapshot
from perdure_flow.contracts.plan import UNATTENDED_VERSION, ErrorPolicy, PlannedNode
from perdure_flow.definition.base import Schema
from perdure_flow.definition.flow import Flow
from perdure_flow.definition.node import Node
from perdure_flow.definition.secret_inputs import list_secret_names
from perdure_flow.loader.document import Document
from perdure_flow.python_code.bundle import CodeBundle
from perdure_flow.schemas.validation import iter_property_names
from perdure_flow.templates.template import is_template, parse_template

_SECRET_KEYS = {"env", "prefix"}
_DIGEST_LENGTH = 32


@dataclass
class FlowModule:
    """One flow file of a program."""

    key: str
    """The file's path relative to the root flow's directory. It is empty for the root flow."""
    flow: Flow

    def get_subflow_key(self, file: str) -> str:
        """Return the key of the module at the path `file`, which is relative to this module."""
        return os.path.normpath(os.path.join(os.path.dirname(self.key), file))

    def get_node_ref(self, name: str) -> str:
        return f"{self.key}#{name}" if self.key else name

    def get_depth(self, ref: str) -> int:
        """Return the number of bodies that enclose the node `ref`, or the nodes whose refs have the prefix `ref`."""
        return ref.removeprefix(self.get_node_ref("")).count(".")

    def get_tool_ref(self, name: str) -> str:
        return self.get_node_ref(f"tool:{name}")


@dataclass
class Symbol:
    """The value that a name in a template refers to."""

    schema: Schema = field(default_factory=dict)
    node: Node | None = None
    """The node whose outputs the name refers to, or None for a variable."""
    depth: int = 0
    """The number of bodies in its flow file that enclose the node."""


@dataclass
class NodeSite:
    """A node with its position in a program, and the names that are in scope there."""

    program: Program
    module: FlowModule
    name: str
    node: Node
    symbols: dict[str, Symbol]
    """The names that the node's templates can read, apart from its own `vars`."""
    planned_node: PlannedNode = field(init=False)
    cache: dict[object, Any] = field(default_factory=dict)
    """The values that the node's runner computes once, because they are the same in every run."""

    def is_node_name(self, name: str) -> bool:
        return name in self.symbols and self.symbols[name].node is not None

    def find_subflow(self, file: str) -> FlowModule | None:
        return self.program.modules.get(self.module.get_subflow_key(file))

    def infer_template_schema(self, source: str) -> Schema:
        """Return the schema of the value of the template `source`. It is empty unless the template is a single path."""
        try:
            reference = parse_template(source).path if is_template(source) else None
        except ValueError:
            return {}
        if reference is None:
            return {}
        (name, *keys), _ = reference
        if name not in self.symbols:
            return {}
        schema: Any = self.symbols[str(name)].schema
        for key in keys:
            properties = schema.get("properties") if isinstance(schema, dict) else None
            schema = properties.get(key) if isinstance(properties, dict) else None
        return schema if isinstance(schema, dict) else {}


class Program:
    """A root flow and its subflows. `snapshot` is their serialised form, and `digest` identifies it in the store."""

    def __init__(
        self,
        modules: dict[str, FlowModule],
        model: str | None = None,
        on_error: ErrorPolicy | None = None,
        version: int = UNATTENDED_VERSION,
        code: dict[str, CodeBundle] | None = None,
    ) -> None:
        self.modules = modules
        self.model = model
        """The model that overrides the model of every config."""
        self.on_error = on_error
        """The policy that overrides the root flow's `on_error`."""
        self.version = version
        self.code = code or {}
        """The Python code that the flows call, by their directory."""
        snapshot_modules = {key: _to_snapshot_module(module.flow) for key, module in modules.items()}
        self._definitions = Snapshot(snapshot_modules, model, on_error, version)
        self.data = self._definitions.to_dict()
        """The snapshot without the Python code."""
        code_digests = "".join(bundle.digest for bundle in self.code.values())
        self.digest = hashlib.sha256(to_json(self.data) + code_digests.encode()).hexdigest()[:_DIGEST_LENGTH]

    @classmethod
    def from_snapshot(cls, content: bytes) -> Program:
        snapshot = parse_snapshot(content)
        modules = {}
        for key, module in snapshot.modules.items():
            flow = Flow.model_validate(module.definition)
            modules[key] = FlowModule(key, flow.set_source(Document(file=module.file_name), Path(module.directory)))
        # A flow's directory is a real path, and that of a stored flow may have become a symbolic link.
        code = {os.path.realpath(bundle.directory): bundle for bundle in map(CodeBundle.from_dict, snapshot.code)}
        return cls(modules, snapshot.model, snapshot.on_error, snapshot.version, code)

    @cached_property
    def snapshot(self) -> bytes:
        """Built on demand, since a program that is compiled again needs only its `digest`."""
        return to_json(replace(self._definitions, code=[bundle.to_dict() for bundle in self.code.values()]).to_dict())

    @property
    def flow(self) -> Flow:
        """The root flow."""
        return self.modules[ROOT_MODULE_KEY].flow

    @cached_property
    def optional_names(self) -> frozenset[str]:
        """The keys that any schema declares. In a template, a missing one of these is null instead of an error."""
        return frozenset((*iter_property_names(self.data), "tool_name", "tool_call_id", "arguments"))

    @cached_property
    def has_secret_inputs(self) -> bool:
        return bool(list_secret_names(self.flow.inputs))

    @cached_property
    def secret_variable_names(self) -> frozenset[str]:
        """The environment variables that any `api_key_env` or `{env: NAME}` references."""
        return find_secret_variable_names(self.data)


def _to_snapshot_module(flow: Flow) -> SnapshotModule:
    file_name = flow.document.file and Path(flow.document.file).name
    return SnapshotModule(flow.to_dict(), str(flow.directory), file_name)


def find_secret_variable_names(data: Any) -> frozenset[str]:
    """Return the environment variables that any `api_key_env` or `{env: NAME}` in the JSON value `data` references."""
    names: set[str] = set()
    pending: list[Any] = [data]
    while pending:
        item = pending.pop()
        if isinstance(item, list):
            pending += item
        elif isinstance(item, dict):
            pending += item.values()
            name = item.get("env") if item.keys() <= _SECRET_KEYS else item.get("api_key_env")
            if isinstance(name, str):
                names.add(name)
    return frozenset(names)
