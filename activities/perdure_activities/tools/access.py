"""The access rules for a model's tool calls: which paths require approval, and which variables are inherited."""

import re
from collections.abc import Mapping
from typing import Any

from perdure_activities.runtime.step import Step
from perdure_flow.contracts.node_paths import is_in_tool_call
from perdure_flow.definition.builtin_tools import BUILTIN_TOOLS
from perdure_flow.definition.flow import Flow
from perdure_flow.errors import StepError
from perdure_flow.nodes import Shell
from perdure_flow.templates.template import is_template, iter_strings
lazy from perdure_activities.tools.files.workspace import Workspace

_VARIABLE_REFERENCE = re.compile(r"\$\{?([A-Za-z_][A-Za-z0-9_]*)")


def requires_approval(flow: Flow, tool_name: str, arguments: Mapping[str, Any]) -> bool:
    """Return whether the call is to a built-in tool and its `path` is hidden or contains credentials."""
    if tool_name in flow.tools or tool_name not in BUILTIN_TOOLS:
        return False
    try:
        return Workspace(flow.directory / flow.workspace).is_sensitive(arguments.get("path", "."))
    except StepError, ValueError:
        # The tool rejects this path even if the call is approved.
        return False


def get_command_variables(node: Shell, step: Step) -> dict[str, str]:
    """Return the environment variables that a `shell` step inherits.

    A step inherits all of them, unless it has a template through which a model's tool call can supply values.
    """
    if not is_in_tool_call(step.path) or not any(is_template(source) for _, source in node.iter_templates()):
        return step.environment.get_variables()
    sources = (source for _, source in iter_strings([node.script, node.command]))
    referenced_names = [name for source in sources for name in _VARIABLE_REFERENCE.findall(source)]
    return step.environment.get_tool_variables([*step.site.module.flow.tool_env, *referenced_names])
