"""The tools that a flow declares, and the nodes that execute calls to them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from perdure_flow.compiler.traversal import walk_nodes
from perdure_flow.definition.base import DefinitionModel, KeyPath, Schema, Seconds, Secret
from perdure_flow.definition.builtin_tools import BUILTIN_TOOLS
from perdure_flow.definition.node import AnyNode, Approve, Node, ValidationErrors
from perdure_flow.definition.tool_definitions import TOOL_NAME_PATTERN, is_bare_schema, validate_tool_parameters
from perdure_flow.nodes.llm import Llm
from perdure_flow.nodes.python import CALL_PATTERN, Python, to_function_path
from perdure_flow.templates.template import is_template, iter_strings
lazy from perdure_flow.definition.flow import Flow

ToolName = Annotated[str, Field(pattern=TOOL_NAME_PATTERN)]
TOOL_VARIABLES = ("args", "tool")
"""The variables that the templates of a tool's node can read, in addition to `inputs` and `run`."""
_POLICY_FIELDS = ("approve", "timeout", "retries", "idempotent", "undo")
_CALL_TEMPLATES: dict[str, Any] = {"tool": "{{ tool }}", "args": "{{ args }}"}


class Mcp(DefinitionModel):
    """An MCP server. Set either `command` or `url`."""

    command: list[str] = []
    """The server's program and arguments. It runs in the flow's directory and communicates over stdio."""
    env: dict[str, str | bool | int | float | Secret] = {}
    """The server's environment variables, in addition to standard ones such as PATH and HOME. `{env: NAME}` is a
    secret."""
    url: str | None = None
    """The URL of a Streamable HTTP server."""
    headers: dict[str, str | Secret] = {}
    """Headers to send with each request. `{env: NAME}` is a secret."""
    tools: list[str] | None = None
    """The names of the server's tools to offer. The default is all of them."""

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("needs `command` or `url`, not both")
        if (self.url and self.env) or (self.command and self.headers):
            raise ValueError("accepts `env` with a `command`, and `headers` with a `url`")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise ValueError("needs a `url` that begins with http:// or https://")
        if any(is_template(text) for _, text in iter_strings(self.model_dump())):
            raise ValueError("cannot contain templates, because runs share a server")
        return self


class Tool(DefinitionModel):
    """A tool that models can call. Set one of `run`, `python` and `mcp`, or none of them to declare only its
    definition."""

    description: str | None = None
    """Tells the model when to call the tool."""
    parameters: Schema | None = None
    """A JSON Schema for the tool's arguments."""
    run: AnyNode | None = None
    """The node that executes a call. Its templates can read `args`."""
    python: Annotated[str, BeforeValidator(to_function_path), Field(pattern=CALL_PATTERN)] | None = None
    """A function, as `module:function`. The tool's definition is derived from its annotations and docstring."""
    mcp: Mcp | None = None
    """An MCP server, whose tools are offered under their own names."""
    approve: bool | Approve = False
    """Require a person's approval before each call."""
    timeout: Seconds | None = None
    """Seconds per attempt of a call."""
    retries: Annotated[int, Field(ge=0, le=1000, strict=True)] | None = None
    """The maximum number of retries before a failure is reported to the model."""
    idempotent: bool | None = None
    """Whether a call can safely be repeated after a crash."""
    undo: AnyNode | None = None
    """A node that compensates for a call. It can read `args`, and the call's outputs under the tool's name."""

    def iter_validation_errors(self) -> ValidationErrors:
        if sum(implementation is not None for implementation in (self.run, self.python, self.mcp)) > 1:
            yield (), "accepts only one of `run`, `python` and `mcp`"
        if self.parameters:
            for key_path, message in validate_tool_parameters(self.parameters):
                yield ("parameters", *key_path), message
        if self.mcp is not None and self.parameters is not None:
            yield ("parameters",), "an MCP server describes its own tools"
        if self.run is not None:
            for key in self._get_policy_overrides():
                if getattr(self.run, key) != Node.model_fields[key].default:
                    yield (key,), "is also set in `run`; remove one of the two"

    def build_node(self, name: str) -> Node | None:
        """Return the node that executes a call to this tool, or None if the tool is only a definition."""
        node = self.run
        if self.python is not None:
            node = Python(call=self.python, args="{{ args }}")
        elif self.mcp is not None:
            node = McpCall(server=name, **_CALL_TEMPLATES)
        if node is None:
            return None
        return node.model_copy(update=self._get_policy_overrides())

    def _get_policy_overrides(self) -> dict[str, Any]:
        """Return the policy fields that are set on the tool. They apply to its node."""
        fields = Tool.model_fields
        return {key: getattr(self, key) for key in _POLICY_FIELDS if getattr(self, key) is not fields[key].default}


def _normalize_tool(value: Any) -> Any:
    """Expand the short forms of a tool: a JSON Schema, a function, or `module:function`."""
    if is_bare_schema(value):
        tool_fields = {key: item for key, item in value.items() if key in Tool.model_fields}
        parameters = {key: item for key, item in value.items() if key not in (*tool_fields, "title")}
        return {"parameters": parameters, **tool_fields}
    return {"python": value} if callable(value) or isinstance(value, str) else value


AnyTool = Annotated[Tool, BeforeValidator(_normalize_tool)]


class _ToolCallNode(Node):
    runner = "perdure_activities.runners.tool_call"
    templated = ("tool", "args")
    gives = ("text",)

    # These have no defaults, because the approval request for an interrupted call shows only non-default fields.
    tool: str
    args: str


class BuiltinCall(_ToolCallNode):
    type: Literal["tool"] = "tool"


class McpCall(_ToolCallNode):
    type: Literal["mcp"] = "mcp"
    server: str


def to_source_path(flow: Flow, key_path: KeyPath) -> KeyPath:
    """Convert a key path in a tool's node to the path in the flow file, where the tool's keys are not under `run`."""
    match key_path:
        case ("tools", str(name), "run", key, *child_keys) if name in flow.tools:
            tool = flow.tools[name]
            if tool.python is not None and key == "call":
                return "tools", name, "python"
            if key in tool._get_policy_overrides():
                return "tools", name, key, *child_keys
    return key_path


def build_tool_nodes(flow: Flow) -> dict[str, tuple[Node, Schema]]:
    """Return the node and the `args` schema of each declared tool, and of each built-in tool that `flow` uses."""
    used_names: list[str] = []
    for _, node in walk_nodes(flow):
        if isinstance(node, Llm):
            used_names += node.iter_tool_names(flow)
    tool_nodes: dict[str, tuple[Node, Schema]] = {}
    for name in dict.fromkeys(used_names):
        if name not in flow.tools and (builtin := BUILTIN_TOOLS.get(name)):
            call_node = BuiltinCall(**_CALL_TEMPLATES, approve=builtin.approve, idempotent=builtin.idempotent)
            tool_nodes[name] = (call_node, {})
    for name, tool in flow.tools.items():
        if tool_node := tool.build_node(name):
            tool_nodes[name] = (tool_node, tool.parameters or {})
    return tool_nodes
