"""Finding the keys in which two versions of a node differ."""

from typing import Any

from perdure.recovery.flow_templates import list_read_names
from perdure_activities.reuse.digests import describe_model
from perdure_activities.runners.llm.config import list_candidate_configs
from perdure_activities.runtime.services import Services
from perdure_flow.compiler.program import NodeSite
from perdure_flow.definition.node import Body
from perdure_flow.errors import StepError
from perdure_flow.json_values import is_json_equal
from perdure_flow.models.config import ModelConfig
from perdure_flow.models.selection import UnrenderedModelError
from perdure_flow.nodes import Branch, Llm, Loop
from perdure_flow.templates.template import wrap_expression

TOOL_KEY_PREFIX = "tools."
"""Precedes a tool's name in the key for the definition that a model node sends."""
_SEPARATELY_COMPARED_FIELDS = {*Body.model_fields, "undo"}


def list_changed_keys(services: Services, old_site: NodeSite, new_site: NodeSite) -> list[str]:
    """Return the keys of a node that differ between two flows. Its body and its undo are not compared."""
    if old_site.node.type != new_site.node.type:
        return ["type"]
    old_values = _describe_keys(old_site)
    new_values = _describe_keys(new_site)
    if isinstance(old_site.node, Llm) and isinstance(new_site.node, Llm):
        old_values["model"] = _describe_models(services, old_site.node, old_site)
        # An appended fallback would not have been used by a call that has succeeded.
        new_values["model"] = _describe_models(services, new_site.node, new_site)[: len(old_values["model"])]
    return [key for key, value in old_values.items() if not is_json_equal(value, new_values.get(key, value))]


def _describe_keys(site: NodeSite) -> dict[str, Any]:
    """Return a JSON value for each key of the node, which includes what that key refers to elsewhere."""
    node = site.node
    values = node.model_dump(mode="json", exclude=_SEPARATELY_COMPARED_FIELDS)
    values["after"] = sorted(set(node.after))
    values["join"] = site.planned_node.join
    values["when"] = _add_variables(site, None if node.when is None else wrap_expression(node.when))
    if isinstance(node, Branch) and node.match == "first":
        values["cases"] = [list(item) for item in values["cases"].items()]
    if isinstance(node, Loop):
        values["max"] = _add_variables(site, node.max)
    if isinstance(node, Llm):
        flow = site.module.flow
        for key in ("prompt", "context", "attachments"):
            values[key] = _add_variables(site, node.get_templated_field(key))
        values["schema"] = node.get_response_schema(site)
        del values["schema_example"], values["schema_from"]
        for name in node.iter_tool_names(flow):
            tool = flow.tools.get(name)
            definition = tool.model_dump(include={"description", "parameters"}) if tool else flow.workspace
            values[TOOL_KEY_PREFIX + name] = definition
    return values


def _add_variables(site: NodeSite, value: Any) -> list[Any]:
    """Return `value` together with the `vars` that its templates read."""
    variables = site.node.vars
    return [value, {name: variables[name] for name in list_read_names(value, variables) if name in variables}]


def _describe_models(services: Services, node: Llm, site: NodeSite) -> list[Any]:
    """Return the node's model and its fallbacks, or all that may determine them if they are known only at run time."""
    configs: list[ModelConfig | str | None]
    try:
        configs = [*list_candidate_configs(node, site, services.get_environment(site.program, site.module))]
    except UnrenderedModelError, StepError:
        configs = [node.model, *(part for item in site.module.flow.models.items() for part in item)]
    # Providers are omitted, so that a run can move to another endpoint for the same model.
    return [describe_model(config, providers={}) if isinstance(config, ModelConfig) else config for config in configs]
