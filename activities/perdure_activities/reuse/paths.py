"""Parsing node paths, and finding the nodes that they refer to."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.compiler.site_lookup import find_body
from perdure_flow.contracts.plan import PlannedBody

SEGMENT = re.compile(r"(?P<name>[\w-]+)(?:~(?P<attempt>\d{1,9}))?(?:\[(?P<index>\d{1,9})(?P<call>:\d*)?\])?", re.ASCII)
"""One part of a path between dots."""
_ATTEMPT_NUMBER = re.compile(r"~\d+")
_TOOL_CALL = re.compile(r"(?P<node>.+)\[(?P<turn>\d+):\d+\]\.[\w-]+")
_INDEX = re.compile(r"\[[\d:]*\]")


@dataclass(frozen=True, slots=True)
class PathLevel:
    """A node that a path passes through, or ends at."""

    prefix: str
    """The start of the paths of the node and its siblings."""
    name: str
    index: int | None
    """The item, pass or turn of the node that the path continues in."""
    site: NodeSite
    body: PlannedBody | None
    """The body that contains the node, or None for a tool."""


def remove_attempt_numbers(path: str) -> str:
    return _ATTEMPT_NUMBER.sub("", path) if "~" in path else path


def get_pattern(path: str) -> str:
    """Return `path` without attempt numbers and indexes, which is the same for every execution of its node."""
    return _INDEX.sub("", remove_attempt_numbers(path))


def format_turn_path(node_path: str, turn_index: int) -> str:
    """Return the path that stands for a model node's turn: the prefix of the tool calls that the turn requests."""
    return f"{node_path}[{turn_index + 1}:]"


def find_next_turn_path(path: str) -> str | None:
    """Return the path of the turn that receives the result of the tool call at `path`, or None if it is not one."""
    match = _TOOL_CALL.fullmatch(path)
    return None if match is None else format_turn_path(match["node"], int(match["turn"]))


def format_item_list_path(map_path: str) -> str:
    """Return the path that stands for the list over which a map iterates."""
    return f"{map_path}[]"


def is_item_list_path(path: str) -> bool:
    return path.endswith("[]")


def is_turn_path(path: str) -> bool:
    return path.endswith(":]")


def iter_node_paths(path: str) -> Iterator[str]:
    """Yield the path of each node that contains `path` or is at `path`, outermost first."""
    for segment in SEGMENT.finditer(path):
        yield path[: segment.end("name")]


def resolve_levels(compiled_flow: CompiledFlow, path: str) -> list[PathLevel]:
    """Return the nodes along `path`, outermost first, or an empty list if the flow has no such node."""
    levels: list[PathLevel] = []
    body: PlannedBody | None = compiled_flow.plan.root
    prefix = ""
    for text in path.split("."):
        segment = SEGMENT.fullmatch(text)
        if segment is None:
            return []
        name = segment["name"]
        if body is not None:
            ref = body.nodes[name].ref if name in body.nodes else ""
        else:
            parent = levels[-1].site
            ref = parent.module.get_tool_ref(name) if parent.node.kind == "model" else ""
        if ref not in compiled_flow.sites:
            return []
        site = compiled_flow.sites[ref]
        levels.append(PathLevel(prefix, name, None if segment["index"] is None else int(segment["index"]), site, body))
        body = find_body(compiled_flow, site.planned_node)
        prefix += f"{text}."
    return levels
