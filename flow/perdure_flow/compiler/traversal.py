"""Traversal of all the nodes that a flow declares."""

from collections.abc import Iterator

from perdure_flow.definition.base import KeyPath
from perdure_flow.definition.node import Body, Node
lazy from perdure_flow.definition.flow import Flow


def walk_nodes(flow: Flow) -> Iterator[tuple[KeyPath, Node]]:
    """Yield each node of `flow` with its key path, including the nodes in bodies, undos and tools."""
    yield from _walk_body(flow, ())
    for name, tool in flow.tools.items():
        if tool.run is not None:
            yield from _walk_node(tool.run, ("tools", name, "run"))
        if tool.undo is not None:
            yield from _walk_node(tool.undo, ("tools", name, "undo"))


def _walk_body(body: Body, key_path: KeyPath) -> Iterator[tuple[KeyPath, Node]]:
    for name, node in body.nodes.items():
        yield from _walk_node(node, (*key_path, "nodes", name))


def _walk_node(node: Node, key_path: KeyPath) -> Iterator[tuple[KeyPath, Node]]:
    yield key_path, node
    if isinstance(node, Body):
        yield from _walk_body(node, key_path)
    if node.undo is not None:
        yield from _walk_node(node.undo, (*key_path, "undo"))
