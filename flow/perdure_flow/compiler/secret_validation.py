"""Rejection of templates that would record a secret input, or would send its placeholder instead of its value."""

from collections.abc import Iterable

from perdure_flow.definition.base import KeyPath
from perdure_flow.definition.node import Approve, Body, BodyNode, OnError, ValidationErrors
from perdure_flow.definition.secret_inputs import list_secret_names
from perdure_flow.nodes import Subflow
from perdure_flow.schemas.drafts import walk_schema
from perdure_flow.templates.template import is_template, iter_strings, parse_template
lazy from perdure_flow.compiler.program import NodeSite
lazy from perdure_flow.definition.flow import Flow

_ALLOWED_READERS = "only a side effect's own fields, `when`, and a subflow's secret input can read it"


def validate_flow_secrets(flow: Flow) -> ValidationErrors:
    """Yield the errors in the declarations of secret inputs, and an error for each flow output that reads one."""
    for name, schema in flow.inputs.items():
        if not isinstance(schema.get("secret", False), bool):
            yield ("inputs", name, "secret"), "must be true or false"
        elif schema.get("secret") and schema.get("type") != "string":
            yield ("inputs", name, "secret"), "a secret input must have `type: string`"
        elif schema.get("secret") and schema.get("default"):
            yield ("inputs", name, "default"), "a secret input cannot have a default, which the stored flow would show"
        for key_path, subschema in walk_schema(schema):
            if key_path and subschema.get("secret") is True:
                message = "a secret input must be a top-level input, not a part of one"
                yield ("inputs", name, *key_path, "secret"), message
    yield from _find_secret_reads(flow, iter_strings(flow.outputs, ("outputs",)))


def validate_node_secrets(site: NodeSite) -> ValidationErrors:
    """Yield an error for each template of the node that reads a secret input but is not allowed to."""
    node = site.node
    flow = site.module.flow
    if not list_secret_names(flow.inputs):
        return
    templates = list(iter_strings(node.progress, ("progress",)))
    if isinstance(node.approve, Approve):
        templates += iter_strings(node.approve.message, ("approve", "message"))
    if isinstance(node.on_error, OnError):
        templates += iter_strings(node.on_error.output, ("on_error", "output"))
    if isinstance(node, Body):
        templates += iter_strings(node.outputs, ("outputs",))
    if isinstance(node, BodyNode):
        templates += node.iter_body_templates()
    if node.kind != "effect":
        templates += iter_strings(node.vars, ("vars",))
        templates += node.iter_shared_templates(site)
        for key_path, source in node.iter_templates():
            if not _forwards_secret(site, key_path, source):
                templates.append((key_path, source))
    yield from _find_secret_reads(flow, templates)


def _forwards_secret(site: NodeSite, key_path: KeyPath, source: str) -> bool:
    """Return whether `source` passes one value, unchanged, to a secret input of a subflow."""
    subflow = site.find_subflow(site.node.file) if isinstance(site.node, Subflow) else None
    if subflow is None or len(key_path) != 2 or key_path[1] not in list_secret_names(subflow.flow.inputs):
        return False
    try:
        reference = parse_template(source).path
    except ValueError:
        return False
    if reference is None:
        return False
    _, is_positive = reference
    return is_positive


def _find_secret_reads(flow: Flow, templates: Iterable[tuple[KeyPath, str]]) -> ValidationErrors:
    secret_names = list_secret_names(flow.inputs)
    if not secret_names:
        return
    for key_path, source in templates:
        try:
            references = parse_template(source).references if is_template(source) else []
        except ValueError:
            continue  # The planner reports syntax errors.
        for path, _ in references:
            if path[0] == "inputs" and len(path) > 1 and path[1] in secret_names:
                yield key_path, f"the input '{path[1]}' is secret: {_ALLOWED_READERS}"
