"""The base classes of all nodes, and the registry of node types."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

from pydantic import (
    Field,
    JsonValue,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from perdure_flow.contracts.plan import ErrorPolicy, JoinMode, NodeKind
from perdure_flow.definition.base import DefinitionModel, KeyPath, Name, Schema, Seconds, TemplatedSeconds
from perdure_flow.errors import format_suggestion
from perdure_flow.plugins import get_entry_points, load_plugin
from perdure_flow.schemas.validation import build_record_schema
from perdure_flow.templates.template import iter_strings
lazy from perdure_flow.compiler.program import NodeSite

ValidationErrors = Iterator[tuple[KeyPath, str]]
"""The key path and message of each validation error."""
TemplateSources = Iterator[tuple[KeyPath, str]]
"""The key path and source text of each string that may be a template."""
ERROR_SCHEMA = build_record_schema("type", "message", "attempts")
ANY_OUTPUT = "*"
"""The key of `get_output_schemas` which means that the node's output names are unknown."""

_ENTRY_POINT_GROUP = "perdure.nodes"
_NODE_TYPES: dict[str, type[Node]] = {}


def register[N: Node](node_type: type[N]) -> type[N]:
    """Make a node type available to flows, under the default value of its `type` field."""
    _NODE_TYPES[node_type.model_fields["type"].default] = node_type
    return node_type


def get_node_types() -> dict[str, type[Node]]:
    """Return all node types by name, including those of installed plugins."""
    for name in get_entry_points(_ENTRY_POINT_GROUP):
        find_node_type(name)
    return dict(_NODE_TYPES)


def find_node_type(name: str) -> type[Node] | None:
    """Return the node type `name`, loading its plugin if necessary, or None if there is no such type."""
    if name not in _NODE_TYPES and (entry_point := get_entry_points(_ENTRY_POINT_GROUP).get(name)):
        register(load_plugin(entry_point))
    return _NODE_TYPES.get(name)


def parse_node(data: Any) -> Node:
    """Validate `data` as the node type that its `type` key names."""
    if isinstance(data, Node):
        return data
    if not isinstance(data, dict):
        raise ValueError("must be a mapping with a `type`")
    name = data.get("type")
    if isinstance(name, str) and (node_type := find_node_type(name)):
        return node_type.model_validate(data)
    message = "is required" if name is None else f"unknown node type '{name}'"
    message += format_suggestion(name or "", [*_NODE_TYPES, *get_entry_points(_ENTRY_POINT_GROUP)])
    error = PydanticCustomError("node_type", message)
    raise ValidationError.from_exception_data("Node", [{"type": error, "loc": ("type",), "input": name}])


def _dump_node(node: Node) -> dict[str, Any]:
    return {"type": node.type, **node.model_dump(mode="json", exclude_defaults=True)}


if TYPE_CHECKING:
    type AnyNode = Node
else:
    AnyNode = Annotated[Any, PlainValidator(parse_node), PlainSerializer(_dump_node)]


class OnError(DefinitionModel):
    """How a node's failure is handled. Set either `output` or `run`."""

    output: dict[str, JsonValue] | None = None
    """Continue the run with these outputs. The node's other outputs are null."""
    run: str | None = None
    """The name of the node that handles the failure."""
    types: Annotated[list[str], Field(min_length=1)] | None = None
    """The error types to handle. The default is all of them."""

    @field_validator("types", mode="before", json_schema_input_type=list[str] | str | None)
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _require_single_action(self) -> Self:
        if (self.output is None) == (self.run is None):
            raise ValueError("must be `interrupt`, `pause`, {output: {...}} or {run: NODE}")
        return self


class Approve(DefinitionModel):
    """The approval request that precedes a node or a tool call."""

    message: str | None = None
    """The question for the approver, as a template."""
    timeout: TemplatedSeconds = 0
    """Seconds until an unanswered request expires, or a template. With 0, it never expires."""
    reminder_interval: TemplatedSeconds = 0
    """Seconds between reminders of an unanswered request, or a template. With 0, there are none."""


