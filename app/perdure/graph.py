"""Converting a flow to a graph of nodes and edges, and rendering that graph as a Mermaid diagram."""

from collections.abc import Iterator
from typing import Literal

from perdure.records import Record
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.contracts.plan import FieldCondition, PlannedBody, PlannedNode
from perdure_flow.models.config import ModelConfig
from perdure_flow.nodes import Llm

MAX_EXPANDED_NODES = 5000
"""Once a graph has this many nodes, subflows are not expanded. A subflow used twice at each level doubles its size."""
_MAX_LABEL_LENGTH = 80
_MERMAID_INDENT = "    "
_MERMAID_SHAPES = {"branch": "{{%s}}", "approval": "([%s])", "wait": "([%s])", "llm": "(%s)"}
_DEFAULT_MERMAID_SHAPE = "[%s]"


class GraphNode(Record):
    id: str
    """The node's path without indexes: `each[3].fetch` in a run is `each.fetch` in the graph."""
    name: str
    type: str
    parent: str | None
    """The id of the map, loop or subflow that contains the node."""
    description: str | None
    model: str | None
    """The model's name as it is written in the flow."""
    when: str | None
    approve: bool
    undo: str | None
    """The type of the node's undo."""
    tools: list[str]


class GraphEdge(Record):
    """A dependency between two nodes that have the same parent."""

    source: str
    target: str
    kind: Literal["needs", "when", "error"]
    label: str | None


class Graph(Record):
    nodes: list[GraphNode]
    """Each parent precedes its children."""
    edges: list[GraphEdge]


def build_graph(compiled_flow: CompiledFlow) -> Graph:
    graph = Graph(nodes=[], edges=[])
    _add_body(graph, compiled_flow, compiled_flow.plan.root, None)
    return graph


def _add_body(graph: Graph, compiled_flow: CompiledFlow, body: PlannedBody, parent_id: str | None) -> None:
    prefix = f"{parent_id}." if parent_id else ""
    for name, planned_node in body.nodes.items():
        node_id = prefix + name
        site = compiled_flow.sites[planned_node.ref]
        graph.nodes.append(_build_node(node_id, name, parent_id, site, planned_node))
        graph.edges += [_build_edge(prefix, dependency, name, planned_node) for dependency in planned_node.waits]
        if planned_node.body is not None:
            _add_body(graph, compiled_flow, planned_node.body, node_id)
        elif planned_node.subflow is not None and len(graph.nodes) < MAX_EXPANDED_NODES:
            _add_body(graph, compiled_flow, compiled_flow.plan.subflows[planned_node.subflow], node_id)


def _build_node(node_id: str, name: str, parent_id: str | None, site: NodeSite, planned_node: PlannedNode) -> GraphNode:
    node = site.node
    model_name = None
    tool_names = []
    if isinstance(node, Llm):
        model_name = node.model.model if isinstance(node.model, ModelConfig) else node.model
        tool_names = list(node.iter_tool_names(site.module.flow))
    return GraphNode(
        id=node_id,
        name=name,
        type=node.type,
        parent=parent_id,
        description=node.description,
        model=model_name,
        when=None if node.when is None else str(node.when),
        approve=planned_node.approve,
        undo=node.undo.type if node.undo else None,
        tools=tool_names,
    )


def _build_edge(prefix: str, source_name: str, target_name: str, target_node: PlannedNode) -> GraphEdge:
    source = prefix + source_name
    target = prefix + target_name
    if source_name in target_node.senders:
        return GraphEdge(source=source, target=target, kind="error", label="on error")
    condition = target_node.when
    if isinstance(condition, FieldCondition) and condition.name == source_name:
        label = condition.field if condition.expected else f"not {condition.field}"
        return GraphEdge(source=source, target=target, kind="when", label=label)
    return GraphEdge(source=source, target=target, kind="needs", label=None)


def render_mermaid(graph: Graph) -> str:
    # Nodes are numbered because a node's name may be a Mermaid keyword, such as `end` or `class`.
    mermaid_ids = {node.id: f"n{number}" for number, node in enumerate(graph.nodes, 1)}
    children_by_parent: dict[str | None, list[GraphNode]] = {}
    for node in graph.nodes:
        children_by_parent.setdefault(node.parent, []).append(node)
    ids_with_condition_edge = {edge.target for edge in graph.edges if edge.kind == "when"}

    def render_children(parent_id: str | None, indent: str) -> Iterator[str]:
        for node in children_by_parent.get(parent_id, ()):
            label_lines = [node.name, node.type]
            if node.when is not None and node.id not in ids_with_condition_edge:
                label_lines.append(f"when {node.when}")
            if node.id in children_by_parent:
                yield f"{indent}subgraph {mermaid_ids[node.id]}[{_format_label(' · '.join(label_lines))}]"
                yield from render_children(node.id, indent + _MERMAID_INDENT)
                yield f"{indent}end"
            else:
                shape = _MERMAID_SHAPES.get(node.type, _DEFAULT_MERMAID_SHAPE)
                yield indent + mermaid_ids[node.id] + shape % _format_label(*label_lines)

    lines = ["flowchart TD", *render_children(None, _MERMAID_INDENT)]
    for edge in graph.edges:
        arrow = "-.->" if edge.kind == "error" else "-->"
        if edge.label:
            arrow += f"|{_format_label(edge.label)}|"
        lines.append(f"{_MERMAID_INDENT}{mermaid_ids[edge.source]} {arrow} {mermaid_ids[edge.target]}")
    return "\n".join(lines)


def _format_label(*lines: str) -> str:
    return '"' + "<br>".join(map(_escape_label_line, lines)) + '"'


def _escape_label_line(line: str) -> str:
    """Truncate `line`, and replace special characters with entities.

    Mermaid interprets Markdown, HTML, icons and formulas in labels.
    """
    printable_line = "".join(character if character.isprintable() else " " for character in line)
    text = " ".join(printable_line.split())
    if len(text) > _MAX_LABEL_LENGTH:
        text = text[: _MAX_LABEL_LENGTH - 1] + "…"
    return "".join(
        character if _is_plain_character(text, index) else f"#{ord(character)};" for index, character in enumerate(text)
    )


def _is_plain_character(text: str, index: int) -> bool:
    character = text[index]
    if character in "_.":  # Between two alphanumeric characters, these start neither emphasis nor a list.
        return text[index - 1 : index].isalnum() and text[index + 1 : index + 2].isalnum()
    return character.isalnum() or character in " ,·…"
