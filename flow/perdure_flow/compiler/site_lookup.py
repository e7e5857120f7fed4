"""Finding the site of a node from one of its paths in a run, or from its name in a template."""

import re

from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.contracts.plan import PlannedBody, PlannedNode
from perdure_flow.errors import format_suggestion
from perdure_flow.truncation import truncate_for_message

PATH_INDEX = re.compile(r"\[[\d:]+\]|~\d+")


def strip_indexes(path: str) -> str:
    """Remove the indexes of items, iterations, turns and attempts from `path`."""
    return PATH_INDEX.sub("", path)


def resolve_site(compiled_flow: CompiledFlow, path: str) -> NodeSite:
    """Return the site of the node at `path`, whose indexes are optional. Raise ValueError if there is none."""
    return resolve_sites(compiled_flow, path)[-1]


def resolve_sites(compiled_flow: CompiledFlow, path: str) -> list[NodeSite]:
    """Return the site of each part of `path`, outermost first. Raise ValueError if no node can have that path."""
    siblings = compiled_flow.plan.root.nodes
    prefix = ""
    sites = []
    for part in strip_indexes(path).split("."):
        name = part.removesuffix(UNDO_SUFFIX)
        if name not in siblings:
            raise ValueError(_describe_unknown_node(compiled_flow, name, prefix, siblings))
        node = siblings[name].undo if name != part else siblings[name]
        if node is None:
            raise ValueError(f"{prefix}{name} has no undo")
        sites.append(compiled_flow.sites[node.ref])
        siblings = _get_children(compiled_flow, node)
        prefix += f"{part}."
    return sites


def find_body(compiled_flow: CompiledFlow, node: PlannedNode) -> PlannedBody | None:
    """Return the body of a map or a loop, or the subflow that `node` runs."""
    return node.body or compiled_flow.plan.subflows.get(node.subflow or "")


def find_named_site(compiled_flow: CompiledFlow, site: NodeSite, name: str) -> NodeSite | None:
    """Return the site of the node whose outputs `name` refers to in the scope of `site`, or None for a variable."""
    ref = site.planned_node.ref
    if not site.is_node_name(name):
        undone_site = compiled_flow.sites[ref.rpartition(UNDO_SUFFIX)[0]] if UNDO_SUFFIX in ref else None
        return undone_site if undone_site is not None and undone_site.name == name else None
    module_prefix = site.module.get_node_ref("")
    enclosing_names = ref.removeprefix(module_prefix).split(".")[:-1]
    while (named_ref := module_prefix + ".".join((*enclosing_names, name))) not in compiled_flow.sites:
        enclosing_names.pop()
    return compiled_flow.sites[named_ref]


def _get_children(compiled_flow: CompiledFlow, node: PlannedNode) -> dict[str, PlannedNode]:
    """Return the nodes in the body or subflow of `node`. For a model node, return all the tools of its flow."""
    sites = compiled_flow.sites
    if node.kind == "model":
        module = sites[node.ref].module
        return {sites[ref].name: tool for ref, tool in compiled_flow.plan.tools.items() if sites[ref].module is module}
    body = find_body(compiled_flow, node)
    return body.nodes if body else {}


def _describe_unknown_node(
    compiled_flow: CompiledFlow, name: str, prefix: str, siblings: dict[str, PlannedNode]
) -> str:
    for sibling_name, sibling in siblings.items():
        if sibling.kind == "model" and not getattr(compiled_flow.sites[sibling.ref].node, "tools", []):
            continue
        if name in _get_children(compiled_flow, sibling):
            return f"unknown node '{name}'; did you mean '{prefix}{sibling_name}.{name}'?"
    location = f" in {prefix.removesuffix('.')}" if prefix else ""
    return f"unknown node '{truncate_for_message(name)}'{location}{format_suggestion(name, siblings)}"