class Node(DefinitionModel):
    """The base class of node types. A subclass declares its fields and sets the class variables below."""

    kind: ClassVar[NodeKind] = "effect"
    """How the workflow executes the node: "effect" if it has side effects, "quick" if it is pure and fast."""
    runner: ClassVar[str]
    """The module whose `async def run(node, step)` returns the node's outputs. It is imported on first use."""
    templated: ClassVar[tuple[str, ...]] = ()
    """The names of the fields whose strings are templates."""
    gives: ClassVar[tuple[str, ...]] = ()
    """The names of the node's outputs."""
    default_join: ClassVar[JoinMode] = "all"

    type: str
    description: str | None = None
    """A description for readers of the flow."""
    after: list[str] = []
    """Nodes to wait for, in addition to those that the node's templates reference."""
    when: str | bool | None = None
    """A condition. The node is skipped if it is false."""
    join: JoinMode | None = None
    """Run the node if `all` its dependencies ran, if `any` of them ran, or `always`."""
    vars: dict[Name, JsonValue] = {}
    """Variables for this node's templates."""
    timeout: Seconds | None = None
    """Seconds per attempt; 0 disables the timeout. The default is 300 for a step, and no timeout for a node that has a
    body or waits. By default, a model's stream may be idle for 300 s and may last an hour."""
    retries: Annotated[int, Field(ge=0, le=1000, strict=True)] | None = None
    """The maximum number of retries after a retryable failure. The default is 3, or 0 for a node that has a body or
    side effects. A step that sets it does not wait for an outage to end."""
    retry_interval: Seconds = 1
    """Seconds before the first retry."""
    retry_backoff: Annotated[float, Field(ge=1, le=100, strict=True)] = 1
    """The factor by which the interval is multiplied after each retry."""
    on_error: ErrorPolicy | OnError | None = None
    """What happens after the last attempt fails. The default is the policy of the enclosing node or flow."""
    undo: AnyNode | None = None
    """A node that compensates for this one. It can read this node's outputs under this node's name."""
    progress: str | None = None
    """A progress message that is shown when the node starts, as a template."""
    approve: bool | Approve = False
    """Require a person's approval before the node runs."""
    idempotent: bool | None = None
    """Whether the step can safely be repeated after a crash."""

    @field_validator("after", mode="before", json_schema_input_type=list[str] | str)
    @classmethod
    def _wrap_in_list(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @property
    def is_idempotent(self) -> bool:
        """Whether running the step twice has the same effect as running it once: `idempotent`, or else its default."""
        return self.kind != "effect" if self.idempotent is None else self.idempotent

    def get_templated_field(self, name: str) -> Any:
        """Return the value to render for the templated field `name`."""
        return getattr(self, name)

    def iter_templates(self) -> TemplateSources:
        """Yield the strings of the templated fields that this node type declares."""
        for name in self.templated:
            key = type(self).model_fields[name].alias or name
            yield from iter_strings(self.get_templated_field(name), (key,))

    def iter_shared_templates(self, site: NodeSite) -> TemplateSources:
        """Yield the templates that are defined elsewhere in the flow but are rendered for this node."""
        return iter(())

    def get_output_schemas(self, site: NodeSite) -> dict[str, Schema]:
        """Return the schema of each output by name. A schema is empty if nothing is known about the value."""
        return {name: {} for name in self.gives}

    def faults(self, site: NodeSite) -> ValidationErrors:
        """Yield the node's validation errors that the types of its fields cannot detect."""
        return iter(())

    def get_plan_fields(self, site: NodeSite) -> dict[str, Any]:
        """Return the fields of the node's `PlannedNode` that depend on its type."""
        return {}


class Body(DefinitionModel):
    """The nodes and outputs of a flow, a map or a loop."""

    nodes: dict[Name, AnyNode]
    """The nodes, by name."""
    outputs: dict[Name, JsonValue] = {}
    """The outputs by name, as templates that read the nodes."""


class BodyNode(Node, Body):
    """A node that contains other nodes."""

    def get_body_variables(self, site: NodeSite) -> dict[str, Schema]:
        """Return the schema of each variable that the node defines for the templates of its body."""
        raise NotImplementedError

    def iter_body_templates(self) -> TemplateSources:
        """Yield the templates, other than `outputs`, that are rendered after each iteration of the body."""
        return iter(())
