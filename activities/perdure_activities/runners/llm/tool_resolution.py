"""Resolving the tools that a model node offers to its model."""

import asyncio
import re
from dataclasses import dataclass
from typing import Any

from perdure_activities.runners.tool_call import list_server_tools
from perdure_activities.runtime.step import Step
from perdure_flow.definition.builtin_tools import BUILTIN_TOOLS
from perdure_flow.definition.tool_definitions import (
    build_tool_definition,
    iter_inline_tools,
    parse_tool_definition,
    validate_tool_parameters,
)
from perdure_flow.errors import StepError, format_suggestion
from perdure_flow.isolation.computation import run_suspendable
from perdure_flow.nodes import Llm
from perdure_flow.python_code.scripts import list_scripts
from perdure_flow.schemas.validation import format_validation_errors
lazy from perdure_activities.tools.functions.executor import describe_function
lazy from perdure_activities.tools.functions.step_functions import pause_if_script_changed, use_run_code

_MAX_TOOL_NAME_LENGTH = 64
_INVALID_NAME_PART = re.compile(r"^(?=[0-9-])|[^A-Za-z0-9_-]")


@dataclass
class ResolvedTool:
    definition: dict[str, Any]
    """The `name`, `description` and `parameters` that are sent to the model."""
    declared_name: str
    """The name in the flow. For an MCP tool, it is the name of the server."""
    mcp_name: str | None = None
    """An MCP tool's name on its server, which a provider may not accept."""


async def resolve_tools(node: Llm, step: Step) -> dict[str, ResolvedTool]:
    """Return the node's enabled tools, by the names with which the model calls them."""
    if not node.tools:
        return {}
    declared_names, inline_tools = _render_tool_list(node, step)
    enabled_names = [name for name in declared_names if name not in node.disabled_tools]
    tool_groups = await asyncio.gather(*(run_suspendable(_resolve_declared_tool(name, step)) for name in enabled_names))
    declared_tools = [tool for group in tool_groups for tool in group]
    tools_by_name: dict[str, ResolvedTool] = {}
    # MCP tools come last, so that none can take the name of a tool that the flow defines.
    for tool in sorted([*declared_tools, *inline_tools], key=lambda tool: tool.mcp_name is not None):
        name = tool.definition["name"]
        if name in tools_by_name and tool.mcp_name:
            name = f"{tool.declared_name}_{name}"[:_MAX_TOOL_NAME_LENGTH]
            tool.definition["name"] = name
        if name in node.disabled_tools or tool.mcp_name in node.disabled_tools:
            continue
        if name in tools_by_name:
            raise StepError("invalid_input", f"the node has two tools named '{name}'")
        tools_by_name[name] = tool
    return tools_by_name


def _render_tool_list(node: Llm, step: Step) -> tuple[list[str], list[ResolvedTool]]:
    """Return the distinct names of the declared and built-in tools in `node.tools`, and its inline definitions."""
    flow = step.site.module.flow
    declared_names = dict.fromkeys(node.iter_tool_names(flow))
    inline_tools = []
    for _, entry in iter_inline_tools(node):
        rendered_entry = step.scope.render(entry)
        items = rendered_entry if isinstance(rendered_entry, list) else [rendered_entry]
        for item in filter(None, items):
            if isinstance(item, str) and (item in flow.tools or item in BUILTIN_TOOLS):
                declared_names[item] = None
            else:
                inline_tools.append(_parse_inline_tool(item))
    return list(declared_names), inline_tools


def _parse_inline_tool(value: Any) -> ResolvedTool:
    try:
        definition = parse_tool_definition(value)
    except ValueError as error:
        raise StepError("invalid_input", str(error)) from None
    return ResolvedTool(definition, definition["name"])


async def _resolve_declared_tool(name: str, step: Step) -> list[ResolvedTool]:
    """Return the declared or built-in tool `name`, or the tools of the MCP server with that name."""
    tool = step.site.module.flow.tools.get(name)
    if tool is None:
        builtin_tool = BUILTIN_TOOLS[name]
        return [ResolvedTool(build_tool_definition(name, builtin_tool.description, builtin_tool.parameters), name)]
    if tool.mcp is not None:
        async with pause_if_script_changed(step, list_scripts(tool.mcp.command)):
            return await _resolve_mcp_tools(name, tool.mcp.tools, step)
    description = tool.description
    parameters = tool.parameters
    if tool.python is not None:
        async with use_run_code(step, tool.python) as code:
            function_definition = await describe_function(tool.python, flow_directory=step.folder, code=code)
        description = description or function_definition["description"]
        parameters = parameters or function_definition["parameters"]
    return [ResolvedTool(build_tool_definition(name, description, parameters), name)]


async def _resolve_mcp_tools(server_name: str, requested_names: list[str] | None, step: Step) -> list[ResolvedTool]:
    """Return the server's tools in `requested_names`, or all those with a valid schema if that is None."""
    server_tools = {tool["name"]: tool for tool in await list_server_tools(server_name, step)}
    tool_names = list(server_tools) if requested_names is None else requested_names
    tools = []
    for name in tool_names:
        if name not in server_tools:
            suggestion = format_suggestion(name, server_tools)
            raise StepError("invalid_input", f"the MCP server {server_name} has no tool '{name}'{suggestion}")
        parameters = server_tools[name]["parameters"]
        if schema_errors := format_validation_errors(validate_tool_parameters(parameters)):
            message = f"the MCP server {server_name} describes '{name}' with an invalid schema ({schema_errors})"
            if requested_names is not None:
                raise StepError("invalid_input", message)
            step.emit("progress", text=f"{message}, so that tool is omitted")
            continue
        sanitized_name = _INVALID_NAME_PART.sub("_", name)[:_MAX_TOOL_NAME_LENGTH]
        definition = build_tool_definition(sanitized_name, server_tools[name]["description"], parameters)
        tools.append(ResolvedTool(definition, server_name, name))
    return tools
