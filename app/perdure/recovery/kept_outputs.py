"""Checking that an edited flow reads only outputs that its finished nodes have."""

from collections.abc import Iterator

from jinja2 import nodes

from perdure.recovery.flow_progress import FlowProgress
from perdure.recovery.flow_templates import iter_templates
from perdure_flow.compiler.planner import CompiledFlow
from perdure_flow.compiler.program import NodeSite
from perdure_flow.contracts.node_paths import UNDO_SUFFIX
from perdure_flow.definition.base import KeyPath, Schema
from perdure_flow.definition.node import ERROR_SCHEMA
from perdure_flow.errors import format_key_path
from perdure_flow.nodes import Llm
from perdure_flow.schemas.validation import validate_path
from perdure_flow.templates.jinja_environment import jinja_environment
from perdure_flow.templates.syntax_tree import get_access_path
from perdure_flow.templates.template import parse_template


def iter_missing_outputs(
    old_flow: CompiledFlow, new_flow: CompiledFlow, progress: FlowProgress
) -> Iterator[tuple[str, str]]:
    """Yield the location and message of each template that needs an output which an edit added to a finished node."""
    for template in iter_templates(new_flow):
        is_undo = UNDO_SUFFIX in template.scope_site.planned_node.ref
        for reference, is_required in parse_template(template.source).references:
            new_site = template.find_site(new_flow, str(reference[0])) if is_required else None
            old_site = old_flow.sites.get(new_site.planned_node.ref) if new_site else None
            if new_site is None or old_site is None:
                continue
            path = progress.find_path(old_site.planned_node.ref, "undoable" if is_undo else "kept")
            if path is None or _has_output(old_site, reference) or not _has_output(new_site, reference):
                continue
            if reference not in _list_defaulted_references(template.source):
                reason = f"{path} has finished without it; add `| default(...)`"
                yield template.location, f"it reads `{format_key_path(reference)}`, but {reason}"


def _has_output(site: NodeSite, reference: KeyPath) -> bool:
    """Return whether the node at `site` may have a value at `reference`, which starts with the node's name."""
    node = site.node
    schemas: dict[str, Schema] = {**node.get_output_schemas(site), "error": ERROR_SCHEMA}
    if isinstance(node, Llm) and node.format != "json" and node.get_response_schema(site) is None:
        del schemas["data"]
    return validate_path({"properties": schemas}, site.name, reference[1:]) is None


def _list_defaulted_references(source: str) -> list[KeyPath | None]:
    """Return the paths that the template `source` follows with `| default(...)` or with `or`."""
    tree = jinja_environment.parse(source)
    operands = [node.node for node in tree.find_all(nodes.Filter) if node.name in ("default", "d")]
    operands += [node.left for node in tree.find_all(nodes.Or)]
    return [get_access_path(operand) for operand in operands]
