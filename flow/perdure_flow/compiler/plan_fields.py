"""The fields of a `PlannedNode` that come from the node's own keys."""

from typing import Any

from perdure_flow.compiler.program import NodeSite
from perdure_flow.contracts.plan import DEFAULT_TIMEOUT_SECONDS, RECOVERY_VERSION, FieldCondition
from perdure_flow.definition.node import Node, OnError
from perdure_flow.templates.template import parse_template, wrap_expression

DEFAULT_RETRIES = 3
_STEP_KINDS = ("quick", "effect", "model")


def get_plan_fields(site: NodeSite) -> dict[str, Any]:
    return _get_policy_fields(site.node) | _get_error_fields(site) | site.node.get_plan_fields(site)


def _get_policy_fields(node: Node) -> dict[str, Any]:
    """Return the fields of a `PlannedNode` that come from the keys that every node has, with their defaults applied."""
    is_step = node.kind in _STEP_KINDS
    default_timeout_seconds = DEFAULT_TIMEOUT_SECONDS if is_step else 0
    default_retries = DEFAULT_RETRIES if is_step and node.is_idempotent else 0
    return {
        "type": node.type,
        "kind": node.kind,
        "join": node.join or node.default_join,
        "when": _plan_condition(node),
        "approve": bool(node.approve),
        "timeout": default_timeout_seconds if node.timeout is None else node.timeout,
        "retries": default_retries if node.retries is None else node.retries,
        "retry_interval": node.retry_interval,
        "retry_backoff": node.retry_backoff,
    }


def _get_error_fields(site: NodeSite) -> dict[str, Any]:
    """Return the `on_error` and `error_types` of a `PlannedNode`."""
    on_error = site.node.on_error
    if isinstance(on_error, OnError):
        return {"on_error": "run" if on_error.run else "output", "error_types": on_error.types}
    return {"on_error": on_error if site.program.version >= RECOVERY_VERSION else "interrupt"}


def _plan_condition(node: Node) -> FieldCondition | bool:
    """Return False if `node` has no `when`, a `FieldCondition` if that tests one field, and otherwise True."""
    if node.when is None:
        return False
    try:
        reference = parse_template(wrap_expression(node.when)).path
    except ValueError:
        return True
    match reference:
        case ((name, field_name), expected) if name not in (*node.vars, "vars", "run"):
            return FieldCondition(name=str(name), field=str(field_name), expected=expected)
    return True
