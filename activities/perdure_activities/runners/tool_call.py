"""The runner of a call to a built-in tool or to a tool on an MCP server."""

from contextlib import suppress
from typing import Any

from perdure_activities.runtime.step import Step
from perdure_flow.definition.tools import BuiltinCall, McpCall
from perdure_flow.errors import StepError
lazy from perdure_activities.tools.builtin import run_builtin
lazy from perdure_activities.tools.mcp.client import McpServer, call_mcp_tool


async def run(node: BuiltinCall | McpCall, step: Step) -> dict[str, Any]:
    name = step.field("tool")
    arguments = step.field("args")
    environment = step.environment
    if isinstance(node, McpCall):
        text = await call_mcp_tool(_build_server(node.server, step), name, arguments)
        return {"text": environment.get_redactor(for_tools=True).redact_text(text)}
    flow = step.site.module.flow
    workspace = step.folder / flow.workspace
    text = await run_builtin(name, arguments, workspace=workspace, environment=environment, tool_env=flow.tool_env)
    return {"text": text}


async def is_call_idempotent(node: BuiltinCall | McpCall, step: Step) -> bool:
    """Return whether the MCP server marks the tool as idempotent. It is consulted only if `idempotent` is not set."""
    if isinstance(node, McpCall) and node.idempotent is None:
        with suppress(StepError):
            tools = await list_server_tools(node.server, step)
            return any(tool["name"] == step.field("tool") and tool["idempotent"] for tool in tools)
    return False


async def list_server_tools(name: str, step: Step) -> list[dict[str, Any]]:
    """Return the current tools of the MCP server that the flow declares as `name`, with secrets redacted."""
    tools = await step.services.list_mcp_tools(step, _build_server(name, step))
    return list(step.environment.redact(tools))


def _build_server(name: str, step: Step) -> McpServer:
    config = step.site.module.flow.tools[name].mcp
    assert config is not None
    return McpServer(name, config.command, step.texts(config.env), step.folder, config.url, step.texts(config.headers))
